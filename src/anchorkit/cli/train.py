"""anchorkit train"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from anchorkit.cli.console import progress_bar, say
from anchorkit.cli.options import (
    AS_FOUND,
    BESIDE_IT,
    RECIPE_HELP,
    Changes,
    Data,
    DataOptions,
    Device,
    ImageSize,
    ModelOptions,
    OnByDefault,
    open_recipe,
    parse_size,
)
from anchorkit.extras import require_extra
from anchorkit.settings import ArchitectureName, Flip, OptimizerName, Precision
from anchorkit.text import printable


@Parameter(name="*", group=Group("Settings", sort_key=0))
@dataclass(frozen=True, kw_only=True)
class SettingOptions:
    """The settings that were given. A new run takes the defaults for the rest, and a resumed run its own.

    Attributes:
        epochs: Passes over the training images. [default: 30]
        backbone: The name of a timm model. [default: resnet18]
        pretrained: Start from trained weights: --weights, or the backbone's, downloaded. [default: on]
        freeze_stem: Do not train a pretrained backbone's layers up to stride 4. [default: on]
        width: The channels of the neck and the heads, a multiple of 8. [default: 128]
        architecture: The neck and the head. By default those of the recipe's family.
        fit_anchors: Fit the anchors to the training images first.
        batch_size: Images in a step, over all processes. [default: 8]
        optimizer: muon steps the hidden layers of the neck and head, and AdamW the rest. [default: muon]
        learning_rate: AdamW's, at its peak. [default: 0.005]
        weight_decay: AdamW's. [default: 0.05]
        clip_gradients: Shorten any gradient whose norm is above this. 0 leaves all alone. [default: 1.0]
        precision: auto is mixed on a GPU and float32 on a CPU, where bfloat16 may be faster. [default: auto]
        seed: Decides the first weights, the order, the augmentation and any held-out images. [default: 0]
        flip: Which ways images are mirrored. [default: horizontal]
        scale_jitter: Images are scaled up or down by up to 1 + this. [default: 0.25]
        colour_jitter: Brightness, contrast and saturation change by up to this share. [default: 0.2]
        mosaic: The share of samples made of four images. [default: 0.5 for YOLO, otherwise 0]
        self_adversarial: YOLOv4's self-adversarial training, on half of the steps.
        validate_every: Epochs between validations. [default: 1]
        patience: Stop once validation AP has not risen for this many epochs. [default: never]
        max_detections: The most that an image gives when AP is measured. [default: 100]
    """

    epochs: int | None = None
    backbone: str | None = None
    pretrained: OnByDefault = None
    freeze_stem: OnByDefault = None
    width: int | None = None
    architecture: ArchitectureName | None = None
    fit_anchors: bool | None = None
    batch_size: int | None = None
    optimizer: OptimizerName | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    clip_gradients: float | None = None
    precision: Precision | None = None
    seed: int | None = None
    flip: Flip | None = None
    scale_jitter: float | None = None
    colour_jitter: float | None = None
    mosaic: float | None = None
    self_adversarial: bool | None = None
    validate_every: int | None = None
    patience: int | None = None
    max_detections: int | None = None

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value is not None}


DEFAULTS = SettingOptions()


def train(
    data: Data,
    /,
    *,
    out: Path,
    recipe: Annotated[
        str | None, Parameter(help=f"{RECIPE_HELP} By default that of --weights, or retinanet.")
    ] = None,
    weights: Path | None = None,
    image_size: ImageSize = None,
    changes: Changes = None,
    resume: bool = False,
    accept_changes: bool = False,
    device: Device = None,
    workers: int | None = None,
    settings: SettingOptions = DEFAULTS,
    reading: DataOptions = AS_FOUND,
    model: ModelOptions = BESIDE_IT,
) -> None:
    """Train a detector on a dataset. Under torchrun, the processes train together.

    Args:
        out: The run's folder, which must be new or empty.
        weights: Fine-tune this model: a run folder, darknet's .weights, or a YOLOv5 .pt.
        resume: Continue the run in --out from its last checkpoint. A finished run takes a higher --epochs.
        accept_changes: Resume although images or boxes have changed.
        workers: Processes that load images. By default none on a CPU, and up to 8 beside a GPU.
    """
    require_extra()
    from anchorkit.devices import leads_team
    from anchorkit.runs.folder import RunFolder
    from anchorkit.training import train as session

    folder = RunFolder(out)
    if not resume:
        folder.refuse_if_used()
    if changes and not recipe:
        recipe = str((model.config or weights) if weights else "retinanet")
    size, chosen = parse_size(image_size), open_recipe(recipe, changes=changes) if recipe else None
    dataset = reading.read(data)
    try:
        with progress_bar() as progress:
            session.train(
                dataset,
                chosen,
                out=out,
                weights=weights,
                config=model.config,
                names=model.names,
                image_size=size,
                resume=resume,
                accept_changes=accept_changes,
                device=device,
                workers=workers,
                log=say,
                progress=progress,
                **settings.given(),
            )
    except KeyboardInterrupt:
        if folder.stage != "none":
            say("Add --resume to the same command to continue.")
        raise
    if leads_team():
        print(printable(f"Trained: {out}. Next: anchorkit eval, or anchorkit predict."))
