"""The loss of YOLOv3, v4 and v5. There are P pairs of an anchor and a box, on L levels."""

from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.geometry.boxes import area
from anchorkit.geometry.coders import CellCoder
from anchorkit.geometry.constants import constant
from anchorkit.geometry.grid import Anchors, GridTables
from anchorkit.geometry.iou import LOSS_EPSILON, IoUKind, overlap
from anchorkit.kernels.reference.dense import anchor_boxes, flatten
from anchorkit.kernels.types import IGNORED, Maps, Targets
from anchorkit.kernels.yolo import FOCAL_ALPHA, LEAST_MISS, CellCoding, LinkedPairs, YoloRule, head_parts


def yolo_loss(
    maps: Maps,
    whole: bool,
    matched: Tensor,
    pairs: LinkedPairs,
    grid: GridTables,
    targets: Targets,
    coding: CellCoding,
    kind: str,
    rule: YoloRule,
) -> Tensor:
    """Return (4, L): each level's sums of the class, box and objectness terms, and its count of pairs.

    Args:
        maps, whole: as `head_parts` takes them.
        kind: a kind of IoU, for 1 − IoU of the decoded box. Or "darknet", for YOLOv3's box term, which takes
            neither squared sides nor an objectness that learns the IoU.
    """
    logits, deltas, objectness = map(flatten, head_parts(maps, whole))
    every = every_anchor(grid)
    coder = cell_coder(coding)
    spots = pairs.images, pairs.anchors
    used = pairs.anchors[:, None] >= 0
    logits, deltas = logits[spots].where(used, 0), deltas[spots].where(used, 0)
    boxes, anchors = in_strides(pairs, Anchors(*(column[pairs.anchors] for column in every)), targets)
    if kind == "darknet":
        shift, log_scale = coder.wanted(boxes, anchors).split(2, dim=1)
        place = (shift / coder.reach(anchors) + 0.5).clamp(0, 1)
        box = (_cross_entropy(deltas[:, :2], place) + 0.5 * (deltas[:, 2:] - log_scale).square()).sum(dim=1)
    else:
        box = 1 - overlap(coder.decode(deltas, anchors), boxes, cast(IoUKind, kind), LOSS_EPSILON)
    scores = PairScores(logits, objectness[..., 0], box, 1 - box)
    return sum_by_level(scores, matched, pairs, every.levels, grid.num_levels, targets, rule)


class PairScores(NamedTuple):
    """What `sum_by_level` needs of a head, in float32. Padding holds finite values."""

    logits: Tensor  # (P, C)
    objectness: Tensor  # (B, A)
    box_losses: Tensor  # (P,)
    ious: Tensor  # (P,): of each pair's decoded box


def in_strides(pairs: LinkedPairs, anchors: Anchors, targets: Targets) -> tuple[Tensor, Anchors]:
    """Return the pairs' (P, 4) boxes and their `anchors`, in strides from each anchor's centre.

    Near the origin, float32 still resolves the IoU of a tiny box at the far side of the image.
    """
    origin = (0.5 * (anchors.boxes[:, :2] + anchors.boxes[:, 2:])).repeat(1, 2)
    unit = anchors.strides.repeat(1, 2)
    local = Anchors((anchors.boxes - origin) / unit, torch.ones_like(anchors.strides), anchors.levels)
    boxes = (targets.boxes[pairs.boxes] - origin) / unit
    return torch.where(pairs.anchors[:, None] >= 0, boxes, local.boxes), local


def sum_by_level(
    scores: PairScores,
    matched: Tensor,
    pairs: LinkedPairs,
    levels: Tensor,
    num_levels: int,
    targets: Targets,
    rule: YoloRule,
) -> Tensor:
    """Return what `yolo_loss` does, for any box loss, given each anchor's (A,) level. It never waits."""
    used = pairs.anchors >= 0
    numbers = torch.arange(pairs.anchors.shape[0], device=matched.device)
    last = torch.where(used, pairs.last[pairs.images, pairs.anchors], numbers)
    is_last = used & (last == numbers)

    present = torch.zeros_like(scores.logits)
    rows = last if rule.merges_classes else numbers
    present.view(-1).scatter_(0, rows * present.shape[1] + targets.labels[pairs.boxes], 1.0)
    wanted = present * (1 - rule.smoothing) + rule.smoothing / 2
    classes = _cross_entropy(scores.logits, wanted, rule.class_positive_weight, rule.gamma).sum(dim=1)

    boxes = scores.box_losses
    if rule.image_area:
        boxes = boxes * (2 - (area(targets.boxes)[pairs.boxes] / rule.image_area).clamp(max=1))

    if rule.objectness == "matched":
        quality = (matched >= 0).float()
    else:
        ious = scores.ious.detach().clamp(min=0)
        if rule.objectness == "best":
            ious = ious.scatter_reduce(0, last, ious, "amax")
        ious = ious * rule.iou_share + (1 - rule.iou_share)
        quality = functional.pad(ious, (0, 1))[pairs.last]  # an anchor with no pair reads the 0 at the end
    counted = matched != IGNORED
    objectness = _cross_entropy(
        scores.objectness.where(counted, 0), quality, rule.objectness_positive_weight, rule.gamma
    )

    on_level = levels == torch.arange(num_levels, device=levels.device)[:, None]
    pair_on_level = on_level[:, pairs.anchors] & used
    sums = (
        classes.where(pair_on_level & is_last if rule.merges_classes else pair_on_level, 0),
        boxes.where(pair_on_level if rule.shares_anchors else pair_on_level & is_last, 0),
        (objectness * counted).sum(dim=0).where(on_level, 0),
        pair_on_level.float(),
    )
    return torch.stack([terms.sum(dim=1) for terms in sums])


def _cross_entropy(
    logits: Tensor, wanted: Tensor, positive_weight: float = 1.0, gamma: float = 0.0
) -> Tensor:
    weight = None if positive_weight == 1 else constant(positive_weight, logits)
    loss = functional.binary_cross_entropy_with_logits(logits, wanted, pos_weight=weight, reduction="none")
    if not gamma:
        return loss
    miss = wanted * (-logits).sigmoid() + (1 - wanted) * logits.sigmoid()
    alpha = wanted * FOCAL_ALPHA + (1 - wanted) * (1 - FOCAL_ALPHA)
    return loss * alpha * miss.clamp(min=LEAST_MISS) ** gamma


def cell_coder(coding: CellCoding) -> CellCoder:
    """Return the `CellCoder` that `coding` describes."""
    return CellCoder(tuple(coding.reach), "squared" if coding.squared else "exponential")


def every_anchor(grid: GridTables) -> Anchors:
    """Return all A anchors, with their strides and levels."""
    shapes = grid.layout.new_empty(grid.num_anchors, dtype=torch.int64)
    for shape, (first, per_cell, rows, columns, *_) in enumerate(grid.layout.tolist()):
        shapes[first::per_cell][: rows * columns] = shape
    return Anchors(anchor_boxes(grid), grid.metrics[shapes, 2:4], grid.layout[shapes, -1].long())
