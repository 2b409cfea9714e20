"""Patches torchvision's FCOS."""

import math
from typing import Any

from torch import Tensor
from torchvision.models.detection import fcos as theirs
from torchvision.models.detection._utils import BoxLinearCoder

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import AnchorGenerator
from anchorkit.geometry.points import AnchorPoints
from anchorkit.interop.patching.settings import score_threshold
from anchorkit.interop.patching.stock import can_bypass, require_stock
from anchorkit.interop.patching.swap import Patch
from anchorkit.interop.patching.torchvision import parts
from anchorkit.interop.patching.torchvision.one_stage import HeadOutputs, ImageTargets, OneStage
from anchorkit.predictions import Predictions
from anchorkit.recipes.presets import cached_preset
from anchorkit.recipes.recipe import Recipe


class FCOSPatch(Patch, theirs.FCOS):
    """Runs FCOS's anchors, assignment, losses and post-processing on anchorkit's kernels."""

    stock_class = theirs.FCOS
    replaces = "anchors, assignment, focal, box and centre-ness losses, post-processing"

    @staticmethod
    def check(module: Any) -> None:
        _FAMILY.check(module)

    @staticmethod
    def describe(module: Any, owner: Any) -> Recipe:
        seen = _FAMILY.probe(module)
        generator = _describe_anchors(module.anchor_generator, seen.strides)
        return _read(module, seen.num_logits, True).replace(resize=seen.resize, generator=generator)

    def forward(self, images: list[Tensor], targets: ImageTargets = None) -> Any:
        return _FAMILY.forward(self, super().forward, images, targets)


def _read(model: Any, num_logits: int, training: bool) -> Recipe:
    require_stock(model, theirs.FCOS, "compute_loss", "postprocess_detections", "eager_outputs")
    require_stock(model.head, theirs.FCOSHead, "compute_loss")
    coder = (model.head if training else model).box_coder  # These can differ.
    require_stock(coder, BoxLinearCoder, "encode", "decode")
    if not coder.normalize_by_size:
        raise AnchorkitError("Its box coder measures in pixels, and anchorkit's in anchor sides.")
    anchors = parts.read_anchors(model.anchor_generator)
    radius = model.center_sampling_radius
    if set(anchors.anchors_per_cell) != {1}:
        raise AnchorkitError(f"FCOS takes one anchor per cell, but it has {list(anchors.anchors_per_cell)}.")
    return cached_preset(
        "fcos",
        num_classes=num_logits,
        generator=anchors,
        **parts.read_focal_loss(theirs.sigmoid_focal_loss),
        centre_radius=None if radius == math.inf else radius,
        score_threshold=score_threshold(model.score_thresh) or 0.0,
        top_k=model.topk_candidates,
        iou_threshold=model.nms_thresh,
        max_detections=model.detections_per_img,
    )


def _describe_anchors(generator: Any, strides: tuple[int, ...]) -> AnchorGenerator:
    """Return anchor points if each anchor is one stride wide. Other sizes change FCOS's ranges, and stay."""
    squares = tuple(((-stride / 2, -stride / 2, stride / 2, stride / 2),) for stride in strides)
    if parts.read_anchors(generator).cells == squares:
        return AnchorPoints(strides, offset=0, infer_strides=True)
    return parts.describe_anchors(generator, strides)


def _run_head(head: Any, features: list[Tensor]) -> HeadOutputs:
    """Run the head, and take its maps before it joins them unless that would skip a user's code."""
    if not (
        can_bypass(head, theirs.FCOSHead)
        and can_bypass(classes := head.classification_head, theirs.FCOSClassificationHead)
        and can_bypass(boxes := head.regression_head, theirs.FCOSRegressionHead)
    ):
        outputs = head(features)
        logits, deltas = outputs["cls_logits"], outputs["bbox_regression"]
        return HeadOutputs(Predictions(logits, deltas, outputs["bbox_ctrness"][..., 0]), logits)
    logits = [classes.cls_logits(classes.conv(level)) for level in features]
    shared = [boxes.conv(level) for level in features]
    deltas = [boxes.bbox_reg(level).relu() for level in shared]
    centerness = [boxes.bbox_ctrness(level) for level in shared]
    return HeadOutputs(Predictions.from_maps(logits, deltas, objectness=centerness), logits[0])


_FAMILY = OneStage(
    theirs.FCOS,
    _run_head,
    _read,
    first_label=0,
    loss_names={"classification": "cls", "bbox_regression": "box", "bbox_ctrness": "ctr"},
    new_head="FCOSHead({channels[0]}, 1, num_classes)",
)
