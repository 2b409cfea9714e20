"""Which of a dataset's images a run trains on, and which it is judged on."""

import warnings

import numpy as np

from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.text import counted

_HELD_OUT = 0.15
_FEWEST_TO_DIVIDE = 7


def training_and_validation(dataset: Dataset, seed: int) -> tuple[Dataset, Dataset, str]:
    """Return the two sets, and a sentence that says how they were chosen. Neither takes from a test split."""
    splits = np.array(dataset.image_splits)
    pool = splits == "train" if "train" in dataset.splits else ~np.isin(splits, ["val", "test"])
    has_own = "val" in dataset.splits and pool.any()
    if not pool.any():  # The user gave one split on purpose.
        pool = splits == dataset.splits[0]
    training = dataset.subset(pool)

    if has_own:
        validation = dataset.split("val")
        how = f"the {counted(len(validation), 'image')} of the val split"
        if shared := len(validation) - int((splits == "val").sum()):
            warnings.warn(
                f"The val split shares {counted(shared, 'image')} with train, so AP flatters.", stacklevel=3
            )
    elif len(training) < _FEWEST_TO_DIVIDE:
        validation, how = training, "the same ones, which are too few to hold any out"
    else:
        held = np.random.default_rng(seed).permutation(len(training)) < round(_HELD_OUT * len(training))
        training, validation = training.subset(~held), training.subset(held)
        how = f"{len(validation):,} held out at random (seed {seed}), since there is no separate val split"
    if not len(training.boxes):
        raise AnchorkitError(
            "The training images hold no usable box. `anchorkit audit` says what was skipped."
        )
    return training, validation, f"Training on {counted(len(training), 'image')}, and validating on {how}."


def evaluation_split(dataset: Dataset) -> tuple[Dataset, str]:
    """Return the test split, or else val, or else all; and which it is. One without boxes is passed over."""
    for name in ("test", "val"):
        if name in dataset.splits and len((part := dataset.split(name)).boxes):
            return part, name
    return dataset, dataset.splits[0] if len(set(dataset.image_splits)) == 1 and dataset.splits else "all"
