"""The images that YOLOv5's and Ultralytics' loaders drop entirely, because of one line of their label file.

anchorkit skips only that line. Their rules are stricter than ours, and differ from each other.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from anchorkit.data.dataset import Dataset
from anchorkit.data.shapes import around
from anchorkit.data.text import lines
from anchorkit.files import read_bytes
from anchorkit.limits import MAX_LABEL_BYTES

TRAINERS = {"yolov5": "YOLOv5", "ultralytics": "Ultralytics"}

_SMALLEST_SIDE = 10
_ULTRALYTICS_SLACK = 0.01


class Dropped(NamedTuple):
    """An image that the trainer leaves out, with all of its boxes."""

    image: str
    location: str
    """The first line at fault."""
    detail: str
    boxes: int
    """How many of the dataset's usable boxes go with it."""


def dropped_images(dataset: Dataset, framework: str | None) -> list[Dropped]:
    """Return the images that `framework` drops. Only a dataset of YOLO labels has any."""
    if framework not in TRAINERS:
        return []
    dropped = []
    for index, file in enumerate(dataset.label_files):
        if file is None:
            continue
        text = read_bytes(file.path, MAX_LABEL_BYTES).decode(errors="replace")
        faults = _faults(text, framework == "ultralytics", len(dataset.class_names), file.keypoint_values)
        name = dataset.image_names[index]
        boxes = int(dataset.offsets[index + 1] - dataset.offsets[index])
        if dataset.image_sizes[index].min() < _SMALLEST_SIDE:
            dropped.append(
                Dropped(name, file.name, f"the image is under {_SMALLEST_SIDE} px on a side", boxes)
            )
        elif fault := next(faults, None):
            dropped.append(Dropped(name, f"{file.name}, line {fault[0]}", fault[1], boxes))
    return dropped


def has_upright_rows(dataset: Dataset) -> bool:
    """Tell whether any YOLO label has only a centre and a size, for which Ultralytics' OBB task stops."""
    texts = (read_bytes(file.path, MAX_LABEL_BYTES) for file in dataset.label_files if file)
    return any(len(row.split()) == 5 for text in texts for row in text.splitlines())


def _faults(text: str, ultralytics: bool, classes: int, keypoint_values: int) -> Iterator[tuple[int, str]]:
    """Yield the number and the problem of each line that the loader rejects."""
    if text.startswith("\ufeff") and not ultralytics:
        yield 1, "the file starts with a byte-order mark"
    rows: dict[int, list[str]] = {}
    for line, content in enumerate(lines(text.removeprefix("\ufeff").rstrip()), 1):
        if fields := content.split():
            is_pose = ultralytics and len(fields) == 5 + keypoint_values
            rows[line] = fields[:5] if is_pose else fields
        elif content and rows and not ultralytics:
            yield line, "a line of spaces"
    has_polygons = any(len(fields) > 6 for fields in rows.values())
    for line, fields in rows.items():
        if problem := _problem(fields, has_polygons, ultralytics, classes):
            yield line, problem


def _problem(fields: list[str], has_polygons: bool, ultralytics: bool, classes: int) -> str:
    try:
        label, *values = map(float, fields)
    except ValueError:
        return "it is not numbers separated by spaces"
    if has_polygons and ultralytics and len(values) == 4:
        return "a box in a file of polygons"
    if has_polygons and len(values) >= 4 and len(values) % 2 == 0:
        x1, y1, x2, y2 = around(values)
        values = [(x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1]
    if len(values) != 4:
        return f"it has {len(fields)} values"
    if not label >= 0 or (ultralytics and not (label.is_integer() and label < classes)):
        return f"there is no class {label:g}"  # YOLOv5 keeps a class past the last, and then stops training.
    slack = _ULTRALYTICS_SLACK if ultralytics else 0
    for name, value, least in zip(("x", "y", "width", "height"), values, (-slack, -slack, 0, 0), strict=True):
        if not 0 <= value <= 1:
            with np.errstate(over="ignore"):  # They compare in float32.
                if not np.float32(least) <= np.float32(value) <= np.float32(1 + slack):
                    return f"its {name} is {value:g}, outside 0 to 1"
    return ""
