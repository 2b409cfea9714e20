"""Many runs on the same images, in one folder, on every device at once."""

import csv
import dataclasses
import multiprocessing
import re
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from anchorkit.analysis.fitting.comparison import Arm
from anchorkit.data import Dataset
from anchorkit.data.splits import divided_images
from anchorkit.devices import choose_device
from anchorkit.errors import AnchorkitError
from anchorkit.extras import require_extra
from anchorkit.files import StrPath, check_output
from anchorkit.models.flops import multiply_adds
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.runs.folder import RunFolder
from anchorkit.text import counted
from anchorkit.training.loop import Pause
from anchorkit.training.setup import POOR_ANCHORS, checked_settings
from anchorkit.training.train import train_until

Log = Callable[[str], None]
_NOT_SETTINGS = "weights", "workers"  # `train` takes these too.
_LONGEST_NAME = 60


class Job(NamedTuple):
    """Train an arm with a seed, up to an epoch of the common schedule."""

    arm: str
    seed: int
    epoch: int


class Runs:
    """Trains named recipes with the same images and settings. What is already in the folder is not repeated.

    Args:
        most_images: of training and of validation. More are sampled down to these.
    """

    def __init__(
        self,
        dataset: Dataset,
        folder: StrPath,
        devices: Sequence[str] | str | None,
        settings: dict[str, Any],
        log: Log | None,
        progress: Progress | None,
        most_images: tuple[int, int] | None = None,
    ) -> None:
        require_extra()
        if "seed" in settings:
            raise AnchorkitError("The runs take the seeds 0, 1 and so on. Give their count, as --seeds.")
        self.folder, self.log, self.progress = Path(folder), log or (lambda _: None), progress
        self.settings = checked_settings({k: v for k, v in settings.items() if k not in _NOT_SETTINGS}, None)
        if self.settings.patience:
            raise AnchorkitError("Runs compare only if all train equally long. Leave --patience out.")
        self._given = {"validate_every": self.settings.epochs, **settings}
        if self.folder.is_file() or RunFolder(folder).stage != "none":
            raise AnchorkitError(f"{folder}: is a file or a run. Give a folder that can hold several runs.")
        check_output(self.folder / "compare.json")
        every_gpu = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        names = [devices] if isinstance(devices, str) else devices or every_gpu or ["cpu"]
        self.devices = [str(choose_device(name)) for name in names]
        self.dataset, self.description = _divided(dataset, most_images)
        self.recipes: dict[str, Recipe] = {}

    def add(self, name: str, recipe: Recipe) -> None:
        """Add an arm. A name whose folder is taken gets a number."""
        taken, unique, number = set(map(_slug, self.recipes)), name, 1
        while _slug(unique) in taken:
            unique = f"{name} ({(number := number + 1)})"
        self.recipes[unique] = recipe.replace(num_classes=len(self.dataset.class_names))

    def train(self, jobs: Sequence[Job], deadline: float = np.inf) -> bool:
        """Do the jobs, pausing at `deadline` (of `time.time`). Tell whether all are done."""
        for job in filter(self._row, jobs):
            self._work(job)(self.devices[0], -np.inf)  # Refuses runs that were begun otherwise.
        waiting = [job for job in jobs if not self._row(job)]
        if len(self.devices) > 1 and len(waiting) > 1:
            self._in_parallel(waiting, deadline)
        else:
            for job in waiting:
                if time.time() < deadline:
                    self._work(job, self.progress)(self.devices[0], deadline)
                    self._announce(job)
        return all(map(self._row, jobs))

    def arm(self, name: str, seeds: int, epoch: int) -> Arm:
        """Return an arm's results, which must be there."""
        jobs = [Job(name, seed, epoch) for seed in range(seeds)]
        ap, ap50, seconds = (tuple(self._row(job)[key] for job in jobs) for key in ("AP", "AP50", "seconds"))
        recipe, first = self.recipes[name], next(iter(self.recipes.values()))
        compute = multiply_adds(recipe) / multiply_adds(first)
        return Arm(name, recipe, compute, epoch, ap, ap50, seconds, tuple(map(self._path, jobs)))

    def _in_parallel(self, waiting: list[Job], deadline: float) -> None:
        threads = max(torch.get_num_threads() // len(self.devices), 1)
        context, idle = multiprocessing.get_context("spawn"), list(self.devices)
        busy: dict[Future[None], tuple[Job, str]] = {}
        total = len(waiting)
        with ProcessPoolExecutor(len(idle), context, torch.set_num_threads, (threads,)) as pool:
            while busy or (waiting and time.time() < deadline):
                if idle and waiting and time.time() < deadline:
                    job, device = waiting.pop(0), idle.pop(0)
                    busy[pool.submit(self._work(job), device, deadline)] = job, device
                    continue
                if self.progress:
                    self.progress("Training", total - len(waiting) - len(busy), total)
                for done in wait(busy, return_when=FIRST_COMPLETED).done:
                    job, device = busy.pop(done)
                    done.result()
                    idle.append(device)
                    self._announce(job)

    def _work(self, job: Job, progress: Progress | None = None) -> "_Work":
        return _Work(self.dataset, self.recipes[job.arm], self._path(job), self._given, job, progress)

    def _announce(self, job: Job) -> None:
        if row := self._row(job):
            self.log(
                f"{job.arm}, seed {job.seed}: AP {100 * row['AP']:.1f} after {counted(job.epoch, 'epoch')}."
            )

    def _path(self, job: Job) -> Path:
        return self.folder / f"{_slug(job.arm)}-seed{job.seed}"

    def _row(self, job: Job) -> dict[str, float]:
        """Return the metrics of the job's epoch, or nothing if it has not been validated."""
        file = RunFolder(self._path(job)).metrics_file
        rows = csv.DictReader(file.read_text().splitlines()) if file.exists() else ()
        found = (row for row in rows if row.get("epoch") == str(job.epoch) and row.get("AP"))
        return {name: float(value) for name, value in next(found, {}).items()}


@dataclasses.dataclass(frozen=True)
class _Work:
    """One job, as another process can do it."""

    dataset: Dataset
    recipe: Recipe
    folder: Path
    settings: dict[str, Any]
    job: Job
    progress: Progress | None

    def __call__(self, device: str, deadline: float) -> None:
        def advance(stage: str, done: int, total: int) -> None:
            if self.progress and stage.startswith("Epoch"):
                steps = (int(stage.split()[1]) - 1) * total + done
                self.progress(f"Training {self.job.arm}, seed {self.job.seed}", steps, self.job.epoch * total)

        options: dict[str, Any] = {
            "out": self.folder,
            "resume": True,
            "device": device,
            "seed": self.job.seed,
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", POOR_ANCHORS)  # Its AP will say how badly.
            try:
                pause = Pause(self.job.epoch, deadline)
                train_until(pause, self.dataset, self.recipe, progress=advance, **options, **self.settings)
            except AnchorkitError as error:
                raise AnchorkitError(f"{self.folder}: {error}") from None


def _divided(dataset: Dataset, most_images: tuple[int, int] | None) -> tuple[Dataset, str]:
    """Return the images with train and val fixed, since each seed would otherwise hold out its own."""
    training, validation, description = divided_images(dataset, seed=0)
    if not np.diff(dataset.offsets)[validation].any():
        raise AnchorkitError("The validation images hold no box, so AP cannot compare the runs. Label some.")
    if not any(dataset.image_paths[index] for index in training.tolist()):
        raise AnchorkitError("Training needs the images, and none was found. Give their folder as --images.")
    parts = [training, validation]
    if most_images and any(len(part) > most for part, most in zip(parts, most_images, strict=True)):
        random = np.random.default_rng(0)
        parts = [
            np.sort(random.permutation(part)[:most]) for part, most in zip(parts, most_images, strict=True)
        ]
        description += f" Of those, a sample of {len(parts[0]):,} and {len(parts[1]):,} is used."
    listings = (("train",),) * len(parts[0]) + (("val",),) * len(parts[1])
    return dataclasses.replace(dataset.subset(np.concatenate(parts)), image_listings=listings), description


def _slug(name: str) -> str:
    return "-".join(re.findall(r"[^\W_]+(?:\.[0-9]+)?", name.lower()))[-_LONGEST_NAME:].strip("-") or "recipe"
