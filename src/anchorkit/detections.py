"""The columnar type that holds detections, from any model or results file."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anchorkit.errors import AnchorkitError
from anchorkit.geometry import oriented


@dataclass(frozen=True, eq=False)
class Detections:
    """D detections in any number of images, with one array for each property.

    Attributes:
        images: (D,) int64 index of each detection's image.
        boxes: (D, 4) float64 xyxy, in that image's pixels.
        scores: (D,) float64 confidences.
        labels: (D,) int64 class indices.
        oriented_boxes: (D, 5) float64 centre x, centre y, width, height and angle in radians, or None for
            upright detections. `boxes` then holds the upright box that encloses each.
    """

    images: NDArray[np.int64]
    boxes: NDArray[np.float64]
    scores: NDArray[np.float64]
    labels: NDArray[np.int64]
    oriented_boxes: NDArray[np.float64] | None = None

    @staticmethod
    def from_arrays(
        images: ArrayLike, boxes: ArrayLike, scores: ArrayLike, labels: ArrayLike
    ) -> "Detections":
        """Build detections from lists, arrays or CPU tensors. `images` may be one index for all of them.

        `boxes` are (D, 4) xyxy, or (D, 5) oriented boxes.
        """
        confidences = np.asarray(scores, np.float64)
        values = np.asarray(boxes, np.float64)
        is_oriented = values.ndim == 2 and values.shape[1] == 5
        return Detections(
            np.full(len(confidences), images, np.int64),
            oriented.enclosing(values) if is_oriented else values.reshape(-1, 4),
            confidences,
            np.asarray(labels, np.int64),
            values if is_oriented else None,
        )

    @staticmethod
    def from_image(image: int, columns: Mapping[str, Any]) -> "Detections":
        """Build one image's detections from the dict of "boxes", "scores" and "labels" that a model gives."""
        return Detections.from_arrays(image, columns["boxes"], columns["scores"], columns["labels"])

    @staticmethod
    def concatenate(parts: Iterable["Detections"]) -> "Detections":
        """Join parts in order. Those that are not empty must be all upright or all oriented."""
        listed = list(parts) or [Detections.from_arrays([], [], [], [])]
        turned = [part.oriented_boxes for part in listed if part.oriented_boxes is not None]
        if any(len(part) and part.oriented_boxes is None for part in listed):
            if any(map(len, turned)):
                raise AnchorkitError(
                    "Some detections are oriented, with five columns, and others are upright, with four. "
                    "Give one kind for every image."
                )
            turned = []
        return Detections(
            np.concatenate([part.images for part in listed]),
            np.concatenate([part.boxes for part in listed]),
            np.concatenate([part.scores for part in listed]),
            np.concatenate([part.labels for part in listed]),
            np.concatenate(turned) if turned else None,
        )

    @property
    def own_boxes(self) -> NDArray[np.float64]:
        """The boxes as the source gave them: (D, 5) if they are oriented, and otherwise (D, 4)."""
        return self.boxes if self.oriented_boxes is None else self.oriented_boxes

    def upright(self) -> "Detections":
        """Return the same detections with only their enclosing boxes."""
        return replace(self, oriented_boxes=None)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, rows: NDArray[Any] | slice) -> "Detections":
        """Return the detections that a mask, an array of indices or a slice selects."""
        indices = np.arange(len(self))[rows]
        # Indexing the rows of a table is several times slower than `take`.
        return Detections(
            self.images[indices],
            self.boxes.take(indices, axis=0),
            self.scores[indices],
            self.labels[indices],
            None if self.oriented_boxes is None else self.oriented_boxes.take(indices, axis=0),
        )

    def in_image(self, image: int) -> dict[str, Any]:
        """Return one image's detections as a dict of "boxes", "scores" and "labels"."""
        own = self[self.images == image]
        return {"boxes": own.own_boxes, "scores": own.scores, "labels": own.labels}

    def renumbered(
        self, *, images: NDArray[np.int64] | None = None, labels: NDArray[np.int64] | None = None
    ) -> "Detections":
        """Look each image index or label up in a table, and drop the detections that it maps to -1."""
        changed = replace(
            self,
            images=self.images if images is None else images[self.images],
            labels=self.labels if labels is None else labels[self.labels],
        )
        known = (changed.images >= 0) & (changed.labels >= 0)
        return changed if known.all() else changed[known]

    def top(self, count: int, *, per_class: bool = False) -> "Detections":
        """Return the `count` most confident detections of each image, or of each class in each image.

        The result is ordered by image, then by class if `per_class`, and then by falling confidence.
        """
        groups = self.images
        if per_class:
            groups = self.images * (self.labels.max(initial=0) + 1) + self.labels
        return self[most_confident(self.scores, groups, count)]


def by_confidence(
    scores: NDArray[np.float64], groups: NDArray[np.int64], ties: NDArray[np.int64] | None = None
) -> NDArray[np.int64]:
    """Return the (D,) order by group, then by falling score, then by `ties`, and then by row.

    `groups` and `ties` must not be negative.
    """
    if ties is None:
        order = stable_order(-scores)
    else:
        order = _radix_order(ties)
        order = order[stable_order(-scores[order])]
    return order[_radix_order(groups[order])]


def most_confident(scores: NDArray[np.float64], groups: NDArray[np.int64], count: int) -> NDArray[np.int64]:
    """Return the rows of each group's `count` highest scores, in the order of `by_confidence`."""
    order = by_confidence(scores, groups)
    if count >= len(order):
        return order
    ranked = groups[order]
    is_kept = np.ones(len(order), bool)
    is_kept[count:] = ranked[count:] != ranked[: len(order) - count]
    return order[is_kept]


def stable_order(values: NDArray[np.float64]) -> NDArray[np.int64]:
    """Return `np.argsort(values, kind="stable")`, in a fraction of its time.

    NumPy sorts plain integers with SIMD. So each value becomes an integer whose last bits are its row. That
    drops the value's own last bits, which a stable sort of the almost sorted result makes up for.
    """
    bits = (values.astype(np.float64, copy=False) + 0.0).view(np.int64)  # The sum turns -0.0 into 0.0.
    keys = bits ^ ((bits >> 63) & np.iinfo(np.int64).max)  # Negative floats count backwards.
    row_mask = (1 << len(values).bit_length()) - 1
    keys &= ~row_mask
    keys |= np.arange(len(values))
    keys.sort()
    keys &= row_mask
    return keys[np.argsort(values[keys], kind="stable")]


def _radix_order(values: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the stable argsort of integers from 0 up. NumPy sorts 16 bits at a time without comparing."""
    order = np.argsort(values.astype(np.uint16), kind="stable")
    for shift in range(16, int(values.max(initial=0)).bit_length(), 16):
        order = order[np.argsort((values >> shift).astype(np.uint16)[order], kind="stable")]
    return order
