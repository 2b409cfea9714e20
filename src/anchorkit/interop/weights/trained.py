"""The records that describe a trained model, whichever framework it comes from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from torch import Tensor, nn

from anchorkit.predictions import Predictions
from anchorkit.recipes.recipe import Recipe

Trainer = Literal["anchorkit", "ultralytics", "yolov5", "darknet", "torchvision"]
Interpolation = Literal["pillow", "opencv", "torch", "darknet"]

GREY = 114
"""The usual value of padding, from 0 to 255."""


@dataclass(frozen=True)
class Pixels:
    """How a framework fills the input whose size and layout a recipe's resize rule gives.

    The defaults are those of anchorkit's own trainer.

    Attributes:
        interpolation: whose bilinear resize is used. Pillow's antialiases, and the others read four pixels.
            Pillow's and OpenCV's round to uint8. darknet's aligns the corner pixels of input and output.
        fill: the RGB of the padding, from 0 to 255.
        trim_to: a letterbox is padded only to the next multiple of this, as in YOLOv5's `detect.py`.
        round_down: a letterbox rounds the resized sides down, as darknet does.
    """

    interpolation: Interpolation = "pillow"
    fill: tuple[float, ...] = (GREY,) * 3
    trim_to: int | None = None
    round_down: bool = False


@dataclass(frozen=True)
class Trained:
    """A model from another framework.

    Attributes:
        network: turns (B, 3, H, W) RGB from 0 to 1 into `Predictions`. A two-stage network has `first_stage`,
            which also returns the feature maps, their `pooling`, and `classify` for the pooled regions.
        class_names: empty if the source records none.
        first_id: the framework's id of the first class: 1 where 0 is the background.
        merges_classes: it was trained with all classes as one.
    """

    recipe: Recipe
    network: nn.Module
    pixels: Pixels
    trainer: Trainer
    class_names: tuple[str, ...] = ()
    first_id: int = 0
    merges_classes: bool = False


@dataclass(frozen=True)
class LiveNetwork:
    """What an audit needs in order to run a model.

    Attributes:
        module: holds the weights.
        forward: turns (B, 3, H, W) RGB from 0 to 1 into the first stage's raw outputs.
        class_names: empty if the model records none.
        category_ids: empty if they are the labels themselves.
        merges_classes: it was trained with all classes as one.
    """

    recipe: Recipe
    module: nn.Module
    forward: Callable[[Tensor], Predictions]
    pixels: Pixels
    class_names: tuple[str, ...] = ()
    category_ids: tuple[int, ...] = ()
    merges_classes: bool = False


@runtime_checkable
class HasLiveNetwork(Protocol):
    """A `Detector` or a loaded model, both of which are defined in layers above the audit."""

    def live_network(self) -> LiveNetwork:
        """Return the network, with what is needed to run it."""


def yolo_stride(recipe: Recipe) -> int:
    """Return the number that YOLOv5 and Ultralytics make their input's sides multiples of."""
    return max(*recipe.generator.strides, 32)


def yolo_pixels(recipe: Recipe) -> Pixels:
    """Return the preprocessing with which YOLOv5 and Ultralytics predict."""
    return Pixels("opencv", trim_to=yolo_stride(recipe))
