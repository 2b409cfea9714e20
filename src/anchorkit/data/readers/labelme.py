"""The reader of LabelMe's JSON, with one file for each image."""

import math
import re
from pathlib import Path
from typing import Any

import msgspec

from anchorkit.data.builder import Builder
from anchorkit.data.layout import split_of
from anchorkit.data.readers.json_files import load_json, typed
from anchorkit.data.readers.records import BAD_VALUE, Record, UnusableRecord, add_record
from anchorkit.data.readers.source import Source
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import around, around_ellipse
from anchorkit.data.text import marks_ignore
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head
from anchorkit.limits import MAX_LABEL_BYTES

SUFFIXES = (".json",)

_KEYS = re.compile(rb'"shapes"\s*:\s*\[\s*\{|"image(Path|Data)"\s*:')
_ORIENTED = ("oriented_rectangle", "rotation")  # The second is X-AnyLabeling's.
_AREAS = ("rectangle", "polygon", "mask", *_ORIENTED)


class _Document(msgspec.Struct, rename="camel"):
    shapes: list[Any]
    image_path: str | None = None
    image_height: Any = None
    image_width: Any = None


class _Shape(msgspec.Struct):
    points: list[tuple[float, float]]
    label: str | int | None = None
    shape_type: str | None = None
    group_id: int | str | None = None
    flags: dict[str, Any] | None = None


def find(source: Source) -> list[Path]:
    """Return the JSON files that have LabelMe's keys."""
    return [path for path in source.files(*SUFFIXES) if _KEYS.search(read_head(path))]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add each file's image and shapes. `__ignore__` is an ignore region for every class."""
    source.warn_of_unread(SUFFIXES, files, builder)
    problems = []
    for path in files:
        builder.sources.append(path)
        try:
            document = typed(load_json(path, MAX_LABEL_BYTES), _Document)
        except AnchorkitError as error:
            problems.append(str(error))
        except msgspec.ValidationError as error:
            problems.append(f"{path}: is not LabelMe's JSON ({error}). Save it again from LabelMe.")
        else:
            _read_document(path, document, source, builder)
    if len(problems) == len(files):
        raise AnchorkitError(problems[0])
    for problem in problems:
        builder.warn("These files could not be read", problem.rpartition(". ")[0])
    builder.sort_classes()


def _read_document(path: Path, document: _Document, source: Source, builder: Builder) -> None:
    finder = source.finder(path.parent, split_of(path.parent, source.root))
    name = finder.name_for(path, (document.image_path or "").strip())
    image = builder.add_image(name, document.image_height, document.image_width, finder, finder.split)
    origin = builder.add_origin(f"{path}, shape")
    objects: dict[object, tuple[int, _Shape]] = {}
    for position, raw in enumerate(document.shapes, 1):
        try:
            shape = typed(raw, _Shape)
        except BAD_VALUE as error:
            builder.skip(Reason.MALFORMED, str(error), origin, position, image)
            continue
        # Polygons of one label and group are the visible pieces of one object.
        is_piece = shape.group_id is not None and _kind(shape) == "polygon"
        _, whole = objects.setdefault(
            (shape.label, shape.group_id) if is_piece else position, (position, shape)
        )
        if whole is not shape:
            whole.points += shape.points
    for position, shape in objects.values():
        add_record(builder, _parse, shape, image, origin, position)


def _kind(shape: _Shape) -> str:
    return (shape.shape_type or "polygon").strip().lower()


def _parse(shape: _Shape) -> Record:
    name = "" if shape.label is None else str(shape.label).strip()
    kind = _kind(shape)
    if name == "_background_":
        raise UnusableRecord(Reason.NOT_A_BOX, name)
    points = [value for point in shape.points for value in point]
    if kind == "circle" and len(shape.points) == 2:
        radius = math.dist(*shape.points)
        box = around_ellipse(*shape.points[0], radius, radius)
    elif kind in _AREAS:  # A rectangle's corners are in the order in which it was dragged.
        box = around(points)
    else:
        raise UnusableRecord(Reason.NOT_A_BOX, f"a {kind}")
    return Record(
        None if name == "__ignore__" else name,
        box,
        marks_ignore(shape.flags or {}),
        oriented=points if kind in _ORIENTED else (),
        polygon=points if kind == "polygon" else (),
    )
