"""COCO's list of annotations. Plain boxes are read a column at a time, and only the others one by one."""

import math
import re
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from anchorkit.data.builder import Builder, kind_of
from anchorkit.data.screen import ANY_CLASS, Reason
from anchorkit.data.shapes import around_rotated, from_xywh, rotated
from anchorkit.data.text import is_number, is_set

BAD_RECORD = (msgspec.DecodeError, UnicodeDecodeError)
"""What decoding raises for a malformed record."""

_RECORDS_AT_ONCE = 2000  # So many decoded records stay in the cache while each column is taken from them.
_LARGEST_AREA = 1e10  # The top of COCO's range for large objects.
_UNKNOWN = -2
_NO_ID, _PAST_IDS = -(2**63), 2**63
_HAS_OUTLINE = re.compile(rb'"segmentation"\s*:[\s\[]*[-\d{]')


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    id: Any = None
    iscrowd: float | bool | None = None
    ignore: Any = None
    attributes: Any = None
    area: Any = None
    # COCO has neither of these two. `convert` writes them, so that a dataset keeps its meaning.
    difficult: Any = None
    all_classes: Any = None


_decode = msgspec.json.Decoder(_Annotation, strict=False).decode


class _Indices(dict[int | str, int]):
    """The index of each id, however it is written, or `_UNKNOWN`."""

    def __missing__(self, key: int | str) -> int:
        return self.get(plain_id(key), _UNKNOWN)

    def of(self, ids: list[int | str]) -> NDArray[np.int64]:
        return np.fromiter(map(self.__getitem__, ids), np.int64, len(ids))


class AnnotationReader:
    """Adds one file's annotations to a builder, given the index of each image id and category id."""

    def __init__(
        self,
        path: Path,
        images: dict[int | str, int],
        labels: dict[int | str, int],
        split: str,
        builder: Builder,
    ) -> None:
        self._images = _Indices(images)
        self._labels = _Indices(labels)
        self._split = split
        self._builder = builder
        self._by_id = builder.add_origin(f"{path}, annotation id")
        self._by_position = builder.add_origin(f"{path}, annotation number")
        self._regions_for_all_classes: set[object] = set()

    def read(self, annotations: list[msgspec.Raw]) -> None:
        """Add each annotation as a box or a skipped record."""
        for start in range(0, len(annotations), _RECORDS_AT_ONCE):
            self._read_part(annotations[start : start + _RECORDS_AT_ONCE], start)

    def _read_part(self, raws: list[msgspec.Raw], start: int) -> None:
        records, problems = _decoded(raws)
        attributes = self._plain_attributes(records, start)
        boxes = np.fromiter(chain.from_iterable([record.bbox for record in records]), float).reshape(-1, 4)
        with np.errstate(all="ignore"):
            boxes[:, 2:] += boxes[:, :2]

        unusual = (attributes[:, :2] == _UNKNOWN).any(axis=1)
        unusual |= [bool(one.iscrowd or one.ignore or one.difficult or one.attributes) for one in records]
        unusual[list(problems)] = True
        kept = np.ones(len(records), bool)
        oriented = {}
        for row in np.flatnonzero(unusual).tolist():
            record = records[row]
            kept[row] = self._review(record, problems.get(row, ""), attributes[row])
            if kept[row] and (degrees := _rotation_of(record, raws[row])):
                boxes[row] = around_rotated(from_xywh(*record.bbox), degrees)
                oriented[row] = rotated(from_xywh(*record.bbox), degrees)

        new_rows = np.cumsum(kept) - 1
        shapes = [(int(new_rows[row]), shape) for row, shape in oriented.items()]
        self._builder.add_boxes(boxes[kept], attributes[kept], shapes, _areas(records)[kept])

    def _plain_attributes(self, records: list[_Annotation], start: int) -> NDArray[np.int64]:
        """Return each record's (5,) attributes for `Builder.add_boxes`, as if it were a plain box."""
        attributes = np.zeros((len(records), 5), np.int64)
        attributes[:, 0] = self._images.of([record.image_id for record in records])
        attributes[:, 1] = self._labels.of([record.category_id for record in records])
        ids = np.array(
            [one.id if type(one.id) is int and _NO_ID < one.id < _PAST_IDS else _NO_ID for one in records]
        )
        attributes[:, 2] = np.where(ids == _NO_ID, self._by_position, self._by_id)
        attributes[:, 3] = np.where(ids == _NO_ID, np.arange(len(records)) + start + 1, ids)
        return attributes

    def _review(self, record: _Annotation, problem: str, attributes: NDArray[np.int64]) -> bool:
        """Set the label and the kind among a record's (5,) attributes, and return whether it is kept."""
        image, label, origin, number, _ = attributes.tolist()
        ignore = bool(record.iscrowd) or is_set(record.ignore)
        if ignore and is_set(record.all_classes):  # It is repeated for each class, for pycocotools' sake.
            if (image, record.bbox) in self._regions_for_all_classes:
                return False
            self._regions_for_all_classes.add((image, record.bbox))
            label = ANY_CLASS
        elif ignore and label == _UNKNOWN and plain_id(record.category_id) in (-1, 0):
            label = ANY_CLASS

        if problem:
            reason = Reason.MALFORMED
        elif image == _UNKNOWN:
            reason = Reason.UNKNOWN_IMAGE
            problem = f"image_id {record.image_id!r}"
        elif label == _UNKNOWN:
            reason = Reason.UNKNOWN_CLASS
            problem = f"category_id {record.category_id!r}"
        else:
            attributes[1] = label
            attributes[4] = kind_of(ignore, is_set(record.difficult))
            return True
        self._builder.skip(reason, problem, origin, number, None if image == _UNKNOWN else image, self._split)
        return False


