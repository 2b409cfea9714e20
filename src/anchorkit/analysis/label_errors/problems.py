"""Finds the label problems that need no model: duplicates, conflicts, whole-image boxes and leaks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from anchorkit.data import Dataset
from anchorkit.data.layout import lists_split
from anchorkit.detect.overlaps import box_iou
from anchorkit.detect.selectors import UNLIMITED
from anchorkit.detect.suppression import NMS
from anchorkit.files import file_digest
from anchorkit.geometry.oriented import from_upright, intersection

BOX_KINDS = "duplicate-box", "conflicting-class", "whole-image-box"
SAME_PLACE_IOU = 0.9
WHOLE_SIDE = 0.98
"""A box fills its image if it spans this share of both the width and the height."""


class LabelProblem(NamedTuple):
    """One problem, where it was read, and the other box or image that is involved, if any."""

    kind: str
    location: str
    image: str
    other: str | None


@dataclass(frozen=True, eq=False)
class LabelProblems:
    """The problems in a dataset's labels.

    Attributes:
        by_box: (G,) each box's kind of problem, or "". Of several boxes in one place, the first has none.
        leaks: for each validation or test image whose file is also in train, the training image's index.
    """

    dataset: Dataset
    by_box: NDArray[np.str_]
    leaks: dict[int, int]

    @property
    def counts(self) -> dict[str, int]:
        """The number of problems of each kind."""
        return {kind: int((self.by_box == kind).sum()) for kind in BOX_KINDS} | {
            "leaked-image": len(self.leaks)
        }

    def examples(self, limit: int) -> Iterator[LabelProblem]:
        """Yield the first `limit` problems of each kind."""
        dataset = self.dataset
        for kind in BOX_KINDS:
            for row in np.flatnonzero(self.by_box == kind)[:limit].tolist():
                other = None if kind == "whole-image-box" else dataset.box_location(self._original(row))
                image = dataset.image_names[dataset.box_images[row]]
                yield LabelProblem(kind, dataset.box_location(row), image, other)
        yield from islice(self.leaked_images(), limit)

    def leaked_images(self) -> Iterator[LabelProblem]:
        """Yield each validation or test image that is also in train."""
        for index, original in self.leaks.items():
            yield LabelProblem(
                "leaked-image", self._file(index), self.dataset.image_names[index], self._file(original)
            )

    def _original(self, row: int) -> int:
        """Return the earlier box of the image that this one repeats or contradicts."""
        dataset = self.dataset
        earlier = np.arange(dataset.offsets[dataset.box_images[row]], row)
        same_class = dataset.labels[earlier] == dataset.labels[row]
        earlier = earlier[same_class == (self.by_box[row] == "duplicate-box")]
        boxes = _own_boxes(dataset)
        iou = box_iou(torch.tensor(boxes[earlier]), torch.tensor(boxes[[row]]))
        return int(earlier[int(iou.argmax())])

    def _file(self, index: int) -> str:
        return str(self.dataset.image_paths[index] or self.dataset.image_names[index])


def find_label_problems(dataset: Dataset) -> LabelProblems:
    """Check every box, and compare the validation and test images' bytes with the training images'."""
    duplicate = _repeats(dataset, dataset.labels)
    conflicting = np.zeros_like(duplicate)
    distinct = dataset.with_boxes(~duplicate)
    conflicting[~duplicate] = _repeats(distinct, np.zeros_like(distinct.labels))

    kinds = np.select([duplicate, conflicting, _fills_image(dataset)], BOX_KINDS, "")
    return LabelProblems(dataset, kinds, _leaks(dataset))


def _own_boxes(dataset: Dataset) -> NDArray[np.float32]:
    """Return the boxes as they were drawn, since two that cross can have one enclosing box."""
    return dataset.boxes if dataset.oriented_boxes is None else dataset.oriented_boxes


def _fills_image(dataset: Dataset) -> NDArray[np.bool_]:
    image_sides = dataset.image_sizes[dataset.box_images, ::-1]
    sides = dataset.boxes[:, 2:].clip(0, image_sides) - dataset.boxes[:, :2].clip(0, image_sides)
    fills = (sides >= WHOLE_SIDE * image_sides).all(axis=1)
    if dataset.oriented_boxes is not None:  # A thin diagonal box spans its image too.
        images = from_upright(np.pad(image_sides[fills], ((0, 0), (2, 0))))
        covered = intersection(dataset.oriented_boxes[fills], images)
        fills[fills] = covered >= WHOLE_SIDE**2 * image_sides[fills].prod(axis=1)
    return fills


def _repeats(dataset: Dataset, groups: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return (G,): the boxes that lie where an earlier box of their image and group does."""
    if not len(dataset.boxes):
        return np.zeros(0, bool)
    boxes, classes, offsets = map(torch.tensor, (_own_boxes(dataset), groups, dataset.offsets))
    return ~NMS(SAME_PLACE_IOU).keep(boxes, classes, offsets, UNLIMITED, (1, 1)).numpy()


def _leaks(dataset: Dataset) -> dict[int, int]:
    listings = list(enumerate(dataset.image_listings))
    training = [index for index, listing in listings if lists_split(listing, "train")]
    held_out = [
        index for index, listing in listings if lists_split(listing, "val") or lists_split(listing, "test")
    ]
    if not (training and held_out):
        return {}
    sizes = {
        index: path.stat().st_size for index in {*training, *held_out} if (path := dataset.image_paths[index])
    }
    # Only files of equal size can be equal, so most are never read.
    shared_sizes = {sizes.get(index) for index in training} & {sizes.get(index) for index in held_out}
    digests = {
        index: file_digest(dataset.image_paths[index]) for index in sizes if sizes[index] in shared_sizes
    }
    originals = {digests[index]: index for index in reversed(training) if digests.get(index)}
    leaks = {index: originals[digests[index]] for index in held_out if digests.get(index) in originals}
    listed_twice = {index: index for index in set(training) & set(held_out)}
    return dict(sorted((listed_twice | leaks).items()))
