"""The reader of a text file of results for each image, as from Ultralytics' save_txt or for mAP scripts."""

import math
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.data.images import label_stem
from anchorkit.data.layout import is_about_dataset, suffix_of, walk
from anchorkit.data.readers.yolo_rows import LARGEST_FRACTION
from anchorkit.data.results.columns import Collector, Results, are_fractions, bad_detection, too_many_results
from anchorkit.data.shapes import around
from anchorkit.data.text import is_number, lines, number, split_row
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_text
from anchorkit.limits import MAX_LABEL_BYTES, MAX_RESULTS_BYTES

_EXPECTED = (
    "Write 'class x y w h score' in fractions of the image, or 'name score left top right bottom' in pixels."
)
_KITTI_VALUES = 15
_ROTATED_BOX = 8


class _Row(NamedTuple):
    image: int
    path: Path
    line: int
    category: str
    values: "array[float]"
    """The numbers after the class."""


class _Columns(NamedTuple):
    """Where a row's values are."""

    box: slice
    score: int
    box_formats: tuple[str, ...]


_ULTRALYTICS = _Columns(slice(0, 4), 4, ("cxcywh",))
_SCORE_FIRST_IN_FRACTIONS = _Columns(slice(1, 5), 0, ("cxcywh", "xyxy", "xywh"))
_SCORE_FIRST_IN_PIXELS = _Columns(slice(1, 5), 0, ("xyxy", "xywh", "cxcywh"))
_SCORE_LAST_IN_PIXELS = _Columns(slice(0, 4), 4, ("xyxy", "xywh", "cxcywh"))
_KITTI = _Columns(slice(3, 7), 14, ("xyxy",))


def text_files(folder: Path) -> Iterator[Path]:
    """Yield the text files under a folder that may each hold an image's detections."""
    return (path for path in walk(folder) if suffix_of(path) == ".txt" and not is_about_dataset(path))


def read_text_files(path: Path, files: list[Path], name: str) -> Results:
    """Read the `files` of a folder, or one file. Each is named after its image, and may be empty."""
    root = path if path.is_dir() else path.parent
    collector = Collector(name, "text")
    rows: list[_Row] = []
    size = 0
    for file in files:
        text = read_text(file, MAX_LABEL_BYTES)
        if (size := size + len(text)) > MAX_RESULTS_BYTES:
            raise too_many_results(name)
        image = collector.add_image((file.parent.relative_to(root) / label_stem(file)).as_posix())
        rows += _rows(file, text, image)

    rows, polygons, corners = _without_extras(rows)
    columns = _find_columns(rows)
    for row in rows:
        if len(row.values) != len(rows[0].values):
            raise bad_detection(_place(row), f"it has another number of values than {_place(rows[0])}")
        class_name = "" if is_number(row.category) else row.category
        collector.add(row.image, row.category, class_name, row.values[columns.box], row.values[columns.score])
    results = collector.results(files, columns.box_formats)
    if polygons is not None:
        results = results._replace(boxes=polygons, alternative_boxes=(results.boxes,), outlines=corners)
    return results._replace(
        normalised=are_fractions(results),
        images_by_name=True,
        classes_by_index=not any(results.category_names),
    )


def _place(row: _Row) -> str:
    return f"{row.path}, line {row.line}"


def _rows(path: Path, text: str, image: int) -> Iterator[_Row]:
    for line, content in enumerate(lines(text), 1):
        if not (fields := split_row(content)):
            continue
        # A name may have several words, and may end in a number, so the values are counted from the right.
        start = 1
        if not is_number(fields[0]):
            is_kitti = len(fields) > _KITTI_VALUES and all(map(is_number, fields[-_KITTI_VALUES:]))
            start = max(len(fields) - (_KITTI_VALUES if is_kitti else 5), 1)
        try:
            if len(fields) < 5:
                raise ValueError(f"it has only {len(fields)} values")
            if start > 2 and is_number(fields[start - 1]) and is_number(fields[start - 2]):
                raise ValueError("it has too many values")
            values = array("d", map(number, fields[start:]))
            if not all(map(math.isfinite, values)):
                raise ValueError("a value is not finite")
        except ValueError as error:
            raise AnchorkitError(f"{path}, line {line}: {error}. {_EXPECTED}") from None
        category = " ".join(fields[:start])
        # NumPy's savetxt writes a class as 2.0 or 2.000e+00.
        category = f"{float(category.replace(',', '.')):.15g}" if is_number(category) else category
        yield _Row(image, path, line, sys.intern(category), values)


