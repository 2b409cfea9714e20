"""Loads images for training and validation. A batch depends only on its step, so resuming changes none."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from anchorkit.data import Dataset
from anchorkit.data.oriented import boxes_for
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.oriented import from_upright
from anchorkit.geometry.resize import Placement, Resize
from anchorkit.models.architectures import ARCHITECTURES, default_architecture
from anchorkit.preprocess import SourceImage, as_tensor, dataset_image, open_dataset_image, padded_batch
from anchorkit.recipes.recipe import Recipe
from anchorkit.settings import Settings
from anchorkit.training import augment
from anchorkit.training.augment import Sample

# A dataset that is this small once resized stays in memory, in each loading process.
_CACHE_BYTES = 2**29
_BYTES_PER_PIXEL = 4  # as Pillow holds RGB
_MOSAIC_UNTIL = 0.8  # The last epochs see whole images, as the detector will.


class TrainingBatch(NamedTuple):
    """The augmented images of one step, and their targets."""

    images: Tensor | None  # (B, 3, H, W) uint8; None if no image at all can be read
    targets: list[dict[str, Any]]  # of NumPy arrays: a tensor from a worker would hold a file descriptor
    problems: list[str]  # the images that were skipped, and why


class PlacedSample(NamedTuple):
    """An augmented sample, and where the recipe's resize puts it."""

    sample: Sample
    origin: NDArray[np.int64]  # the padding above and to the left
    padded: NDArray[np.int64]  # the input's height and width


