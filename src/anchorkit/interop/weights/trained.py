"""What every source of a trained model gives."""

from dataclasses import dataclass

from torch import nn

from anchorkit.recipes.recipe import Recipe


@dataclass(frozen=True)
class Pixels:
    """How a framework turns a picture into the input that its recipe's resize rule describes.

    Attributes:
        antialias: a shrunk pixel averages all that it covers, as in Pillow. OpenCV's and torchvision's
            bilinear resizes read four.
        fill: the RGB of the padding, from 0 to 1.
        trim_to: a letterbox's padding is cut down to the next multiple of this, as YOLOv5 does to predict.
    """

    antialias: bool = True
    fill: tuple[float, ...] = (114 / 255,) * 3
    trim_to: int | None = None


@dataclass(frozen=True)
class Trained:
    """A model from another framework.

    Attributes:
        network: turns (B, 3, H, W) RGB from 0 to 1 into `Predictions`. One with a second stage has
            `first_stage`, which also gives the maps, their `pooling`, and `classify` for the pooled regions.
        class_names: empty if the source records none.
        first_id: what the framework calls the first class: 1 where 0 is the background.
    """

    recipe: Recipe
    network: nn.Module
    pixels: Pixels
    class_names: tuple[str, ...] = ()
    first_id: int = 0
