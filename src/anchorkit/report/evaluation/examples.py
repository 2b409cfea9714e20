"""Cropped examples of each reason for an undetected box, and of each kind of false positive."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from anchorkit.analysis.evaluation.reasons import KINDS, REASONS
from anchorkit.analysis.evaluation.scores import Scores
from anchorkit.geometry.oriented import from_upright
from anchorkit.report.pictures import data_url, photo_of

_EXAMPLES = 6
_CROP_PIXELS = 224
_CONTEXT = 2.2  # A crop's side, as a multiple of its box's longer side.
_SMALLEST_SIDE = 48


class Crop(NamedTuple):
    """A square part of an image.

    Its rectangles are x, y, width and height, in hundredths of its side, and a clockwise turn about their
    centre in degrees.
    """

    image: str
    caption: str
    photo: str | None  # a data URL
    label: list[float] | None
    detection: list[float] | None


class Gallery(NamedTuple):
    """A titled row of crops."""

    title: str
    note: str
    crops: list[Crop]


class Cropper:
    """Cuts out the surroundings of a ground-truth box or a detection."""

    def __init__(self, scores: Scores) -> None:
        self._dataset = scores.dataset
        self._detections = scores.detections
        self._labelled, self._detected = scores.labelled_boxes, scores.detected_boxes
        self._photo = lru_cache(2)(lambda image: photo_of(scores.dataset, image))

    def crop(self, box: int, detection: int, focus: np.ndarray) -> Crop:
        """Return a crop around the xyxy `focus` that shows a box and a detection. Either row may be -1."""
        dataset, detections = self._dataset, self._detections
        image = int(dataset.box_images[box] if box >= 0 else detections.images[detection])
        side = max(_CONTEXT * (focus[2:] - focus[:2]).max(), _SMALLEST_SIDE)
        side = min(side, dataset.image_sizes[image].max())
        room = (dataset.image_sizes[image, ::-1] - side).clip(0)
        corner = ((focus[:2] + focus[2:] - side) / 2).clip(0, room)

        def rectangle(values: np.ndarray) -> list[float]:
            turned = values if len(values) == 5 else from_upright(values)
            place = 100 * np.append(turned[:2] - turned[2:4] / 2 - corner, turned[2:4]) / side
            return [*place.round(1).tolist(), round(math.degrees(turned[4]), 1)]

        captions = []
        if box >= 0:
            captions.append(f"labelled {dataset.class_names[dataset.labels[box]]}")
        if detection >= 0:
            name = dataset.class_names[detections.labels[detection]]
            captions.append(f"detected {name}, {detections.scores[detection]:.2f}")
        return Crop(
            dataset.image_names[image],
            "; ".join(captions),
            _cut(self._photo(image), dataset.image_sizes[image, 1], corner, side),
            rectangle(self._labelled[box]) if box >= 0 else None,
            rectangle(self._detected[detection]) if detection >= 0 else None,
        )


def galleries(scores: Scores) -> Iterator[Gallery]:
    """Yield a gallery for each reason and each kind of false positive. Some may be empty."""
    cropper = Cropper(scores)
    detections, explanation = scores.detections, scores.explanation
    for reason, meaning in REASONS.items():
        rows = np.random.default_rng(0).permutation(np.flatnonzero(scores.outcomes == reason))[:_EXAMPLES]
        crops = [
            cropper.crop(row, explanation.nearest[row], scores.dataset.boxes[row]) for row in sorted(rows)
        ]
        yield Gallery(f"Undetected: {reason}", f"Random examples, where {meaning}.", crops)

    for kind, meaning in KINDS.items():
        rows = np.flatnonzero(scores.false_positives(kind))
        rows = rows[np.argsort(-detections.scores[rows], kind="stable")][:_EXAMPLES]
        crops = [cropper.crop(explanation.targets[row], row, detections.boxes[row]) for row in rows]
        yield Gallery(f"False positives: {kind}", f"The most confident ones. For each, {meaning}.", crops)


def _cut(photo: Image.Image | None, stated_width: int, corner: np.ndarray, side: float) -> str | None:
    """Return a square of the photo as a data URL. The photo may have another size than its labels state."""
    if photo is None:
        return None
    left, top, right, bottom = np.append(corner, corner + side) * photo.width / stated_width
    region = photo.crop((int(left), int(top), int(right) + 1, int(bottom) + 1))
    exact = left % 1, top % 1, right - int(left), bottom - int(top)
    return data_url(region.resize((_CROP_PIXELS, _CROP_PIXELS), box=exact))
