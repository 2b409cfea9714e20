"""The reader of DOTA's results: a text file for each class, with a row for each detection."""

import re
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from anchorkit.data.readers.yolo_rows import LARGEST_FRACTION
from anchorkit.data.results.columns import Collector, Results, bad_detection, too_many_results
from anchorkit.data.shapes import around
from anchorkit.data.text import is_number, lines, number, split_row
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head, read_text
from anchorkit.limits import MAX_RESULTS_BYTES

_FILE_NAME = re.compile(r"task([12])_(.+)\.txt", re.IGNORECASE)
_NUMBERS_IN_A_TITLE = 2
_ORIENTED_ROW, _UPRIGHT_ROW = "image score x1 y1 x2 y2 x3 y3 x4 y4", "image score left top right bottom"


def dota_files(files: Iterable[Path]) -> list[Path]:
    """Return the files called Task1_CLASS.txt, of oriented boxes, or else the upright Task2_CLASS.txt."""
    named = [path for path in files if _FILE_NAME.fullmatch(path.name)]
    # Images may be called task1_007.jpg too, but then no file is named after a class.
    if not any(_is_named_after_a_class(path) for path in named):
        return []
    return [path for path in named if _is_oriented(path)] or named


def read_dota(files: list[Path], name: str) -> Results:
    """Read the files that `dota_files` chose. Coordinates are in pixels."""
    folders = sorted({str(path.parent) for path in files})
    if len(folders) > 1:
        raise AnchorkitError(f"{name}: has DOTA's results in both {folders[0]} and {folders[1]}. Give one.")
    is_oriented = _is_oriented(files[0])
    collector = Collector(name, "dota")
    size = 0
    for path in files:
        text = read_text(path, MAX_RESULTS_BYTES)
        if (size := size + len(text)) > MAX_RESULTS_BYTES:
            raise too_many_results(name)
        _add_rows(collector, path, text, _ORIENTED_ROW if is_oriented else _UPRIGHT_ROW)
    return collector.results(files, ["xyxy"])._replace(images_by_name=True)


def _is_oriented(path: Path) -> bool:
    return path.name.lower().startswith("task1")


def _is_named_after_a_class(path: Path) -> bool:
    """Tell whether a file has rows that end in pixels, as many as its task has. An image's rows do not."""
    count = 8 if _is_oriented(path) else 4
    for line in lines(read_head(path).decode("utf-8-sig", "replace")):
        ending = split_row(line)[-count:]
        if len(ending) == count and all(map(is_number, ending)):
            return median(map(float, ending)) > LARGEST_FRACTION
    return False


def _add_rows(collector: Collector, path: Path, text: str, form: str) -> None:
    class_name = path.stem.partition("_")[2]
    count = len(form.split()) - 1
    has_started = False
    for line, content in enumerate(lines(text), 1):
        fields = split_row(content)
        # A title or a header has words where a detection has its numbers.
        if not fields or (not has_started and sum(map(is_number, fields)) <= _NUMBERS_IN_A_TITLE):
            continue
        has_started = True
        try:
            # An image's name may have several words, so the values are counted from the right.
            if len(fields) <= count:
                raise ValueError(f"it has only {len(fields)} values, where a row is '{form}'")
            score, *points = map(number, fields[-count:])
            if not 0 <= score <= 1:
                raise ValueError(f"its score would be {score:g}, and not from 0 to 1. A row is '{form}'")
            image = collector.add_image(" ".join(fields[:-count]))
            if len(points) == 4:
                collector.add(image, class_name, class_name, points, score)
            else:
                collector.add(image, class_name, class_name, around(points), score, corners=points)
        except ValueError as error:
            raise bad_detection(f"{path}, line {line}", error) from None