class Batches(torch.utils.data.Dataset[TrainingBatch], ABC):
    """One rank's part of each step of a run. An unreadable image is replaced by the next readable one."""

    def __init__(
        self, dataset: Dataset, recipe: Recipe, settings: Settings, per_epoch: int, rank: int, processes: int
    ) -> None:
        self.dataset = dataset
        self.boxes = boxes_for(dataset, recipe.oriented)
        self.settings = settings
        self.rank = rank
        self.processes = processes
        self.batch_size = settings.batch_size
        self.steps_per_epoch = -(-per_epoch // self.batch_size)
        architecture = ARCHITECTURES[settings.architecture or default_architecture(recipe)]
        self.mosaic = architecture.mosaic if settings.mosaic is None else settings.mosaic
        self._problems: dict[int, str] = {}

    def __len__(self) -> int:
        return self.settings.epochs * self.steps_per_epoch

    def __getitem__(self, step: int) -> TrainingBatch:
        epoch, position = divmod(step, self.steps_per_epoch)
        places = range(
            position * self.batch_size + self.rank, (position + 1) * self.batch_size, self.processes
        )
        known = len(self._problems)
        try:
            placed = [self._placed(epoch, place) for place in places]
        except AnchorkitError as error:  # Raised in a worker, its message would gain a traceback.
            return TrainingBatch(None, [], [str(error)])

        samples = [one.sample for one in placed]
        origins = [one.origin.tolist() for one in placed]
        height, width = np.max([one.padded for one in placed], axis=0).tolist()
        targets = [
            {
                "boxes": augment.moved(sample.boxes, shift=(left, top)),
                "labels": sample.labels,
                "iscrowd": sample.iscrowd if sample.iscrowd.any() else None,
                "image_size": (top + sample.size[0], left + sample.size[1]),
            }
            for sample, (top, left) in zip(samples, origins, strict=True)
        ]
        images = padded_batch([as_tensor(sample.image) for sample in samples], origins, (height, width))
        return TrainingBatch(images, targets, list(self._problems.values())[known:])

    @abstractmethod
    def _placed(self, epoch: int, place: int) -> PlacedSample:
        """Return the sample at this place in an epoch."""

    def _annotations(self, index: int) -> tuple[NDArray[np.float32], NDArray[np.int64], NDArray[np.bool_]]:
        """Return an image's boxes followed by its ignore regions, their labels, and which are the regions."""
        dataset = self.dataset
        own = slice(*dataset.offsets[index : index + 2])
        crowds = slice(*dataset.crowd_offsets[index : index + 2])
        regions = dataset.crowd_boxes[crowds]
        if self.boxes.shape[1] == 5:
            regions = from_upright(regions).astype(np.float32)
        boxes = np.concatenate([self.boxes[own], regions])
        labels = np.concatenate([dataset.labels[own], dataset.crowd_labels[crowds]])
        return boxes, labels, np.arange(len(boxes)) >= own.stop - own.start

    def _wants_mosaic(self, epoch: int, random: np.random.Generator) -> bool:
        return random.random() < self.mosaic and epoch + 1 <= _MOSAIC_UNTIL * self.settings.epochs


class TrainingBatches(Batches):
    """Batches of whole images."""

    def __init__(
        self, dataset: Dataset, recipe: Recipe, settings: Settings, rank: int = 0, processes: int = 1
    ) -> None:
        super().__init__(dataset, recipe, settings, len(dataset), rank, processes)
        self.placement = recipe.resize.place(dataset.image_sizes)
        self._caches = _fits_in_cache(self.placement)
        self._cache: dict[int, Sample] = {}

    def _placed(self, epoch: int, place: int) -> PlacedSample:
        order = _shuffled(len(self.dataset), self.settings.seed, epoch)
        index = int(order[place % len(order)])  # An epoch's last batch is filled up from its first.
        return PlacedSample(
            self._sample(epoch, index), self.placement.origin[index], self.placement.padded[index]
        )

    def _sample(self, epoch: int, index: int) -> Sample:
        settings = self.settings
        random = np.random.default_rng([settings.seed, epoch, index, 1])
        height, width = self.placement.resized[index].tolist()

        def augmented(image: int) -> Sample:
            sample = augment.flipped(self._readable_from(image), settings.flip, random)
            sample = augment.rescaled(sample, settings.scale_jitter, random)
            return augment.rotated(sample, settings.rotation, random)

        if self._wants_mosaic(epoch, random):
            others = random.integers(len(self.dataset), size=3).tolist()
            sample = augment.mosaic([augmented(image) for image in (index, *others)], (height, width), random)
        else:
            sample = augment.framed(augmented(index), (height, width), random)
        return augment.recoloured(sample, settings.colour_jitter, random)

    def _readable_from(self, start: int) -> Sample:
        for offset in range(len(self.dataset)):
            index = (start + offset) % len(self.dataset)
            if index not in self._problems:
                try:
                    return self._cache.get(index) or self._read(index)
                except AnchorkitError as error:
                    self._problems[index] = str(error)
        raise AnchorkitError(self._problems[start])

    def _read(self, index: int) -> Sample:
        boxes, labels, iscrowd = self._annotations(index)
        height, width = self.placement.resized[index].tolist()
        extent = np.array([width, height], np.float32)
        boxes = augment.moved(boxes, extent / self.dataset.image_sizes[index, ::-1].astype(np.float32))
        if boxes.shape[1] == 4:  # A crop's share of a box is of what the image shows.
            boxes = boxes.clip(0, np.tile(extent, 2))
        sample = Sample(open_dataset_image(self.dataset, index), (height, width), boxes, labels, iscrowd)
        if self._caches:
            sample = self._cache[index] = sample._replace(image=_no_larger(sample.image, height, width))
        return sample


class ValidationImages(torch.utils.data.Dataset[SourceImage | str]):
    """A dataset's whole images, decoded and shrunk ahead of the network. A small set is read only once."""

    def __init__(self, dataset: Dataset, resize: Resize, workers: int) -> None:
        self.dataset = dataset
        self.placement = resize.place(dataset.image_sizes)
        self.workers = workers
        self._cache: dict[int, SourceImage | str] = {}

    def __getitem__(self, index: int) -> SourceImage | str:
        try:
            source = dataset_image(self.dataset, index)
        except AnchorkitError as error:
            return str(error)
        return source._replace(image=_no_larger(source.image, *self.placement.resized[index].tolist()))

    def read(self, indices: Sequence[int]) -> Iterator[SourceImage | str]:
        """Yield each of these images, or why it cannot be read."""
        if all(index in self._cache for index in indices):
            yield from (self._cache[index] for index in indices)
            return
        caches = _fits_in_cache(self.placement)
        for index, image in zip(indices, loaded(self, indices, self.workers), strict=True):
            if caches:
                self._cache[index] = image
            yield image


def loaded(
    items: torch.utils.data.Dataset[Any], indices: Sequence[int], workers: int, *, pinned: bool = False
) -> Iterable[Any]:
    """Return these items in order, as `workers` processes make them. With none, this process does."""
    return torch.utils.data.DataLoader(
        items,
        batch_size=None,
        sampler=indices,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=pinned,
    )


def _unchanged(item: Any) -> Any:
    return item


def _fits_in_cache(placement: Placement) -> bool:
    pixels = np.minimum(placement.resized.prod(axis=1), placement.original.prod(axis=1))
    return bool(_BYTES_PER_PIXEL * pixels.sum() <= _CACHE_BYTES)


def _no_larger(image: Image.Image, height: int, width: int) -> Image.Image:
    """Resize the image to the network's size, unless that would give it more pixels."""
    if image.height * image.width <= height * width:
        return image
    return image.resize((width, height), Image.Resampling.BILINEAR)


@functools.lru_cache(2)
def _shuffled(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
