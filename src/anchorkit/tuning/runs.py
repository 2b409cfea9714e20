"""The runs of a comparison: several arms and seeds, on the same images, in one folder."""

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import filelock
import numpy as np
import torch

from anchorkit.analysis.fitting.comparison import Arm, Comparison
from anchorkit.data import Dataset
from anchorkit.devices import choose_device
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.interop.configs.pickled import checkpoint_in
from anchorkit.notebook import in_notebook
from anchorkit.progress import Progress
from anchorkit.recipes.file import recipe_to_yaml
from anchorkit.recipes.recipe import Recipe
from anchorkit.runs.fingerprint import dataset_digest, digest
from anchorkit.runs.folder import RunFolder
from anchorkit.text import ap_points, counted, option
from anchorkit.tiling.plan import Tiling
from anchorkit.tuning.compute import cost_of_image
from anchorkit.tuning.images import check_images, sampled, with_fixed_split
from anchorkit.tuning.record import RunEntry, RunsRecord
from anchorkit.tuning.time_left import TimeLeft
from anchorkit.tuning.trainer import Score, Task, Trainer
from anchorkit.tuning.workers import Outcome, carry_out

Log = Callable[[str], None]

MAX_SEEDS = 100
_LONGEST_NAME = 60
_SECONDS_BETWEEN_LINES = 120
_PROGRESS_STEPS = 1000  # in an epoch
_SEED_NOISE = (
    "Noise is the 95% confidence interval over seeds. Other images could rank close arms differently."
)


class Job(NamedTuple):
    """An order to train an arm with a seed, up to an epoch of the common schedule."""

    arm: str
    seed: int
    epoch: int


class _Entrant(NamedTuple):
    recipe: Recipe
    trainer: Trainer
    multiply_adds: float
    inputs: dict[str, str]
    tiling: Tiling | None


def check_seeds(seeds: int) -> None:
    """Refuse a number of seeds that is out of range."""
    if not (isinstance(seeds, int | np.integer) and 1 <= seeds <= MAX_SEEDS):
        raise AnchorkitError(f"{option('seeds')} is a count, from 1 to {MAX_SEEDS}, not {seeds!r}.")


