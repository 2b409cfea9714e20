"""Writes a recipe's anchors as Python code for torchvision. `recipe_from_model` goes the other way."""

import dataclasses
from typing import Any

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import SizeRatioAnchors, SSDPriors
from anchorkit.geometry.resize import PaddedStretch, Rescale, Resize, ResizeTraits, ShortSide, Stretch
from anchorkit.interop.configs import writing
from anchorkit.interop.configs.writing import Export, block, literal
from anchorkit.part import declared
from anchorkit.recipes.recipe import Recipe

_RETINANET = """\
# Pass it to the constructor, which sizes the head for its {count} anchors per cell:
#   from torchvision.models.detection import RetinaNet
#   model = RetinaNet(backbone, num_classes, anchor_generator=anchor_generator,
#                     bg_iou_thresh={low}, fg_iou_thresh={high},
#                     {keywords})
# A ready-made model, such as retinanet_resnet50_fpn() or its v2, keeps all but its head's last layers:
#   from torchvision.models.detection.retinanet import RetinaNetHead
#   model.anchor_generator = anchor_generator
#   model.proposal_matcher.low_threshold, model.proposal_matcher.high_threshold = {low}, {high}
{transform}
#   new = RetinaNetHead(model.backbone.out_channels, {count}, num_classes)
#   classes = model.head.classification_head
#   classes.num_anchors, classes.num_classes = {count}, num_classes
#   classes.cls_logits = new.classification_head.cls_logits
#   model.head.regression_head.bbox_reg = new.regression_head.bbox_reg
"""
_FASTER_RCNN = """\
# Pass it to the constructor, which sizes the head for its {count} anchors per cell:
#   from torchvision.models.detection import FasterRCNN
#   model = FasterRCNN(backbone, num_classes, rpn_anchor_generator=anchor_generator,
#                      rpn_bg_iou_thresh={low}, rpn_fg_iou_thresh={high},
#                      {keywords})
# A ready-made model, such as fasterrcnn_resnet50_fpn() or its v2, keeps all but its RPN's last layers:
#   from torchvision.models.detection.rpn import RPNHead
#   model.rpn.anchor_generator = anchor_generator
#   model.rpn.proposal_matcher.low_threshold, model.rpn.proposal_matcher.high_threshold = {low}, {high}
{transform}
#   new = RPNHead(model.backbone.out_channels, {count})
#   model.rpn.head.cls_logits, model.rpn.head.bbox_pred = new.cls_logits, new.bbox_pred
"""
_SSD = """\
# Pass it to the constructor, which sizes the head for its {counts} anchors per cell:
#   from torchvision.models.detection.ssd import SSD
#   model = SSD(backbone, anchor_generator, ({width}, {height}), num_classes, iou_thresh={high})
# A ready-made model, such as ssd300_vgg16() or ssdlite320_mobilenet_v3_large(), needs a new head as well:
#   from functools import partial
#   from torch import nn
#   from torchvision.models.detection.ssd import SSDHead
#   from torchvision.models.detection.ssdlite import SSDLiteHead
#   model.anchor_generator = anchor_generator
#   model.proposal_matcher.low_threshold = model.proposal_matcher.high_threshold = {high}
#   model.transform.fixed_size = ({width}, {height})
#   levels = model.head.regression_head.module_list
#   if isinstance(model.head, SSDLiteHead):
#       norm = partial(nn.BatchNorm2d, eps=0.001, momentum=0.03)
#       model.head = SSDLiteHead([level[-1].in_channels for level in levels], {counts}, num_classes, norm)
#   else:
#       model.head = SSDHead([level.in_channels for level in levels], {counts}, num_classes)
"""
_STILL_RESIZES = "torchvision skips the resize only in training. Set min_size and max_size for testing."


def export_torchvision(recipe: Recipe) -> Export:
    """Return code that builds the anchor generator, with comments on how to give it to a model."""
    if type(recipe.generator) is SSDPriors:
        return _default_boxes(recipe, recipe.generator)
    instead = "Export to the recipe's own framework, or fit the preset retinanet-torchvision."
    anchors = writing.generator_of(recipe, SizeRatioAnchors, instead)
    assigner = writing.iou_assigner(recipe, ("ties", "claim-ties"))
    writing.no_border(recipe)
    if anchors.offset:
        raise AnchorkitError("its anchors lie on their cells' corners. Set offset=0.")
    transform = _transform(recipe.resize)
    usage = (_FASTER_RCNN if recipe.box_head else _RETINANET).format(
        count=writing.anchors_per_cell(anchors),
        low=assigner.background_iou,
        high=assigner.positive_iou,
        keywords=", ".join(f"{name}={value}" for name, value in transform.items()),
        transform="\n".join(f"#   model.transform.{name} = {value}" for name, value in transform.items()),
    )
    text = f"""\
from torchvision.models.detection.anchor_utils import AnchorGenerator

anchor_generator = AnchorGenerator(
    sizes={block(anchors.sizes_by_level, 4)},
    # height / width
    aspect_ratios={block(anchors.ratios_by_level, 4)},
)

# The backbone must give one map for each of the strides {literal(anchors.strides)}.
{usage}"""
    built = dataclasses.replace(anchors, order="ratio-first", rounding="corners", infer_strides=True)
    return Export(text, built, (_STILL_RESIZES,) if "_skip_resize" in transform else ())


def _transform(resize: Resize) -> dict[str, Any]:
    """Return the transform's settings that scale and pad as the rule does. Anchors suit only one scale."""
    padding = declared(ResizeTraits, resize).pad_multiple or (1 if isinstance(resize, Stretch) else 32)
    settings: dict[str, Any] = {"fixed_size": None, "size_divisible": padding}
    if isinstance(resize, Stretch | PaddedStretch):
        return settings | {"fixed_size": tuple(resize.place([(1, 1)]).resized[0, ::-1].tolist())}
    if isinstance(resize, Rescale):
        if resize.factor != 1:
            raise AnchorkitError("it scales images to a size, and not by a factor. Set image_size.")
        return settings | {"_skip_resize": True}
    sides = (resize.short_side, resize.max_long_side) if isinstance(resize, ShortSide) else resize.input_size
    return {"min_size": (min(sides),), "max_size": max(sides), **settings}


def _default_boxes(recipe: Recipe, priors: SSDPriors) -> Export:
    """Return the same for SSD's priors."""
    assigner = writing.iou_assigner(recipe, ("ties", "claim-ties", "claim-first", "bipartite"))
    writing.no_border(recipe)
    height, width = recipe.resize.input_size
    if priors.reference_size is None and height != width:
        raise AnchorkitError("its priors stretch with the input. Use a square input, or set reference_size.")
    side = priors.reference_size or width
    usage = _SSD.format(
        counts=list(priors.anchors_per_cell), height=height, width=width, high=assigner.positive_iou
    )
    if assigner.promotion != "claim-first" or assigner.background_iou != assigner.positive_iou:
        usage += (
            "# torchvision's SSD ignores no prior, and promotes by its own rule: promotion='claim-first'.\n"
        )
    text = f"""\
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator

anchor_generator = DefaultBoxGenerator(
    aspect_ratios={literal(priors.ratios_by_level)},
    scales=[size / {side} for size in {literal(priors.sizes)}],
    steps={None if priors.infer_strides else literal(priors.strides)},
    clip={priors.cap_sides},
)

{usage}"""
    return Export(text, dataclasses.replace(priors, reference_size=side))
