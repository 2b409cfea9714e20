"""Operators that pair boxes with anchors. Ties go to the lowest index unless a docstring says otherwise."""

import torch
from torch import Tensor

from anchorkit.geometry.boxes import area
from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.iou import box_iou, intersection
from anchorkit.kernels.reference.dense import anchor_boxes, each_image, eligible, iou_matrices
from anchorkit.kernels.types import (
    BACKGROUND,
    CROWD,
    IGNORED,
    INVALID,
    MAX_COORDINATE,
    OBJECT,
    OUTSIDE,
    Targets,
    refuse_invalid,
)


def screen_boxes(
    boxes: Tensor,
    labels: Tensor,
    crowds: Tensor | None,
    offsets: Tensor,
    image_sizes: Tensor,
    num_classes: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give each box a role, and return the `boxes`, `labels`, `images` and `roles` of `Targets`.

    On the CPU an invalid box raises an error. Elsewhere that would stall the device, so the box gets the role
    INVALID and the corners (0, 0, 1, 1). A crowd region's label is not checked. All but objects get label 0.

    Args:
        boxes: (N, 4) float32 xyxy pixels, contiguous.
        labels: (N,) int64.
        crowds: (N,) bool, or None for no crowd regions.
        offsets: (B + 1,) int64.
        image_sizes: (B, 2) float32 unpadded heights and widths.
    """
    images = torch.bucketize(torch.arange(len(boxes), device=boxes.device), offsets[1:], right=True)
    crowds = torch.zeros_like(labels, dtype=torch.bool) if crowds is None else crowds
    low, high = boxes[:, :2], boxes[:, 2:]
    valid = (boxes.abs() <= MAX_COORDINATE).all(dim=1) & (high > low).all(dim=1)
    valid &= crowds | ((labels >= 0) & (labels < num_classes))
    outside = ((high <= 0) | (low >= image_sizes[images].flip(1))).any(dim=1)
    roles = torch.where(crowds, CROWD, OBJECT).masked_fill(outside, OUTSIDE).masked_fill(~valid, INVALID)
    if boxes.device.type == "cpu":
        refuse_invalid(boxes, labels, images, roles, num_classes)
    boxes = torch.where(valid[:, None], boxes, boxes.new_tensor([0, 0, 1, 1]))
    return boxes, labels * (roles == OBJECT), images, roles.to(torch.int8)


def match_iou(
    grid: GridTables, targets: Targets, low: float, high: float, promotion: str, min_iou: float
) -> Tensor:
    """Return `matched`, (B, A) int32: each anchor's best box at IoU ≥ `high`, else ignored at ≥ `low` > 0.

    A box whose highest IoU is above 0 and at least `min_iou` then promotes the anchors that reach it:

    - "ties": all of them, and each goes to its own best box, which may be another.
    - "claim-ties": all of them, and they go to this box. Later boxes overwrite earlier ones.
    - "claim-first": the first of them, likewise.
    - "none": none.

    Thresholds are compared in float32.
    """
    matched = targets.boxes.new_full((targets.batch_size, grid.num_anchors), BACKGROUND, dtype=torch.int32)
    for image, _, iou in iou_matrices(grid, targets):
        anchor_iou, anchor_box = iou.max(dim=0)
        row = torch.where(anchor_iou >= high, anchor_box, torch.where(anchor_iou >= low, IGNORED, BACKGROUND))
        if promotion != "none":
            highest, first = iou.max(dim=1, keepdim=True)
            reaching = _indices(iou.shape[1], iou) == first if promotion == "claim-first" else iou == highest
            promoted = reaching & (highest > 0) & (highest >= min_iou)
            last_box = torch.where(promoted, _indices(len(iou), iou)[:, None], -1).amax(dim=0)
            row = torch.where(last_box >= 0, anchor_box if promotion == "ties" else last_box, row)
        matched[image] = row
    return matched


def claim_anchors(
    matched: Tensor, grid: GridTables, targets: Targets, every_box: bool, min_iou: float
) -> Tensor:
    """Return a copy of `matched` (B, A) in which boxes have claimed one anchor each.

    The pair of a free box and a free anchor with the highest IoU is fixed, again and again, while that IoU is
    above `min_iou`. Ties go to the lowest anchor, then the lowest box. Unless `every_box`, a box that already
    has positives is not free, and neither is its positive of highest IoU.
    """
    matched = matched.clone()
    for image, _, iou in iou_matrices(grid, targets):
        boxes = _indices(len(iou), iou)
        if not every_box:
            owned = matched[image] == boxes[:, None]
            settled = owned.any(dim=1).nonzero()[:, 0]
            _withdraw(iou, settled, torch.where(owned, iou, -1).argmax(dim=1)[settled])
        # No pair can displace a box and an anchor that are each other's best, so all such are fixed at once.
        while True:
            highest, wanted = iou.max(dim=1)
            mutual = ((highest > min_iou) & (iou[:, wanted].argmax(dim=0) == boxes)).nonzero()[:, 0]
            if not len(mutual):
                break
            matched[image, wanted[mutual]] = boxes[mutual]
            _withdraw(iou, mutual, wanted[mutual])
    return matched


def ignore_crowds(matched: Tensor, grid: GridTables, targets: Targets) -> Tensor:
    """Return a copy of `matched` (B, A) that ignores background anchors more than half inside a crowd."""
    matched, anchors = matched.clone(), anchor_boxes(grid)
    for image, span in each_image(targets):
        crowds = targets.boxes[span][targets.roles[span] == CROWD]
        covered = (intersection(crowds[:, None], anchors) > 0.5 * area(anchors)).any(dim=0)
        matched[image].masked_fill_(covered & (matched[image] == BACKGROUND), IGNORED)
    return matched


def best_anchors(grid: GridTables, targets: Targets) -> tuple[Tensor, Tensor]:
    """Return each box's highest IoU, (N,) float32, and that anchor, (N,) int64; 0 and -1 for none."""
    best, anchor = targets.boxes.new_zeros(len(targets.boxes)), torch.zeros_like(targets.labels)
    for _, span, iou in iou_matrices(grid, targets):
        best[span], anchor[span] = iou.max(dim=1)
    return best, anchor.masked_fill(best == 0, -1)


def best_boxes(queries: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
    """Match boxes that lie on no grid: (B, R, 4) contiguous float32 xyxy predictions or proposals.

    Returns each query's highest IoU with a usable box of its image, (B, R) float32, and that box's index in
    the image, (B, R) int32; 0 and -1 where it overlaps none. A query that is not finite overlaps nothing.
    """
    best = queries.new_zeros(queries.shape[:2])
    index = torch.zeros_like(best, dtype=torch.int32)
    for image, span in each_image(targets):
        iou = box_iou(targets.boxes[span], queries[image]).nan_to_num(0) * targets.usable[span, None]
        best[image], index[image] = iou.max(dim=0)
    return best, index.masked_fill(best == 0, -1)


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


def pair_cells(
    grid: GridTables, targets: Targets, height: int, width: int, rule: str, threshold: float, neighbours: bool
) -> Tensor:
    """YOLO's pairing: choose shapes by the box's sides alone, then take the cell under its centre.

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

    # The peers go from pixels to fractions of the image and then to cells, and the roundings decide ties.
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


def _indices(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def _withdraw(iou: Tensor, boxes: Tensor, anchors: Tensor) -> None:
    """Clear some boxes' rows and some anchors' columns of the (G, A) `iou`."""
    iou.index_fill_(0, boxes, 0).index_fill_(1, anchors, 0)
