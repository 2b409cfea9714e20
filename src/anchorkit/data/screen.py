"""Why a box is skipped, and the tests that every box passes whatever its format."""

from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ANY_CLASS = -1
"""The label of an ignore region that has no class, and so applies to every class."""


class Reason(StrEnum):
    """docs/datasets.md explains each."""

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
    boxes: NDArray[np.float32], sizes: NDArray[np.float32]
) -> dict[Reason, NDArray[np.bool_]]:
    """Return a (G,) mask for each fault, gravest first, of (G, 4) xyxy boxes in (G, 2) sized images."""
    x1, y1, x2, y2 = boxes.T
    image_height, image_width = sizes.T
    with np.errstate(all="ignore"):
        width, height = x2 - x1, y2 - y1
        area = width * height
    # Fractions of the image, read as pixels, make a speck in its top left corner.
    speck = (width <= 1) & (height <= 1) & (area < 1) & (x1 < 1) & (y1 < 1) & (x2 > 0) & (y2 > 0)
    return {
        Reason.NON_FINITE: ~np.isfinite(area),
        Reason.REVERSED: (width < 0) | (height < 0),
        Reason.ZERO_SIZE: area == 0,
        Reason.NORMALISED_VALUES: speck & (image_width > 1),
        Reason.OUTSIDE_IMAGE: (x2 <= 0) | (y2 <= 0) | (x1 >= image_width) | (y1 >= image_height),
    }


def overhanging(boxes: NDArray[np.float32], sizes: NDArray[np.float32]) -> NDArray[np.bool_]:
    """Return a (G,) mask of the boxes that pass their image's right or bottom edge by over 5% of it."""
    return (boxes[:, 2] > 1.05 * sizes[:, 1]) | (boxes[:, 3] > 1.05 * sizes[:, 0])


class Skipped(NamedTuple):
    """A box annotation that is not among the usable boxes."""

    reason: str
    location: str
    """The file, and the line or id in it."""
    image: str
    """The image's name, or "" if it is unknown."""
    detail: str
    image_index: int | None = None
    """None if the image is not in the dataset."""
    splits: tuple[str, ...] = ()
