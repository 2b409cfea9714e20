"""`train`: from a dataset and a recipe to a run folder."""

import inspect
from contextlib import nullcontext
from typing import Any

import torch

from anchorkit import notebook
from anchorkit.data import Dataset, read_dataset
from anchorkit.devices import enough_memory, join_team
from anchorkit.errors import AnchorkitError
from anchorkit.extras import require_extra
from anchorkit.files import StrPath, check_output
from anchorkit.geometry.grid import Size
from anchorkit.inference.load import ModelSource, Names
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.runs.folder import RunFolder
from anchorkit.training.loop import Pause
from anchorkit.training.setup import Log, Preparation, checked_settings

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
    """Train a detector into the folder `out`, and return its metrics, a row for each epoch.

    Args:
        recipe: its class count is replaced by the dataset's. By default that of `weights`, or "retinanet".
        weights: start from a run, darknet's weights or a YOLOv5 checkpoint. `config` and `names` are as for
            `load_model`.
        resume: continue the run in `out`. Whatever else is given must be as it was, except that a finished
            run takes more `epochs`.
        accept_changes: resume although images or boxes have changed.
        device: by default a GPU, if there is one.
        workers: processes that load images. By default none on the CPU, and up to 8 beside a GPU.
        log: is given a line for each epoch, and the notes at the start. A notebook prints them.
        progress: is given a stage's name, the work done and the work in all. A notebook shows a bar.
        settings: fields of `Settings`, such as `epochs`, `backbone` and `fit_anchors`; and the keywords of
            `read_dataset`.
    """
    named: dict[str, Any] = {
        "out": out,
        "weights": weights,
        "config": config,
        "names": names,
        "image_size": image_size,
    }
    named |= {"resume": resume, "accept_changes": accept_changes, "device": device, "workers": workers}
    return train_until(Pause(), data, recipe, log=log, progress=progress, **named, **settings)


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
    **settings: Any,
) -> list[dict[str, float]]:
    """`train`, which stops at the pause and leaves a checkpoint."""
    require_extra()
    folder, reading = RunFolder(out), _reading_options(settings, data)
    checked_settings(settings, None)  # checks them
    if workers is not None and workers < 0:
        raise AnchorkitError(f"--workers is {workers}. Give 0 or more.")
    if not resume or folder.stage == "none":
        folder.refuse_if_used()
        check_output(folder.manifest_file)
    dataset = data if isinstance(data, Dataset) else read_dataset(data, **reading)
    log, progress = log or (print if notebook.in_notebook() else None), progress or notebook.progress_bar()

    with (
        join_team(device) as team,
        folder.locked() if team.leads else nullcontext(),
        torch.random.fork_rng([team.device] if team.device.type == "cuda" else []),
    ):
        if team.leads and not resume:
            folder.refuse_if_used()  # Another training may have finished while the data was read.
            folder.abandon_if_empty()
        team.gather("")
        session = Preparation(
            dataset,
            folder,
            team,
            log if log and team.leads else _silent,
            progress if progress and team.leads else _silent,
        )
        if resume and folder.stage == "none":
            session.log(f"There is no run in {folder.path} to resume, so this one starts afresh.")
        try:
            with enough_memory("--batch-size or --image-size"):
                loop = session.prepare(recipe, image_size, (weights, config, names), settings, accept_changes)
                if workers is None:
                    workers = 0 if team.device.type == "cpu" else min(team.cores, _MAX_WORKERS)
                if not (loop.finished or pause.is_due(len(loop.state.history))):
                    loop.run(workers, pause)
        except AnchorkitError:
            if team.leads and session.has_begun:
                folder.abandon_if_empty()
            raise
        return loop.state.history


def _reading_options(settings: dict[str, Any], data: Dataset | StrPath) -> dict[str, Any]:
    """Take the keywords of `read_dataset` out of `settings`."""
    names = list(inspect.signature(read_dataset).parameters)[1:]
    options = {name: settings.pop(name) for name in names if name in settings}
    if options and isinstance(data, Dataset):
        raise AnchorkitError(f"{next(iter(options))} is for reading a path. Give it to read_dataset.")
    return options


def _silent(*_: object) -> None:
    pass
