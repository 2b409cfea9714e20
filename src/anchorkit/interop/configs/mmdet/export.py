"""Writes a recipe's anchors as an mmdetection config, to be merged over the user's own."""

import dataclasses
import textwrap
from collections.abc import Collection

import numpy as np

from anchorkit.assign.atss import ATSSAssigner
from anchorkit.assign.grid import GridAssigner
from anchorkit.assign.iou import IoUAssigner
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import (
    AnchorGenerator,
    GeneratorTraits,
    ShapeAnchors,
    SizeRatioAnchors,
    SSDPriors,
)
from anchorkit.interop.configs import writing
from anchorkit.interop.configs.writing import Export, block, literal
from anchorkit.part import declared
from anchorkit.recipes.recipe import Recipe

_STAGES = 4, 8, 16, 32
_YOLO_STRIDES = 8, 16, 32
_RETINA_STRIDES = 8, 16, 32, 64, 128
_RPN_STRIDES = [(4, 8, 16, 32, 64), (16,)]  # on an FPN, and on C4 or DC5
_SSD_STRIDES = [(8, 16, 32, 64, 100, 300), (8, 16, 32, 64, 128, 256, 512), (16, 32, 64, 107, 160, 320)]
_USAGE = "# Save this beside your config, and name that here:\n# _base_ = 'your_config.py'\n"


def export_mmdet(recipe: Recipe) -> Export:
    """Return a child config that sets the anchor generator, the assigner and, if need be, the neck."""
    anchors = recipe.generator
    if recipe.has_objectness:
        shapes = writing.yolo_shapes(recipe)
        # YOLOV3Head takes the coarsest level first.
        generator = _listed(shapes.shapes[::-1], shapes.strides[::-1])
        writing.anchors_per_cell(shapes)
        head = _call(
            "bbox_head",
            _call("anchor_generator", *generator),
            f"featmap_strides={literal(shapes.strides[::-1])}",
        )
        notes = _unknown_neck(shapes.strides, [_YOLO_STRIDES])
        if type(rule := recipe.assigner) is not GridAssigner:
            return Export(_model(head), shapes, (*writing.other_rule(recipe, "mmdet"), *notes))
        assigner = _call("assigner", "type='GridAssigner'", *_thresholds(rule))
        return Export(_model(head, _call("train_cfg", assigner)), shapes, notes)

    built: AnchorGenerator
    if type(anchors) is SSDPriors:
        generator, built = _priors(recipe, anchors)
    elif type(anchors) is SizeRatioAnchors or type(anchors) is ShapeAnchors:
        writing.anchors_per_cell(anchors)
        generator, built = _scaled(anchors) or _free(anchors)
    else:
        raise AnchorkitError(
            f"it has no equivalent of {type(anchors).__name__}. Use one of anchorkit's generators."
        )
    neck, notes = _neck(recipe)
    if isinstance(built, ShapeAnchors) and declared(GeneratorTraits, anchors).offset != 0.5:
        notes += (
            "Only mmdet's YOLOAnchorGenerator takes other shapes on each level, and it centres them in their "
            "cells. Fit a recipe with offset=0.5 to get the very same anchors there.",
        )
    head = _call("rpn_head" if recipe.box_head else "bbox_head", _call("anchor_generator", *generator))
    rules = _rules(recipe)
    train = _call("train_cfg", *([_call("rpn", *rules)] if recipe.box_head else rules))
    return Export(_model(*neck, head, train), built, notes)


def _neck(recipe: Recipe) -> tuple[list[str], tuple[str, ...]]:
    """Return the settings under which the model's maps have the recipe's strides, or else a warning."""
    strides = recipe.generator.strides
    if type(recipe.generator) is SSDPriors:
        return [], _unknown_neck(strides, _SSD_STRIDES)
    stock = _RPN_STRIDES if recipe.box_head else [_RETINA_STRIDES]
    doubling = strides == tuple(strides[0] << level for level in range(len(strides)))
    if strides in stock or not doubling or strides[0] not in _STAGES:
        return [], _unknown_neck(strides, stock)
    used = [stride for stride in _STAGES if stride in strides]
    first, last = _STAGES.index(used[0]), _STAGES.index(used[-1])
    settings = [
        f"# For an FPN on four stages, of strides {literal(_STAGES)}. Another neck must give the same maps.",
        _call("neck", f"start_level={first}", f"end_level={last}", f"num_outs={len(strides)}"),
    ]
    if recipe.box_head:  # A model with no masks ignores the second extractor.
        maps = f"featmap_strides={literal(used)}"
        settings.append(
            _call("roi_head", _call("bbox_roi_extractor", maps), _call("mask_roi_extractor", maps))
        )
    return settings, ()


def _unknown_neck(strides: tuple[int, ...], stock: Collection[tuple[int, ...]]) -> tuple[str, ...]:
    if strides in stock:
        return ()
    return (
        f"No stock model of this kind has the strides {list(strides)}, and the export cannot set them. Make "
        "your backbone and neck give those maps: mmdetection does not check, and would misplace the anchors.",
    )


