"""Reads YOLOv5's and YOLOv7's model YAML as a recipe."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import ShapeAnchors, Strides
from anchorkit.interop.configs.layers import YamlLayer, check_levels, head_strides
from anchorkit.interop.configs.section import Section
from anchorkit.part import Count, Positive
from anchorkit.recipes.presets import preset
from anchorkit.recipes.recipe import Recipe

_Anchors = Annotated[int, msgspec.Meta(ge=1, le=256)] | list[list[Positive]]

_LEVEL_WEIGHTS = 4.0, 1.0, 0.25, 0.06, 0.02  # on objectness, unless there are three levels
YOLOV7_HEADS = "idetect", "iauxdetect", "isegment", "ikeypoint"
OTA_NOTE = (
    "YOLOv7's OTA picks its positives among YOLOv5's, by the predictions. The recipe has YOLOv5's rule, so "
    "an audit counts candidates: a box with none is unassigned there too."
)


def takes_anchors(config: Section, layers: list[YamlLayer]) -> bool:
    """Return whether the head has anchor boxes. Ultralytics' heads have the same names and do not."""
    arguments = layers[-1].arguments if layers else ["anchors"]
    return "anchors" in map(str.lower, map(str, arguments)) or ("anchors" in config and len(arguments) > 1)


def read_yolov5(config: Section, layers: list[YamlLayer]) -> Recipe:
    """Return the recipe of a model YAML, or of its `anchors` alone."""
    if "anchor_t" in config and not layers:
        raise AnchorkitError("is a hyperparameter file, which holds no anchor shapes. Give the model YAML.")
    if "anchors" not in config:
        raise AnchorkitError("has no 'anchors'. Add a row of width, height pairs for each level.")
    anchors = config.get("anchors", _Anchors)
    strides = head_strides(config, _to_head(config, layers)) if layers else _bare_strides(config, anchors)
    check_levels(config, strides)
    rows = _stand_ins(config, anchors, strides) if isinstance(anchors, int) else anchors
    num_classes = config.get("nc", Count) if "head" in config else config.get("nc", Count, 80)
    return with_anchors(rows, strides).replace(num_classes=num_classes)


def with_anchors(rows: list[list[float]], strides: list[int]) -> Recipe:
    """Return YOLOv5's recipe, given each level's widths and heights in turn, in the head's order."""
    return with_levels(_shapes(rows, strides), strides)


def with_levels(pairs: Sequence[Sequence[Any]], strides: list[int]) -> Recipe:
    """Return YOLOv5's recipe, given each level's (width, height) pairs, in the head's order."""
    levels = zip(strides, pairs, level_weights(strides), strict=True)
    ordered, shapes, weights = zip(*sorted(levels), strict=True)
    return preset("yolov5", generator=ShapeAnchors(shapes, ordered), level_weights=weights)


def level_weights(strides: Sequence[int]) -> tuple[float, ...]:
    """Return the weight of each level in YOLOv5's objectness loss."""
    if len(strides) > len(_LEVEL_WEIGHTS):
        raise AnchorkitError(
            f"YOLOv5's loss has at most five levels, and the strides are {list(strides)}. Remove some."
        )
    return (4.0, 1.0, 0.4) if len(strides) == 3 else _LEVEL_WEIGHTS[: len(strides)]


def _bare_strides(config: Section, anchors: Any) -> list[int]:
    """Return the strides for a file that has anchors and no layers."""
    if "strides" in config:
        return list(config.get("strides", Strides))
    if isinstance(anchors, int) or len(anchors) != 3:
        raise AnchorkitError(
            "has no layers to find the strides from. Add a line like 'strides: [8, 16, 32]'."
        )
    config.notes.append("The file has no layers, so the strides are taken to be 8, 16 and 32.")
    return [8, 16, 32]


def _to_head(config: Section, layers: list[YamlLayer]) -> list[YamlLayer]:
    """Return the layers, with one source for each of the head's levels."""
    *body, head = layers
    if head.kind not in ("detect", "segment", *YOLOV7_HEADS):
        raise AnchorkitError(
            f"the last layer is {head.module!r:.60}, which may assign otherwise. anchorkit reads Detect, "
            "Segment, and YOLOv7's IDetect and IAuxDetect."
        )
    if [str(argument).lower() for argument in head.arguments[:2]] != ["nc", "anchors"]:
        raise AnchorkitError(
            f"{head.module} must start its arguments with nc and anchors. Move its values to those keys."
        )
    if head.kind in YOLOV7_HEADS:
        config.notes.append(OTA_NOTE)
    sources = head.sources
    if head.kind == "iauxdetect":  # The second half feeds the auxiliary head.
        sources = sources[: len(sources) // 2]
    elif not sources:  # Until July 2020, Detect took every layer of na * (nc + 5) channels, the last first.
        widths = ["".join(map(str, layer.arguments[:1])).lower().replace(" ", "") for layer in body]
        sources = [index for index, width in enumerate(widths) if width in ("na*(nc+5)", "no")][::-1]
    return [*body, head._replace(sources=sources)]


def _shapes(anchors: list[list[float]], strides: list[int]) -> list[list[tuple[float, float]]]:
    if len(anchors) != len(strides):
        raise AnchorkitError(
            f"anchors has {len(anchors)} rows but there are {len(strides)} levels (strides {strides}). "
            "Give one row for each level."
        )
    lengths = [len(row) for row in anchors]
    if len(set(lengths)) > 1 or lengths[0] % 2 or not lengths[0]:
        raise AnchorkitError(
            f"the rows of anchors hold {lengths} numbers. Give each as many width, height pairs."
        )
    shapes = [list(zip(row[::2], row[1::2], strict=True)) for row in anchors]
    return shapes[::-1] if would_reverse(shapes, strides) else shapes


def would_reverse(shapes: Any, strides: Any) -> bool:
    """Return whether YOLOv5 would reverse the rows, as it does if their areas run against the strides."""
    first, last = (sum(map(math.prod, level)) for level in (shapes[0], shapes[-1]))
    return bool((last - first) * (strides[-1] - strides[0]) < 0)


def _stand_ins(config: Section, count: int, strides: list[int]) -> list[list[float]]:
    """Return square anchors for a YAML that gives only their count."""
    config.note(
        "anchors",
        "The file leaves the shapes to AutoAnchor, so squares of 2 to 4 strides stand in for them. "
        "Run anchorkit fit to get real ones.",
    )
    scales = [2 ** (1 + step / count) for step in range(count)]
    return [[round(stride * scale) for scale in scales for _ in "wh"] for stride in strides]
