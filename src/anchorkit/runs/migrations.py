"""Opens run folders of earlier formats. The rules here say what past releases did, so they never change.

| Format | Release | What it lacks |
|---|---|---|
| 1 | 055ae15 | The architecture's name, and images.json |
| 2 | 0695fc0 | The optimiser's name and gradient clipping |
| 3 | 31ece48 | Which images were held out; digests of image files, validation labels and starting weights |
"""

import dataclasses
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from anchorkit.data import Dataset
from anchorkit.data.splits import Mask, split_mask
from anchorkit.detect.selectors import TopPerClass
from anchorkit.losses.regression import DarknetBoxLoss
from anchorkit.recipes.recipe import Recipe
from anchorkit.runs.fingerprint import box_digests, digest
from anchorkit.runs.images import ImageRecord, RunImages, find_images
from anchorkit.runs.manifest import Manifest
from anchorkit.settings import ArchitectureName

_Listings = Sequence[tuple[str, ...]]
_FEW_MISSING = 0.05
_FEWEST_TO_SPLIT = 7
_HELD_OUT = 0.15


def with_current_settings(manifest: Manifest, read_recipe: Callable[[], Recipe] | None) -> Manifest:
    """Fill in the settings that the manifest's format did not name, with the values that such runs had."""
    settings = manifest.settings
    if manifest.anchorkit_run < 2 and read_recipe:
        settings = dataclasses.replace(settings, architecture=_architecture_of_format_1(read_recipe()))
    if manifest.anchorkit_run < 3:
        settings = dataclasses.replace(settings, optimizer="adamw", clip_gradients=0.0)
    return replace(manifest, settings=settings)


def _architecture_of_format_1(recipe: Recipe) -> ArchitectureName:
    if recipe.has_objectness:
        return "yolov3" if isinstance(recipe.box_loss, DarknetBoxLoss) else "yolov5"
    if isinstance(recipe.selector, TopPerClass):
        return "ssd"
    return "faster-rcnn" if recipe.box_head else "retinanet"


def unchanged_sets(
    manifest: Manifest, stored: "RunImages | ImagesBeforeFormat4", training: Dataset, validation: Dataset
) -> tuple[bool, bool]:
    """Tell whether a run of format 1 to 3 had this training set, and whether it had this validation set."""
    listing = stored.listing if isinstance(stored, ImagesBeforeFormat4) else stored.validation
    same_validation = listing is None or set(box_digests(validation)) <= {image.boxes for image in listing}
    return _data_digest(training) == manifest.data_digest, same_validation


def _data_digest(training: Dataset) -> str:
    return digest(repr(training.class_names).encode(), training.boxes, training.labels, training.offsets)


@dataclass(frozen=True)
class ImagesBeforeFormat4:
    """Works out which images an older run trained on, by repeating its seeded split.

    Attributes:
        listing: the whole dataset in order, without splits or digests of files. Format 1 has none.
        source: the images of the run that this one was fine-tuned from, if that still exists.
    """

    manifest: Manifest
    listing: list[ImageRecord] | None
    source: "RunImages | ImagesBeforeFormat4 | None" = None

    def trained_on(self, dataset: Dataset, split: str = "all") -> Mask:
        """Return, for each image of the dataset's split, whether the run's weights were trained on it."""
        return self.complete(dataset).trained_among(_records(dataset))[split_mask(dataset, split)]

    def complete(self, dataset: Dataset) -> RunImages:
        """Return the record that format 4 would hold, as far as the dataset shows it."""
        images = _records(dataset)
        listing = self.listing or images
        positions = _positions(listing, images)
        source = self.source.complete(dataset) if self.source else RunImages()
        earlier = [*source.training, *source.earlier]

        # The splits were not stored. Try those that the images have now, and then none at all.
        unsplit: _Listings = [()] * len(listing)
        guesses = [_current_splits(dataset, positions), unsplit]
        splits = [_split_before_format_4(guess, self.manifest.settings.seed) for guess in guesses]
        confirmed = [split for split in splits if self._is_training_set(dataset, positions[split[0]])]
        if not confirmed and self.listing is None:
            return RunImages()
        training, validation = (confirmed or splits)[0]

        # An image that is found again is recorded as it is now, so that it is recognised for certain.
        listing = [images[at] if at >= 0 else listing[index] for index, at in enumerate(positions.tolist())]
        unused = np.setdiff1d(np.arange(len(listing)), np.append(training, validation))
        return RunImages(
            training=[listing[index] for index in training.tolist()],
            validation=[listing[index] for index in validation.tolist()],
            unused=[listing[index] for index in unused.tolist()],
            earlier=earlier,
        )

    def changes_in(self, images: Sequence[ImageRecord]) -> str:
        """Say how these images differ from those of the run's dataset."""
        return RunImages(unused=self.listing or []).changes_in(images)

    def _is_training_set(self, dataset: Dataset, indices: NDArray[np.int64]) -> bool:
        if (indices < 0).any():
            return False
        return _data_digest(dataset.subset(indices)) == self.manifest.data_digest


def _records(dataset: Dataset) -> list[ImageRecord]:
    return list(map(ImageRecord, dataset.image_names, box_digests(dataset)))


def _positions(listing: list[ImageRecord], images: list[ImageRecord]) -> NDArray[np.int64]:
    """Return the index among `images` of each listed image, or -1."""
    if [image.boxes for image in listing] == [image.boxes for image in images]:
        return np.arange(len(listing))
    # A conversion can change the last bit of every box. A change of class order changes every label.
    same_names = Counter(image.stem for image in listing) == Counter(image.stem for image in images)
    return find_images(listing, images, same_dataset=same_names and len(listing) >= _FEWEST_TO_SPLIT)


def _current_splits(dataset: Dataset, positions: NDArray[np.int64]) -> _Listings:
    """Return the splits that the listed images are in now, with a cautious guess for those that are gone."""
    present = {split for at in positions[positions >= 0].tolist() for split in dataset.image_listings[at]}
    if not present:
        gone: tuple[str, ...] = ()
    elif "train" in present and (positions < 0).mean() > _FEW_MISSING:
        gone = ("val",)  # Then all of the train split counts as trained on.
    else:
        gone = ("train",)
    return [dataset.image_listings[at] if at >= 0 else gone for at in positions.tolist()]


def _split_before_format_4(listings: _Listings, seed: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the indices of the training images and of the validation images."""
    first = np.array([listing[0] if listing else "" for listing in listings])
    in_val = np.array(["val" in listing for listing in listings])
    pool = first == "train" if "train" in first else ~np.isin(first, ["val", "test"])
    if in_val.any() and pool.any():
        return np.flatnonzero(pool), np.flatnonzero(in_val)
    if not pool.any():
        pool = first == ("val" if in_val.any() else "test")
    training = np.flatnonzero(pool)
    if len(training) < _FEWEST_TO_SPLIT:
        return training, training
    held = np.random.default_rng(seed).permutation(len(training)) < round(_HELD_OUT * len(training))
    return training[~held], training[held]
