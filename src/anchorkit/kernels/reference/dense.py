"""Builds the dense tensors that the references use and the fast kernels avoid."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.iou import overlap
from anchorkit.kernels.types import Maps, Targets


def anchor_boxes(grid: GridTables) -> Tensor:
    """Return (A, 4) float32 xyxy anchors."""
    boxes = grid.edges.new_empty(grid.num_anchors, 4)
    for first, per_cell, rows, columns, x_start, y_start, _ in grid.layout.tolist():
        cells = boxes[first::per_cell][: rows * columns].view(rows, columns, 4)
        cells[..., 0::2] = grid.edges[None, x_start : x_start + columns]
        cells[..., 1::2] = grid.edges[y_start : y_start + rows, None]
    return boxes


def flatten(maps: Maps) -> Tensor:
    """Return a head's output as (B, A, K) float32."""
    return torch.cat([view.flatten(1, 2) for view in maps], dim=1).float()


def each_image(targets: Targets) -> Iterator[tuple[int, slice]]:
    """Yield each image that has boxes, with their place among the packed ones."""
    for image, (start, stop) in enumerate(pairwise(targets.offsets.tolist())):
        if stop > start:
            yield image, slice(start, stop)


def eligible(anchors: Tensor, targets: Targets, image: int, span: slice) -> Tensor:
    """Return (G, A) bool: the pairs of a usable box and an anchor that lies within the image's bounds."""
    pairs = targets.usable[span, None].expand(-1, len(anchors))
    if targets.bounds is None:
        return pairs
    low, high = targets.bounds[image].split(2)
    return pairs & ((anchors[:, :2] >= low) & (anchors[:, 2:] < high)).all(dim=1)


def iou_matrices(grid: GridTables, targets: Targets) -> Iterator[tuple[int, slice, Tensor]]:
    """Yield what `each_image` does, with the (G, A) IoU of the image's boxes: 0 for ineligible pairs."""
    anchors = anchor_boxes(grid)
    for image, span in each_image(targets):
        iou = overlap(targets.boxes[span, None], anchors)
        yield image, span, iou * eligible(anchors, targets, image, span)


def indices(count: int, like: Tensor) -> Tensor:
    """Return the int32 numbers from 0 to `count` − 1, on the device of `like`."""
    return torch.arange(count, dtype=torch.int32, device=like.device)


def target_classes(matched: Tensor, targets: Targets) -> Tensor:
    """Return (B, A) int64: 1 + the label for positives, and 0 for the rest."""
    with_background = functional.pad(targets.labels + 1, (0, 1))
    return with_background[torch.where(matched >= 0, targets.offsets[:-1, None] + matched, -1)]
