"""The reader of CrowdHuman's .odgt: a line of JSON for each image. Its boxes are the full bodies."""

from pathlib import Path
from typing import Any

import msgspec

from anchorkit.data.builder import Builder
from anchorkit.data.readers.json_files import json_lines, typed
from anchorkit.data.readers.records import Record, add_record
from anchorkit.data.readers.source import Source
from anchorkit.data.shapes import Box, from_xywh
from anchorkit.data.text import is_set
from anchorkit.files import read_head

SUFFIXES = (".odgt", ".jsonl")


class _Image(msgspec.Struct):
    ID: str | int
    gtboxes: list[Any]


class _Body(msgspec.Struct):
    tag: str
    fbox: Box
    extra: dict[str, Any] | None = None


def find(source: Source) -> list[Path]:
    """Return the .odgt files, and the JSON Lines files that have an `fbox`."""
    return source.files(".odgt") + [path for path in source.files(".jsonl") if b'"fbox"' in read_head(path)]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add every image and body. A `mask` is an ignore region for every class."""
    builder.label_of("person")
    for path, split in source.selected_files(files).items():
        finder = source.finder(path.parent, split)
        for line, record in json_lines(path, _Image, split, builder):
            image = builder.add_image(str(record.ID).strip(), None, None, finder, split)
            origin = builder.add_origin(f"{path}, line {line}, box")
            for position, body in enumerate(record.gtboxes, 1):
                add_record(builder, _parse, body, image, origin, position)


def _parse(raw: object) -> Record:
    body = typed(raw, _Body)
    name = None if body.tag.strip().lower() == "mask" else body.tag
    return Record(name, from_xywh(*body.fbox), ignore=is_set((body.extra or {}).get("ignore")))
