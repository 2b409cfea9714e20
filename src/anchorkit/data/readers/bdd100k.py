"""The reader of BDD100K's JSON: Scalabel's list of frames, or the older file for each image."""

import re
from pathlib import Path
from typing import Any

import msgspec

from anchorkit.data.builder import Builder
from anchorkit.data.layout import split_of
from anchorkit.data.readers.json_files import load_large_json, typed
from anchorkit.data.readers.records import BAD_VALUE, Record, UnusableRecord, add_record
from anchorkit.data.readers.source import Source, UniqueImages
from anchorkit.data.screen import Reason
from anchorkit.data.text import marks_ignore
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head

SUFFIXES = (".json",)

_BOX = re.compile(rb'"box2d"\s*:\s*\{')
# The benchmark treats each of these as an ignore region of the class that it resembles.
_IGNORED_AS = {"other person": "pedestrian", "other vehicle": "car", "trailer": "truck"}


class _Size(msgspec.Struct):
    height: Any = None
    width: Any = None


class _Config(msgspec.Struct, rename="camel"):
    image_size: _Size | None = None


class _Document(msgspec.Struct):
    frames: list[msgspec.Raw]
    name: str = ""
    config: _Config | None = None


class _Frame(msgspec.Struct, rename="camel"):
    name: str = ""
    video_name: str | None = None
    size: _Size | None = None
    labels: list[msgspec.Raw] | None = None
    objects: list[msgspec.Raw] | None = None  # Their name in the file for one image.


class _Corners(msgspec.Struct):
    x1: float
    y1: float
    x2: float
    y2: float


class _Label(msgspec.Struct):
    category: str | int | None = None
    box2d: _Corners | None = None
    attributes: dict[str, Any] | None = None
    score: float | None = None


def find(source: Source) -> list[Path]:
    """Return the JSON files that have a `box2d`."""
    return [path for path in source.files(*SUFFIXES) if _BOX.search(read_head(path))]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add every frame and box. Corners are taken as written."""
    source.warn_of_unread(SUFFIXES, files, builder)
    splits = {path: split_of(path, source.root) for path in files}
    selected = source.splits_to_read(splits.values())
    unique = UniqueImages()
    for path, split in splits.items():
        if split in selected:
            _read_file(path, split, source, unique, builder)
    builder.sort_classes()


def _read_file(path: Path, split: str, source: Source, unique: UniqueImages, builder: Builder) -> None:
    builder.sources.append(path)
    try:
        content = load_large_json(path, list[msgspec.Raw] | _Document)
    except msgspec.ValidationError as error:
        raise AnchorkitError(f"{path}: is not BDD100K's JSON ({error}). It needs a list of frames.") from None
    document = _Document(content) if isinstance(content, list) else content
    usual_size = (document.config and document.config.image_size) or _Size()
    finder = source.finder(path.parent, split)
    file_origin = builder.add_origin(f"{path}, frame number")
    images: dict[str, int] = {}
    for position, raw in enumerate(document.frames, 1):
        try:
            frame = typed(raw, _Frame)
            name = frame.name.strip() or (document.name.strip() if len(document.frames) == 1 else "")
            if not name:
                raise ValueError("no image is named")
        except BAD_VALUE as error:
            builder.skip(Reason.MALFORMED, str(error), file_origin, position, None, split)
            continue
        if frame.video_name and "/" not in name:
            name = f"{frame.video_name}/{name}"
        if name not in images:
            unique.add(path, split, name)
            size = frame.size or usual_size
            images[name] = builder.add_image(name, size.height, size.width, finder, split)
        origin = builder.add_origin(f"{path}, frame number {position}, label")
        for number, label in enumerate(frame.labels or frame.objects or [], 1):
            add_record(builder, _parse, label, images[name], origin, number)


def _parse(raw: msgspec.Raw) -> Record:
    label = typed(raw, _Label)
    name = "" if label.category is None else str(label.category).strip()
    if label.box2d is None:
        raise UnusableRecord(Reason.NOT_A_BOX, f"a {name or 'label'} with no box2d")
    if label.score is not None and 0 < label.score < 1:
        raise UnusableRecord(Reason.PREDICTION, f"score {label.score:g}")
    box = label.box2d.x1, label.box2d.y1, label.box2d.x2, label.box2d.y2
    ignore = name in _IGNORED_AS or marks_ignore(label.attributes or {})
    return Record(_IGNORED_AS.get(name, name), box, ignore)
