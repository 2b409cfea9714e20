"""The reader of WIDER FACE: an image's path, its number of faces, then x y w h and flags for each."""

import re
from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.images import IMAGE_SUFFIXES
from anchorkit.data.readers.records import Record, add_record
from anchorkit.data.readers.source import Source
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import from_xywh
from anchorkit.data.text import file_lines, number, split_row
from anchorkit.files import read_head
from anchorkit.limits import MAX_DATASET_BYTES

SUFFIXES = (".txt",)

# RetinaFace's copy of the labels puts "#" before each path, and has no counts.
_START = re.compile(rb"(?i)\.(?:jpe?g|png|bmp)[ \t]*+[\r\n]\s*+(?:\d++\s*+)?(?:-?[\d.]++[ \t,;]++){3}\d")
_INVALID = 7  # After the box: blur, expression, illumination, invalid, occlusion, pose.


def find(source: Source) -> list[Path]:
    """Return the text files in which an image's path is followed by faces."""
    return [path for path in source.lone_files(*SUFFIXES) if _START.search(read_head(path))]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add every image and face. An `invalid` face is an ignore region."""
    builder.label_of("face")
    for path, split in source.selected_files(files).items():
        _read_file(path, split, source, builder)


def _read_file(path: Path, split: str, source: Source, builder: Builder) -> None:
    builder.sources.append(path)
    finder = source.finder(path.parent, split)
    origin = builder.add_origin(f"{path}, line")
    image = None
    count_line = None
    missing: dict[int, int] = {}  # For the line of each count, how many of its rows are still to come.
    for line, text in enumerate(file_lines(path, MAX_DATASET_BYTES), 1):
        name = text.strip().removeprefix("#").strip()
        fields = split_row(text)
        if name[name.rfind(".") :].lower() in IMAGE_SUFFIXES:
            image = builder.add_image(name, None, None, finder, split)
            count_line = None
        elif not fields:
            continue
        elif image is None:
            builder.skip(Reason.MALFORMED, "comes before any image's path", origin, line, None, split)
        elif count_line is None and len(fields) == 1 and re.fullmatch(r"[0-9]{1,9}", fields[0]):
            count_line = line
            missing[line] = int(fields[0])
        elif count_line and not missing[count_line] and set(fields) == {"0"}:
            continue  # A count of 0 is followed by a row of zeros.
        elif len(fields) == 1:  # The next image's path is damaged, and its faces are not this one's.
            builder.skip(Reason.MALFORMED, f"{name!r} is not an image's path", origin, line, None, split)
            image = None
        else:
            add_record(builder, _parse, fields, image, origin, line)
            if count_line:
                missing[count_line] -= 1
    for line in filter(missing.get, missing):
        builder.warn("These counts of faces differ from the rows after them", f"{path}, line {line}")


def _parse(fields: list[str]) -> Record:
    if len(fields) < 4:
        raise ValueError(f"{len(fields)} values, where a face has x, y, w and h")
    box = from_xywh(*map(number, fields[:4]))
    return Record("face", box, ignore=len(fields) == 10 and number(fields[_INVALID]) == 1)
