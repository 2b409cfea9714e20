"""A dataset's boxes in the form that a recipe or a format takes, and what to say when angles are lost."""

import numpy as np
from numpy.typing import NDArray

from anchorkit.data.dataset import Dataset
from anchorkit.geometry.oriented import from_upright
from anchorkit.text import counted

_LEAST_TILT = 1e-3  # Radians. Labels that are rounded to a few decimals turn an upright box by less.


def boxes_for(dataset: Dataset, oriented: bool) -> NDArray[np.float32]:
    """Return (G, 5) oriented boxes or (G, 4) xyxy ones. Labels that have no angles get an angle of 0."""
    if not oriented:
        return dataset.boxes
    if dataset.oriented_boxes is None:
        return from_upright(dataset.boxes).astype(np.float32)
    return dataset.oriented_boxes


def rotated_mask(dataset: Dataset) -> NDArray[np.bool_]:
    """Return a (G,) mask of the boxes whose sides are not parallel to the image's."""
    if dataset.oriented_boxes is None:
        return np.zeros(len(dataset.boxes), bool)
    return np.abs(np.sin(2 * dataset.oriented_boxes[:, 4])) > 2 * _LEAST_TILT


def enclosing_notice(dataset: Dataset, user: str) -> str:
    """Return the sentence that says that rotated boxes were made upright, or "" if none is rotated.

    Args:
        user: What takes only upright boxes, as the subject of a sentence: "COCO" or "The recipe yolov8".
    """
    count = int(rotated_mask(dataset).sum())
    if not count:
        return ""
    return (
        f"{user} has no angles, so the enclosing upright box was taken for {counted(count, 'rotated box')}."
    )
