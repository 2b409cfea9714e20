"""Which images are used for training, validation and testing. Every command asks here.

Two rules hold throughout. Only `eval` reads the test split, unless the user gives nothing else. And an image
that a model has trained on is not scored as held out.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.data.dataset import Dataset
from anchorkit.data.layout import canonical_split, lists_split
from anchorkit.errors import AnchorkitError
from anchorkit.text import counted

Mask = NDArray[np.bool_]
"""(N,): one value for each image of a dataset."""

FEWEST_IMAGES_TO_FIT = 20
"""A fit holds out no images if fewer than this have boxes."""

_TRAINING_SHARE_HELD_OUT = 0.15
_FEWEST_IMAGES_TO_TRAIN = 7
_FITTING_SHARE_HELD_OUT = 0.25
_FEWEST_HELD_OUT = 5
_MOST_HELD_OUT = 5000


class TrainingSplit(NamedTuple):
    """The images that a run trains and validates on.

    Attributes:
        training, validation: indices into the dataset, in ascending order.
        description: a sentence that says how they were chosen.
        left_out: how many images of the val split are not used, because the model trains on them.
        held_out: false if the model trains on the validation images too, for lack of others.
    """

    training: NDArray[np.int64]
    validation: NDArray[np.int64]
    description: str
    left_out: int = 0
    held_out: bool = True


def split_for_training(
    dataset: Dataset,
    seed: int,
    *,
    trained: Mask | None = None,
    held_out: Mask | None = None,
    contents: Sequence[str] | None = None,
) -> TrainingSplit:
    """Choose the training and validation images: the dataset's own splits, or else a random 15%.

    Args:
        trained: the images that the starting weights were trained on. They are kept out of validation.
        held_out: the images that the run being resumed validated on. They stay held out.
        contents: a digest of each image's file, or "". A copy of a training image counts as trained on.
    """
    nothing = np.zeros(len(dataset), bool)
    trained = nothing if trained is None else trained
    held_out = nothing if held_out is None else held_out
    has_boxes = np.diff(dataset.offsets) > 0
    in_val, in_test = _listed(dataset, "val"), _in_test(dataset)

    offered = _listed(dataset, "train") if "train" in dataset.splits else ~(in_val | in_test)
    training = offered & (trained | ~(in_val | in_test))
    has_val_split = bool(in_val.any())
    if not (offered & ~(in_val | in_test)).any():  # Train and val are the same, or there is only val or test.
        training = offered if offered.any() else _listed(dataset, *dataset.splits[:1])
        has_val_split = False
    notes = ""
    if reserved := int((offered & ~training).sum()):
        notes += f" Training leaves out {counted(reserved, 'image')} that val or test also lists."

    left_out = 0
    if has_val_split:
        unseen = in_val & ~_with_copies(training | trained, contents)
        validation = unseen if (unseen & has_boxes).any() else in_val
        how = f"the {counted(int(validation.sum()), 'image')} of the val split"
        if left_out := int((in_val & ~validation).sum()):
            notes += f" Validation leaves out {counted(left_out, 'image')} that the model trains on."
        if seen := int((validation & ~unseen).sum()):
            warnings.warn(
                f"The model is also trained on {counted(seen, 'validation image')}, so AP is overestimated. "
                "Give a val split of other images.",
                stacklevel=2,
            )
    elif (validation := _hold_out(training, seed, trained, held_out, contents)).any():
        training = training & ~validation
        how = f"{validation.sum():,} held out at random (seed {seed}), since there is no separate val split"
    else:
        sample = _random_share(training, training, seed)
        validation = sample if sample.any() and not in_val.any() else training
        how = f"{validation.sum():,} of the same, since none can be held out. AP is therefore overestimated"
    if not (training & has_boxes).any():
        raise AnchorkitError("The training images have no usable box. An audit lists what was skipped.")

    return TrainingSplit(
        np.flatnonzero(training),
        np.flatnonzero(validation),
        f"Training on {counted(int(training.sum()), 'image')}, and validating on {how}.{notes}",
        left_out,
        held_out=not (validation & _with_copies(training | trained, contents)).any(),
    )


def _hold_out(pool: Mask, seed: int, trained: Mask, held_out: Mask, contents: Sequence[str] | None) -> Mask:
    """Choose validation images from `pool`: those held out before, or else some that are not trained on."""
    chosen = pool & held_out & ~trained
    if not chosen.any():
        chosen = _random_share(pool, pool & ~trained, seed)
    return chosen & ~_with_copies(pool & ~chosen, contents)


def _random_share(pool: Mask, candidates: Mask, seed: int) -> Mask:
    """Draw as many of the candidates as make 15% of the pool, or none if the pool is tiny."""
    chosen = np.zeros_like(pool)
    if pool.sum() >= _FEWEST_IMAGES_TO_TRAIN:
        ranks = np.random.default_rng(seed).permutation(int(candidates.sum()))
        chosen[candidates] = ranks < round(_TRAINING_SHARE_HELD_OUT * int(pool.sum()))
    return chosen


class FittingSplit(NamedTuple):
    """The images that anchors or levels are fitted to, and those that the result is measured on.

    Attributes:
        whole: the dataset without its test split.
        held_out: false if `fitting` and `validation` are the same images, for lack of others.
        description: a sentence that says how they were chosen.
    """

    whole: Dataset
    fitting: Dataset
    validation: Dataset
    held_out: bool
    description: str

    @property
    def units(self) -> NDArray[np.int64]:
        """(G,): for each validation box, its independent unit in a significance test.

        That is its image. A handful of images would make any gain look like noise, so there it is the box.
        """
        return self.validation.box_images if self.held_out else np.arange(len(self.validation.boxes))


def split_for_fitting(dataset: Dataset, share: float | None, seed: int) -> FittingSplit:
    """Hold out this `share` of the images that have boxes; by default the val split, or else a quarter."""
    dataset = without_test_split(dataset)
    usable = np.random.default_rng(seed).permutation(np.flatnonzero(np.diff(dataset.offsets)))
    if len(usable) < FEWEST_IMAGES_TO_FIT:
        description = (
            f"Too few images have boxes to hold any out ({len(usable)}; it takes {FEWEST_IMAGES_TO_FIT}). "
            "The result is measured on the boxes that it was fitted to, so new images may gain less."
        )
        return FittingSplit(dataset, dataset, dataset, False, description)

    in_val = _listed(dataset, "val")
    in_train = _listed(dataset, "train") if "train" in dataset.splits else ~in_val
    fitting = usable[(in_train & ~in_val)[usable]]
    validation = usable[in_val[usable]][:_MOST_HELD_OUT]
    has_enough = (
        len(fitting) >= FEWEST_IMAGES_TO_FIT - _FEWEST_HELD_OUT and len(validation) >= _FEWEST_HELD_OUT
    )
    if share is None and has_enough:
        description = (
            f"Fitted to {len(fitting):,} train images, and measured on {len(validation):,} val images."
        )
    else:
        usual = min(round(len(usable) * _FITTING_SHARE_HELD_OUT), _MOST_HELD_OUT)
        count = round(len(usable) * share) if share else usual
        validation, fitting = np.split(usable, [np.clip(count, _FEWEST_HELD_OUT, len(usable) - 1)])
        description = (
            f"Fitted to {len(fitting):,} images, and measured on {len(validation):,} others chosen at random."
        )
    return FittingSplit(
        dataset, dataset.subset(np.sort(fitting)), dataset.subset(np.sort(validation)), True, description
    )


def without_test_split(dataset: Dataset) -> Dataset:
    """Return the dataset without its test images, unless no other image has a box."""
    in_test = _in_test(dataset)
    if in_test.any() and np.diff(dataset.offsets)[~in_test].any():
        return dataset.subset(~in_test)
    return dataset


def evaluation_splits(dataset: Dataset) -> list[str]:
    """Return the splits that have boxes, in order of preference: test, val, "all", and then any others."""
    listings = {dataset.image_listings[image] for image in np.unique(dataset.box_images).tolist()}
    labelled = [name for name in dataset.splits if any(name in listing for listing in listings)]
    usual = [name for name in ("test", "val") if name in labelled]
    whole = dataset.splits[0] if len(set(dataset.image_splits)) == 1 and dataset.splits else "all"
    return list(dict.fromkeys([*usual, whole, *labelled]))


def select_split(dataset: Dataset, split: str) -> Dataset:
    """Return the images of a split, or every image for "all"."""
    return dataset if split == "all" and split not in dataset.splits else dataset.split(split)


def split_mask(dataset: Dataset, split: str) -> Mask:
    """Return which of the dataset's images `select_split` gives."""
    if split == "all" and split not in dataset.splits:
        return np.ones(len(dataset), bool)
    return np.array(
        [lists_split(listing, canonical_split(split)) for listing in dataset.image_listings], bool
    )


