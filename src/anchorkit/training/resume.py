"""Checks that a run is resumed with what it was started with: settings, recipe, starting weights and data."""

import dataclasses
import os
from pathlib import Path
from typing import Any, NamedTuple

from anchorkit.data import Dataset
from anchorkit.data.class_names import listed
from anchorkit.data.splits import TrainingSplit
from anchorkit.errors import AnchorkitError
from anchorkit.files import file_digest
from anchorkit.inference.model import Run
from anchorkit.runs import fingerprint, migrations
from anchorkit.runs.folder import RunFolder, StoredImages
from anchorkit.runs.manifest import Manifest
from anchorkit.settings import Settings
from anchorkit.text import option


class RunMismatch(AnchorkitError):
    """The run to resume was started with other settings, weights or data, or with another recipe."""


def mismatch(difference: str) -> RunMismatch:
    """Return the error for a run that was started otherwise, such as "with another recipe"."""
    return RunMismatch(
        f"The run to resume was started {difference}. Give what it was started with, or another "
        f"{option('out')}."
    )


def resumed_settings(given: dict[str, Any], stored: Settings, *, finished: bool) -> Settings:
    """Return the stored settings, which any that are given must equal. A finished run takes more epochs."""
    if finished and given.get("epochs", 0) > stored.epochs:
        stored = dataclasses.replace(
            stored, epochs=given["epochs"], patience=given.get("patience", stored.patience)
        )
    values = dataclasses.asdict(stored)
    for name, value in given.items():
        if name == "tile" and value == ("none" if stored.tile is None else "auto"):
            continue
        if value is not None and values[name] is None:
            raise mismatch(f"without {option(name)}")
        if value is not None and value != values[name]:
            raise mismatch(f"with {option(name, values[name])}, not {option(name, value)}")
    return stored


def source_name(weights: object) -> str:
    """Return how run.json names the model that a run is fine-tuned from."""
    return os.fspath(weights) if isinstance(weights, str | os.PathLike) else repr(weights)


def source_digest(weights: object) -> str | None:
    """Return a digest of the weights of a model to fine-tune, or None if there are none to read."""
    if isinstance(weights, Run):
        return fingerprint.weights_digest(weights.detector.state_dict())
    if not isinstance(weights, str | os.PathLike):
        return None
    path = Path(weights)
    return file_digest(RunFolder(path).default_weights() if path.is_dir() else path) or None


def check_source(weights: object, stored: Manifest) -> None:
    """Refuse starting weights other than the run's. These may since have been moved or deleted."""
    name = stored.settings.weights
    if name is None:
        raise mismatch(f"without {option('weights')}")
    digest = source_digest(weights)
    if digest and stored.weights_digest:
        if digest != stored.weights_digest:
            raise mismatch(f"from {name} as it was then, and {source_name(weights)} holds other weights")
    elif os.path.realpath(source_name(weights)) != os.path.realpath(name):
        raise mismatch(f"from {name}, not from {source_name(weights)}")


def check_classes(dataset: Dataset, stored: Manifest, folder: RunFolder) -> None:
    """Refuse data whose classes are not the run's."""
    if dataset.class_names != stored.class_names:
        raise RunMismatch(
            f"The run to resume was trained on other classes: {listed(stored.class_names)}, where the data "
            f"has {listed(dataset.class_names)}. Give its own data, or {fine_tune_instead(folder)}."
        )


def fine_tune_instead(folder: RunFolder) -> str:
    """Return the advice for a run that cannot be resumed as asked."""
    return f"start a new run with {option('weights', str(folder.path))} and another {option('out')}"


class DataChanges(NamedTuple):
    """Which of a resumed run's two sets of images and labels have changed."""

    training: bool = False
    validation: bool = False


def data_changes(
    stored: Manifest, images: StoredImages, now: Manifest, dataset: Dataset, split: TrainingSplit
) -> DataChanges:
    """Compare a run's stored manifest with the one that the data gives `now`."""
    if stored.validation_digest is None:
        sets = dataset.subset(split.training), dataset.subset(split.validation)
        same_training, same_validation = migrations.unchanged_sets(stored, images, *sets)
        return DataChanges(not same_training, not same_validation)
    return DataChanges(
        stored.data_digest != now.data_digest, stored.validation_digest != now.validation_digest
    )
