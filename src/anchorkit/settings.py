"""The training settings: their names, types, defaults and help. A run folder stores them."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec

from anchorkit.errors import AnchorkitError, suggest
from anchorkit.part import Count, Fraction, NonNegative, Part, Positive

Precision = Literal["auto", "float32", "bfloat16", "float16"]
ArchitectureName = Literal["retinanet", "faster-rcnn", "ssd", "yolov3", "yolov5", "decoupled"]
OptimizerName = Literal["muon", "adamw"]
Flip = Literal["none", "horizontal", "both"]
Width = Annotated[int, msgspec.Meta(ge=8, le=2048, multiple_of=8)]
Seed = Annotated[int, msgspec.Meta(ge=0, le=2**32 - 1)]


@dataclass(frozen=True, kw_only=True)
class Settings(Part):
    """What decides a run's result, besides its data and its recipe.

    Each is a keyword of `train`, and an option of the command.

    Attributes:
        weights: The trained model that the run was fine-tuned from.
        backbone: Any timm model that offers `features_only`.
        pretrained: Start from trained weights: those of the model to fine-tune, or the backbone's, which are
            downloaded.
        freeze_stem: Do not train a pretrained backbone's layers up to stride 4.
        width: The channels of the neck and the heads, a multiple of 8. 64 suits a CPU, and the papers use
            about 256.
        architecture: The neck and the head. By default those of the recipe's family.
        epochs: Passes over the training images.
        batch_size: Images in a step, over all processes together.
        optimizer: With muon, Muon trains the hidden layers of the neck and head, and AdamW the rest.
        learning_rate: The peak rate, of both Muon and AdamW. It warms up for a tenth of the steps (500 at
            most), and then decays as a cosine.
        weight_decay: The decoupled weight decay of both Muon and AdamW.
        clip_gradients: The maximum gradient norm. 0 turns clipping off.
        precision: auto is mixed precision on a GPU. A CPU with bfloat16 instructions then trains in bfloat16
            too, unless the network is tiny or has grouped convolutions, and validates in float32. On other
            CPUs, bfloat16 is slow.
        seed: Decides the initial weights, the order of the images, the augmentation and any held-out images.
        flip: Which ways images are mirrored. both suits microscopes and aerial views, and none suits text.
        scale_jitter: Images are scaled up or down by a factor of up to 1 + this, and then cropped or padded.
            A box that keeps under 30% of its area is no longer an object.
        rotation: With an oriented recipe, images are rotated by up to this many degrees, either way. By
            default 10 if the labels have angles. 180 suits microscopes and views from straight above.
        colour_jitter: Brightness, contrast and saturation change by up to this fraction. Hue is left alone,
            since it may be the class.
        mosaic: The fraction of samples that are made of four images, until the last fifth of the epochs. By
            default 0.5 for YOLO, and otherwise 0.
        self_adversarial: As in YOLOv4: on half of the steps, pixels first move by 4 / 255 in the direction
            that hides the objects.
        tile: Train on tiles of this side, in the images' own pixels, and validate on whole images. auto
            chooses it from the labels. By default there are none, or those of the run to fine-tune.
        overlap: The share of a tile that it has in common with its neighbour. By default 0.2, or with auto
            what the boxes need.
        whole_image: Beside its tiles, see each image whole, for the large boxes. By default only if some
            training box fits in no tile.
        empty_tiles: The share of the training tiles that hold no object, if there are that many.
        tiles_per_epoch: By default an epoch has every tile that holds an object, and the empty ones.
        fit_anchors: Fit the anchors to the training images first.
        validate_every: Epochs between validations.
        patience: Stop once validation AP has not risen for this many epochs. By default training never stops
            early.
        max_detections: The most detections per image in validation. By default 100, or more if the most
            crowded validation image needs it.
    """

    weights: str | None = None
    backbone: str = "resnet18"
    pretrained: bool = True
    freeze_stem: bool = True
    width: Width = 128
    architecture: ArchitectureName | None = None

    epochs: Count = 30
    batch_size: Count = 8
    optimizer: OptimizerName = "muon"
    learning_rate: Positive = 5e-3
    weight_decay: NonNegative = 0.05
    clip_gradients: NonNegative = 1.0
    precision: Precision = "auto"
    seed: Seed = 0

    flip: Flip = "horizontal"
    scale_jitter: Fraction = 0.25
    rotation: Annotated[float, msgspec.Meta(ge=0, le=180)] | None = None
    colour_jitter: Fraction = 0.2
    mosaic: Fraction | None = None
    self_adversarial: bool = False

    tile: Count | Literal["auto", "none"] | None = None
    overlap: Annotated[float, msgspec.Meta(ge=0, lt=1)] | None = None
    whole_image: bool | None = None
    empty_tiles: Fraction = 0.1
    tiles_per_epoch: Count | None = None

    fit_anchors: bool = False
    validate_every: Count = 1
    patience: Count | None = None
    max_detections: Count | None = None

    @property
    def jitter_for_fitting(self) -> float:
        """`scale_jitter` as `fit` takes it: the scale lies between 1 - this and 1 + this."""
        return min(self.scale_jitter / (1 + self.scale_jitter), 0.5)


SETTING_NAMES = tuple(field.name for field in dataclasses.fields(Settings))


def checked_settings(given: Mapping[str, Any]) -> Settings:
    """Return the settings with these values, or raise an error that names an unknown or invalid one."""
    for name in given:
        if name not in SETTING_NAMES:
            raise AnchorkitError(f"Training has no setting {name!r}. {suggest(name, SETTING_NAMES)}")
    return Settings(**given)
