"""The interface between a comparison and the trainer of each arm: anchorkit's own, or Ultralytics'."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from anchorkit.analysis.fitting.comparison import TrainerName
from anchorkit.data import Dataset
from anchorkit.data.splits import Mask
from anchorkit.recipes.recipe import Recipe
from anchorkit.tiling.plan import Tiling
from anchorkit.tuning.compute import Network


class Score(msgspec.Struct, frozen=True):
    """A model's validation mAP50-95 and mAP50, from 0 to 1, and how long it trained."""

    ap: float
    ap50: float
    seconds: float = 0.0


class Scoring(NamedTuple):
    """How a trainer's runs are scored. AP can be compared only between arms that agree on this."""

    max_detections: int | None
    merges_classes: bool = False
    ignored_classes: frozenset[str] = frozenset()


class Task(NamedTuple):
    """One stretch of one run. It can be sent to another process.

    Attributes:
        dataset: the images, each listed in either train or val.
        folder: the run's folder. Its parent holds all the runs of the comparison.
        epoch: the epoch to stop after and to score.
        deadline: the `time.time()` at which to pause instead.
        tiling: the tiles to train and score on, or None for whole images.
    """

    recipe: Recipe
    dataset: Dataset
    folder: Path
    seed: int
    epoch: int
    device: str
    deadline: float
    tiling: Tiling | None = None


class Trainer(Protocol):
    """Trains one network with fixed settings, on any recipe that the network can have."""

    @property
    def name(self) -> TrainerName:
        """Whose trainer it is."""

    @property
    def network(self) -> Network:
        """The network that it trains."""

    @property
    def epochs(self) -> int:
        """The length of a whole run."""

    @property
    def description(self) -> str:
        """A sentence that says what is trained, from which weights, and by which trainer."""

    @property
    def delivers_weights(self) -> bool:
        """Whether the trained weights are what the user wants. Otherwise a run only ranks its recipe."""

    @property
    def starting_size(self) -> int | None:
        """The side of the square input that a delivered model was trained on, if it is known."""

    @property
    def scoring(self) -> Scoring:
        """How its runs are scored."""

    def inputs(self) -> dict[str, str]:
        """Return everything that decides a result, other than the data, the recipe and the seed.

        Runs can be continued and compared only while this stays the same.
        """

    def trained_on(self, dataset: Dataset) -> Mask | None:
        """Return which images the starting weights are known to have been trained on."""

    def starting_score(
        self, dataset: Dataset, device: str, image_size: int | None = None, tiling: Tiling | None = None
    ) -> Score | None:
        """Return the score of a delivered model before any training, if it can be compared with the runs'.

        By default the model runs at its own input size, on whole images.
        """

    def starting_checkpoint(self, run: Path, image_size: int | None) -> Path | None:
        """Save a delivered model as it was before any training, beside a finished run. Return its file."""

    def has_weights(self, folder: Path) -> bool:
        """Return whether a run's folder holds any training that could be continued or scored."""

    def can_adopt(self, task: Task) -> bool:
        """Return whether a run with no entry in the record was provably started as this task would be."""

    def train(self, task: Task, report: Callable[[float], None]) -> Score | None:
        """Start or continue a run, and return its score, or None if the deadline came first.

        It calls `report` with the number of epochs done, and raises `Diverged` if the loss stops being
        finite. After an interruption at any moment, the same task can be given again.
        """
