"""Resizes a dataset by a recipe's rule, and batches the images that share one anchor grid."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from anchorkit.assign.targets import off_image_unless_valid, screened
from anchorkit.data import Dataset
from anchorkit.data.oriented import boxes_for
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.geometry.oriented import enclosing, from_upright
from anchorkit.geometry.resize import Letterbox, Placement
from anchorkit.kernels import operators
from anchorkit.kernels.types import MAX_COORDINATE, OUTSIDE, Targets
from anchorkit.recipes.recipe import Recipe

Ints = NDArray[np.int64]

# A batch's matches take 4 bytes per anchor, and the allocator reuses blocks of up to 32 MB. On COCO, half
# and twice this size were both a fifth slower.
_ANCHORS_PER_BATCH = 7_000_000
_BOXES_PER_BATCH = 20_000
# Ultralytics' augmentation keeps a box only if its sides are above this, and their ratio is below that.
_LOADER_MIN_SIDE = 2
_LOADER_MAX_ASPECT = 100


@dataclass(frozen=True)
class Batch:
    """Some images' N boxes and crowd regions, packed as an assigner takes them."""

    anchors: AnchorGrid
    targets: Targets
    rows: Ints  # (N,): each box's row in the dataset; -1 for a crowd region

    @cached_property
    def images(self) -> Ints:
        """(N,): each box's image within the batch."""
        return self.targets.images.numpy()

    @cached_property
    def objects(self) -> Ints:
        """The indices of the boxes that are not crowd regions."""
        return np.flatnonzero(self.rows >= 0)

    @property
    def boxes(self) -> NDArray[np.float32]:
        """(N, 4) xyxy input pixels. They enclose any oriented boxes."""
        return self.targets.boxes.numpy()

    @property
    def oriented_boxes(self) -> NDArray[np.float32] | None:
        """(N, 5) in input pixels and radians, if the recipe is oriented."""
        boxes = self.targets.oriented_boxes
        return None if boxes is None else boxes.numpy()

    @property
    def sides(self) -> NDArray[np.float32]:
        """(N, 2) widths and heights, along an oriented box's own axes."""
        return self.targets.sides.numpy()

    @property
    def shapes(self) -> NDArray[np.float32]:
        """(S, 2) widths and heights of the cell anchors."""
        return self.anchors.tables.metrics[:, 4:].numpy()

    @property
    def best_iou(self) -> NDArray[np.float32]:
        """(N,): the highest IoU with an anchor that training uses. An oriented box is set upright first."""
        return self._best[0].numpy()

    @property
    def best_anchor(self) -> Ints:
        """(N,): that anchor, or -1."""
        return self._best[1].numpy()

    @cached_property
    def _best(self) -> tuple[torch.Tensor, torch.Tensor]:
        targets = self.targets
        if (oriented := targets.oriented_boxes) is not None:
            centres, half = oriented[:, :2], oriented[:, 2:4] / 2
            upright = off_image_unless_valid(torch.cat([centres - half, centres + half], dim=1))
            targets = targets._replace(boxes=upright)
        return operators.best_anchors(self.anchors.tables, targets)

    def store(self, column: NDArray[Any], values: NDArray[Any]) -> None:
        """Write the batch's (N,) values to their rows of a (G,) column of the dataset."""
        column[self.rows[self.objects]] = values[self.objects]

    def owners(self, matched: NDArray[np.int32], boxes: Ints, anchors: Ints) -> Ints:
        """Return the packed box that holds each of `anchors` in the image of each of `boxes`, or -1."""
        images = self.images[boxes]
        within_image = matched[images, anchors]
        return np.where(
            (within_image >= 0) & (anchors >= 0), self.targets.offsets.numpy()[images] + within_image, -1
        )

    def alone(self, boxes: Ints) -> Iterator[tuple[Ints, Targets]]:
        """Yield some of `boxes` at a time, with targets in which each is the only box of its image."""
        step = _images_per_batch(self.anchors)
        packed = self.targets
        for start in range(0, len(boxes), step):
            chosen = torch.from_numpy(boxes[start : start + step])
            offsets = torch.arange(len(chosen) + 1)
            bounds = None if packed.bounds is None else packed.bounds[packed.images[chosen]]
            columns = packed.boxes[chosen], packed.labels[chosen], offsets[:-1], packed.roles[chosen]
            oriented = None if packed.oriented_boxes is None else packed.oriented_boxes[chosen]
            yield chosen.numpy(), Targets(*columns, offsets, bounds, False, oriented)


