"""`train`, which trains a detector on a dataset and writes a run folder."""

import inspect
import os
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from anchorkit import notebook
from anchorkit.data import Dataset, read_dataset
from anchorkit.devices import enough_memory
from anchorkit.errors import AnchorkitError
from anchorkit.extras import require_extra
from anchorkit.files import StrPath, check_output, files_read
from anchorkit.geometry.grid import Size
from anchorkit.inference.load import ModelSource, Names
from anchorkit.progress import Progress, notebook_progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.runs.folder import RunFolder
from anchorkit.settings import checked_settings
from anchorkit.text import option
from anchorkit.tiling.plan import check_tile_options
from anchorkit.training.distributed import process_group
from anchorkit.training.loop import Log, Pause, Reporter
from anchorkit.training.setup import Request, Setup

_MAX_WORKERS = 8


def train(
    data: Dataset | StrPath,
    recipe: Recipe | StrPath | None = None,
    *,
    out: StrPath,
    weights: ModelSource | None = None,
    config: StrPath | None = None,
    names: Names = None,
    image_size: Size | int | None = None,
    resume: bool = False,
    accept_changes: bool = False,
    device: str | torch.device | None = None,
    workers: int | None = None,
    log: Log | None = None,
    progress: Progress | None = None,
    **settings: Any,
) -> list[dict[str, float]]:
    """Train a detector into the folder `out`, and return a row of metrics for each epoch.

    Args:
        data: a dataset, or the path of one.
        recipe: its class count is replaced by the dataset's. By default that of `weights`, or "retinanet".
        out: the run folder. It must be new or empty, unless its run is resumed.
        weights: fine-tune a run, darknet's weights or a YOLOv5 checkpoint.
        config: darknet's cfg, as for `load_model`.
        names: the class names of `weights`, as for `load_model`.
        image_size: the input's size. By default the recipe's.
        resume: continue the run in `out`. Whatever else is given must be as it was, except that a finished
            run takes more `epochs`.
        accept_changes: resume although images or labels have changed.
        device: by default a GPU, if there is one.
        workers: processes that load images. By default none on the CPU, and up to 8 beside a GPU.
        log: is given a line for each epoch, and the notes at the start. A notebook prints them.
        progress: is given a stage's name, the work done and the total. A notebook shows a bar.
        settings: the command's other options, such as `epochs`, `backbone` and `fit_anchors` (see
            `Settings`); and the keywords of `read_dataset`.
    """
    return train_until(
        Pause(),
        data,
        recipe,
        out=out,
        weights=weights,
        config=config,
        names=names,
        image_size=image_size,
        resume=resume,
        accept_changes=accept_changes,
        device=device,
        workers=workers,
        log=log,
        progress=progress,
        **settings,
    )


def train_until(
    pause: Pause,
    data: Dataset | StrPath,
    recipe: Recipe | StrPath | None,
    *,
    out: StrPath,
    weights: ModelSource | None = None,
    config: StrPath | None = None,
    names: Names = None,
    image_size: Size | int | None = None,
    resume: bool = False,
    accept_changes: bool = False,
    device: str | torch.device | None = None,
    workers: int | None = None,
    log: Log | None = None,
    progress: Progress | None = None,
    on_step: Callable[[int, int], None] | None = None,
    **settings: Any,
) -> list[dict[str, float]]:
    """Do as `train` does, but stop at the pause and leave a checkpoint.

    After each step, `on_step` is given the steps done in the whole run and the steps per epoch.
    """
    require_extra()
    reading = _take_reading_options(settings, data)
    check_tile_options(settings.get("tile"), settings.get("overlap"))
    checked_settings(settings)
    if workers is not None and workers < 0:
        raise AnchorkitError(f"{option('workers')} is {workers}. Give 0 or more.")
    if weights is None and not (config is None and names is None):
        raise AnchorkitError(
            f"{option('config')} and {option('names')} describe a model to fine-tune. Give it as "
            f"{option('weights')}, or leave them out."
        )
    folder = RunFolder(out)
    given = data, recipe, weights, config, names, *files_read()
    inputs = [path for path in given if isinstance(path, str | os.PathLike) and Path(path).exists()]
    folder.check_can_train(resume=resume, inputs=inputs)
    if folder.stage == "none":
        check_output(folder.manifest_file)
    dataset = data if isinstance(data, Dataset) else read_dataset(data, **reading)
    request = Request(
        recipe=recipe,
        image_size=image_size,
        weights=weights,
        config=config,
        names=names,
        resume=resume,
        accept_changes=accept_changes,
        settings=settings,
    )

    with (
        process_group(device) as group,
        folder.locked() if group.is_main else nullcontext(),
        torch.random.fork_rng([group.device] if group.device.type == "cuda" else []),
    ):
        reporter = Reporter()
        if group.is_main:
            # Another training may have finished in the folder while the data was being read.
            folder.check_can_train(resume=resume, inputs=inputs)
            reporter = _reporter(log, progress, on_step)
        if resume and folder.stage == "none":
            reporter.log(f"There is no run in {folder.path} to resume, so this one starts afresh.")
        if workers is None:
            workers = 0 if group.device.type == "cpu" else min(group.cores, _MAX_WORKERS)
        setup = Setup(dataset, request, folder, group, reporter)
        try:
            with enough_memory(f"{option('batch_size')} or {option('image_size')}"):
                loop = setup.prepare()
                if not (loop.finished or pause.is_due(len(loop.state.history))):
                    loop.run(workers, pause)
        except AnchorkitError:
            if setup.created_run:  # Then a corrected command can use the same folder.
                folder.discard_if_begun()
            raise
        return loop.state.history


def _take_reading_options(settings: dict[str, Any], data: Dataset | StrPath) -> dict[str, Any]:
    """Remove the keywords of `read_dataset` from `settings`, and return them."""
    names = list(inspect.signature(read_dataset).parameters)[1:]
    options = {name: settings.pop(name) for name in names if name in settings}
    if options and isinstance(data, Dataset):
        raise AnchorkitError(f"{next(iter(options))} is for reading a path. Give it to read_dataset.")
    return options


def _reporter(
    log: Log | None, progress: Progress | None, on_step: Callable[[int, int], None] | None
) -> Reporter:
    silent = Reporter()
    return Reporter(
        log or (print if notebook.in_notebook() else silent.log),
        progress or notebook_progress() or silent.progress,
        on_step or silent.on_step,
    )
