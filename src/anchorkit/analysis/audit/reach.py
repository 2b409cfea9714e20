"""How far a box's edges lie from its anchors, which a coder with bins can predict only up to a limit.

Distances are in anchor sides, to the farthest edge, and along an oriented box's own axes.
"""

from dataclasses import replace

import numpy as np
import torch

from anchorkit.analysis.audit.batches import Batch, Ints, locate
from anchorkit.analysis.match_rules import Floats, Mask
from anchorkit.assign.windows import Windows

_PAIRS_AT_ONCE = 500_000


def least_reach_of_pairs(batch: Batch, boxes: Ints, anchors: Floats) -> Floats:
    """Return (N,): each box's least distance over pairs of (n,) packed boxes and (n, 4) xyxy anchors."""
    near, far = anchors[:, :2], anchors[:, 2:]
    centres = (near + far) / 2
    if batch.oriented_boxes is None:
        distances = _upright_reach(batch.boxes[boxes], centres, far - near)
    else:
        distances = _oriented_reach(batch.oriented_boxes[boxes], centres, far - near)
    least = np.full(len(batch.rows), np.inf, np.float32)
    np.minimum.at(least, boxes, distances)
    return least


def windows_out_of_reach(batch: Batch, windows: Windows, counts: Ints, limit: float) -> Mask:
    """Return (N,): the boxes whose distance passes `limit` from each of their (N, S) `counts` candidates."""
    if batch.oriented_boxes is not None:
        return _rotated_out_of_reach(batch, windows, counts, limit)
    metrics = batch.anchors.tables.metrics.numpy()
    origins, strides, sides = metrics[:, :2], metrics[:, 2:4], metrics[:, 4:]
    cells = windows.cells.numpy()
    boxes = batch.boxes[:, None]
    nearest = np.rint(((boxes[..., :2] + boxes[..., 2:]) / 2 - origins) / strides)
    nearest = nearest.clip(cells[..., [2, 0]], cells[..., [3, 1]] - 1)
    reach = _upright_reach(boxes, origins + nearest * strides, sides)
    return np.where(counts > 0, reach, np.inf).min(axis=1) > limit


def _rotated_out_of_reach(batch: Batch, windows: Windows, counts: Ints, limit: float) -> Mask:
    """The cell nearest to a rotated box's centre may lie outside it, so in doubt each candidate is tried."""
    # From inside a box, its farthest edge lies between half of its length and all of it.
    lengths = np.where(counts > 0, (batch.sides[:, None] / batch.shapes).max(axis=2), np.inf)
    beyond = lengths.min(axis=1) > limit
    doubtful = beyond[:, None] & (lengths / 2 <= limit)
    parts = np.cumsum((Windows(windows.cells).counts.numpy() * doubtful).sum(axis=1)) // _PAIRS_AT_ONCE
    for part in np.unique(parts[doubtful.any(axis=1)]):
        chosen = torch.from_numpy(doubtful & (parts == part)[:, None])
        pairs = replace(windows, cells=windows.cells * chosen[..., None]).pairs(batch.anchors, batch.targets)
        _, anchors = locate(batch.anchors, pairs.anchors.numpy())
        beyond &= least_reach_of_pairs(batch, pairs.boxes.numpy(), anchors) > limit
    return beyond


def _upright_reach(boxes: Floats, centres: Floats, sides: Floats) -> Floats:
    return (np.maximum(centres - boxes[..., :2], boxes[..., 2:] - centres) / sides).max(axis=-1)


def _oriented_reach(boxes: Floats, centres: Floats, sides: Floats) -> Floats:
    x, y = (centres - boxes[:, :2]).T
    cos, sin = np.cos(boxes[:, 4]), np.sin(boxes[:, 4])
    offsets = np.abs(np.stack([x * cos + y * sin, y * cos - x * sin], axis=1))
    return ((offsets + boxes[:, 2:4] / 2) / sides).max(axis=1)
