"""Writes a recipe's anchors as the [yolo] sections of a darknet cfg."""

import math

from anchorkit.assign.yolo import MaskedShapeAssigner, ShapeAssigner
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import CellCoder
from anchorkit.geometry.resize import Stretch
from anchorkit.interop.configs import writing
from anchorkit.interop.configs.writing import Export, literal
from anchorkit.losses.regression import IoULoss
from anchorkit.losses.yolo import DarknetLoss, YoloV5Loss
from anchorkit.recipes.recipe import Recipe

_OWN_RULES = ShapeAssigner, MaskedShapeAssigner


def export_darknet(recipe: Recipe) -> Export:
    """Return a [net] section with the input size, and a [yolo] section for each level."""
    anchors = writing.yolo_shapes(recipe)
    height, width = recipe.resize.input_size
    if any(side % stride for side in (height, width) for stride in anchors.strides):
        raise AnchorkitError(
            f"its input size must be a multiple of every stride, and {height} × {width} is not. Change it."
        )
    listed = [shape for shapes in anchors.shapes for shape in shapes]
    places = list(range(len(listed)))
    if isinstance(recipe.assigner, MaskedShapeAssigner):
        distinct = sorted({*listed, *recipe.assigner.unmasked}, key=math.prod)
        places = [distinct.index(shape) for shape in listed]
        listed = distinct
    pairs = [f"{literal(w)},{literal(h)}" for w, h in listed]
    sections = []
    first = 0
    for level, (count, stride) in enumerate(zip(anchors.anchors_per_cell, anchors.strides, strict=True)):
        lines = [
            f"# The [convolutional] layer before this one needs filters={count * (5 + recipe.num_classes)}.",
            "[yolo]",
            f"mask = {','.join(map(str, places[first : first + count]))}",
            f"anchors = {',  '.join(pairs)}",
            f"classes={recipe.num_classes}",
            f"num={len(pairs)}",
            *_rules(recipe, level),
            f"stride={stride}",
        ]
        sections.append("\n".join(lines) + "\n")
        first += count
    net = f"[net]\nwidth={width}\nheight={height}\n{_letter_box(recipe)}\n"
    usage = (
        "# Copy each section's lines over those of your [yolo] layer of that stride.\n"
        "# The coarsest comes first in yolov3.cfg and the tiny models, and last in yolov4.cfg.\n"
        "# The stride= lines are for anchorkit, and darknet does not read them.\n"
    )
    notes = () if type(recipe.assigner) in _OWN_RULES else writing.other_rule(recipe, "darknet")
    return Export("\n".join([usage + net, *sections]), anchors, notes)


def _letter_box(recipe: Recipe) -> str:
    """Return the line on resizing. The key is the fork's, so a cfg that has it reads back as the fork's."""
    letterboxes = not isinstance(recipe.resize, Stretch)
    if letterboxes and not recipe.rule.shares_anchors:
        return "# pjreddie's darknet always letterboxes. AlexeyAB's stretches, unless you add letter_box=1."
    return f"letter_box={letterboxes:d}"


def _rules(recipe: Recipe, level: int) -> list[str]:
    """Return one level's lines on matching and decoding, and on the box loss that goes with them."""
    assigner, coder, loss = recipe.assigner, recipe.coder, recipe.box_loss
    if not isinstance(assigner, ShapeAssigner) or type(assigner) not in _OWN_RULES:
        return []
    lines = [f"ignore_thresh={literal(1 if assigner.ignore_iou is None else assigner.ignore_iou)}"]
    if assigner.extra_shape_iou is not None:
        lines.append(f"iou_thresh={literal(assigner.extra_shape_iou)}")
    if isinstance(coder, CellCoder):
        scale = coder.scale_xy[level] if isinstance(coder.scale_xy, tuple) else coder.scale_xy
        if scale != 1:
            lines.append(f"scale_x_y={literal(scale)}")
        if coder.sides == "squared":
            lines += ["# This needs activation=logistic in the layer before.", "new_coords=1"]
    if isinstance(loss, IoULoss):
        criterion = recipe.criterion
        weight = criterion.box_weight if isinstance(criterion, DarknetLoss | YoloV5Loss) else 1
        lines += [f"iou_loss={loss.kind}", f"iou_normalizer={literal(weight)}"]
    if recipe.nms and (exponent := recipe.nms.distance_exponent):
        lines += [
            f"nms_kind={'greedynms' if exponent == 0.6 else 'diounms'}",
            f"beta_nms={literal(exponent)}",
        ]
    return lines
