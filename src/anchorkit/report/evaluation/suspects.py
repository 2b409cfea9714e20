"""Writes the likely label errors as a CSV, and crops the first of each kind for the HTML report."""

import operator
from collections.abc import Iterator

import numpy as np

from anchorkit.analysis.evaluation.evaluation import ORIENTED_COLUMNS
from anchorkit.analysis.evaluation.scores import Scores
from anchorkit.analysis.label_errors.suspects import KINDS, Suspects
from anchorkit.report.evaluation.examples import Cropper, Gallery
from anchorkit.report.tables import csv_file
from anchorkit.text import inert

_CROPS = 6
_CORNERS = "x1", "y1", "x2", "y2"
_COLUMNS = (
    *("image", "location", "kind", "suspicion", "class"),
    *(f"box_{corner}" for corner in _CORNERS),
    *("detected_class", "confidence"),
    *(f"detected_{corner}" for corner in _CORNERS),
)
_ANGLE_COLUMNS = tuple(f"{side}_{name}" for side in ("oriented", "detected") for name in ORIENTED_COLUMNS)


def suspects_csv(scores: Scores, suspects: Suspects) -> bytes:
    """Return a row for each suspect, the most likely first. A missing label gets the detection's box."""
    dataset = scores.dataset
    detections = scores.detections

    def row(kind: str, suspicion: float, box: int, detection: int) -> list[object]:
        detected: list[object] = [""] * 6
        if detection >= 0:
            name = inert(dataset.class_names[detections.labels[detection]])
            corners = detections.boxes[detection].round(2).tolist()
            detected = [name, round(float(detections.scores[detection]), 4), *corners]
        if box < 0:
            image = inert(dataset.image_names[detections.images[detection]])
            return [image, "", kind, suspicion, name, *corners, *detected]
        return [
            inert(dataset.image_names[dataset.box_images[box]]),
            inert(dataset.box_location(box)),
            kind,
            suspicion,
            inert(dataset.class_names[dataset.labels[box]]),
            *dataset.boxes[box].astype(float).round(2).tolist(),
            *detected,
        ]

    def oriented_cells(box: int, detection: int) -> list[object]:
        detected = scores.detected_boxes[detection].round(4).tolist() if detection >= 0 else [""] * 5
        labelled = scores.labelled_boxes[box].round(4).tolist() if box >= 0 else detected
        return [*labelled, *detected]

    columns = suspects.kinds, suspects.suspicion.round(4), suspects.boxes, suspects.detections
    rows = map(row, *(column.tolist() for column in columns))
    if not scores.oriented:
        return csv_file(_COLUMNS, rows)
    angles = map(oriented_cells, suspects.boxes.tolist(), suspects.detections.tolist())
    return csv_file(_COLUMNS + _ANGLE_COLUMNS, map(operator.add, rows, angles))


def suspect_galleries(scores: Scores, suspects: Suspects) -> Iterator[Gallery]:
    """Yield a gallery of the most likely suspects of each kind. Some may be empty."""
    cropper = Cropper(scores)
    for kind, meaning in KINDS.items():
        crops = []
        for index in np.flatnonzero(suspects.kinds == kind)[:_CROPS]:
            box = int(suspects.boxes[index])
            detection = int(suspects.detections[index])
            focus = scores.dataset.boxes[box] if box >= 0 else scores.detections.boxes[detection]
            crops.append(cropper.crop(box, detection, focus))
        yield Gallery(f"Suspected label errors: {kind}", f"In each of these, {meaning}.", crops)