class Runs:
    """Trains named recipes on the same images. Work that is already in the folder is not repeated.

    Args:
        trainers: every trainer that an arm will use.
        most_images: the most training and validation images to use. Larger splits are sampled.

    Attributes:
        whole_dataset: the images, each listed in either train or val.
        dataset: those that the runs use.
        starting_scores: once opened, the score before training of each model that is fine-tuned, by network.
    """

    def __init__(
        self,
        dataset: Dataset,
        folder: StrPath,
        trainers: Sequence[Trainer],
        devices: Sequence[str] | str | None,
        log: Log | None,
        progress: Progress | None,
        most_images: tuple[int, int] | None = None,
    ) -> None:
        self.folder = Path(folder)
        if self.folder.is_file() or RunFolder(folder).stage != "none" or checkpoint_in(self.folder):
            raise AnchorkitError(f"{folder}: is a file or a run. Give a folder that can hold several runs.")
        self._record = RunsRecord(self.folder)
        self.log = log or (print if in_notebook() else lambda _: None)
        self._progress = progress
        every_gpu = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        names = [devices] if isinstance(devices, str) else devices or every_gpu or ["cpu"]
        self.devices = [str(choose_device(name)) for name in names]

        self.whole_dataset, split_description = with_fixed_split(dataset, trainers)
        self.dataset = sampled(self.whole_dataset, most_images)
        if len(self.dataset) < len(self.whole_dataset):
            counts = [len(self.dataset.split(name)) for name in ("train", "val")]
            split_description += f" Of those, a sample of {counts[0]:,} and {counts[1]:,} is used."
        check_images(self.dataset)
        self.starting_scores: dict[str, Score | None] = {}
        self._notes = [*dict.fromkeys(trainer.description for trainer in trainers), split_description]
        self._data_digests: dict[bool, str] = {}  # by whether angles count
        self._entrants: dict[str, _Entrant] = {}
        self._time_left = TimeLeft()
        self._last_line = -math.inf

    @property
    def names(self) -> list[str]:
        """The arms' names, in the order in which they were added."""
        return list(self._entrants)

    def add(self, name: str, recipe: Recipe, trainer: Trainer, tiling: Tiling | None = None) -> None:
        """Add an arm. If another arm's folder would have the same name, this one's name gets a number."""
        taken = set(map(_slug, self._entrants))
        unique = name
        number = 1
        while _slug(unique) in taken:
            number += 1
            unique = f"{name} ({number})"
        recipe = recipe.replace(num_classes=len(self.dataset.class_names))
        recipe_text = recipe_to_yaml(recipe.replace(name="custom", fitted_size=None), name_own_parts=True)
        inputs = {
            "trainer": trainer.name,
            "data": self._data_digest(recipe.oriented),
            "recipe": digest(recipe_text.encode()),
        }
        if tiling:
            inputs["tiles"] = str(tiling)
        cost = self.multiply_adds(recipe, trainer, tiling)
        self._entrants[unique] = _Entrant(recipe, trainer, cost, inputs | trainer.inputs(), tiling)

    def multiply_adds(self, recipe: Recipe, trainer: Trainer, tiling: Tiling | None = None) -> float:
        """Return the mean cost of a validation image to the trainer's network, with this recipe."""
        return cost_of_image(trainer.network, recipe, self.dataset.split("val").image_sizes, tiling)

    @contextmanager
    def opened(self, seeds: int) -> Iterator[None]:
        """Lock the folder, and refuse it if it holds runs of these arms that were trained otherwise."""
        with _locked(self.folder):
            self._record = RunsRecord(self.folder)  # Another process may have changed it before the lock.
            for name in self._entrants:
                for seed in range(seeds):
                    self._claim(Job(name, seed, self._entrants[name].trainer.epochs))
            self._record.save()
            for note in self._notes:
                self.log(note)
            self._score_starting_models()
            yield

    def expect(self, jobs: Sequence[Job]) -> None:
        """Say which jobs may still be given, so that the time left can be estimated."""
        self._time_left.plan(
            {
                (job.arm, job.seed): (job.epoch, self._cost_of_epoch(self._entrants[job.arm]))
                for job in jobs
                if not self._is_done(job)
            }
        )

    def train(self, jobs: Sequence[Job], deadline: float = math.inf) -> bool:
        """Do the jobs, pausing when `time.time()` reaches the deadline. Return whether all are done."""
        waiting = [job for job in jobs if not self._is_done(job)]
        work = [(self._entrants[job.arm].trainer, self._task(job, deadline)) for job in waiting]
        for index, outcome in carry_out(work, self.devices, lambda at, done: self._show(waiting[at], done)):
            self._note_outcome(waiting[index], outcome)
        return all(map(self._is_done, jobs))

    def arm(self, name: str, seeds: int, epoch: int) -> Arm:
        """Return an arm's results at an epoch. The jobs of its seeds must be done."""
        entrant = self._entrants[name]
        jobs = [Job(name, seed, epoch) for seed in range(seeds)]
        scored = {job: score for job in jobs if (score := self._entry(job).scores.get(epoch))}
        return Arm(
            name=name,
            recipe=entrant.recipe,
            compute=entrant.multiply_adds / next(iter(self._entrants.values())).multiply_adds,
            epochs=epoch,
            ap=tuple(score.ap for score in scored.values()),
            ap50=tuple(score.ap50 for score in scored.values()),
            seconds=tuple(score.seconds for score in scored.values()),
            runs=tuple(map(self._path, scored)),
            trainer=entrant.trainer.name,
            network=entrant.trainer.network.description,
            diverged=tuple(job.seed for job in jobs if job not in scored),
            tiling=entrant.tiling,
        )

    def conclude(self, arms: Sequence[Arm]) -> Comparison:
        """Return the comparison of these results, and write it to compare.json."""
        if all(arm.diverged for arm in arms):
            raise AnchorkitError(
                f"Training diverged in every arm. Lower {option('learning_rate')} or give "
                f"{option('precision', 'float32')}, and use a new folder in place of {self.folder}."
            )
        notes = list(self._notes)
        if any(len(arm.ap) > 1 for arm in arms):
            notes.append(_SEED_NOISE)
        comparison = Comparison(tuple(arms), tuple(notes))
        self._record.save_results(comparison.to_dict())
        return comparison

    def _data_digest(self, oriented: bool) -> str:
        if oriented not in self._data_digests:
            splits = (self.dataset.split(name) for name in ("train", "val"))
            digests = (dataset_digest(split, oriented=oriented).encode() for split in splits)
            self._data_digests[oriented] = digest(*digests)
        return self._data_digests[oriented]

    def _cost_of_epoch(self, entrant: _Entrant) -> float:
        """Return the relative cost of an epoch. A run that only ranks its recipe takes one tile per image."""
        if entrant.tiling is None or entrant.trainer.delivers_weights:
            return entrant.multiply_adds
        return entrant.multiply_adds / float(entrant.tiling.passes(self.dataset.image_sizes).mean())

    def _claim(self, job: Job) -> None:
        """Give a run its entry in the record, or refuse what its folder holds."""
        path = self._path(job)
        entrant = self._entrants[job.arm]
        entry = self._record.entries.get(path.name)
        if entry is None:
            is_used = path.is_file() or any(path.glob("[!.]*"))
            if is_used and not entrant.trainer.can_adopt(self._task(job, math.inf)):
                raise AnchorkitError(
                    f"{path}: is not known to be a run with the same weights, data, recipe and settings. "
                    "Use a new folder for the runs."
                )
        else:
            differences = entry.differences(entrant.inputs)
            is_another_trainers = entry.inputs.get("trainer") != entrant.trainer.name and path.exists()
            has_weights = is_another_trainers or entrant.trainer.has_weights(path)
            if differences and has_weights:
                raise AnchorkitError(
                    f"{path}: was trained with {'; '.join(differences)}. To continue, give what it was "
                    "started with. Otherwise use a new folder for the runs."
                )
            if not differences and (has_weights or entry.diverged):
                return
        self._record.entries[path.name] = RunEntry(entrant.inputs)

    def _score_starting_models(self) -> None:
        for _, trainer, *_ in self._entrants.values():
            network = trainer.network.description
            if network not in self.starting_scores:
                score = self.starting_scores[network] = trainer.starting_score(self.dataset, self.devices[0])
                if score is not None:
                    self._notes.append(f"Before fine-tuning, {network} has {_in_words(score)}.")
                    self.log(self._notes[-1])

    def _show(self, job: Job, epochs_done: float) -> None:
        self._time_left.advance((job.arm, job.seed), epochs_done)
        if self._progress and len(self.devices) == 1:
            done = round(_PROGRESS_STEPS * epochs_done)
            total = _PROGRESS_STEPS * job.epoch
            self._progress(f"Training {job.arm}, seed {job.seed}", done, total)
        is_due = time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if is_due and 1 <= epochs_done < job.epoch and self._time_left.seconds:
            self._say(f"{job.arm}, seed {job.seed}: {int(epochs_done)} of {job.epoch} epochs done.")

    def _note_outcome(self, job: Job, outcome: Outcome) -> None:
        if outcome is None:
            return
        entry = self._entry(job)
        if isinstance(outcome, Score):
            entry.scores[job.epoch] = outcome
            result = f"{_in_words(outcome)} after {counted(job.epoch, 'epoch')}."
        else:
            entry.diverged = True
            self._time_left.drop((job.arm, job.seed))
            result = "training diverged, so this arm cannot win."
        self._record.save()
        self._say(f"{job.arm}, seed {job.seed}: {result}")

    def _say(self, line: str) -> None:
        self._last_line = time.monotonic()
        self.log(f"{line} {self._time_left}".rstrip())

    def _is_done(self, job: Job) -> bool:
        entry = self._entry(job)
        return entry.diverged or job.epoch in entry.scores

    def _entry(self, job: Job) -> RunEntry:
        return self._record.entries[self._path(job).name]

    def _task(self, job: Job, deadline: float) -> Task:
        entrant = self._entrants[job.arm]
        place = self._path(job)
        return Task(
            entrant.recipe,
            self.dataset,
            place,
            job.seed,
            job.epoch,
            self.devices[0],
            deadline,
            entrant.tiling,
        )

    def _path(self, job: Job) -> Path:
        return self.folder / f"{_slug(job.arm)}-seed{job.seed}"


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other comparisons out. The system frees the lock when its process ends, however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ".anchorkit-lock"
    try:
        lock = filelock.FileLock(path).acquire(blocking=False)
    except filelock.Timeout:
        raise AnchorkitError(
            f"{folder}: another comparison is running in it. Wait for it, or use another folder."
        ) from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def _in_words(score: Score) -> str:
    return f"mAP50-95 {ap_points(score.ap)} and mAP50 {ap_points(score.ap50)}"


def _slug(name: str) -> str:
    words = re.findall(r"[^\W_]+(?:\.[0-9]+)?", name.lower())
    return "-".join(words)[-_LONGEST_NAME:].strip("-") or "recipe"
