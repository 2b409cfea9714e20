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
        turned = None if self.oriented_boxes is None else self.oriented_boxes[rows]
        return Detections(self.images[rows], self.boxes[rows], self.scores[rows], self.labels[rows], turned)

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
        return changed[(changed.images >= 0) & (changed.labels >= 0)]

    def top(self, count: int, *, per_class: bool = False) -> "Detections":
        """Return the `count` most confident detections of each image, or of each class in each image.

        The result is ordered by image, then by class if `per_class`, and then by falling confidence.
        """
        groups = self.images
        if per_class:
            groups = self.images * (self.labels.max(initial=0) + 1) + self.labels
        order = np.lexsort([-self.scores, groups])
        ranks = np.arange(len(order)) - np.searchsorted(groups[order], groups[order])
        return self[order[ranks < min(count, len(order))]]
