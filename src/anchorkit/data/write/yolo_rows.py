"""The rows of YOLO's label files.

Trainers drop an image if the centre or the size of one of its boxes is outside 0 to 1, so such a box is
clipped. They test an oriented box's enclosing box, so its corners may lie outside the image.
"""

import numpy as np
from numpy.typing import NDArray

from anchorkit.geometry.clipping import clipped
from anchorkit.geometry.oriented import corners

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]

_DECIMALS = 8  # Float32 boxes have no more, and the rest would be the noise of a sine or a cosine.
_SLACK = 1e-6  # What float32 may add to an oriented box that fills its image. Ultralytics allows far more.


def label_rows(
    boxes: NDArray[np.floating],
    labels: NDArray[np.int64],
    offsets: NDArray[np.int64],
    sizes: NDArray[np.int64],
) -> tuple[list[str], NDArray[np.int64]]:
    """Return the row of each xyxy or oriented box, and the indices of those that had to be clipped."""
    extents = np.repeat(sizes[:, ::-1], np.diff(offsets), axis=0).astype(np.float64)
    values_of = _oriented_values if boxes.shape[1] == 5 else _upright_values
    values, was_clipped = values_of(boxes.astype(np.float64), extents)
    template = "%d" + " %.10g" * values.shape[1]
    rows = [template % (label, *row) for label, row in zip(labels.tolist(), values.tolist(), strict=True)]
    return rows, np.flatnonzero(was_clipped)


def _upright_values(boxes: Floats, extents: Floats) -> tuple[Floats, Mask]:
    points = boxes.reshape(-1, 2, 2) / extents[:, None]
    rejected = _is_rejected(points, slack=0)
    points[rejected] = points[rejected].clip(0, 1)
    return _centres_and_sizes(points), rejected


def _oriented_values(boxes: Floats, extents: Floats) -> tuple[Floats, Mask]:
    points = corners(boxes) / extents[:, None]
    rejected = _is_rejected(points, _SLACK)
    pieces, _ = clipped(boxes[rejected], np.pad(extents[rejected], ((0, 0), (2, 0))))
    points[rejected] = corners(pieces) / extents[rejected, None]
    # A piece keeps its angle, so a wide diagonal one still reaches past the image.
    still_rejected = _is_rejected(points, _SLACK)
    points[still_rejected] = points[still_rejected].clip(0, 1)
    return points.reshape(-1, 8).round(_DECIMALS) + 0.0, rejected  # The sum turns -0.0 into 0.0.


def _is_rejected(points: Floats, slack: float) -> Mask:
    values = _centres_and_sizes(points)
    return np.any((values < -slack) | (values > 1 + slack), axis=1)


def _centres_and_sizes(points: Floats) -> Floats:
    """Return the (G, 4) centres and sizes of the upright boxes around (G, K, 2) points."""
    low = points.min(axis=1)
    high = points.max(axis=1)
    return np.hstack([(low + high) / 2, high - low])