def _without_extras(
    rows: list[_Row],
) -> tuple[list[_Row], NDArray[np.float64] | None, NDArray[np.float64] | None]:
    """Reduce Ultralytics' longer rows to four values and a score, without track ids or points.

    Also return the (n, 4) xywh boxes around the rows' points, if every row could be a polygon, and the (n, 8)
    points themselves if every row has the four of an oriented box.
    """
    if not rows or not all(len(row.values) > 4 and is_number(row.category) for row in rows):
        return rows, None, None
    if max(max(row.values[:4]) for row in rows) > LARGEST_FRACTION:
        return rows, None, None
    last = [row.values[-1] for row in rows]
    # A whole number at the end is a track's id, unless it is a score of 1 in every row.
    if all(value.is_integer() for value in last) and (set(last) != {1} or len(rows[0].values) == 6):
        for row in rows:
            row.values.pop()
    if all(len(row.values) <= 5 for row in rows):
        return rows, None, None

    lengths = {len(row.values) for row in rows}
    length = len(rows[0].values)
    # Every row has the same number of keypoints, and each is three values. Outlines vary in length.
    lacks_score = len(lengths) == 1 and (
        length == _ROTATED_BOX or (length % 3 == 1 and length > 10 and len(rows) > 2)
    )
    polygons = None
    points = np.array([row.values[:-1] for row in rows]) if lengths == {_ROTATED_BOX + 1} else None
    if not lacks_score and all(count >= 7 and count % 2 for count in lengths):
        corners = np.array([around(row.values[:-1]) for row in rows])
        polygons = np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
    elif lacks_score or len(lengths) > 1 or (length - 5) % 3:
        odd = next((row for row in rows if len(row.values) != length), rows[0])
        raise AnchorkitError(
            f"{_place(odd)}: has {len(odd.values) + 1} values, which are not a box, a polygon or keypoints "
            "with a score. With Ultralytics, predict with save_conf=True."
        )
    for row in rows:
        del row.values[4:-1]
    return rows, polygons, points


def _find_columns(rows: list[_Row]) -> _Columns:
    """Tell from all rows together where the score is."""
    if not rows:
        return _ULTRALYTICS
    count = len(rows[0].values)
    if count == 4:
        raise AnchorkitError(
            f"{_place(rows[0])}: has no score, so these are labels and not detections. With Ultralytics, "
            "predict with save_conf=True. Otherwise give the results first, and then the labels."
        )
    if count == _KITTI_VALUES:
        return _KITTI
    if count != 5:
        raise AnchorkitError(f"{_place(rows[0])}: has {count + 1} values. {_EXPECTED}")
    values = np.array([row.values for row in rows if len(row.values) == 5])
    if np.abs(values).max() <= LARGEST_FRACTION:
        # Detectors clip their boxes to the image, so the right reading has few that reach outside it.
        last, first = (_share_outside(boxes) for boxes in (values[:, :4], values[:, 1:]))
        return _SCORE_FIRST_IN_FRACTIONS if last > 0.25 and first < last / 2 else _ULTRALYTICS
    may_be_first, may_be_last = (((values[:, at] >= 0) & (values[:, at] <= 1)).all() for at in (0, 4))
    if may_be_first == may_be_last:
        raise AnchorkitError(
            f"{_place(rows[0])}: it is unclear which value is the score, which must lie from 0 to 1 in every "
            f"row. {_EXPECTED}"
        )
    return _SCORE_FIRST_IN_PIXELS if may_be_first else _SCORE_LAST_IN_PIXELS


def _share_outside(boxes: NDArray[np.float64]) -> float:
    """Return the share of (n, 4) centres and sizes, in fractions, that pass an edge of the image."""
    return float((np.abs(boxes[:, :2] - 0.5) + boxes[:, 2:] / 2 > 0.51).any(axis=1).mean())
