"""anchorkit's own trainer, as the trainer of an arm."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anchorkit.analysis.evaluation.matching import detection_cap
from anchorkit.analysis.fitting.comparison import TrainerName
from anchorkit.data import Dataset
from anchorkit.data.splits import Mask
from anchorkit.errors import AnchorkitError
from anchorkit.extras import require_extra
from anchorkit.inference.load import open_model
from anchorkit.inference.model import Run
from anchorkit.models.architectures import default_architecture
from anchorkit.runs.fingerprint import digest, weights_digest
from anchorkit.runs.folder import RunFolder
from anchorkit.settings import checked_settings
from anchorkit.text import option
from anchorkit.tiling.plan import Tiling
from anchorkit.training.loop import Pause
from anchorkit.training.setup import POOR_ANCHORS
from anchorkit.training.train import train_until
from anchorkit.tuning.compute import DetectorNetwork
from anchorkit.tuning.trainer import Score, Scoring, Task

_NOT_SETTINGS = ("weights", "workers")  # `train` takes these too.


class OwnTrainer:
    """Trains anchorkit's `Detector`.

    Args:
        given: keywords of `train`: fields of `Settings`, `weights` and `workers`.
    """

    name: TrainerName = "anchorkit"
    delivers_weights = False
    starting_size = None

    def __init__(self, given: dict[str, Any]) -> None:
        require_extra()
        settings = checked_settings({key: value for key, value in given.items() if key not in _NOT_SETTINGS})
        if settings.patience:
            raise AnchorkitError(
                f"Runs can be compared only if all train equally long. Leave {option('patience')} out."
            )
        self._given = {"validate_every": settings.epochs, **given}
        self.settings = dataclasses.replace(settings, validate_every=self._given["validate_every"])
        self.epochs = settings.epochs
        self.scoring = Scoring(settings.max_detections)

        start = self._open_weights()
        self._weights_digest = _digest_of(start)
        if start is not None:
            settings = dataclasses.replace(
                settings, backbone=start.settings.backbone, width=start.settings.width
            )
            self.description = f"Fine-tuning {given['weights']} in anchorkit's trainer."
        self.network = DetectorNetwork(settings)
        if start is None:
            backbone = "a pretrained" if settings.pretrained else "an untrained"
            self.description = (
                f"Training a new detector on {backbone} {settings.backbone} backbone, in anchorkit's "
                "trainer. A recipe gives it only geometry and losses, and no weights."
            )

    def inputs(self) -> dict[str, str]:
        settings = {name: repr(value) for name, value in dataclasses.asdict(self.settings).items()}
        return settings | {"weights": self._weights_digest}

    def trained_on(self, dataset: Dataset) -> Mask | None:
        start = self._open_weights()
        return None if start is None else start.trained_on(dataset)

    def starting_score(
        self, dataset: Dataset, device: str, image_size: int | None = None, tiling: Tiling | None = None
    ) -> None:
        return None

    def starting_checkpoint(self, run: Path, image_size: int | None) -> None:
        return None

    def has_weights(self, folder: Path) -> bool:
        return RunFolder(folder).stage in ("checkpointed", "finished")

    def can_adopt(self, task: Task) -> bool:
        folder = RunFolder(task.folder)
        try:
            stored = folder.read_manifest().settings
            if stored.weights or self._weights_digest or task.tiling:  # These were not recorded.
                return False
            cap = detection_cap(task.dataset.split("val"))
            expected = dataclasses.replace(
                self.settings,
                seed=task.seed,
                architecture=self.settings.architecture or default_architecture(task.recipe),
                max_detections=self.settings.max_detections or cap,
            )
            if expected != dataclasses.replace(stored, max_detections=stored.max_detections or cap):
                return False
            self.train(task._replace(deadline=-math.inf), lambda _: None)  # It checks the data and recipe.
        except AnchorkitError:
            return False
        return True

    def train(self, task: Task, report: Callable[[float], None]) -> Score | None:
        if not self.has_weights(task.folder) and _digest_of(self._open_weights()) != self._weights_digest:
            raise AnchorkitError(
                f"{self._given['weights']} has changed since the first run. Use a copy of it."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", POOR_ANCHORS)  # The arm's AP will show how poor they are.
            warnings.filterwarnings("ignore", ".* no angles")  # This was said before the first run.
            history = train_until(
                Pause(task.epoch, task.deadline),
                task.dataset,
                task.recipe,
                out=task.folder,
                resume=self.has_weights(task.folder),
                device=task.device,
                seed=task.seed,
                log=lambda _: None,
                progress=lambda *_: None,
                on_step=lambda steps, steps_per_epoch: report(steps / steps_per_epoch),
                **self._given | _tile_settings(task),
            )
        if len(history) < task.epoch:
            return None
        row = history[task.epoch - 1]
        if "AP" not in row:
            raise AnchorkitError(
                f"The run has no validation AP for epoch {task.epoch}. Check that the validation images can "
                "be read, and use a new folder for the runs."
            )
        return Score(row["AP"], row["AP50"], row["seconds"])

    def _open_weights(self) -> Run | None:
        weights = self._given.get("weights")
        if weights is None:
            return None
        model = open_model(weights, None, None, "cpu", partial=True)
        if not isinstance(model, Run):
            raise AnchorkitError(
                f"{option('weights')} takes a run, darknet's weights or a YOLOv5 checkpoint."
            )
        return model


def _tile_settings(task: Task) -> dict[str, Any]:
    """Return the settings for a task's tiles. They give it as many steps as a run on whole images has."""
    if task.tiling is None:
        return {}
    images = len(task.dataset.split("train"))
    return {"tile": task.tiling.size, "overlap": task.tiling.overlap, "tiles_per_epoch": images}


def _digest_of(start: Run | None) -> str:
    if start is None:
        return ""
    return digest(weights_digest(start.detector.state_dict()).encode(), repr(start.class_names).encode())
