"""Patches torchvision's RetinaNet, v1 and v2."""

from typing import Any

from torch import Tensor
from torchvision.models.detection import retinanet as theirs

from anchorkit.interop.patching.settings import box_loss, score_threshold
from anchorkit.interop.patching.stock import can_bypass, require_stock
from anchorkit.interop.patching.swap import Patch
from anchorkit.interop.patching.torchvision import parts
from anchorkit.interop.patching.torchvision.one_stage import HeadOutputs, ImageTargets, OneStage
from anchorkit.recipes.presets import cached_preset
from anchorkit.recipes.recipe import Recipe


class RetinaNetPatch(Patch, theirs.RetinaNet):
    """Runs RetinaNet's anchors, assignment, losses and post-processing on anchorkit's kernels."""

    stock_class = theirs.RetinaNet
    replaces = "anchors, assignment, focal and box losses, post-processing"

    @staticmethod
    def check(module: Any) -> None:
        _FAMILY.check(module)

    @staticmethod
    def describe(module: Any, owner: Any) -> Recipe:
        seen = _FAMILY.probe(module)
        generator = parts.describe_anchors(module.anchor_generator, seen.strides)
        return _read(module, seen.num_logits, True).replace(resize=seen.resize, generator=generator)

    def forward(self, images: list[Tensor], targets: ImageTargets = None) -> Any:
        return _FAMILY.forward(self, super().forward, images, targets)


def _read(model: Any, num_logits: int, training: bool) -> Recipe:
    require_stock(model, theirs.RetinaNet, "compute_loss", "postprocess_detections", "eager_outputs")
    require_stock(model.head, theirs.RetinaNetHead, "compute_loss")
    require_stock(model.head.classification_head, theirs.RetinaNetClassificationHead, "compute_loss")
    regression = model.head.regression_head
    require_stock(regression, theirs.RetinaNetRegressionHead, "compute_loss")
    parts.require_match_codes(-1, model.head.classification_head.BETWEEN_THRESHOLDS)
    return cached_preset(
        "retinanet-torchvision",
        num_classes=num_logits,
        generator=parts.read_anchors(model.anchor_generator),
        assigner=parts.read_matcher(model.proposal_matcher),
        coder=parts.read_coder((regression if training else model).box_coder),  # These can differ.
        **parts.read_focal_loss(theirs.sigmoid_focal_loss),
        box_loss=box_loss(regression._loss_type, beta=1.0),
        score_threshold=score_threshold(model.score_thresh),
        top_k=model.topk_candidates,
        iou_threshold=model.nms_thresh,
        max_detections=model.detections_per_img,
    )


def _run_head(head: Any, features: list[Tensor]) -> HeadOutputs:
    """Run the head, and take its maps before it joins them unless that would skip a user's code."""
    if not (
        can_bypass(head, theirs.RetinaNetHead)
        and can_bypass(classes := head.classification_head, theirs.RetinaNetClassificationHead)
        and can_bypass(boxes := head.regression_head, theirs.RetinaNetRegressionHead)
    ):
        return HeadOutputs.from_flat(head(features))
    return HeadOutputs.from_maps(
        [classes.cls_logits(classes.conv(level)) for level in features],
        [boxes.bbox_reg(boxes.conv(level)) for level in features],
    )


_FAMILY = OneStage(
    theirs.RetinaNet,
    _run_head,
    _read,
    first_label=0,
    loss_names={"classification": "cls", "bbox_regression": "box"},
    new_head="RetinaNetHead({channels[0]}, {counts[0]}, num_classes)",
)
