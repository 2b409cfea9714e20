"""anchorkit train"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from cyclopts import Group, Parameter

from anchorkit.cli.console import say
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
    Overlap,
    Tile,
    open_recipe,
    parse_size,
    parse_tile,
)
from anchorkit.cli.train_settings import GivenOptions, with_settings
from anchorkit.extras import require_extra
from anchorkit.progress import terminal_progress
from anchorkit.report.steps import command, flags
from anchorkit.settings import SETTING_NAMES
from anchorkit.text import printable


@Parameter(name="*", group=Group("Settings", sort_key=0))
@with_settings(*(name for name in SETTING_NAMES if name not in ("weights", "tile", "overlap")))
class SettingOptions(GivenOptions):
    """The settings that were given. A new run takes the defaults for the rest, and a resumed run its own."""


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
    tile: Tile = None,
    overlap: Overlap = None,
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
        accept_changes: Resume although images or labels have changed.
        workers: Processes that load images. By default none on a CPU, and up to 8 beside a GPU.
    """
    require_extra()
    from anchorkit.runs.folder import RunFolder
    from anchorkit.training.distributed import is_main_process
    from anchorkit.training.train import train as run_training

    folder = RunFolder(out)
    folder.check_can_train(resume=resume, inputs=[data, *filter(None, [weights, model.config, model.names])])
    if changes and not recipe:
        recipe = str((model.config or weights) if weights else "retinanet")
    size = parse_size(image_size)
    tiles = {"tile": parse_tile(tile, overlap), "overlap": overlap}
    chosen = open_recipe(recipe, changes=changes) if recipe else None
    dataset = reading.read(data)
    try:
        with terminal_progress() as progress:
            run_training(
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
                **tiles,
                **settings.given(),
            )
    except KeyboardInterrupt:
        if folder.stage != "none":
            say("Add --resume to the same command to continue.")
        raise
    if is_main_process():
        same_data = flags(asdict(reading) | {"split": None})
        print(printable(f"Trained {out}. Next: {command('eval', out, data, *same_data)}"))
