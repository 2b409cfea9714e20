"""The reader of DOTA: rows of four corners, a class and a difficulty."""

import re
from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.readers.label_files import find_label_files, read_label_files
from anchorkit.data.readers.records import Record
from anchorkit.data.shapes import around
from anchorkit.data.source import Source
from anchorkit.data.text import is_number, number

SUFFIXES = (".txt",)

_HEADING = re.compile(r"(?i)\W*(imagesource|gsd|acquisition ?dates?)\W")
_CUT_BY_TILING = 2  # The difficulty that the development kit gives an object when a tile holds little of it.


def find(source: Source) -> list[Path]:
    return find_label_files(source, _is_row)


def read(files: list[Path], source: Source, builder: Builder) -> None:
    read_label_files(files, source, builder, _parse, _HEADING)
    builder.sort_classes()


def _is_row(fields: list[str]) -> bool:
    return len(fields) in (9, 10) and all(map(is_number, fields[:8])) and not is_number(fields[8])


def _parse(fields: list[str]) -> Record:
    if len(fields) < 9:
        raise ValueError(f"{len(fields)} values, where DOTA has 8 coordinates, a class and a difficulty")
    words = fields[8:]
    difficulty = number(words.pop()) if len(words) > 1 and is_number(words[-1]) else 0
    if len(words) > 1 and is_number(words[0]):
        raise ValueError("more than 8 coordinates")
    box = around([number(field) for field in fields[:8]])
    return Record(" ".join(words), box, ignore=difficulty == _CUT_BY_TILING)
