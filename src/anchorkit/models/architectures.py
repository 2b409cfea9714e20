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
    top_down: bool  # as in FPN
    bottom_up: bool  # as in PAN
    head: Callable[[Recipe, int], nn.Module]  # of the recipe and the width
    mosaic: float = 0.0  # the default share of samples that are made of four images

    def build(
        self, recipe: Recipe, channels: Sequence[int], source_strides: Sequence[int], width: int
    ) -> tuple[Neck, nn.Module]:
        """Return the neck and the head for a backbone whose maps have these channels and strides."""
        paths = {"top_down": self.top_down, "bottom_up": self.bottom_up}
        neck = Neck(channels, source_strides, recipe.generator.strides, width, **paths)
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
    if getattr(recipe.generator, "is_points", False) or head.box_channels != 4 or head.one_to_one:
        return "decoupled"
    return architecture_of_format_1(recipe)


def architecture_of_format_1(recipe: Recipe) -> ArchitectureName:
    """Return the network of a run folder that names none. Stored weights fit only that, so this is frozen."""
    if recipe.has_objectness:
        return "yolov3" if isinstance(recipe.box_loss, DarknetBoxLoss) else "yolov5"
    if isinstance(recipe.selector, TopPerClass):
        return "ssd"
    return "faster-rcnn" if recipe.box_head else "retinanet"
