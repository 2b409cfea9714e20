"""The forms in which `anchorkit predict` writes detections. `anchorkit eval` reads each of them back."""

from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import numpy as np
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.geometry import oriented
from anchorkit.geometry.grid import Size
from anchorkit.inference.detections import CORNER_COLUMNS
from anchorkit.report.tables import csv_file
from anchorkit.text import inert

ExtraFormat = Literal["csv", "yolo"]

TABLE_NAME = "results.csv"
CLASSES_NAME = "labels/classes.txt"


def coco_boxes(boxes: Tensor) -> list[dict[str, list[float]]]:
    """Return each box's entries in COCO results. An oriented one also has Ultralytics' "rbox" and "poly"."""
    values = boxes.double().numpy()
    around = oriented.enclosing(values) if values.shape[1] == 5 else values
    entries = {"bbox": np.hstack([around[:, :2], around[:, 2:] - around[:, :2]]).round(3)}
    if values.shape[1] == 5:
        entries["rbox"] = np.hstack([values[:, :4].round(3), values[:, 4:].round(6)])
        entries["poly"] = oriented.corners(values).reshape(-1, 8).round(3)
    rows = zip(*(column.tolist() for column in entries.values()), strict=True)
    return [dict(zip(entries, row, strict=True)) for row in rows]


def yolo_text(found: Mapping[str, Any], size: Size) -> str:
    """Return a line for each detection: its class, its box in fractions of the image, and its confidence.

    As from Ultralytics' `save_conf`, a box is its centre and sides or, if it is oriented, its four corners.
    """
    boxes = found["boxes"].double().numpy()
    if boxes.shape[1] == 5:
        points = oriented.corners(boxes)
    else:
        points = oriented.from_upright(boxes)[:, :4].reshape(-1, 2, 2)
    rows = zip(found["labels"].tolist(), points / size[::-1], found["scores"].tolist(), strict=True)
    return "".join(
        f"{label} {' '.join(f'{value:.7f}' for value in fractions.flat)} {score:.5f}\n"
        for label, fractions, score in rows
    )


def label_name(name: Path, frame: int | None = None) -> str:
    """Return the name of the YOLO file of an image, or of a video's frame."""
    if frame is None:
        return f"labels/{name.with_suffix('.txt').as_posix()}"
    return f"labels/{name.as_posix()}/{frame}.txt"


def check_label_names(images: Sequence[Path]) -> None:
    """Refuse images that would share a YOLO file, on a disk that ignores letter case too."""
    owners = {CLASSES_NAME: "the list of classes"}
    for name in images:
        owner = owners.setdefault(label_name(name).casefold(), str(name))
        if owner != str(name):
            raise AnchorkitError(
                f"{name}: would share {label_name(name)} with {owner}. Rename it, or leave --save yolo out."
            )


def table_file(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Return rows like those of `ImageDetections.table` as a CSV. Each names its "image"."""
    present = set(chain.from_iterable(rows))
    corners = CORNER_COLUMNS if "x3" in present else CORNER_COLUMNS[:4]
    where = ["image", "frame"] if "frame" in present else ["image"]

    def cells(row: Mapping[str, Any]) -> list[object]:
        place = [inert(row["image"]), row.get("frame", "")][: len(where)]
        return [*place, inert(row["name"]), round(row["score"], 5), *(round(row[key], 3) for key in corners)]

    return csv_file([*where, "name", "score", *corners], map(cells, rows))
