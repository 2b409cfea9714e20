"""What decides a run's result, besides its data and its recipe. A run folder stores these."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from anchorkit.part import Count, Fraction, NonNegative, Part, Positive

Precision = Literal["auto", "float32", "bfloat16", "float16"]
ArchitectureName = Literal["retinanet", "faster-rcnn", "ssd", "yolov3", "yolov5", "decoupled"]
OptimizerName = Literal["muon", "adamw"]
Flip = Literal["none", "horizontal", "both"]
Width = Annotated[int, msgspec.Meta(ge=8, le=2048, multiple_of=8)]


@dataclass(frozen=True, kw_only=True)
class Settings(Part):
    """How to train. docs/train.md explains each setting."""

    weights: str | None = None  # where the first weights came from, if from a trained detector
    backbone: str = "resnet18"
    pretrained: bool = True
    freeze_stem: bool = True
    width: Width = 128
    architecture: ArchitectureName | None = None  # by default, the one that suits the recipe

    epochs: Count = 30
    batch_size: Count = 8
    optimizer: OptimizerName = "muon"
    learning_rate: Positive = 5e-3
    weight_decay: NonNegative = 0.05
    clip_gradients: NonNegative = 1.0  # the longest gradient that a step follows; 0 for any
    precision: Precision = "auto"
    seed: Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)] = 0

    flip: Flip = "horizontal"
    scale_jitter: Fraction = 0.25
    colour_jitter: Fraction = 0.2
    mosaic: Fraction | None = None  # by default, the architecture's
    self_adversarial: bool = False

    fit_anchors: bool = False
    validate_every: Count = 1
    patience: Count | None = None
    max_detections: Count = 100

    @property
    def jitter_for_fitting(self) -> float:
        """`scale_jitter` as `fit` takes it."""
        return min(self.scale_jitter / (1 + self.scale_jitter), 0.5)
