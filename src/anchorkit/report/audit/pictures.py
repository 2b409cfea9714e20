"""Picks the images with the most poorly anchored boxes, and prepares them for drawing."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.audit.outcomes import VERDICTS
from anchorkit.analysis.audit.result import Audit
from anchorkit.data import Dataset
from anchorkit.geometry.oriented import corners
from anchorkit.report.pictures import data_url, photo_of

_PHOTO_SIDE = 900
_MAX_BOXES = 2000


class Outlines(NamedTuple):
    """The boxes of one verdict in one image."""

    boxes: int
    path: str  # SVG path data, in the image's pixels


class Picture(NamedTuple):
    """One image, with the outlines of its boxes."""

    name: str
    height: int
    width: int
    photo: str | None  # a data URL
    drawings: list[dict[str, Outlines]]  # for each audit, by verdict


def worst_images(audits: Sequence[Audit], count: int) -> list[Picture]:
    """Return the images with the most unassigned boxes in the first audit, and then the most fallbacks."""
    dataset, verdicts = audits[0].dataset, audits[0].verdicts
    missed, fallback = (
        np.bincount(dataset.box_images[verdicts == verdict], minlength=len(dataset))
        for verdict in ("missed", "fallback")
    )
    return [
        Picture(
            dataset.image_names[image],
            int(dataset.image_sizes[image, 0]),
            int(dataset.image_sizes[image, 1]),
            _photo(dataset, image),
            [_drawing(audit, image) for audit in audits],
        )
        for image in np.lexsort([-fallback, -missed])[:count].tolist()
        if missed[image] or fallback[image]
    ]


def _drawing(audit: Audit, image: int) -> dict[str, Outlines]:
    rows = slice(*audit.dataset.offsets[image : image + 2])
    layers = {}
    for verdict in VERDICTS:
        boxes = audit.audited_boxes[rows][audit.verdicts[rows] == verdict]
        layers[verdict] = Outlines(len(boxes), _path(boxes[:_MAX_BOXES]))
    return layers


def _path(boxes: NDArray[np.float32]) -> str:
    """Return the SVG path data of (n, 4) xyxy or (n, 5) oriented boxes."""
    if boxes.shape[1] == 4:
        return "".join(f"M{x1:.1f} {y1:.1f}H{x2:.1f}V{y2:.1f}H{x1:.1f}z" for x1, y1, x2, y2 in boxes.tolist())
    outlines = ("L".join(f"{x:.1f} {y:.1f}" for x, y in points) for points in corners(boxes).tolist())
    return "".join(f"M{outline}z" for outline in outlines)


def _photo(dataset: Dataset, image: int) -> str | None:
    photo = photo_of(dataset, image)
    if photo:
        photo.thumbnail((_PHOTO_SIDE, _PHOTO_SIDE))
    return data_url(photo) if photo else None
