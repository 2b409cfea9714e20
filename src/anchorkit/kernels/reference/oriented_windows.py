"""Finds the anchors whose centres lie in oriented boxes.

A box's *outline* is the oriented box in which it looks for centres: itself, with any short side widened. The
window of the outline's enclosing box holds them all, and each centre in that window is then tested.
"""

import torch
from torch import Tensor

from anchorkit.geometry import rotated
from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.reference.centres import anchor_cells, in_windows
from anchorkit.kernels.reference.dense import anchor_boxes, each_image
from anchorkit.kernels.types import MAX_COORDINATE, Targets


def outline_boxes(
    boxes: Tensor, widen_below: float, min_side: float, drop_below: float, margin: float
) -> tuple[Tensor, Tensor]:
    """Return the (N, 5) outlines of (N, 5) float32 oriented boxes, and the (N, 4) xyxy boxes around them.

    A box that is not finite, has no area or has a side under `drop_below` pixels gets the outline
    (0, 0, 1, 1, 0), and an enclosing box of four zeros.

    Args:
        widen_below: a side under this many pixels becomes `min_side`.
        margin: pixels added to the enclosing box on every side.
    """
    sides = boxes[:, 2:4]
    valid = (boxes.abs() <= MAX_COORDINATE).all(dim=1) & ((sides > 0) & (sides >= drop_below)).all(dim=1)
    widened = torch.cat([boxes[:, :2], torch.where(sides < widen_below, min_side, sides), boxes[:, 4:]], 1)
    outlines = torch.where(valid[:, None], widened, boxes.new_tensor([0, 0, 1, 1, 0]))
    enclosing = rotated.enclosing(outlines) + boxes.new_tensor([-margin, -margin, margin, margin])
    return outlines, torch.where(valid[:, None], enclosing, 0)


def scan_outlines(
    grid: GridTables, targets: Targets, windows: Tensor, outlines: Tensor
) -> tuple[Tensor, Tensor]:
    """Find the anchors of each box's windows whose centres lie in its outline.

    Returns their (N, S) int32 counts, and (B, A) bool: the anchors that some box of the image holds.
    """
    counts = windows.new_zeros(windows.shape[:2])
    marked = windows.new_zeros((targets.batch_size, grid.num_anchors), dtype=torch.bool)
    shapes = anchor_cells(grid)[0]
    for image, span in each_image(targets):
        held = in_outlines(grid, windows[span], outlines[span])
        counts[span].index_add_(1, shapes, held.int())
        marked[image] = held.any(dim=0)
    return counts, marked


def in_outlines(grid: GridTables, windows: Tensor, outlines: Tensor) -> Tensor:
    """Return (G, A) bool: the anchors of each of G boxes' windows whose centres lie in its outline."""
    anchors = anchor_boxes(grid)
    return in_windows(grid, windows) & holds(outlines[:, None], 0.5 * (anchors[:, :2] + anchors[:, 2:]))


def holds(outlines: Tensor, points: Tensor) -> Tensor:
    """Return (...) bool: whether (..., 5) float32 boxes hold (..., 2) points, their edges included.

    A point is projected on the two edges that leave one corner. The corners are rounded to float32 first, as
    in Ultralytics, so a box at a right angle holds the points on its edges as it does at angle 0.
    """
    # Sines in float64 round to the same float32 on every backend.
    angles = rotated.widened(outlines[..., 4])
    cos, sin = angles.cos().float(), angles.sin().float()
    along = 0.5 * outlines[..., 2:3] * torch.stack([cos, sin], dim=-1)
    across = 0.5 * outlines[..., 3:4] * torch.stack([-sin, cos], dim=-1)
    centres = outlines[..., :2]
    corner = centres + along + across

    def projects_onto(edge: Tensor) -> Tensor:
        place = ((points - corner) * edge).sum(dim=-1)
        return (place >= 0) & (place <= (edge * edge).sum(dim=-1))

    return projects_onto(centres + along - across - corner) & projects_onto(centres - along + across - corner)
