"""Which of a dataset's images a run trains on, and which it is judged on."""

import warnings

import numpy as np
from numpy.typing import NDArray

from anchorkit.data import Dataset
from anchorkit.data.layout import lists_split
from anchorkit.errors import AnchorkitError
from anchorkit.text import counted

_HELD_OUT = 0.15
_FEWEST_TO_DIVIDE = 7


def training_and_validation(dataset: Dataset, seed: int) -> tuple[Dataset, Dataset, str]:
    """Return the two sets, and a sentence that says how they were chosen. Neither takes from a test split."""
    training, validation, description = divided_images(dataset, seed)
    return dataset.subset(training), dataset.subset(validation), description


def divided_images(dataset: Dataset, seed: int) -> tuple[NDArray[np.int64], NDArray[np.int64], str]:
    """Likewise, as the images' indices."""
    splits = np.array(dataset.image_splits)
    pool = splits == "train" if "train" in dataset.splits else ~np.isin(splits, ["val", "test"])
    has_own = "val" in dataset.splits and pool.any()
    if not pool.any():  # The user gave one split on purpose.
        pool = splits == dataset.splits[0]
    training = np.flatnonzero(pool)

    if has_own:
        validation = np.flatnonzero([lists_split(listing, "val") for listing in dataset.image_listings])
        how = f"the {counted(len(validation), 'image')} of the val split"
        if shared := len(validation) - int((splits == "val").sum()):
            warnings.warn(
                f"The val split shares {counted(shared, 'image')} with train, so AP flatters.", stacklevel=4
            )
    elif len(training) < _FEWEST_TO_DIVIDE:
        validation, how = training, "the same ones, which are too few to hold any out"
    else:
        held = np.random.default_rng(seed).permutation(len(training)) < round(_HELD_OUT * len(training))
        training, validation = training[~held], training[held]
        how = f"{len(validation):,} held out at random (seed {seed}), since there is no separate val split"
    if not np.diff(dataset.offsets)[training].any():
        raise AnchorkitError(
            "The training images hold no usable box. `anchorkit audit` says what was skipped."
        )
    return training, validation, f"Training on {counted(len(training), 'image')}, and validating on {how}."
