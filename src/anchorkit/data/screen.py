"""The reasons for which a box is skipped, and the checks that every box passes whatever its format."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.geometry.oriented import from_upright, intersection

ANY_CLASS = -1
"""The label of an ignore region that has no class, and so applies to every class."""


class Reason(StrEnum):
    """Why an annotation is not among the usable boxes. docs/datasets.md explains each reason."""

    MALFORMED = "malformed"
    NOT_A_BOX = "not a box"
    UNKNOWN_IMAGE = "unknown image"
    REPEATED_IMAGE = "repeated image"
    NO_IMAGE_SIZE = "no image size"
    UNKNOWN_CLASS = "unknown class"
    NON_FINITE = "non-finite"
    REVERSED = "reversed"
    ZERO_SIZE = "zero size"
    PREDICTION = "prediction"
    PIXEL_VALUES = "pixel values"
    NORMALISED_VALUES = "normalised values"
    OUTSIDE_IMAGE = "outside image"
    CROWD = "crowd"


def geometry_faults(
    boxes: NDArray[np.float32], sizes: NDArray[np.float32], oriented: NDArray[np.float32] | None = None
) -> dict[Reason, NDArray[np.bool_]]:
    """Return a (G,) mask for each fault, the most serious first.

    Args:
        boxes: (G, 4) xyxy in pixels.
        sizes: (G, 2) height and width of each box's image.
        oriented: (G, 5) oriented boxes that `boxes` enclose, if the labels have angles.
    """
    x1, y1, x2, y2 = boxes.T
    image_height, image_width = sizes.T
    with np.errstate(all="ignore"):
        width, height = x2 - x1, y2 - y1
        area = width * height
    # Fractions of the image, read as pixels, make a sub-pixel box in its top left corner.
    sub_pixel = (width <= 1) & (height <= 1) & (area < 1) & (x1 < 1) & (y1 < 1) & (x2 > 0) & (y2 > 0)
    faults = {
        Reason.NON_FINITE: ~np.isfinite(area),
        Reason.REVERSED: (width < 0) | (height < 0),
        Reason.ZERO_SIZE: area == 0,
        Reason.NORMALISED_VALUES: sub_pixel & (image_width > 1),
        Reason.OUTSIDE_IMAGE: (x2 <= 0) | (y2 <= 0) | (x1 >= image_width) | (y1 >= image_height),
    }
    if oriented is not None:
        shorter = oriented[:, 2:4].min(axis=1)
        faults[Reason.NON_FINITE] |= ~np.isfinite(oriented).all(axis=1)
        faults[Reason.REVERSED] |= shorter < 0
        faults[Reason.ZERO_SIZE] |= shorter == 0  # The box around a diagonal line has an area.
        faults[Reason.OUTSIDE_IMAGE] |= _misses_image(oriented, sizes)
    return faults


def _misses_image(oriented: NDArray[np.float32], sizes: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return a (G,) mask of the oriented boxes that lie wholly outside, as one can beside a corner."""
    extents = sizes[:, ::-1]
    centres = oriented[:, :2]
    misses = np.any((centres < 0) | (centres > extents), axis=1)
    images = from_upright(np.pad(extents[misses], ((0, 0), (2, 0))))
    with np.errstate(all="ignore"):
        misses[misses] = intersection(oriented[misses], images) == 0
    return misses


def overhanging(boxes: NDArray[np.float32], sizes: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return a (G,) mask of the boxes that pass their image's right or bottom edge by over 5% of it."""
    return (boxes[:, 2] > 1.05 * sizes[:, 1]) | (boxes[:, 3] > 1.05 * sizes[:, 0])


class Skipped(NamedTuple):
    """A box annotation that is not among the usable boxes."""

    reason: str
    """Why it is skipped, such as "zero size"."""
    location: str
    """The file, and the line or id in it."""
    image: str
    """The image's name, or "" if it is unknown."""
    detail: str
    """The values at fault."""
    image_index: int | None = None
    """The image's index, or None if it is not in the dataset."""
    splits: tuple[str, ...] = ()
    """The splits that the annotation belongs to."""
