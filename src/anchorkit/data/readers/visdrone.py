"""The reader of VisDrone-DET, which has rows of x,y,w,h,score,category,truncation,occlusion."""

from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.readers.label_files import find_label_files, read_label_files
from anchorkit.data.readers.records import Record, UnusableRecord
from anchorkit.data.readers.source import Source
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import from_xywh
from anchorkit.data.text import is_number, number

SUFFIXES = (".txt",)

_CLASSES = "pedestrian people bicycle car van truck tricycle awning-tricycle bus motor".split()  # noqa: SIM905
# The benchmark scores neither of these two categories.
_IGNORED_REGION = 0
_OTHERS = 11


def find(source: Source) -> list[Path]:
    """Return the text files of the folders that have VisDrone's rows."""
    return find_label_files(source, _is_row)


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add each file's image and boxes, with VisDrone's ten classes."""
    for name in _CLASSES:
        builder.label_of(name)
    read_label_files(files, source, builder, _parse)


def _is_row(fields: list[str]) -> bool:
    if len(fields) != 8 or not all(map(is_number, fields)):
        return False
    *_, score, category, truncation, occlusion = map(float, fields)
    return 0 <= score <= 1 and category in range(_OTHERS + 1) and {truncation, occlusion} <= {-1, 0, 1, 2}


def _parse(fields: list[str]) -> Record:
    if len(fields) != 8:
        raise ValueError(f"{len(fields)} values, where VisDrone-DET has 8")
    x, y, width, height, score, category = map(number, fields[:6])
    box = from_xywh(x, y, width, height)
    if score not in (0, 1):
        raise UnusableRecord(Reason.PREDICTION, f"score {score:g}")
    if category in (_IGNORED_REGION, _OTHERS):
        return Record(None, box)
    if category not in range(1, _OTHERS):
        raise UnusableRecord(Reason.UNKNOWN_CLASS, f"category {category:g}")
    return Record(_CLASSES[int(category) - 1], box, ignore=score == 0)
