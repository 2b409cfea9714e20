"""Builds and caches the anchor grid of a generator and an input size."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import AnchorGenerator, check_level_count
from anchorkit.geometry.grid import AnchorGrid, Size
from anchorkit.limits import MAX_ANCHORS, MAX_IMAGE_SIDE

CACHED_GRIDS = 32


def as_size(value: Any, name: str = "image_size") -> Size:
    """Return (height, width) as Python integers, from a pair or from a square's side."""
    try:
        height, width = map(operator.index, (value, value) if isinstance(value, int) else value)
    except (TypeError, ValueError):
        raise AnchorkitError(f"{name} must be (height, width) in whole numbers, not {value!r}.") from None
    if not (0 < height <= MAX_IMAGE_SIDE and 0 < width <= MAX_IMAGE_SIDE):
        raise AnchorkitError(f"{name} is {height} × {width}; each side must be from 1 to {MAX_IMAGE_SIDE:,}.")
    return height, width


def default_grid_sizes(strides: Sequence[int], image_size: Size) -> tuple[Size, ...]:
    """Return each level's rows and columns: ⌈side / stride⌉."""
    height, width = image_size
    return tuple((-(-height // stride), -(-width // stride)) for stride in strides)


@functools.lru_cache(CACHED_GRIDS)
def anchor_grid(
    generator: AnchorGenerator,
    image_size: Size,
    grid_sizes: tuple[Size, ...] | None,
    device: torch.device,
    plus_one: bool,
) -> AnchorGrid:
    """Return the generator's grid over an input of `image_size` pixels."""
    grid_sizes = grid_sizes or default_grid_sizes(generator.strides, image_size)
    check_level_count("grid_sizes", len(grid_sizes), generator.strides)
    if any(rows > image_size[0] or columns > image_size[1] for rows, columns in grid_sizes):
        raise AnchorkitError(f"grid_sizes {list(grid_sizes)} has more cells than {image_size} has pixels.")
    count = sum(
        rows * columns * n for (rows, columns), n in zip(grid_sizes, generator.anchors_per_cell, strict=True)
    )
    if count > MAX_ANCHORS:
        raise AnchorkitError(
            f"An input of {image_size[0]} × {image_size[1]} would have {count:,} anchors, past the limit of "
            f"{MAX_ANCHORS:,}. Use a smaller input or larger strides."
        )
    return AnchorGrid(generator.levels(image_size, grid_sizes), image_size, device, plus_one)
