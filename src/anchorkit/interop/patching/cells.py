"""Builds anchors from a framework generator's `cell_anchors`, which it uses even if its sizes change."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import ShapeAnchors, SizeRatioAnchors, check_level_count
from anchorkit.geometry.grid import LevelEdges, Size

Cells = tuple[tuple[tuple[float, ...], ...], ...]


@dataclass(frozen=True)
class CellAnchors:
    """An anchor generator that repeats the given boxes in every cell.

    Attributes:
        cells: for each level, its anchors' xyxy pixels about the origin.
        strides, offset, infer_strides: as in `SizeRatioAnchors`.
    """

    cells: Cells
    strides: tuple[int, ...]
    offset: float = 0.0
    infer_strides: bool = False

    def __post_init__(self) -> None:
        check_level_count("The generator's cell_anchors", len(self.cells), self.strides)
        for level, boxes in enumerate(self.cells):
            if not all(left < right and top < bottom for left, top, right, bottom in boxes):
                raise AnchorkitError(f"An anchor of level {level} has no area. Use larger sizes.")

    @property
    def anchors_per_cell(self) -> tuple[int, ...]:
        return tuple(map(len, self.cells))

    def levels(self, image_size: Size, grid_sizes: Sequence[Size]) -> list[LevelEdges]:
        height, width = image_size
        levels = []
        for boxes, stride, (rows, columns) in zip(self.cells, self.strides, grid_sizes, strict=True):
            steps = (height // rows, width // columns) if self.infer_strides else (stride, stride)
            y, x = (
                ((np.arange(count) + self.offset) * step).astype(np.float32)[:, None]
                for count, step in zip((rows, columns), steps, strict=True)
            )
            cell = np.array(boxes, np.float32)
            levels.append(LevelEdges(steps, cell, x + cell[:, None, 0::2], y + cell[:, None, 1::2]))
        return levels

    def named(self, likely: SizeRatioAnchors | None) -> SizeRatioAnchors | ShapeAnchors:
        """Return a generator that can be saved, fitted and exported: `likely`, if it makes these anchors."""
        corners = [np.array(boxes) for boxes in self.cells]
        if any((level[:, :2] != -level[:, 2:]).any() for level in corners):
            raise AnchorkitError("Its cell anchors are not centred on their cell, as a recipe's are.")
        sides = [2 * level[:, 2:] for level in corners]
        if likely is not None and likely.anchors_per_cell == self.anchors_per_cell:
            made = np.concatenate(likely.cell_sides())
            if np.allclose(made, np.concatenate(sides), rtol=1e-6, atol=0):
                return likely
        return ShapeAnchors(tuple(level.tolist() for level in sides), self.strides, self.offset)

    def as_sizes_and_ratios(self) -> SizeRatioAnchors | None:
        """Recover the sizes and ratios of unrounded, size-first anchors, since detectron2 keeps neither."""
        sizes = []
        ratios = []
        for boxes in self.cells:
            sides = np.array([(right - left, bottom - top) for left, top, right, bottom in boxes])
            fractions = (Fraction(height / width).limit_denominator(1000) for width, height in sides)
            distinct = np.array([float(ratio) for ratio in dict.fromkeys(fractions)])
            if len(sides) % len(distinct) or not distinct.all():
                return None
            unit = np.stack([distinct**-0.5, distinct**0.5], axis=1)
            sizes.append(tuple(_size(group, unit) for group in sides.reshape(-1, len(distinct), 2)))
            ratios.append(tuple(distinct.tolist()))
        shared = ratios[0] if len(set(ratios)) == 1 else tuple(ratios)
        return SizeRatioAnchors(tuple(sizes), shared, self.strides, self.offset)


def read_cells(cell_anchors: Iterable[Tensor]) -> Cells:
    """Return each level's (n, 4) anchors as numbers, with one copy from their device."""
    levels = list(cell_anchors)
    boxes = map(tuple, torch.cat(levels).tolist())
    return tuple(tuple(islice(boxes, len(level))) for level in levels)


def _size(sides: NDArray[np.float64], unit: NDArray[np.float64]) -> float:
    """Return the shortest decimal that scales the (n, 2) `unit` sides to what float32 rounds to `sides`."""
    slack = np.spacing(sides.astype(np.float32)) / 2
    lowest, highest = ((sides - slack) / unit).max(), ((sides + slack) / unit).min()
    middle = float(lowest + highest) / 2
    decimals = (round(middle, digits) for digits in range(12))
    return next((size for size in decimals if lowest < size < highest), middle)
