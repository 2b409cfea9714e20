"""Writes a recipe's anchors as YAML for detectron2's `merge_from_file`."""

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import SizeRatioAnchors
from anchorkit.interop.configs import writing
from anchorkit.interop.configs.writing import Export, literal
from anchorkit.recipes.recipe import Recipe


def export_detectron2(recipe: Recipe) -> Export:
    """Return the keys that set a RetinaNet's or an RPN's anchors, levels and IoU thresholds."""
    instead = "Export to the recipe's own framework, or fit the preset retinanet or faster-rcnn."
    anchors = writing.generator_of(recipe, SizeRatioAnchors, instead)
    assigner = writing.iou_assigner(recipe, ("ties", "claim-ties"))
    writing.anchors_per_cell(anchors)
    if anchors.offset == 1:
        raise AnchorkitError("its offset must be below 1. Lower offset.")

    two_stage = recipe.box_head is not None
    lines = ["# Merge this over your config: cfg.merge_from_file(path)", "VERSION: 2", "MODEL:"]
    if not two_stage:
        lines += ["  META_ARCHITECTURE: RetinaNet"]
    lines += ["  ANCHOR_GENERATOR:", "    SIZES:"]
    lines += [f"      - {literal(sizes)}" for sizes in anchors.sizes_by_level]
    lines += ["    ASPECT_RATIOS:  # height / width"]
    lines += [f"      - {literal(ratios)}" for ratios in anchors.ratios_by_level]
    # yacs refuses an integer where its default is a float.
    lines += [f"    OFFSET: {literal(anchors.offset) if anchors.offset else '0.0'}"]
    lines += ["  RPN:" if two_stage else "  RETINANET:", *_features(anchors.strides, two_stage)]
    lines += [f"    IOU_THRESHOLDS: {literal([assigner.background_iou, assigner.positive_iou])}"]
    lines += ["    IOU_LABELS: [0, -1, 1]", *_border(recipe, two_stage)]
    if not two_stage and anchors.strides[0] == 4:
        stages = "[res2, res3, res4, res5]"
        lines += ["  RESNETS:", f"    OUT_FEATURES: {stages}", "  FPN:", f"    IN_FEATURES: {stages}"]
    if assigner.promotion != "ties" or assigner.min_promoted_iou:
        lines += ["# detectron2 promotes each box's best anchors by its own rule, which is promotion='ties'."]
    built = SizeRatioAnchors(anchors.sizes, anchors.ratios, anchors.strides, anchors.offset)
    return Export("\n".join(lines) + "\n", built)


def _features(strides: tuple[int, ...], two_stage: bool) -> list[str]:
    if two_stage and strides == (16,):
        return []  # res4 in a C4 model and res5 in a DC5 one, so the user's own config decides.
    offered = (4, 8, 16, 32, 64) if two_stage else (4, 8, 16, 32, 64, 128)
    if not set(strides) <= set(offered):
        raise AnchorkitError(f"its FPN has the strides {list(offered)}, not {list(strides)}. Change strides.")
    return [f"    IN_FEATURES: [{', '.join(f'p{stride.bit_length() - 1}' for stride in strides)}]"]


def _border(recipe: Recipe, two_stage: bool) -> list[str]:
    border = recipe.border
    if border is None or not two_stage:
        writing.no_border(recipe)
        return []
    if border.before_matching or border.margin % 1:
        raise AnchorkitError(
            "it drops anchors at the border after matching, by whole pixels. Set before_matching=False and a "
            "whole margin."
        )
    return [f"    BOUNDARY_THRESH: {literal(border.margin)}"]