class EvaluationImages(NamedTuple):
    """The images of a split that a model is scored on.

    Attributes:
        scored: which of the split's images count.
        left_out: how many do not, because the model was trained on them.
        trained_on: how many of those that count the model was trained on. If any, AP is overestimated.
        description: a sentence that says so, or "" if the model was trained on none of the split.
    """

    scored: Mask
    left_out: int
    trained_on: int
    description: str


def images_to_evaluate(dataset: Dataset, trained: Mask, requested_split: str | None) -> EvaluationImages:
    """Leave a model's training images out of a split, unless they were asked for or no box would remain.

    Args:
        dataset: the split.
        trained: the images that the model was trained on. Of two models, those that either was.
        requested_split: the split that the user named, if any. Naming "train" or "all" asks for such images.
    """
    count = int(trained.sum())
    everything = np.ones(len(dataset), bool)
    if not count:
        return EvaluationImages(everything, 0, 0, "")
    asked_for = canonical_split(requested_split or "") in ("train", "trainval", "all")
    if asked_for or not np.diff(dataset.offsets)[~trained].any():
        description = (
            f"The model was trained on {count:,} of the {counted(len(dataset), 'image')} scored, so AP is "
            "overestimated."
        )
        return EvaluationImages(everything, 0, count, description)
    description = f"Left out {counted(count, 'image')} that the model was trained on."
    return EvaluationImages(~trained, count, 0, description)


def _listed(dataset: Dataset, *splits: str) -> Mask:
    wanted = set(splits)
    return np.array([not wanted.isdisjoint(listing) for listing in dataset.image_listings], bool)


def _in_test(dataset: Dataset) -> Mask:
    return _listed(dataset, *(name for name in dataset.splits if name.startswith("test")))  # or test-dev


def _with_copies(images: Mask, contents: Sequence[str] | None) -> Mask:
    """Add to the images all those whose files have the same bytes as one of them."""
    if contents is None:
        return images
    known = {contents[index] for index in np.flatnonzero(images).tolist()} - {""}
    return images | np.array([content in known for content in contents], bool)
