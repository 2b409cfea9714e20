"""Finds the anchors that are nearest to each box."""

import torch
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.reference.dense import anchor_boxes, each_image, eligible
from anchorkit.kernels.types import Targets


def nearest_anchors(
    grid: GridTables, targets: Targets, count: int, side_weight: float, per_level: bool
) -> Tensor:
    """Return each box's `count` nearest anchors, nearest first: (N, levels or 1, count) int64, or -1.

    The squared distance is (Δx² + Δy²) + `side_weight` · (Δwidth² + Δheight²), between centres and sides.
    """
    anchors = anchor_boxes(grid)
    starts = {level: first for first, *_, level in reversed(grid.layout.tolist())}
    limits = [*sorted(starts.values()), len(anchors)] if per_level else [0, len(anchors)]
    nearest = targets.labels.new_full((len(targets.boxes), len(limits) - 1, count), -1)
    for image, span in each_image(targets):
        boxes = targets.boxes[span, None]
        shift = 0.5 * (boxes[..., :2] + boxes[..., 2:]) - 0.5 * (anchors[:, :2] + anchors[:, 2:])
        stretch = (boxes[..., 2:] - boxes[..., :2]) - (anchors[:, 2:] - anchors[:, :2])
        distance = shift.square().sum(dim=-1) + side_weight * stretch.square().sum(dim=-1)
        distance.masked_fill_(~eligible(anchors, targets, image, span), torch.inf)
        for group in range(len(limits) - 1):
            values, order = distance[:, limits[group] : limits[group + 1]].sort(dim=1, stable=True)
            found = torch.where(values.isfinite(), order + limits[group], -1)[:, :count]
            nearest[span, group, : found.shape[1]] = found
    return nearest
