"""The networks that the trainer builds, by name. Each is a small stand-in for its paper's neck and head."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from torch import nn

from anchorkit.detect.selectors import TopPerClass
from anchorkit.losses.regression import DarknetBoxLoss
from anchorkit.models.heads import AnchorHead, DecoupledHead, TwoHeads, YoloHead
from anchorkit.models.neck import Neck
from anchorkit.recipes.recipe import Recipe
from anchorkit.settings import ArchitectureName


class Architecture(NamedTuple):
    """A neck and a head.

    Attributes:
        top_down: the neck has FPN's top-down path.
        bottom_up: it also has PAN's bottom-up path.
        head: builds the head, given the recipe and the width.
        mosaic: the default of the `mosaic` setting.
    """

    top_down: bool
    bottom_up: bool
    head: Callable[[Recipe, int], nn.Module]
    mosaic: float = 0.0

    def build(
        self, recipe: Recipe, channels: Sequence[int], source_strides: Sequence[int], width: int
    ) -> tuple[Neck, nn.Module]:
        """Return the neck and the head for a backbone whose maps have these channels and strides."""
        strides = recipe.generator.strides
        neck = Neck(
            channels, source_strides, strides, width, top_down=self.top_down, bottom_up=self.bottom_up
        )
        head = self.head(recipe, width)
        return neck, TwoHeads(head) if recipe.one_to_one else head


ARCHITECTURES: dict[ArchitectureName, Architecture] = {
    "retinanet": Architecture(True, False, partial(AnchorHead, depth=2, shared=True)),
    "faster-rcnn": Architecture(True, False, partial(AnchorHead, depth=0, shared=True)),
    "ssd": Architecture(False, False, partial(AnchorHead, depth=0, shared=False)),
    "yolov3": Architecture(True, False, YoloHead, mosaic=0.5),
    "yolov5": Architecture(True, True, YoloHead, mosaic=0.5),
    "decoupled": Architecture(True, True, DecoupledHead, mosaic=0.5),
}


def default_architecture(recipe: Recipe) -> ArchitectureName:
    """Return the architecture that suits the head that the recipe needs."""
    head = recipe.head
    if head.confidence == "centerness":
        return "retinanet"
    if recipe.has_points or head.box_channels != 4 or head.one_to_one:
        return "decoupled"
    if recipe.has_objectness:
        return "yolov3" if isinstance(recipe.box_loss, DarknetBoxLoss) else "yolov5"
    if isinstance(recipe.selector, TopPerClass):
        return "ssd"
    return "faster-rcnn" if recipe.box_head else "retinanet"
