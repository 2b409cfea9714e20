"""Anchor generators. Each repeats its framework's float operations, because exact ties decide matches."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple, Protocol, Self, runtime_checkable

import msgspec
import numpy as np
from numpy.typing import NDArray

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import LevelEdges, Size
from anchorkit.part import Count, Fraction, Part, Positive

Strides = Annotated[tuple[Count, ...], msgspec.Meta(min_length=1, max_length=32)]
Numbers = Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1, max_length=64)]
# One list for all levels, or a list for each.
PerLevel = Annotated[tuple[Positive | Numbers, ...], msgspec.Meta(min_length=1, max_length=64)]
Shapes = Annotated[tuple[tuple[Positive, Positive], ...], msgspec.Meta(min_length=1, max_length=256)]


class GeneratorTraits(NamedTuple):
    """What an anchor generator may declare.

    Attributes:
        is_points: only the anchors' centres matter, and not their sizes.
        offset: where the anchors' centre lies in a cell, as a fraction of the stride. It is None if the
            anchors are not one cell's anchors repeated at every stride.
        infer_strides: the cells are spread over the input, and are not exactly one stride apart.
    """

    is_points: bool = False
    offset: float | None = None
    infer_strides: bool = False

    @property
    def centre(self) -> float:
        """The offset, or else the middle of the cell."""
        return 0.5 if self.offset is None else self.offset


@runtime_checkable
class AnchorGenerator(Hashable, Protocol):
    """Lays anchors over an image. It may also declare `GeneratorTraits` and `PartHooks`."""

    @property
    def strides(self) -> tuple[int, ...]:
        """Each level's nominal stride in pixels, finest first."""

    @property
    def anchors_per_cell(self) -> tuple[int, ...]:
        """Each level's count of anchors in a cell."""

    def levels(self, image_size: Size, grid_sizes: Sequence[Size]) -> list[LevelEdges]:
        """Return each level's edges, given the padded input's size and each level's rows and columns."""