def plain_id(value: int | str) -> int | str:
    """Return 7 for "7", since exporters mix the two. "007" stays, as it may be a name."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,30}", value) else value


def _decoded(raws: Sequence[msgspec.Raw]) -> tuple[list[_Annotation], dict[int, str]]:
    """Return a record for each annotation, and what is wrong with the malformed ones, by their rows."""
    records = []
    problems = {}
    for raw in raws:
        try:
            records.append(_decode(raw))
        except BAD_RECORD as error:
            record, problem = _recover(raw, str(error))
            if problem:
                problems[len(records)] = problem
            records.append(record)
    return records, problems


def _areas(records: list[_Annotation]) -> NDArray[np.float64]:
    """Return the stated areas, or NaN. Converters that do not know one write 0, -1 or null."""
    stated = [record.area for record in records]
    try:
        areas = np.fromiter(stated, float)
    except (TypeError, ValueError, OverflowError):
        areas = np.fromiter(map(_as_float, stated), float)
    return np.where((areas > 0) & (areas <= _LARGEST_AREA), areas, np.nan)


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


def _rotation_of(record: _Annotation, raw: msgspec.Raw) -> float:
    """Return the degrees by which to turn the bbox. CVAT writes a rectangle's as it was before it turned."""
    rotation = record.attributes.get("rotation") if isinstance(record.attributes, dict) else None
    if rotation and is_number(str(rotation)) and not _HAS_OUTLINE.search(raw):
        return float(str(rotation).replace(",", "."))
    return 0


def _recover(raw: msgspec.Raw, problem: str) -> tuple[_Annotation, str]:
    """Return a record that lacks only its bbox with its polygons' box, or else its ids and the problem."""
    fields: dict[str, Any] = {}
    try:
        fields = msgspec.json.decode(raw, type=dict)
        if not fields.get("bbox"):
            polygons = msgspec.convert(fields["segmentation"], list[list[float]], strict=False)
            xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
            box = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
            fields["bbox"] = box if math.isfinite(sum(xs) + sum(ys)) else [math.nan] * 4
            return msgspec.convert(fields, _Annotation, strict=False), ""
    except (*BAD_RECORD, KeyError, ValueError):
        pass
    return _Annotation(str(fields.get("image_id")), "", (0, 0, 0, 0), fields.get("id")), problem