class ResizedDataset:
    """Where a recipe's resize puts each image and box of a dataset.

    Attributes:
        boxes: (G, 4) float32 xyxy input pixels, or (G, 5) oriented boxes if the recipe is for those.
        sides: (G, 2) float32 widths and heights in input pixels. An oriented box's longer side is first.
        deleted: (G,) whether the trainer's data loader deletes each box, so that no assigner sees it.
    """

    def __init__(self, dataset: Dataset, recipe: Recipe, trainer: str | None = None) -> None:
        self._dataset, self._recipe = dataset, recipe
        self._placement = training_placement(recipe, dataset.image_sizes, trainer)
        self.boxes = self._to_input(boxes_for(dataset, recipe.oriented), dataset.offsets)
        self._crowds = self._to_input(dataset.crowd_boxes, dataset.crowd_offsets)
        upright = enclosing(self.boxes).astype(np.float32) if recipe.oriented else self.boxes
        self._upright_sides = upright[:, 2:] + recipe.plus_one - upright[:, :2]
        self.sides = self.boxes[:, 2:4] if recipe.oriented else self._upright_sides
        if recipe.oriented:
            self._crowds = from_upright(self._crowds).astype(np.float32)
        self.deleted = np.zeros(len(self.boxes), bool)
        if trainer == "ultralytics":
            self.deleted = self._deleted_by_ultralytics()

    def grids(self) -> Iterator[tuple[AnchorGrid, Ints]]:
        """Yield each anchor grid that the dataset needs, with the images that take it."""
        padded = self._placement.padded
        order = np.lexsort(padded.T)
        for images in np.split(order, np.flatnonzero(np.diff(padded[order], axis=0).any(axis=1)) + 1):
            if len(images):
                yield self._recipe.anchors(tuple(padded[images[0]].tolist())), images

    def batches(self, anchors: AnchorGrid, images: Ints, one_by_one: bool = False) -> Iterator[Batch]:
        """Yield batches of bounded size from a grid's `images`, leaving out those that have no boxes."""
        counts = self._dataset.offsets[images + 1] - self._dataset.offsets[images]
        images = images[counts > 0]
        ends = np.cumsum(counts[counts > 0])
        start = 0
        while start < len(images):
            stop = int(np.searchsorted(ends, ends[start] + _BOXES_PER_BATCH, side="right"))
            stop = min(stop, start + (1 if one_by_one else _images_per_batch(anchors)))
            yield self._batch(anchors, images[start:stop])
            start = stop

    def _deleted_by_ultralytics(self) -> NDArray[np.bool_]:
        # It judges the enclosing box. Rounding keeps float32's error from deciding a box of exactly 2 px.
        sides = self._upright_sides.round(3)
        shorter, longer = sides.min(axis=1), sides.max(axis=1)
        return (shorter <= _LOADER_MIN_SIDE) | (longer >= _LOADER_MAX_ASPECT * shorter)

    def _to_input(self, boxes: NDArray[np.float32], offsets: Ints) -> NDArray[np.float32]:
        with np.errstate(over="ignore"):
            boxes = self._placement.to_input(boxes, np.repeat(np.arange(len(offsets) - 1), np.diff(offsets)))
        return boxes.clip(-2 * MAX_COORDINATE, 2 * MAX_COORDINATE)

    def _batch(self, anchors: AnchorGrid, images: Ints) -> Batch:
        dataset, recipe = self._dataset, self._recipe
        rows, owners = _rows_of(dataset.offsets, images)
        crowd_rows, crowd_owners = _rows_of(dataset.crowd_offsets, images)
        owners = np.concatenate([owners, crowd_owners])
        order = np.argsort(owners, kind="stable")
        boxes = np.concatenate([self.boxes[rows], self._crowds[crowd_rows]])[order]
        rows = np.concatenate([rows, np.full_like(crowd_rows, -1)])[order]

        extents = self._placement.origin[images] + self._placement.resized[images]
        targets = screened(
            # In float32, the resize can flatten a sliver. Training could not use it, so it takes no anchor.
            off_image_unless_valid(torch.from_numpy(boxes)),
            torch.from_numpy(dataset.labels[rows]),
            torch.from_numpy(rows < 0) if len(crowd_rows) else None,
            torch.from_numpy(np.searchsorted(owners[order], np.arange(len(images) + 1))),
            torch.from_numpy(extents).float(),
            max(len(dataset.class_names), 1),
            class_agnostic=recipe.box_head is not None,
            border=recipe.border,
            plus_one=recipe.plus_one,
        )
        targets.roles[torch.from_numpy((rows >= 0) & self.deleted[rows])] = OUTSIDE
        return Batch(anchors, targets, rows)


def training_placement(recipe: Recipe, image_sizes: ArrayLike, trainer: str | None) -> Placement:
    """Return where a trainer's loader puts images of these (N, 2) heights and widths, unaugmented."""
    placement = recipe.resize.place(image_sizes)
    if trainer != "ultralytics" or not isinstance(recipe.resize, Letterbox):
        return placement
    # Its loader rounds the shorter side up, where its `predict` rounds to the nearest pixel.
    original, _, padded, _ = placement
    scale = (padded / original).min(axis=1, keepdims=True)
    resized = np.minimum(np.ceil(original * scale).astype(np.int64), padded)
    return Placement(original, resized, padded, (padded - resized) // 2)


def locate(anchors: AnchorGrid, indices: Ints) -> tuple[Ints, NDArray[np.float32]]:
    """Return the (n,) shapes and (n, 4) xyxy corners of some anchors, without building all the others."""
    layout, edges = anchors.tables.layout.numpy(), anchors.tables.edges.numpy()
    per_level = np.array([level.anchors_per_cell for level in anchors.levels])
    starts = np.array([level.start for level in anchors.levels])
    levels = np.searchsorted(starts, indices, side="right") - 1
    cells, shapes = np.divmod(indices - starts[levels], per_level[levels])
    shapes += (np.cumsum(per_level) - per_level)[levels]
    _, _, _, columns, x_start, y_start, _ = layout.T
    row, column = np.divmod(cells, columns[shapes])
    x = edges.take(x_start[shapes] + column, axis=0)
    y = edges.take(y_start[shapes] + row, axis=0)
    return shapes, np.stack([x[:, 0], y[:, 0], x[:, 1], y[:, 1]], axis=1)


def _images_per_batch(anchors: AnchorGrid) -> int:
    return max(1, _ANCHORS_PER_BATCH // len(anchors))


def _rows_of(offsets: Ints, images: Ints) -> tuple[Ints, Ints]:
    """Return the rows that `images` own, and for each row its image's index in `images`."""
    counts = offsets[images + 1] - offsets[images]
    owners = np.repeat(np.arange(len(images)), counts)
    return np.arange(len(owners)) + (offsets[images] - (np.cumsum(counts) - counts))[owners], owners