@dataclass(frozen=True)
class SizeRatioAnchors(Part):
    """Puts an anchor of every size and aspect ratio in every cell, as RetinaNet and Faster R-CNN do.

    An anchor of size s and ratio r is s / √r wide and s · √r high, centred at (index + offset) · stride.

    Attributes:
        sizes: square roots of the anchors' areas in pixels; one list for all levels, or a list for each.
        ratios: height over width; one list for all levels, or a list for each.
        strides: pixels between cells, for each level.
        offset: where the anchors' centre lies in the cell, as a fraction of the stride.
        order: which of size and ratio changes more slowly within a cell.
        rounding: "corners" rounds each half-side to a whole pixel, as torchvision does. "cell" rounds each
            ratio's sides at the size of one cell and then scales them, as the 2015 Faster R-CNN does.
        infer_strides: space the cells by ⌊image / grid⌋ on each axis, as torchvision does.
    """

    sizes: PerLevel
    ratios: PerLevel
    strides: Strides
    offset: Fraction = 0.0
    order: Literal["size-first", "ratio-first"] = "size-first"
    rounding: Literal["none", "corners", "cell"] = "none"
    infer_strides: bool = False

    def _check(self) -> None:
        for level, sides in enumerate(self.cell_sides()):
            if not (sides > 0).all():
                raise AnchorkitError(f"An anchor of level {level} rounds to no area. Use larger sizes.")

    @property
    def sizes_by_level(self) -> tuple[tuple[float, ...], ...]:
        return _by_level("sizes", self.sizes, self.strides)

    @property
    def ratios_by_level(self) -> tuple[tuple[float, ...], ...]:
        return _by_level("ratios", self.ratios, self.strides)

    @property
    def anchors_per_cell(self) -> tuple[int, ...]:
        return tuple(len(s) * len(r) for s, r in zip(self.sizes_by_level, self.ratios_by_level, strict=True))

    def cell_sides(self) -> list[NDArray[np.float64]]:
        """Return each level's (n, 2) anchor widths and heights, in pixels."""
        levels = zip(self.sizes_by_level, self.ratios_by_level, self.strides, strict=True)
        return [
            self._sides(np.array(sizes)[:, None], np.array(ratios), stride)
            for sizes, ratios, stride in levels
        ]

    def levels(self, image_size: Size, grid_sizes: Sequence[Size]) -> list[LevelEdges]:
        height, width = image_size
        levels = []
        for sides, stride, (rows, columns) in zip(self.cell_sides(), self.strides, grid_sizes, strict=True):
            steps = (height // rows, width // columns) if self.infer_strides else (stride, stride)
            levels.append(tile(sides, steps, self.offset, (rows, columns)))
        return levels

    def with_finer_level(self) -> Self:
        sizes, ratios = self.sizes_by_level, self.ratios_by_level
        halved = tuple(size / 2 for size in sizes[0])
        return replace(self, sizes=(halved, *sizes), ratios=(ratios[0], *ratios), strides=finer(self.strides))

    def with_coarser_level(self) -> Self:
        sizes, ratios = self.sizes_by_level, self.ratios_by_level
        doubled = tuple(2 * size for size in sizes[-1])
        return replace(
            self, sizes=(*sizes, doubled), ratios=(*ratios, ratios[-1]), strides=coarser(self.strides)
        )

    def with_levels(self, kept: slice) -> Self:
        sizes, ratios = self.sizes_by_level[kept], self.ratios_by_level[kept]
        return replace(self, sizes=sizes, ratios=ratios, strides=self.strides[kept])

    def _sides(
        self, sizes: NDArray[np.float64], ratios: NDArray[np.float64], stride: int
    ) -> NDArray[np.float64]:
        if self.rounding == "corners":
            root = np.sqrt(ratios.astype(np.float32))
            scales = sizes.astype(np.float32)
            sides = 2 * np.round(np.stack([1 / root * scales, root * scales], axis=-1) / 2)
        elif self.rounding == "cell":
            widths = np.round(np.sqrt(stride**2 / ratios))
            sides = np.stack([widths, np.round(widths * ratios)], axis=-1) * (sizes / stride)[..., None]
        else:
            widths = np.sqrt(sizes**2 / ratios)
            sides = np.stack([widths, ratios * widths], axis=-1)
        ordered = sides if self.order == "size-first" else sides.transpose(1, 0, 2)
        return ordered.reshape(-1, 2).astype(np.float64)


@dataclass(frozen=True)
class ShapeAnchors(Part):
    """Puts anchors of the listed widths and heights in every cell, as YOLOv3 to v5 do.

    Attributes:
        shapes: for each level, its anchors' (width, height) in pixels, in the order of YOLO's configs.
        strides: pixels between cells, for each level.
        offset: where the anchors' centre lies in the cell, as a fraction of the stride.
    """

    shapes: tuple[Shapes, ...]
    strides: Strides
    offset: Fraction = 0.5

    def _check(self) -> None:
        check_level_count("shapes", len(self.shapes), self.strides)

    @property
    def anchors_per_cell(self) -> tuple[int, ...]:
        return tuple(map(len, self.shapes))

    def levels(self, image_size: Size, grid_sizes: Sequence[Size]) -> list[LevelEdges]:
        return [
            tile(np.array(shapes), (stride, stride), self.offset, grid_size)
            for shapes, stride, grid_size in zip(self.shapes, self.strides, grid_sizes, strict=True)
        ]

    def with_finer_level(self) -> Self:
        halved = tuple((width / 2, height / 2) for width, height in self.shapes[0])
        return replace(self, shapes=(halved, *self.shapes), strides=finer(self.strides))

    def with_coarser_level(self) -> Self:
        doubled = tuple((2 * width, 2 * height) for width, height in self.shapes[-1])
        return replace(self, shapes=(*self.shapes, doubled), strides=coarser(self.strides))

    def with_levels(self, kept: slice) -> Self:
        return replace(self, shapes=self.shapes[kept], strides=self.strides[kept])


@dataclass(frozen=True)
class SSDPriors(Part):
    """Puts SSD's priors in every cell: two squares, then a wide and a tall box for each ratio.

    Attributes:
        sizes: the small square's side in pixels for each level, and one more at the end. A level's large
            square is the geometric mean of its size and the next.
        ratios: long side over short side; one list for all levels, or a list for each.
        strides: pixels between cells, for each level.
        reference_size: if given, sizes are for a square input of this side, and stretch with the input.
        cap_sides: cap each side at the image's, as torchvision does.
        infer_strides: spread the cells evenly over the image, as torchvision's SSDlite does.
    """

    sizes: Numbers
    ratios: PerLevel
    strides: Strides
    reference_size: Count | None = None
    cap_sides: bool = False
    infer_strides: bool = False

    def _check(self) -> None:
        levels = len(self.ratios_by_level)
        if len(self.sizes) != levels + 1:
            raise AnchorkitError(
                f"sizes has {len(self.sizes)} entries but strides has {levels} levels. "
                f"Give {levels + 1}: one for each level, and one to close the last."
            )

    @property
    def ratios_by_level(self) -> tuple[tuple[float, ...], ...]:
        return _by_level("ratios", self.ratios, self.strides)

    @property
    def anchors_per_cell(self) -> tuple[int, ...]:
        return tuple(2 + 2 * len(ratios) for ratios in self.ratios_by_level)

    def levels(self, image_size: Size, grid_sizes: Sequence[Size]) -> list[LevelEdges]:
        height, width = image_size
        levels = []
        for index, (stride, (rows, columns)) in enumerate(zip(self.strides, grid_sizes, strict=True)):
            steps = (height / rows, width / columns) if self.infer_strides else (stride, stride)
            # torchvision finds the corners as float32 fractions of the image, and scales them last.
            unit = np.array([self.reference_size or width, self.reference_size or height])
            half = (self._sides(index) / unit).astype(np.float32).clip(max=1 if self.cap_sides else None) / 2
            x = _spans((np.arange(columns, dtype=np.float32) + 0.5) / (width / steps[1]), half[:, 0]) * width
            y = _spans((np.arange(rows, dtype=np.float32) + 0.5) / (height / steps[0]), half[:, 1]) * height
            levels.append(LevelEdges(steps, _centred(half * np.array([width, height], np.float32)), x, y))
        return levels

    def cell_sides(self) -> list[NDArray[np.float64]]:
        """Return each level's (n, 2) prior widths and heights, in pixels, before any stretch or cap."""
        return [self._sides(level) for level in range(len(self.strides))]

    def with_finer_level(self) -> Self:
        sizes = self.sizes[0] / 2, *self.sizes
        ratios = self.ratios_by_level
        return replace(self, sizes=sizes, ratios=(ratios[0], *ratios), strides=finer(self.strides))

    def with_coarser_level(self) -> Self:
        sizes = *self.sizes, 2 * self.sizes[-1]
        ratios = self.ratios_by_level
        return replace(self, sizes=sizes, ratios=(*ratios, ratios[-1]), strides=coarser(self.strides))

    def with_levels(self, kept: slice) -> Self:
        sizes = (*self.sizes[:-1][kept], self.sizes[1:][kept][-1])
        return replace(self, sizes=sizes, ratios=self.ratios_by_level[kept], strides=self.strides[kept])

    def _sides(self, level: int) -> NDArray[np.float64]:
        small = self.sizes[level]
        large = math.sqrt(small * self.sizes[level + 1])
        sides = [(small, small), (large, large)]
        for root in map(math.sqrt, self.ratios_by_level[level]):
            sides += [(small * root, small / root), (small / root, small * root)]
        return np.array(sides)


def finer(strides: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides with half the finest in front."""
    return strides[0] // 2, *strides


def coarser(strides: tuple[int, ...]) -> tuple[int, ...]:
    """Return the strides with twice the coarsest at the end."""
    return *strides, 2 * strides[-1]


def check_level_count(name: str, count: int, strides: Sequence[int]) -> None:
    """Refuse a setting that has `count` entries unless that is one for each level."""
    if count != len(strides):
        raise AnchorkitError(
            f"{name} has {count} entries but there are {len(strides)} levels (strides {list(strides)}). "
            "Give one entry for each level, or change strides."
        )


def _by_level(name: str, values: PerLevel, strides: Sequence[int]) -> tuple[tuple[float, ...], ...]:
    lists = tuple(value for value in values if isinstance(value, tuple))
    numbers = tuple(value for value in values if not isinstance(value, tuple))
    if lists and numbers:
        raise AnchorkitError(
            f"{name} mixes numbers and lists. Give one list of numbers, or a list for each level."
        )
    if len(lists) <= 1:
        return (lists or (numbers,)) * len(strides)
    check_level_count(name, len(lists), strides)
    return lists


def tile(
    sides: NDArray[np.float64], stride: tuple[float, float], offset: float, grid_size: Size
) -> LevelEdges:
    """Repeat anchors of (n, 2) widths and heights in every cell of a level. All lengths are in pixels."""
    half = (sides / 2).astype(np.float32)
    y, x = (
        ((np.arange(n) + offset) * step).astype(np.float32) for n, step in zip(grid_size, stride, strict=True)
    )
    return LevelEdges(stride, _centred(half), _spans(x, half[:, 0]), _spans(y, half[:, 1]))


def _spans(centres: NDArray[np.floating], half_sides: NDArray[np.floating]) -> NDArray[np.float32]:
    return np.stack([centres - half_sides[:, None], centres + half_sides[:, None]], axis=-1, dtype=np.float32)


def _centred(half_sides: NDArray[np.floating]) -> NDArray[np.float32]:
    return np.concatenate([-half_sides, half_sides], axis=1, dtype=np.float32)
