"""The reader of KITTI's object labels: a class, then 14 values, of which the 4th to 7th are the corners."""

from itertools import takewhile
from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.readers.label_files import find_label_files, read_label_files
from anchorkit.data.readers.records import Record, UnusableRecord
from anchorkit.data.readers.source import Source
from anchorkit.data.screen import Reason
from anchorkit.data.text import is_number, number

SUFFIXES = (".txt",)


def find(source: Source) -> list[Path]:
    """Return the text files of the folders that have KITTI's rows."""
    return find_label_files(source, _is_row)


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add each file's image and boxes. DontCare is an ignore region for every class."""
    read_label_files(files, source, builder, _parse)
    builder.sort_classes()


def _name_and_values(fields: list[str]) -> tuple[str, list[str]]:
    words = [fields[0], *takewhile(lambda field: not is_number(field), fields[1:])]
    return " ".join(words), fields[len(words) :]


def _is_row(fields: list[str]) -> bool:
    return not is_number(fields[0]) and len(_name_and_values(fields)[1]) in (14, 15)


def _parse(fields: list[str]) -> Record:
    name, values = _name_and_values(fields)
    if len(values) not in (14, 15):
        raise ValueError(f"{len(values)} values after the class, where KITTI has 14")
    if len(values) == 15 and number(values[14]) not in (0, 1):  # Some tools give labels a constant score.
        raise UnusableRecord(Reason.PREDICTION, f"score {values[14]}")
    x1, y1, x2, y2 = map(number, values[3:7])
    return Record(None if name.lower() == "dontcare" else name, (x1, y1, x2, y2))
