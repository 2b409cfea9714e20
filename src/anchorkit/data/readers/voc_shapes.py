"""The shape of an object in VOC's XML: an upright box, or the oriented ones that tools have added to it."""

import math
from collections.abc import Mapping, Sequence

from anchorkit.data.shapes import Box, around, around_oriented, around_rotated, rotated
from anchorkit.data.text import is_number, number

# DIOR-R's <robndbox> has corners, where roLabelImg's has a centre, a size and an angle.
_CORNER_TAGS = [
    f"{axis}_{corner}" for corner in ("left_top", "right_top", "right_bottom", "left_bottom") for axis in "xy"
]
_WHOLE_TURN = 2 * math.pi + 0.01  # It may have been rounded up.


def shape_of(
    bndbox: Mapping[str, str], robndbox: Mapping[str, str], rotation: str
) -> tuple[Box, Sequence[float]]:
    """Return an object's xyxy box, and its oriented box or corners if it has any.

    Args:
        bndbox, robndbox: The texts inside each of these tags.
        rotation: The attribute of that name, by which CVAT turns the <bndbox> about its centre, in degrees.
    """
    if not robndbox:
        box = _upright(bndbox)
        degrees = number(rotation) if is_number(rotation) else 0
        return around_rotated(box, degrees), rotated(box, degrees)
    if _CORNER_TAGS[0] in robndbox:
        oriented = _numbers(robndbox, "robndbox", _CORNER_TAGS)
        box = around(oriented)
    else:
        oriented = _numbers(robndbox, "robndbox", ("cx", "cy", "w", "h", "angle"))
        if _WHOLE_TURN < abs(oriented[4]) < math.inf:
            raise ValueError(f"the <angle> is {oriented[4]:g}, but a <robndbox> has radians and not degrees")
        box = around_oriented(*oriented)
    return _upright(bndbox) if any(bndbox.values()) else box, oriented


def _upright(bndbox: Mapping[str, str]) -> Box:
    x1, y1, x2, y2 = _numbers(bndbox, "bndbox", ("xmin", "ymin", "xmax", "ymax"))
    return x1, y1, x2, y2


def _numbers(texts: Mapping[str, str], holder: str, tags: Sequence[str]) -> list[float]:
    try:
        return [number(texts[tag]) for tag in tags]
    except KeyError as error:
        raise ValueError(f"no <{error.args[0]}> in a <{holder}>") from None
