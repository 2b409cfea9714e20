"""Applies an assigner's own test of a good match, which separates `covered` from `fallback`."""

import numpy as np
import torch
from numpy.typing import NDArray

from anchorkit.assign.assigner import MatchRule
from anchorkit.geometry.iou import overlap
from anchorkit.kernels.reference.oriented_windows import holds

Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]


def covered_means(rule: MatchRule) -> str:
    """Return what a covered box has, in words."""
    if rule.reads_predictions:
        return (
            "a candidate whose cell centre lies inside it" if rule.test == "centre" else "a candidate anchor"
        )
    return {
        "iou": f"a positive anchor at IoU ≥ {rule.threshold:g}",
        "shape-iou": f"a positive anchor at shape IoU ≥ {rule.threshold:g}",
        "side-ratio": f"a positive anchor with both sides within a factor of {rule.threshold:g}",
        "centre": "a positive whose cell centre lies inside it",
        "none": "a positive anchor, at any IoU",
    }[rule.test]


def passes(rule: MatchRule, boxes: Floats, anchors: Floats) -> Mask:
    """Apply the rule's test to matched pairs of (n, 4) xyxy or (n, 5) oriented boxes, and (n, 4) anchors."""
    if rule.test == "iou":
        return (overlap(torch.from_numpy(boxes), torch.from_numpy(anchors)) >= rule.threshold).numpy()
    if rule.test == "shape-iou":
        return shapes_agree(rule, boxes[:, 2:] - boxes[:, :2], anchors[:, 2:] - anchors[:, :2])
    if rule.test == "centre":
        centres = 0.5 * (anchors[:, :2] + anchors[:, 2:])
        if boxes.shape[1] == 5:
            return holds(torch.from_numpy(boxes), torch.from_numpy(centres)).numpy()
        return np.minimum(centres - boxes[:, :2], boxes[:, 2:] - centres).min(axis=1) > 0
    return np.ones(len(boxes), bool)  # YOLOv5 makes no match that fails its test.


def shapes_agree(rule: MatchRule, sides: Floats, shapes: Floats) -> Mask:
    """Tell whether boxes and anchors of these (..., 2) sides pass with centres aligned."""
    if rule.test == "side-ratio":
        return np.maximum(sides / shapes, shapes / sides).max(axis=-1) < rule.threshold
    return shape_iou(sides, shapes) >= rule.threshold


def shape_iou(sides: Floats, shapes: Floats) -> Floats:
    """Return the IoU of boxes and anchors of these (..., 2) widths and heights, with centres aligned."""
    width = sides[..., 0]
    height = sides[..., 1]
    anchor_width = shapes[..., 0]
    anchor_height = shapes[..., 1]
    shared = np.minimum(width, anchor_width) * np.minimum(height, anchor_height)
    return shared / (width * height + anchor_width * anchor_height - shared)
