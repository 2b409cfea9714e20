"""A table's column of angles, whose unit its heading or its values must show."""

import math
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anchorkit.data.builder import Builder
from anchorkit.data.text import number


def parse_angle(cell: str) -> float:
    """Return a cell's angle: 0 if it is empty, and NaN if it is not a number."""
    try:
        return number(cell.removesuffix("°") or "0")
    except ValueError:
        return math.nan


def clockwise_radians(
    angles: NDArray[np.float64], heading: str, is_centred: bool, path: Path, builder: Builder
) -> NDArray[np.float64] | None:
    """Return a column's (G,) values in clockwise radians, or None if their unit is unknown. Warn of either.

    Args:
        is_centred: Whether the boxes are centres and sizes. Beside other boxes, a column that names no unit
            may be about something else, such as the camera.
    """
    if not angles.any():
        return None
    # A stray value may be a slip, but many past a whole turn cannot be radians.
    are_large = np.count_nonzero(np.abs(angles) > 2 * np.pi) > np.count_nonzero(angles) / 10
    heading = heading.lower()
    if "rad" in heading:
        unit = "radians"
    elif re.search("deg|°", heading) or (is_centred and are_large):
        unit = "degrees"
    else:
        builder.warn(
            "These files' angles have no known unit, so their boxes are not rotated. Call the column "
            "angle_deg or angle_rad",
            path,
        )
        return None
    radians = angles if unit == "radians" else np.radians(angles)
    if re.search("ccw|counter|anti", heading):
        builder.warn(f"Angles are read as {unit}, counter-clockwise about each box's centre", path)
        return -radians
    builder.warn(
        f"Angles are read as {unit}, clockwise about each box's centre. If they turn the other way, call the "
        f"column angle_{unit[:3]}_ccw",
        path,
    )
    return radians
