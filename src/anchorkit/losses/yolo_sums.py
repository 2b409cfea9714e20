"""Sums YOLO's loss terms, with a fused kernel for the built-in parts and in plain PyTorch for others."""

from typing import get_args

from torch import Tensor

from anchorkit.geometry.iou import IoUKind
from anchorkit.kernels import operators
from anchorkit.kernels.reference.yolo import PairScores, in_strides, sum_by_level
from anchorkit.kernels.yolo import CellCoding, LinkedPairs, YoloRule, cell_coding
from anchorkit.losses.criterion import Step
from anchorkit.losses.regression import BoxLoss, BoxLossTraits, DarknetBoxLoss, IoULoss
from anchorkit.part import declared

_CIOU = IoULoss("ciou")


def level_sums(step: Step, rule: YoloRule) -> tuple[Tensor, Tensor]:
    """Return each level's (3, L) sums of the class, box and objectness terms, and its (L,) count of pairs."""
    grid = step.anchors.tables
    pairs = step.assignment.linked_pairs(step.targets)
    coding = cell_coding(step.coder, grid.num_levels)
    kind = coding and _kind(step.box_loss, coding, rule)
    if coding and kind:
        maps, whole = step.predictions.yolo_maps()
        matched = step.assignment.matched
        sums = operators.yolo_loss(maps, whole, matched, pairs, grid, step.targets, coding, kind, rule)
    else:
        sums = _with_any_parts(step, pairs, rule)
    return sums[:3], sums[3].detach()


def _kind(loss: BoxLoss, coding: CellCoding, rule: YoloRule) -> str | None:
    """Return the operator's name for a box loss. Types are exact, as a subclass may have another formula."""
    if type(loss) is IoULoss:
        return loss.kind
    if type(loss) is DarknetBoxLoss and not coding.squared and rule.objectness == "matched":
        return "darknet"
    return None


def _with_any_parts(step: Step, pairs: LinkedPairs, rule: YoloRule) -> Tensor:
    logits, deltas, objectness = step.predictions.rows(pairs.images, pairs.anchors)
    assert objectness is not None
    boxes, anchors = in_strides(pairs, step.anchors.take(pairs.anchors), step.targets)
    losses = iou_losses = step.box_loss.per_pair(deltas, boxes, anchors, step.coder)
    if rule.objectness != "matched" and declared(BoxLossTraits, step.box_loss).kind not in get_args(IoUKind):
        iou_losses = _CIOU.per_pair(deltas, boxes, anchors, step.coder)
    scores = PairScores(logits, objectness, losses, 1 - iou_losses)
    levels = step.anchors.take().levels
    return sum_by_level(
        scores, step.assignment.matched, pairs, levels, len(step.anchors.levels), step.targets, rule
    )
