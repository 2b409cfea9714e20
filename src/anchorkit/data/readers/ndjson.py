"""The reader of Ultralytics' NDJSON: a line for the dataset, then one for each image, with YOLO's rows."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import msgspec

from anchorkit.data.builder import Builder
from anchorkit.data.images import ImageFinder
from anchorkit.data.layout import canonical_split, spelt_as_on_disk
from anchorkit.data.readers.json_files import json_lines, typed
from anchorkit.data.readers.records import BAD_VALUE
from anchorkit.data.readers.source import Source
from anchorkit.data.readers.yolo_config import class_names_of
from anchorkit.data.readers.yolo_rows import RowReader
from anchorkit.data.screen import Reason
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head

SUFFIXES = (".ndjson", ".jsonl")

_TYPE = re.compile(rb'"type"\s*:\s*"dataset"')
_ROWS_OF_TASK = {"detect": "boxes", "segment": "segments", "pose": "pose", "obb": "obb"}


class _Line(msgspec.Struct):
    type: str = "image"
    # The dataset's line has these:
    task: str = "detect"
    class_names: dict[str, str] | list[str] | None = None
    path: str = ""
    # An image's has these:
    file: str = ""
    split: str = ""
    height: Any = None
    width: Any = None
    annotations: dict[str, list[Any] | None] | None = None


def find(source: Source) -> list[Path]:
    """Return the files that start with a dataset's line."""
    return [path for path in source.files(*SUFFIXES) if _TYPE.search(read_head(path))]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add every image and box. An image's `url` is never fetched."""
    for path, split in source.with_splits(files, may_list_splits=True).items():
        _read_file(path, split, source, builder)


def _read_file(path: Path, file_split: str, source: Source, builder: Builder) -> None:
    lines = json_lines(path, _Line, file_split, builder)
    _, header = next(lines, (0, _Line()))
    task = header.task.lower()
    if header.type.lower() != "dataset":
        raise AnchorkitError(
            f'{path}: does not start with a valid line of "type": "dataset". Export it again.'
        )
    if task not in _ROWS_OF_TASK:
        raise AnchorkitError(f"{path}: its task is {task!r}, which has no boxes. Export a detection dataset.")
    names = class_names_of(path, header.class_names or [], builder)
    if builder.images and names != builder.class_names[: len(names)]:
        raise AnchorkitError(
            f"{path}: has other classes than {builder.sources[0].name}. Give one of the files."
        )
    builder.class_names = builder.class_names or names
    rows = RowReader(builder, len(names))

    @cache
    def finder_of(split: str) -> ImageFinder:
        folder = spelt_as_on_disk(path.parent / header.path / "images" / split)
        return source.finder(folder, canonical_split(split) or file_split)

    for line, record in lines:
        origin = builder.add_origin(f"{path}, line {line}, box")
        if not (name := record.file.strip()):
            builder.skip(Reason.MALFORMED, "no file is named", origin, 1, None, file_split)
            continue
        finder = finder_of(record.split.strip())
        image = builder.add_image(name, record.height, record.width, finder, finder.split)
        # An image may have the same objects both as boxes and as outlines.
        filled = {key: listed for key, listed in (record.annotations or {}).items() if listed}
        key = _ROWS_OF_TASK[task] if _ROWS_OF_TASK[task] in filled else next(iter(filled), "")
        for number, raw in enumerate(filled.get(key, []), 1):
            try:
                row = typed(raw, list[float])
            except BAD_VALUE as error:
                builder.skip(Reason.MALFORMED, str(error), origin, number, image)
                continue
            if key == "obb" and len(row) != 9:
                builder.skip(Reason.MALFORMED, "a rotated box needs four corners", origin, number, image)
            else:
                rows.add(row[:5] if key == "pose" else row, image, origin, number, oriented=key == "obb")
