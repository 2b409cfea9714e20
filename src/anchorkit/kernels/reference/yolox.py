"""YOLOX's loss terms."""

from typing import cast

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.geometry.grid import Anchors, GridTables
from anchorkit.geometry.iou import LOSS_EPSILON, IoUKind, overlap
from anchorkit.geometry.points import CornerCoder
from anchorkit.kernels.reference.dense import anchor_boxes, flatten
from anchorkit.kernels.types import IGNORED, Maps, Targets
from anchorkit.kernels.yolo import PixelCoder, YoloXRule, head_parts


def yolox_loss(
    maps: Maps,
    whole: bool,
    matched: Tensor,
    quality: Tensor,
    grid: GridTables,
    targets: Targets,
    rule: YoloXRule,
) -> Tensor:
    """Return (5,): the batch's sums of the class, box, objectness and L1 terms, and its count of positives.

    Objectness has a BCE on every anchor that is not ignored, and the other terms are on the positives. A
    positive's class target is its `quality`, (B, A) contiguous float32. L1 is on the deltas.

    Args:
        maps, whole: as `head_parts` takes them.
    """
    logits, deltas, objectness = map(flatten, head_parts(maps, whole))
    images, positives = (matched >= 0).nonzero(as_tuple=True)
    indices = targets.offsets[images] + matched[images, positives]
    logits, deltas, boxes = logits[images, positives], deltas[images, positives], targets.boxes[indices]

    wanted = functional.one_hot(targets.labels[indices], logits.shape[1]) * quality[images, positives, None]
    classes = _cross_entropy(logits, wanted)

    coder = PixelCoder() if rule.in_pixels else CornerCoder()
    anchors = Anchors.plain(anchor_boxes(grid)[positives])
    overlaps = overlap(coder.decode(deltas, anchors), boxes, cast(IoUKind, rule.kind), LOSS_EPSILON)
    misses = 1 - (overlaps.square() if rule.squared else overlaps)
    errors = (deltas - coder.encode(boxes, anchors)).abs()

    counted = matched != IGNORED
    confidences = _cross_entropy(objectness[..., 0][counted], (matched[counted] >= 0).float())
    return torch.stack(
        [term.sum() for term in (classes, misses, confidences, errors, torch.ones_like(misses))]
    )


def _cross_entropy(logits: Tensor, wanted: Tensor) -> Tensor:
    return -functional.logsigmoid(-logits) - wanted * logits  # PyTorch's BCE rounds away a background's 1e-5
