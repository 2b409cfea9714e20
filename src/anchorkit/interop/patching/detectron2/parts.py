"""Reads the settings of detectron2's RetinaNet and RPN."""

import math
import warnings
from typing import Any

from detectron2.modeling.anchor_generator import DefaultAnchorGenerator
from detectron2.modeling.box_regression import Box2BoxTransform
from detectron2.modeling.matcher import Matcher
from detectron2.modeling.meta_arch.retinanet import RetinaNet
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.modeling.roi_heads.fast_rcnn import FastRCNNOutputLayers

from anchorkit.assign.iou import IoUAssigner
from anchorkit.assign.samplers import BalancedSampler
from anchorkit.assign.targets import Border
from anchorkit.detect.postprocess import Postprocess
from anchorkit.detect.suppression import NMS
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import DeltaCoder
from anchorkit.geometry.resize import ShortSide
from anchorkit.interop.patching import settings
from anchorkit.interop.patching.cells import CellAnchors, read_cells
from anchorkit.interop.patching.stock import require_stock, require_stock_class
from anchorkit.recipes.box_head import BoxHead
from anchorkit.recipes.presets import cached_preset
from anchorkit.recipes.recipe import Recipe


def read_retinanet(model: Any) -> Recipe:
    """Return the recipe of a RetinaNet as it is now, or raise an error if it cannot be reproduced."""
    training = "label_anchors", "losses", "_transpose_dense_predictions"
    decoding = "_decode_multi_level_predictions", "_decode_per_level_predictions"
    require_stock(model, RetinaNet, *training, "inference_single_image", *decoding)
    require_stock_class(model, RetinaNet, "forward_training", "forward_inference")
    return cached_preset(
        "retinanet",
        **_read_shared(model),
        num_classes=model.num_classes,
        alpha=model.focal_loss_alpha if model.focal_loss_alpha >= 0 else None,
        gamma=model.focal_loss_gamma,
        normalizer="batch-positives",
        score_threshold=settings.score_threshold(model.test_score_thresh),
        top_k=model.test_topk_candidates,
        iou_threshold=model.test_nms_thresh,
        max_detections=model.max_detections_per_image,
        clip="never",  # detectron2 clips after it has scaled the boxes back.
        min_side=None,
    )


def read_rpn(rpn: Any) -> Recipe:
    """Return the recipe of an RPN as it is now, or raise an error if it cannot be reproduced."""
    training = "label_and_sample_anchors", "_subsample_labels", "losses"
    require_stock(rpn, RPN, *training, "predict_proposals", "_decode_proposals")
    require_stock_class(rpn, RPN, "forward")
    return cached_preset(
        "faster-rcnn",
        **_read_shared(rpn),
        border=Border(rpn.anchor_boundary_thresh) if rpn.anchor_boundary_thresh >= 0 else None,
        samples_per_image=rpn.batch_size_per_image,
        positive_fraction=rpn.positive_fraction,
        class_weight=rpn.loss_weight.get("loss_rpn_cls", 1.0),
        box_weight=rpn.loss_weight.get("loss_rpn_loc", 1.0),
        min_side=_min_side(rpn.min_box_size),
        iou_threshold=rpn.nms_thresh,
        top_k=rpn.pre_nms_topk[False],
        max_detections=rpn.post_nms_topk[False],
        training_top_k=rpn.pre_nms_topk[True],
        training_max_proposals=rpn.post_nms_topk[True],
    )


def _min_side(size: float) -> float | None:
    """Convert detectron2's limit, which keeps sides above `size`, to one that keeps sides from it up."""
    if size > 0:
        return settings.next_float32(size, towards=math.inf)
    return 0.0 if size == 0 else None


def _read_shared(module: Any) -> dict[str, Any]:
    generator = module.anchor_generator
    require_stock(generator, DefaultAnchorGenerator, "forward", "_grid_anchors")
    return {
        "generator": CellAnchors(
            read_cells(generator.cell_anchors), tuple(generator.strides), generator.offset
        ),
        "assigner": _read_matcher(module.anchor_matcher),
        "coder": _read_coder(module.box2box_transform),
        "box_loss": settings.box_loss(module.box_reg_loss_type, module.smooth_l1_beta),
    }


def _read_matcher(matcher: Any) -> IoUAssigner:
    require_stock(matcher, Matcher, "__call__", "set_low_quality_matches_")
    if list(matcher.labels) not in ([0, -1, 1], [0, 1]):
        raise AnchorkitError(f"Its matcher's labels are {matcher.labels}, not [0, -1, 1] or [0, 1].")
    low, high = matcher.thresholds[1], matcher.thresholds[-2]  # the ends are infinite
    return IoUAssigner(low, high, "ties" if matcher.allow_low_quality_matches else "none")


def _read_coder(coder: Any) -> DeltaCoder:
    require_stock(coder, Box2BoxTransform, "get_deltas", "apply_deltas")
    return DeltaCoder(coder.weights, None if coder.scale_clamp == math.inf else coder.scale_clamp)


def read_box_head(heads: Any) -> BoxHead:
    """Describe a second stage, which is never patched. A cascade or a custom one gets the defaults."""
    predictor = getattr(heads, "box_predictor", None)
    if not isinstance(predictor, FastRCNNOutputLayers):
        return BoxHead()
    matcher = _read_matcher(heads.proposal_matcher)
    limit = predictor.test_topk_per_image
    return BoxHead(
        positive_iou=matcher.positive_iou,
        background_iou=(0.0, matcher.background_iou),
        sampler=BalancedSampler(heads.batch_size_per_image, heads.positive_fraction),
        coder=_read_coder(predictor.box2box_transform),
        box_loss=settings.box_loss(predictor.box_reg_loss_type, predictor.smooth_l1_beta),
        score_threshold=settings.score_threshold(predictor.test_score_thresh) or 0.0,
        postprocess=Postprocess(max_detections=limit if limit >= 0 else None),
        nms=NMS(predictor.test_nms_thresh),
    )


def described(recipe: Recipe, model: Any, **keywords: Any) -> Recipe:
    """Add to a patch's recipe what only an audit needs: anchors as sizes and ratios, and a resize rule."""
    warnings.warn(
        "A detectron2 model does not know how its images are resized, so the recipe assumes 800 and 1333. If "
        "the config says otherwise, call .replace(short_side=..., max_long_side=...).",
        stacklevel=4,
    )
    cells = recipe.generator
    assert isinstance(cells, CellAnchors)
    padding = model.backbone.size_divisibility if hasattr(model, "backbone") else 32
    resize = ShortSide(pad_multiple=max(padding, 1))
    return recipe.replace(generator=cells.named(cells.as_sizes_and_ratios()), resize=resize, **keywords)
