"""Cropped examples of each reason and of each kind of false detection."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from anchorkit.analysis.evaluation.reasons import KINDS, REASONS
from anchorkit.analysis.evaluation.scores import Scores
from anchorkit.report.pictures import data_url, photo_of

_EACH, _UNLABELLED = 6, 12
_CROP_SIDE, _CONTEXT, _LEAST_SIDE = 224, 2.2, 48


class Crop(NamedTuple):
    """Rectangles are x, y, width and height, in hundredths of the square crop."""

    image: str
    caption: str
    photo: str | None  # a data URL
    label: list[float] | None
    detection: list[float] | None


class Gallery(NamedTuple):
    title: str
    note: str
    crops: list[Crop]


def galleries(judged: Scores) -> Iterator[Gallery]:
    dataset, detections, explanation = judged.dataset, judged.matches.detections, judged.explanation
    opened = lru_cache(2)(lambda image: photo_of(dataset, image))

    def crop(row: int, one: int, focus: np.ndarray) -> Crop:
        image = int(dataset.box_images[row] if row >= 0 else detections.images[one])
        side = max(_CONTEXT * (focus[2:] - focus[:2]).max(), _LEAST_SIDE)
        side = min(side, dataset.image_sizes[image].max())
        room = (dataset.image_sizes[image, ::-1] - side).clip(0)
        corner = ((focus[:2] + focus[2:] - side) / 2).clip(0, room)

        def within(box: np.ndarray) -> list[float]:
            return (100 * np.append(box[:2] - corner, box[2:] - box[:2]) / side).round(1).tolist()

        captions = [f"labelled {dataset.class_names[dataset.labels[row]]}"] if row >= 0 else []
        if one >= 0:
            captions.append(
                f"detected {dataset.class_names[detections.labels[one]]}, {detections.scores[one]:.2f}"
            )
        return Crop(
            dataset.image_names[image],
            "; ".join(captions),
            _cut(opened(image), dataset.image_sizes[image, 1], corner, side),
            within(dataset.boxes[row]) if row >= 0 else None,
            within(detections.boxes[one]) if one >= 0 else None,
        )

    for reason, meaning in REASONS.items():
        rows = np.sort(
            np.random.default_rng(0).permutation(np.flatnonzero(judged.outcomes == reason))[:_EACH]
        )
        crops = [crop(row, explanation.nearest[row], dataset.boxes[row]) for row in rows.tolist()]
        yield Gallery(f"Not found: {reason}", f"Drawn at random: {meaning}.", crops)
    for kind, meaning in KINDS.items():
        false, is_background = np.flatnonzero(judged.false(kind)), kind == "background"
        # One that touches a labelled box is no missing label.
        near_a_box = is_background & (explanation.targets[false] >= 0)
        surest = false[np.lexsort((-detections.scores[false], near_a_box))]
        surest = surest[: _UNLABELLED if is_background else _EACH]
        crops = [crop(explanation.targets[one], one, detections.boxes[one]) for one in surest.tolist()]
        hint = " Any that show an unlabelled object are missing labels." * is_background
        yield Gallery(f"False detections: {kind}", f"The surest: {meaning}.{hint}", crops)


def _cut(photo: Image.Image | None, stated_width: int, corner: np.ndarray, side: float) -> str | None:
    if photo is None:
        return None
    left, top, right, bottom = np.append(corner, corner + side) * photo.width / stated_width
    region = photo.crop((int(left), int(top), int(right) + 1, int(bottom) + 1))
    exact = left % 1, top % 1, right - int(left), bottom - int(top)
    return data_url(region.resize((_CROP_SIDE, _CROP_SIDE), box=exact))
