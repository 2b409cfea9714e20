"""Where the tiles of an image lie, and which of them each box touches."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_IMAGE_SIDE, MAX_TILE_PIECES, MAX_TILES
from anchorkit.settings import Settings
from anchorkit.text import option

Ints = NDArray[np.int64]
Floats = NDArray[np.floating[Any]]

TileSize = int | Literal["auto", "none"]
"""What a user gives as `tile`: a side in pixels, "auto" to have one chosen, or "none" for whole images."""

DEFAULT_OVERLAP = 0.2
MIN_VISIBLE = 0.5
"""A piece with less than this share of its box is trained as an ignore region, and not as an object."""


class Pieces(NamedTuple):
    """The P pairs of a box and a tile that it touches, ordered by box."""

    rows: Ints  # (P,) the box
    tiles: Ints  # (P,) the tile's number within its image, counted row by row
    windows: Ints  # (P, 4) that tile's xyxy


@dataclass(frozen=True)
class Tiling:
    """Square tiles that overlap. The last one of each row and column is moved back inside the image.

    Attributes:
        size: a tile's side in the image's own pixels. A tile is shorter where the image is.
        overlap: the share of `size` that neighbours have in common.
        whole_image: an image with several tiles is also seen whole, for the boxes that no tile holds.
    """

    size: int
    overlap: float = DEFAULT_OVERLAP
    whole_image: bool = True

    @staticmethod
    def of_run(settings: Settings) -> "Tiling | None":
        """Return the tiles that a run's stored settings describe, or None if it trains on whole images."""
        if not isinstance(settings.tile, int):
            return None
        overlap = DEFAULT_OVERLAP if settings.overlap is None else settings.overlap
        return Tiling(settings.tile, overlap, bool(settings.whole_image))

    @property
    def overlap_pixels(self) -> int:
        """The width of the overlap. A box with no longer side is sure to be whole in some tile."""
        return min(math.floor(round(self.overlap * self.size, 6)), self.size - 1)

    @property
    def step(self) -> int:
        """The distance between the corners of neighbouring tiles."""
        return self.size - self.overlap_pixels

    def counts(self, image_sizes: ArrayLike) -> Ints:
        """Return the (N,) number of tiles in images of these (N, 2) heights and widths."""
        return self._grid(image_sizes).prod(axis=1)

    def passes(self, image_sizes: ArrayLike) -> Ints:
        """Return the (N,) network passes that each image takes: its tiles, and any over the whole image."""
        counts = self.counts(image_sizes)
        return counts + (self.whole_image & (counts > 1))

    def windows(self, size: tuple[int, int]) -> Ints:
        """Return the (T, 4) xyxy tiles of an image of this (height, width), row by row."""
        return self.windows_of([size], np.arange(self.counts(size)[0]))

    def windows_of(self, image_sizes: ArrayLike, tiles: Ints) -> Ints:
        """Return the (n, 4) xyxy of the (n,) numbered tiles, in images of these (n, 2) sizes."""
        extents = _as_rows(image_sizes)[:, ::-1]
        rows, columns = np.divmod(tiles, self._grid(image_sizes)[:, 1])
        far = np.minimum(np.stack([columns, rows], axis=1) * self.step + self.size, extents)
        return np.concatenate([(far - self.size).clip(min=0), far], axis=1)

    def pieces(self, boxes: Floats, image_sizes: ArrayLike) -> Pieces:
        """Pair (G, 4) xyxy boxes with the tiles that they touch, in images of (G, 2) sizes or of one size."""
        sizes = np.broadcast_to(_as_rows(image_sizes), (len(boxes), 2))
        extents = sizes[:, ::-1]
        final = self._grid(sizes)[:, ::-1] - 1
        first = (np.floor((boxes[:, :2] - self.size) / self.step) + 1).clip(0, final).astype(np.int64)
        last = (np.ceil(boxes[:, 2:] / self.step) - 1).clip(first, final).astype(np.int64)
        last = np.where(boxes[:, 2:] > extents - self.size, final, last)
        across, down = (last - first + 1).T
        if (across * down).sum() > MAX_TILE_PIECES:
            raise self._too_many(f"cut the boxes into more than {MAX_TILE_PIECES:,} pieces")
        rows, places = expand(across * down)
        lower, further = np.divmod(places, across[rows])
        tiles = (first[rows, 1] + lower) * (final[rows, 0] + 1) + first[rows, 0] + further
        return Pieces(rows, tiles, self.windows_of(sizes[rows], tiles))

    def is_large(self, boxes: Floats) -> NDArray[np.bool_]:
        """Return which (G, 4) boxes have a side longer than the overlap, so that tiles may cut them."""
        return (boxes[:, 2:] - boxes[:, :2]).max(axis=1) > self.overlap_pixels

    def __str__(self) -> str:
        return f"tiles of {self.size:,} px that overlap by {100 * self.overlap:g}%"

    def _grid(self, image_sizes: ArrayLike) -> Ints:
        """Return the (N, 2) rows and columns of tiles."""
        sizes = _as_rows(image_sizes)
        grid = -(-(sizes - self.size).clip(min=0) // self.step) + 1
        counts = grid.prod(axis=1)
        if counts.max(initial=0) > MAX_TILES:
            height, width = sizes[counts.argmax()]
            raise self._too_many(
                f"cut an image of {height:,} × {width:,} px into {counts.max():,}, and the limit is "
                f"{MAX_TILES:,}"
            )
        return grid

    def _too_many(self, consequence: str) -> AnchorkitError:
        return AnchorkitError(
            f"{str(self).capitalize()} would {consequence}. Give a larger {option('tile')} or a smaller "
            f"{option('overlap')}."
        )


def same_tiles(first: Tiling | None, second: Tiling | None) -> bool:
    """Tell whether two tilings have the same size and overlap, or are both None."""
    if first is None or second is None:
        return first is second
    return (first.size, first.overlap) == (second.size, second.overlap)


def check_tile_options(tile: Any, overlap: Any) -> None:
    """Raise an error unless `tile` and `overlap` are valid. Either may be None."""
    is_side = isinstance(tile, numbers.Integral) and not isinstance(tile, bool)
    if not (0 < tile <= MAX_IMAGE_SIDE if is_side else tile in (None, "auto", "none")):
        raise AnchorkitError(
            f"{option('tile')} must be a side in pixels, such as 640, or auto or none, not {tile!r}."
        )
    if overlap is not None and not (isinstance(overlap, numbers.Real) and 0 <= float(overlap) < 1):
        raise AnchorkitError(
            f"{option('overlap')} must be a share from 0 to under 1, such as 0.2, not {overlap!r}."
        )


def refuse_overlap_alone(overlap: float | None) -> None:
    """Raise an error if an overlap was given, for a caller that has found that there are no tiles."""
    if overlap is not None:
        raise AnchorkitError(f"{option('overlap')} is the overlap of tiles. Give {option('tile')} too.")


def clip_to_windows(boxes: Floats, windows: ArrayLike) -> Floats:
    """Clip (n, 4) xyxy boxes to (n, 4) windows, or to one."""
    bounds = np.asarray(windows, boxes.dtype)
    return boxes.clip(bounds[..., [0, 1, 0, 1]], bounds[..., [2, 3, 2, 3]])


def seams_of(windows: Ints, image_sizes: ArrayLike) -> NDArray[np.float64]:
    """Return (n, 4) windows with the image's own edges moved to infinity, where they cut nothing."""
    extents = _as_rows(image_sizes)[:, ::-1]
    near = np.where(windows[:, :2] > 0, windows[:, :2], -np.inf)
    far = np.where(windows[:, 2:] < extents, windows[:, 2:], np.inf)
    return np.concatenate([near, far], axis=1)


def areas_of(boxes: Floats) -> Floats:
    """Return the (n,) areas of (n, 4) xyxy boxes. An inverted box has none."""
    return (boxes[:, 2] - boxes[:, 0]).clip(min=0) * (boxes[:, 3] - boxes[:, 1]).clip(min=0)


def expand(counts: Ints) -> tuple[Ints, Ints]:
    """Repeat each index `counts` times. Return the indices, and each one's place among its repeats."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _as_rows(image_sizes: ArrayLike) -> Ints:
    return np.asarray(image_sizes, np.int64).reshape(-1, 2)