def _call(name: str, *arguments: str) -> str:
    """Return `name=dict(...)`, with one argument or comment on each line."""
    body = "".join(line + ("\n" if line.startswith("#") else ",\n") for line in arguments)
    return f"{name}=dict(\n{textwrap.indent(body, '    ')})"


def _model(*arguments: str) -> str:
    return _USAGE + _call("model", *arguments).replace("=", " = ", 1) + "\n"


def _scaled(anchors: SizeRatioAnchors | ShapeAnchors) -> tuple[list[str], SizeRatioAnchors] | None:
    """Return AnchorGenerator's arguments, if all levels are one set of shapes, scaled."""
    if isinstance(anchors, ShapeAnchors) or len(set(anchors.ratios_by_level)) > 1:
        return None
    sizes = np.array(anchors.sizes_by_level)
    scales = sizes[-1] / anchors.strides[-1]
    bases = sizes[:, 0] / scales[0]
    nearest = np.outer(bases, scales)
    # Sizes that were rounded, as torchvision's are, still count.
    if (abs(nearest - sizes) > np.minimum(1, 0.02 * sizes)).any():
        return None
    centres = (
        literal([[anchors.offset * stride] * 2 for stride in anchors.strides]) if anchors.offset else None
    )
    # Every key is given, so that none is left over from the base.
    arguments = [
        "type='AnchorGenerator'",
        f"strides={literal(anchors.strides)}",
        f"base_sizes={literal(bases.tolist())}",
        f"scales={literal(scales.tolist())}",
        f"ratios={literal(anchors.ratios_by_level[0])}",
        f"scale_major={anchors.order == 'ratio-first'}",
        f"centers={centres}",
        "center_offset=0.0",
        "octave_base_scale=None",
        "scales_per_octave=None",
    ]
    return arguments, dataclasses.replace(
        anchors, sizes=nearest.tolist(), rounding="none", infer_strides=False
    )


def _free(anchors: SizeRatioAnchors | ShapeAnchors) -> tuple[list[str], ShapeAnchors]:
    """Return the arguments of YOLOAnchorGenerator, which takes any shapes on each level."""
    shapes = (
        anchors.shapes if isinstance(anchors, ShapeAnchors) else [s.tolist() for s in anchors.cell_sides()]
    )
    built = ShapeAnchors(tuple(shapes), anchors.strides)
    return ["_delete_=True", *_listed(built.shapes, built.strides)], built


def _listed(shapes: object, strides: tuple[int, ...]) -> list[str]:
    """Return YOLOAnchorGenerator's arguments for these shapes."""
    return [
        "type='YOLOAnchorGenerator'",
        f"strides={literal(strides)}",
        "# width, height",
        f"base_sizes={block(shapes, 0)}",
    ]


def _priors(recipe: Recipe, priors: SSDPriors) -> tuple[list[str], SSDPriors]:
    height, width = recipe.resize.input_size
    if priors.reference_size and height != width:
        raise AnchorkitError(
            "its priors do not stretch with the input. Use a square one, or reference_size=None."
        )
    sizes = tuple(size * (width / (priors.reference_size or width)) for size in priors.sizes)
    arguments = [
        "type='SSDAnchorGenerator'",
        f"strides={literal(priors.strides)}",
        f"min_sizes={literal(sizes[:-1])}",
        f"max_sizes={literal(sizes[1:])}",
        f"ratios={literal(priors.ratios_by_level)}",
        f"input_size={width}",
        "scale_major=False",
    ]
    return arguments, SSDPriors(sizes, priors.ratios, priors.strides)


def _thresholds(assigner: IoUAssigner | GridAssigner) -> list[str]:
    return [
        f"pos_iou_thr={assigner.positive_iou!r}",
        f"neg_iou_thr={assigner.background_iou!r}",  # mmdetection ignores it unless it is a float.
        f"min_pos_iou={assigner.min_promoted_iou!r}",
    ]


def _rules(recipe: Recipe) -> list[str]:
    """Return the assigner and the border setting of a `train_cfg`."""
    border = recipe.border
    if border is not None and not border.before_matching:
        raise AnchorkitError("it drops anchors at the border before matching. Set before_matching=True.")
    allowed = f"allowed_border={literal(border.margin) if border else -1}"
    if type(recipe.assigner) is ATSSAssigner:
        topk = f"topk={recipe.assigner.candidates_per_level}"
        return ["# This needs an ATSSHead.", _call("assigner", "type='ATSSAssigner'", topk), allowed]
    assigner = writing.iou_assigner(recipe, ("ties", "claim-ties", "claim-first", "bipartite", "none"))
    arguments = [
        "type='MaxIoUAssigner'",
        *_thresholds(assigner),
        f"match_low_quality={assigner.promotion != 'none'}",
        f"gt_max_assign_all={assigner.promotion not in ('claim-first', 'bipartite')}",
    ]
    if assigner.promotion in ("ties", "bipartite"):
        arguments.insert(
            0, f"# The nearest rule to promotion={assigner.promotion!r}, which mmdetection lacks."
        )
    return [_call("assigner", *arguments), allowed]
