"""The angles and outlines that a reader gives the builder, from which a dataset's oriented boxes are made."""

from array import array
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from anchorkit.geometry.oriented import from_corners, from_upright


class Orientations:
    """Holds the shapes of those rows that have one, grouped by length so that each group is one array.

    A shape is (cx, cy, w, h, angle), or the x1, y1, x2, y2 and so on of an outline, in pixels.
    """

    def __init__(self) -> None:
        self._rows: dict[int, array[int]] = defaultdict(lambda: array("q"))
        self._values: dict[int, array[float]] = defaultdict(lambda: array("d"))
        self._has_angles = False

    def add(self, row: int, shape: Sequence[float]) -> None:
        """Add the shape of an oriented box. One such row makes the whole dataset oriented."""
        self.add_polygon(row, shape)
        self._has_angles = True

    def add_polygon(self, row: int, shape: Sequence[float]) -> None:
        """Add a shape that counts only if other rows make the dataset oriented."""
        self._rows[len(shape)].append(row)
        self._values[len(shape)].extend(shape)

    def boxes(self, upright: NDArray[np.float32]) -> NDArray[np.float32] | None:
        """Return (G, 5) oriented boxes for (G, 4) xyxy ones, or None if the dataset is not oriented.

        An outline gives its least-area rectangle, and a row without a shape stays upright.
        """
        if not self._has_angles:
            return None
        with np.errstate(all="ignore"):  # The builder skips the rows that are not finite.
            boxes = from_upright(upright).astype(np.float32)
            for length, listed in self._rows.items():
                rows = np.frombuffer(listed, np.int64)
                shapes = np.frombuffer(self._values[length], np.float64).reshape(-1, length)
                boxes[rows] = shapes if length == 5 else from_corners(shapes.reshape(len(rows), -1, 2))
        return boxes
