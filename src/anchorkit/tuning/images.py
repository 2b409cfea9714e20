"""The training and validation images that all the runs of a comparison share."""

import dataclasses
import warnings
from collections.abc import Sequence

import numpy as np

from anchorkit.data import Dataset
from anchorkit.data.splits import split_for_training
from anchorkit.errors import AnchorkitError
from anchorkit.text import option
from anchorkit.tuning.trainer import Trainer


def with_fixed_split(dataset: Dataset, trainers: Sequence[Trainer]) -> tuple[Dataset, str]:
    """Return the images, each listed in either train or val, and a sentence on how they were divided.

    Each seed would otherwise hold out its own images.
    """
    known = [mask for trainer in trainers if (mask := trainer.trained_on(dataset)) is not None]
    split = split_for_training(dataset, seed=0, trained=np.any(known, axis=0) if known else None)
    if "val" not in dataset.splits and any(trainer.delivers_weights for trainer in trainers):
        warnings.warn(
            "The data has no val split, and a checkpoint does not list its training images. If the model "
            "was trained on those held out here, every AP is overestimated. Give its own val split.",
            stacklevel=2,
        )
    listings = (("train",),) * len(split.training) + (("val",),) * len(split.validation)
    images = dataset.subset(np.concatenate([split.training, split.validation]))
    return dataclasses.replace(images, image_listings=listings), split.description


def sampled(dataset: Dataset, most_images: tuple[int, int] | None) -> Dataset:
    """Return at most this many of the training and of the validation images, always the same ones."""
    if most_images is None:
        return dataset
    random = np.random.default_rng(0)
    splits = np.array(dataset.image_splits)
    parts = [
        np.sort(random.permutation(np.flatnonzero(splits == name))[:most])
        for name, most in zip(("train", "val"), most_images, strict=True)
    ]
    return dataset.subset(np.concatenate(parts))


def check_images(dataset: Dataset) -> None:
    """Refuse a dataset that cannot be trained on or scored."""
    if not len(dataset.split("val").boxes):
        raise AnchorkitError("The validation images have no boxes, so there is no AP to compare. Label some.")
    if not any(dataset.split("train").image_paths):
        raise AnchorkitError(
            f"Training needs the images, and none was found. Give their folder as {option('images')}."
        )
