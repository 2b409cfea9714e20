"""Ultralytics' trainer, as the trainer of an arm."""

import numbers
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from anchorkit.analysis.fitting.comparison import TrainerName
from anchorkit.data import Dataset
from anchorkit.data.class_names import listed
from anchorkit.errors import AnchorkitError
from anchorkit.inference.evaluate import evaluate
from anchorkit.inference.load import load_model
from anchorkit.interop.ultralytics.checkpoint import load_checkpoint, save_checkpoint
from anchorkit.runs.fingerprint import digest, weights_digest
from anchorkit.text import counted, option
from anchorkit.tiling.plan import Tiling
from anchorkit.tuning.trainer import Score, Scoring, Task
from anchorkit.tuning.ultralytics.arguments import MACHINE_ARGUMENTS, training_arguments
from anchorkit.tuning.ultralytics.dataset import (
    as_ignore_regions,
    in_classes_of_model,
    unknown_classes,
    yolo_copy,
)
from anchorkit.tuning.ultralytics.network import UltralyticsNetwork


class UltralyticsTrainer:
    """Fine-tunes a user's model. It always trains a run to its last epoch before scoring it.

    Args:
        given: `epochs`, any other arguments of `training_arguments`, and `max_detections` for scoring.
    """

    name: TrainerName = "ultralytics"
    delivers_weights = True

    def __init__(self, network: UltralyticsNetwork, given: dict[str, Any]) -> None:
        model = network.checkpoint.model
        if model.task not in ("detect", "obb"):
            raise AnchorkitError(
                f"{network.source}: is a {model.task} model, and a comparison trains on boxes alone. Give a "
                "detection or OBB model."
            )
        if any("forward" in vars(layer) for layer in model.modules()):
            raise AnchorkitError(
                f"{network.source}: was fused for inference, which removed its batch norms. Give the "
                "checkpoint that training wrote."
            )
        self.network = network
        size = network.checkpoint.train_args.get("imgsz")
        self.starting_size = size if isinstance(size, int) else None
        given = dict(given)
        self._max_detections = given.pop("max_detections", None)
        self.epochs = given["epochs"]
        for name, count in (("epochs", self.epochs), ("max_detections", self._max_detections or 1)):
            if not (isinstance(count, numbers.Integral) and int(count) > 0):
                raise AnchorkitError(f"{option(name)} is a count from 1 up, not {count!r}.")
        self._arguments = training_arguments(network.checkpoint, given)
        self._ignored = self._arguments.get("ignore", [])
        self._class_names = [str(name) for name in model.names.values()]
        self.scoring = Scoring(
            self._max_detections, bool(self._arguments.get("single_cls")), frozenset(self._ignored)
        )
        self.description = (
            f"Fine-tuning {network.description} for {counted(self.epochs, 'epoch')} in Ultralytics' trainer, "
            "with the arguments that it was trained with."
        )

    def inputs(self) -> dict[str, str]:
        model = self.network.checkpoint.model
        layout = ascii((model.yaml, self._class_names))
        arguments = {
            name: repr(value) for name, value in self._arguments.items() if name not in MACHINE_ARGUMENTS
        }
        return arguments | {
            "weights": digest(weights_digest(model.state_dict()).encode(), layout.encode()),
            "max_detections": repr(self._max_detections),
            "Ultralytics": version("ultralytics"),
        }

    def trained_on(self, dataset: Dataset) -> None:
        return None  # A checkpoint does not list its training images.

    def starting_score(
        self, dataset: Dataset, device: str, image_size: int | None = None, tiling: Tiling | None = None
    ) -> Score | None:
        is_merged = self.scoring.merges_classes
        if is_merged and len(self._class_names) > 1:
            return None
        if not is_merged and (unknown := unknown_classes(dataset, self._class_names)):
            warnings.warn(
                f"{self.network.source} does not know {listed(unknown)}, so the fine-tuned models take the "
                "dataset's classes in place of its own.",
                stacklevel=2,
            )
            return None
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "start.pt")  # The user's file may have changed since it was loaded.
            save_checkpoint(self.network.checkpoint, copy)
            return self._score(copy, dataset, device, tiling=tiling, image_size=image_size)

    def starting_checkpoint(self, run: Path, image_size: int | None) -> Path:
        start = self.network.checkpoint
        # Only the runs' copy of the dataset is sure to know which images were held out.
        arguments = start.train_args | {"data": load_checkpoint(run).train_args["data"]}
        if image_size:
            arguments["imgsz"] = image_size
        file = run.with_name("not-fine-tuned") / "weights" / "best.pt"
        save_checkpoint(replace(start, train_args=arguments), file, replaceable=False)
        return file

    def has_weights(self, folder: Path) -> bool:
        return any((folder / "weights" / name).exists() for name in ("last.pt", "best.pt"))

    def can_adopt(self, task: Task) -> bool:
        return False

    def train(self, task: Task, report: Callable[[float], None]) -> Score | None:
        from anchorkit.tuning.ultralytics.loop import run_trainer, seconds_trained

        folder = task.folder.resolve()
        start, last, best = (folder / "weights" / name for name in ("start.pt", "last.pt", "best.pt"))
        if not best.exists():
            dataset = self._in_own_classes(task.dataset)
            oriented = task.recipe.oriented
            arguments = self._arguments | {
                "data": str(yolo_copy(dataset, folder.parent, self._ignored, task.tiling, oriented=oriented)),
                "imgsz": max(task.recipe.resize.input_size),
                "seed": task.seed,
                "device": task.device,
            }
            if last.exists():
                load_checkpoint(last)  # This refuses a file that would run code in Ultralytics' loader.
                arguments |= {"model": str(last), "resume": str(last)}
            else:
                save_checkpoint(self.network.with_strides(task.recipe.generator.strides), start)
                arguments |= {"model": str(start)}
            run_trainer(arguments, folder, task.deadline, report, oriented=oriented)
        start.unlink(missing_ok=True)
        if not best.exists():
            return None
        return self._score(best, task.dataset, task.device, seconds_trained(folder), task.tiling)

    def _in_own_classes(self, dataset: Dataset) -> Dataset:
        return in_classes_of_model(dataset, self._class_names, single_class=self.scoring.merges_classes)

    def _score(
        self,
        checkpoint: Path,
        dataset: Dataset,
        device: str,
        seconds: float = 0.0,
        tiling: Tiling | None = None,
        image_size: int | None = None,
    ) -> Score:
        model = load_model(checkpoint, device=device)
        images = as_ignore_regions(self._in_own_classes(dataset), self._ignored)
        metrics = evaluate(
            model,
            images,
            split="val",
            max_detections=self._max_detections,
            image_size=image_size,
            tile=tiling.size if tiling else None,
            overlap=tiling.overlap if tiling else None,
            advice=False,
        ).metrics
        return Score(metrics["AP"], metrics["AP50"], seconds)
