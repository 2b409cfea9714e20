"""Reads Ultralytics' model YAML as a recipe: YOLOv8 to YOLO26, and its remakes of YOLOv3, v5 and v6."""

from dataclasses import replace
from typing import Literal

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.points import AnchorPoints
from anchorkit.geometry.resize import Side
from anchorkit.interop.configs.layers import YamlLayer, check_levels, head_strides
from anchorkit.interop.configs.section import Section
from anchorkit.interop.configs.ultralytics.installed import widens_small_boxes
from anchorkit.part import Count
from anchorkit.recipes.presets import preset
from anchorkit.recipes.recipe import Recipe

_ORIENTED_HEADS = "obb", "obb26"
# The heads that assign as Detect does, and what else each has.
_HEADS = {
    **dict.fromkeys(("detect", "v10detect", *_ORIENTED_HEADS)),
    **dict.fromkeys(("segment", "segment26"), "masks"),
    **dict.fromkeys(("pose", "pose26"), "keypoints"),
    **dict.fromkeys(("worlddetect", "yoloedetect"), "prompts"),
    **dict.fromkeys(("yoloesegment", "yoloesegment26"), "prompts or masks"),
}
_REFUSED = {
    **dict.fromkeys(("classify", "depth", "semanticsegment"), "predicts no boxes"),
    "rtdetrdecoder": "matches queries, and has no anchors",
}


def read_ultralytics(config: Section, layers: list[YamlLayer]) -> Recipe:
    """Return the recipe of a model YAML. `scales` changes only widths and depths, so one serves them all."""
    head = layers[-1]
    check_head(head.module)
    if not head.arguments or str(head.arguments[0]).lower() != "nc":
        raise AnchorkitError(f"{head.module} must start its arguments with nc. Move its value to that key.")
    if extra := _HEADS[head.kind]:
        config.notes.append(f"The recipe has the boxes and classes of {head.module}, but no {extra}.")
    if "anchors" in config:
        config.note("anchors", f"{head.module} is not given them, so the recipe has anchor points.")

    strides = head_strides(config, layers)
    size = config.get("imgsz", Side, 0)  # Our exports write this key, and Ultralytics ignores it.
    check_levels(config, strides, has_size=bool(size))
    always_two_heads = head.kind == "v10detect"  # It reads neither key.
    two_heads = always_two_heads or config.get("end2end", bool, False)
    bins = 16 if always_two_heads else config.get("reg_max", Count, 16)
    return with_points(head.module, strides, bins, two_heads).replace(
        num_classes=config.get("nc", Count), image_size=size or None
    )


def check_head(module: str) -> None:
    """Refuse a head that does not assign boxes as Detect does, and say why."""
    if module.lower() not in _HEADS:
        reason = _REFUSED.get(module.lower(), "may assign otherwise")
        raise AnchorkitError(
            f"the last layer is {module!r:.60}, which {reason}. Give a detect, OBB, segment or pose model."
        )


def check_orientation(head: str, recipe: Recipe) -> None:
    """Refuse an oriented recipe for a head of upright boxes, and the other way round."""
    if recipe.oriented != (head.lower() in _ORIENTED_HEADS):
        kind, other = ("oriented", "upright") if recipe.oriented else ("upright", "oriented")
        raise AnchorkitError(
            f"the recipe is for {kind} boxes, and the model's {head} head for {other} ones. Use the model's "
            "own recipe."
        )


def angle_coding(head: str) -> Literal["sigmoid", "radians"]:
    """Return what the angle means that the last layer of an oriented head gives, by the head's name."""
    return "sigmoid" if head.lower() == "obb" else "radians"


def with_points(head: str, strides: list[int], bins: int, two_heads: bool) -> Recipe:
    """Return Ultralytics' recipe, given the head's name and the strides in its order."""
    second_stride = strides[1] if len(strides) > 1 else strides[0]
    min_side = second_stride if widens_small_boxes() else 0
    generator = AnchorPoints(tuple(sorted(strides)))
    family = "yolo26" if two_heads else "yolov8"
    recipe = (
        preset(f"{family}-obb", angle=angle_coding(head))
        if head.lower() in _ORIENTED_HEADS
        else preset(family)
    )
    recipe = recipe.replace(generator=generator, min_side=min_side, bins=bins)
    if recipe.one_to_one is None:
        return recipe
    second = replace(recipe.one_to_one.assigner, min_side=min_side)  # type: ignore[type-var]
    return recipe.replace(one_to_one=replace(recipe.one_to_one, assigner=second))
