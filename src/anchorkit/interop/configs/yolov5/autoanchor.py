"""Reads the line of anchors that YOLOv5's AutoAnchor prints, alone or in its log."""

import re
from typing import Any

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import Shapes
from anchorkit.geometry.resize import Side
from anchorkit.interop.configs.section import Section
from anchorkit.interop.configs.yolov5.read import with_anchors
from anchorkit.recipes.recipe import Recipe

_PAIR = re.compile(r"(\d++(?:\.\d*+)?+)[ \t]*+,[ \t]*+(\d++(?:\.\d*+)?+)")
_PAIRS = rf"(?:{_PAIR.pattern}[\s,;]*+){{2,}}+"
_ALONE = re.compile(rf"\s*+(?:anchors[ \t]*+[:=][ \t]*+)?{_PAIRS}", re.IGNORECASE)
_LOGGED = re.compile(r"(?:img_size=(\d++)[^:\n]{0,200})?-mean:([ \t\d,.]++)", re.IGNORECASE)
_DISCARDED = "original anchors better than new anchors"
# By the count of anchors, three a level: the tiny models, the usual ones, and P6.
_STRIDES = {6: [16, 32], 9: [8, 16, 32], 12: [8, 16, 32, 64]}


def parse_autoanchor(text: str) -> dict[str, Any] | None:
    """Return the anchors in AutoAnchor's line or log, or None for other text. A log's last line counts."""
    text = re.sub(r"#.*", "", text)
    if _ALONE.fullmatch(text):
        return {"anchors": _PAIR.findall(text)}
    lines = list(_LOGGED.finditer(text))
    if not lines or not re.fullmatch(_PAIRS, lines[-1][2].strip()):
        return None
    last = lines[-1]
    discarded = _DISCARDED in text[last.end() :].lower()
    return {"anchors": _PAIR.findall(last[2]), "img_size": last[1], "discarded": discarded}


def read_autoanchor(config: Section) -> Recipe:
    """Return YOLOv5's recipe with the parsed anchors, three on each level."""
    if config.get("discarded", bool, False):
        raise AnchorkitError(
            "AutoAnchor found these anchors worse, and kept the model's. Give the model YAML."
        )
    pairs = config.get("anchors", Shapes)
    if len(pairs) not in _STRIDES:
        raise AnchorkitError(
            f"holds {len(pairs)} anchors, and does not say on which levels. Put them in your model YAML, "
            "with one row for each level."
        )
    strides = _STRIDES[len(pairs)]
    size = config.get("img_size", Side, 640)
    config.notes.append(
        f"A list of anchors names no model, so the recipe is YOLOv5's at {size} pixels, with three anchors "
        f"on each of the strides {strides}. For another, put them in your model YAML."
    )
    rows = [[side for pair in pairs[start : start + 3] for side in pair] for start in range(0, len(pairs), 3)]
    return with_anchors(rows, strides).replace(image_size=size)
