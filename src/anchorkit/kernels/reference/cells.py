"""Pairs each box with anchor shapes and grid cells, as YOLOv3 to v5 do."""

import torch
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.types import Targets


def pair_cells(
    grid: GridTables, targets: Targets, height: int, width: int, rule: str, threshold: float, neighbours: bool
) -> Tensor:
    """Choose shapes by each box's sides alone, and pair the box with the cell under its centre.

    Returns (N, S, 1) int64 anchors, -1 where there is no pair; with `neighbours`, (N, S, 5) for the box's own
    cell and those to the left, above, to the right and below. `targets.bounds` plays no part.

    Args:
        height, width: the padded input, in pixels.
        rule: "iou" takes the shape of highest IoU when centres are aligned, and all whose IoU is above
            `threshold`. "ratio" takes those where neither side differs by a factor of `threshold` or more.
    """
    first, per_cell, rows, columns = grid.layout.long().T[:4]
    cells = torch.stack([columns, rows], dim=1)
    strides, shapes = grid.metrics[:, 2:4], grid.metrics[:, 4:]
    boxes = targets.boxes[:, None]
    sides = boxes[..., 2:] - boxes[..., :2]

    # YOLO goes from pixels to fractions of the image and then to cells, and those roundings decide ties.
    extent = cells * strides
    if rule == "iou":
        image = sides.new_tensor([width, height])
        sides, shapes = sides / image, shapes / image
        shared = torch.minimum(sides, shapes).prod(dim=-1)
        iou = shared / (sides.prod(dim=-1) + shapes.prod(dim=-1) - shared)
        chosen = (iou > threshold).scatter(1, iou.argmax(dim=1, keepdim=True), True)
    else:
        ratio = sides / extent * cells / (shapes / strides)
        chosen = torch.maximum(ratio, 1 / ratio).amax(dim=-1) < threshold
    chosen = (chosen & targets.usable[:, None])[..., None]

    centre = 0.5 * (boxes[..., :2] + boxes[..., 2:]) / extent * cells
    moves = centre.new_tensor([[0, 0], [-0.5, 0], [0, -0.5], [0.5, 0], [0, 0.5]])[: 5 if neighbours else 1]
    if neighbours:
        leans = [(room % 1 < 0.5) & (room > 1) for room in (centre, cells - centre)]
        chosen = chosen & torch.cat([torch.ones_like(chosen), *leans], dim=-1)
    cell = torch.minimum((centre[:, :, None] + moves).clamp(min=0), cells[:, None] - 1).long()
    anchors = first[:, None] + (cell[..., 1] * columns[:, None] + cell[..., 0]) * per_cell[:, None]
    return torch.where(chosen, anchors, -1)
