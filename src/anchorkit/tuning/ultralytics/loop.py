"""One run in Ultralytics' trainer, patched, quiet and offline. Importing this module imports Ultralytics.

A run's folder tells how far it has come. `weights/last.pt` appears after each epoch but the last, and
`weights/best.pt` once the run has finished. Each is written whole or not at all.
"""

import contextlib
import csv
import logging
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from ultralytics.data import utils as data_utils
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.models.yolo.obb import OBBTrainer
from ultralytics.utils import DEFAULT_CFG_DICT, LOGGER, callbacks

from anchorkit.errors import AnchorkitError
from anchorkit.files import write_atomically
from anchorkit.interop.patching.ultralytics.trainer import patched_trainer
from anchorkit.interop.ultralytics.checkpoint import load_checkpoint, save_checkpoint
from anchorkit.training.loop import Diverged
from anchorkit.tuning.ultralytics.arguments import FIXED

LOG_FILE = "train.log"


def run_trainer(
    arguments: dict[str, Any],
    folder: Path,
    deadline: float,
    report: Callable[[float], None],
    *,
    oriented: bool,
) -> None:
    """Train into `folder` until the last epoch, or until the first epoch that ends after the deadline."""
    place = {"project": str(folder.parent), "name": folder.name, "save_dir": str(folder), "exist_ok": True}
    threads = torch.get_num_threads()
    stdout = sys.stdout

    def report_to_user(epochs_done: float) -> None:
        with contextlib.redirect_stdout(stdout):
            report(epochs_done)

    with _logging_to(folder / LOG_FILE), _offline(), torch.random.fork_rng(devices=[]):
        try:
            kind = _OrientedArmTrainer if oriented else _ArmTrainer
            trainer = kind(overrides=arguments | place)
            torch.set_num_threads(threads)  # Ultralytics takes all the cores, which other runs may share.
            trainer.deadline = deadline
            trainer.report = report_to_user
            trainer.train()
        except AnchorkitError:
            raise
        except Exception as error:
            LOGGER.exception("Training failed.")
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            if isinstance(error, RuntimeError) and "NaN" in cause:
                raise Diverged(f"{cause}.") from None
            raise AnchorkitError(f"Ultralytics' trainer failed: {cause}. See {LOG_FILE} there.") from error
        finally:
            torch.set_num_threads(threads)


def seconds_trained(folder: Path) -> float:
    """Return a run's training time so far, from its results.csv."""
    seconds = 0.0
    with contextlib.suppress(OSError), (folder / "results.csv").open() as file:
        for row in csv.DictReader(file):
            with contextlib.suppress(KeyError, TypeError, ValueError):  # An interruption can cut a row short.
                seconds = max(seconds, float(row["time"]))
    return seconds


class _ArmTrainer(patched_trainer(DetectionTrainer)):  # type: ignore[misc]
    """Reports its progress, pauses at a deadline, saves atomically, and leaves validation to anchorkit."""

    deadline: float
    report: Callable[[float], None]

    def run_callbacks(self: Any, event: str) -> None:
        super().run_callbacks(event)
        if event == "on_train_start":
            self.train_time_start -= seconds_trained(self.save_dir)  # A resumed run's times then add up.
        elif event == "on_train_epoch_start":
            self._batches_done = 0
        elif event == "on_train_batch_end":
            self._batches_done += 1
            self.report(self.epoch + min(self._batches_done / len(self.train_loader), 1))

    def get_model(self: Any, cfg: Any = None, weights: Any = None, verbose: bool = True) -> Any:
        """Return the trained model itself, unless its classes change.

        Ultralytics builds the YAML again and copies over the weights that fit. That would silently reset a
        pruned layer, download a backbone, and fail on a layer that only the user's script had imported.
        """
        is_merged = self.args.single_cls and len(weights.names) == 1
        if is_merged or weights.names == self.data["names"]:
            return weights.requires_grad_()
        model = super().get_model(cfg, weights, verbose)
        trained, built = (one.model[:-1].state_dict() for one in (weights, model))
        if any(name not in trained or trained[name].shape != built[name].shape for name in built):
            raise AnchorkitError(
                "The model differs from its YAML, as after pruning, so it would lose weights when it is "
                "rebuilt for new classes. Give data with only its own classes."
            )
        return model

    def validate(self) -> tuple[dict[str, float], None]:
        return {}, None

    def final_eval(self) -> None:
        pass

    def save_metrics(self, metrics: dict[str, float]) -> None:
        # The validation columns would all read 0.
        super().save_metrics({k: v for k, v in metrics.items() if not k.startswith(("val/", "metrics/"))})

    def save_model(self: Any) -> bool:
        # Ultralytics would write zeros in place of the NaNs. Its own recovery has had its chance by now.
        if not all(weight.isfinite().all() for weight in self.model.parameters()):
            raise Diverged(f"The weights stopped being finite in epoch {self.epoch + 1}.")
        last, best = self.last, self.best
        self.last = self.best = draft = self.wdir / ".draft.pt"
        try:
            super().save_model()
            if self.epoch + 1 < self.epochs:
                write_atomically(last, draft.read_bytes())
            else:
                _save_finished(draft, best)
                write_atomically(last, best.read_bytes())
        finally:
            self.last, self.best = last, best
            draft.unlink(missing_ok=True)
        self.stop |= time.time() >= self.deadline
        return True


class _OrientedArmTrainer(_ArmTrainer, OBBTrainer):
    """Builds an OBB model, and loads its labels with their angles."""


def _save_finished(draft: Path, best: Path) -> None:
    """Write a checkpoint with no optimiser, and without the arguments that only a comparison needs."""
    checkpoint = load_checkpoint(draft)
    arguments = {name: value for name, value in checkpoint.train_args.items() if name in DEFAULT_CFG_DICT}
    arguments |= {name: DEFAULT_CFG_DICT[name] for name in (*FIXED, "resume", "exist_ok")}
    checkpoint.model.args = arguments
    save_checkpoint(replace(checkpoint, train_args=arguments), best, replaceable=False)


@contextlib.contextmanager
def _offline() -> Iterator[None]:
    """Keep the trainer from fetching a font for plots, and from sending each arm to experiment trackers."""
    with (
        mock.patch.object(data_utils, "check_font"),
        mock.patch.object(callbacks, "add_integration_callbacks"),
    ):
        yield


@contextlib.contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """Send Ultralytics' output to a file. Its warnings also become Python's, so that the user sees them."""
    no_progress_bars = mock.patch("ultralytics.utils.VERBOSE", False)
    with path.open("a", encoding="utf-8") as file, contextlib.redirect_stdout(file), no_progress_bars:
        level = LOGGER.level
        with mock.patch.object(
            LOGGER, "handlers", [logging.StreamHandler(file), _AsWarnings(logging.WARNING)]
        ):
            LOGGER.setLevel(logging.INFO)
            try:
                yield
            finally:
                LOGGER.setLevel(level)


class _AsWarnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.WARNING:
            warnings.warn(f"Ultralytics says: {record.getMessage().strip()}", stacklevel=1)
