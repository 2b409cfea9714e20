"""The reader of the VGG Image Annotator (VIA 1 and 2): its JSON export, its project file and its CSV."""

import json
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from anchorkit.data.builder import Builder
from anchorkit.data.layout import suffix_of
from anchorkit.data.readers.attributes import class_attribute
from anchorkit.data.readers.json_files import load_json, typed
from anchorkit.data.readers.records import BAD_VALUE, Record, UnusableRecord, add_record
from anchorkit.data.readers.source import Source
from anchorkit.data.readers.table_layout import is_table, named_rows
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import around, around_ellipse, from_xywh
from anchorkit.data.text import is_set, marks_ignore
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head
from anchorkit.limits import MAX_EXPORT_BYTES

SUFFIXES = (".json", ".csv", ".tsv")

_KEYS = re.compile(rb'(?i)shape[_ ]attributes|"_via_img_metadata"|"file_attributes"')


class _Image(msgspec.Struct):
    filename: str
    regions: list[Any] | dict[str, Any] | None = None  # VIA 1 numbers them in a dict.


class _Region(msgspec.Struct):
    shape_attributes: dict[str, Any]
    region_attributes: dict[str, Any] | None = None


class _Entry(NamedTuple):
    """A region with its image and location, or an image alone."""

    filename: str
    region: _Region | str | None
    """A string says why the region is malformed."""
    origin: int
    number: int


def find(source: Source) -> list[Path]:
    """Return VIA's files. Where a folder has both, the CSV is taken for a copy of the JSON."""
    files = [path for path in source.lone_files(*SUFFIXES) if _KEYS.search(read_head(path))]
    json_folders = {path.parent for path in files if suffix_of(path) == ".json"}
    return [path for path in files if suffix_of(path) == ".json" or path.parent not in json_folders]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add every image and region. The class is one of the region's attributes."""
    for path, split in source.selected_files(files).items():
        builder.sources.append(path)
        entries = list(_csv_entries(path, builder) if is_table(path) else _json_entries(path, builder))
        regions = [entry.region for entry in entries if isinstance(entry.region, _Region)]
        attribute = class_attribute((pair for one in regions for pair in _filled(one)), path, builder)
        finder = source.finder(path.parent, split)
        images: dict[str, int] = {}
        for name, region, origin, number in entries:
            if name and name not in images:
                images[name] = builder.add_image(name, None, None, finder, split)
            if not name or isinstance(region, str):
                problem = region if isinstance(region, str) else "no file name"
                builder.skip(Reason.MALFORMED, problem, origin, number, images.get(name), split)
            elif region:
                add_record(builder, partial(_parse, attribute), region, images[name], origin, number)
    builder.sort_classes()


def _json_entries(path: Path, builder: Builder) -> Iterator[_Entry]:
    content = load_json(path, MAX_EXPORT_BYTES)
    if isinstance(content, dict):
        content = content.get("_via_img_metadata", content)
    if not isinstance(content, dict | list):
        raise AnchorkitError(f"{path}: is not VIA's JSON, which lists images. Export it again from VIA.")
    file_origin = builder.add_origin(f"{path}, image number")
    for position, raw in enumerate(content.values() if isinstance(content, dict) else content, 1):
        try:
            image = typed(raw, _Image)
        except BAD_VALUE as error:
            yield _Entry("", str(error), file_origin, position)
            continue
        name = image.filename.strip()
        yield _Entry(name, None, file_origin, position)
        origin = builder.add_origin(f"{path}, image number {position}, region")
        regions = image.regions.values() if isinstance(image.regions, dict) else image.regions or []
        for number, region in enumerate(regions, 1):
            try:
                yield _Entry(name, typed(region, _Region), origin, number)
            except BAD_VALUE as error:
                yield _Entry(name, str(error), origin, number)


def _csv_entries(path: Path, builder: Builder) -> Iterator[_Entry]:
    origin = builder.add_origin(f"{path}, line")
    for line, row in named_rows(path, MAX_EXPORT_BYTES, ["region_shape_attributes"]):
        name = row.get("filename", "")
        try:
            shape = typed(json.loads(row.get("regionshapeattributes") or "{}"), dict)
            attributes = typed(json.loads(row.get("regionattributes") or "{}"), dict)
        except BAD_VALUE as error:
            yield _Entry(name, f"a cell is not a JSON object ({error})", origin, line)
        else:
            if shape or "." in name:  # A row with neither is a remark.
                yield _Entry(name, _Region(shape, attributes) if shape else None, origin, line)


def _filled(region: _Region) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each attribute. A checkbox has one value for each ticked option."""
    for name, value in (region.region_attributes or {}).items():
        if isinstance(value, dict):
            yield from ((name, option) for option, ticked in value.items() if is_set(ticked))
        elif value is not None and str(value).strip():
            yield name, str(value).strip()


def _parse(attribute: str | None, region: _Region) -> Record:
    shape = {"theta": 0, **region.shape_attributes}
    kind = str(shape.get("name")).strip().lower()

    def values(*keys: str) -> list[float]:
        if absent := [key for key in keys if key not in shape]:
            raise ValueError(f"a {kind} with no {absent[0]}")
        return typed([shape[key] for key in keys], list[float])

    if kind == "rect":
        box = from_xywh(*values("x", "y", "width", "height"))
    elif kind == "circle":
        box = around_ellipse(*values("cx", "cy", "r", "r"))
    elif kind == "ellipse":
        x, y, radius_x, radius_y, radians = values("cx", "cy", "rx", "ry", "theta")
        box = around_ellipse(x, y, radius_x, radius_y, math.degrees(radians))
    elif kind == "polygon":
        xs, ys = (typed(shape.get(key), list[float]) for key in ("all_points_x", "all_points_y"))
        if len(xs) != len(ys):
            raise ValueError(f"a polygon with {len(xs)} x values and {len(ys)} y values")
        box = around([value for point in zip(xs, ys, strict=True) for value in point])
    else:
        raise UnusableRecord(Reason.NOT_A_BOX, f"a {kind}")

    classes = [value for name, value in _filled(region) if name == attribute]
    if len(classes) > 1:
        raise UnusableRecord(Reason.UNKNOWN_CLASS, f"several classes are ticked: {', '.join(classes)}")
    class_name = "object" if attribute is None else "".join(classes)
    return Record(class_name, box, marks_ignore(region.region_attributes or {}))
