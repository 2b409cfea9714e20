"""Which column of a CSV holds what, going by its header or else by its first valid row."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, islice, takewhile
from pathlib import Path
from typing import NamedTuple

from anchorkit.data.layout import suffix_of
from anchorkit.data.readers.box_format import BOX_FORMATS
from anchorkit.data.text import file_lines, is_number, lines
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head
from anchorkit.limits import MAX_LABEL_BYTES

DELIMITERS = ",;\t|"

_PREAMBLE_ROWS = 50  # How many lines are searched for the header.
_HEADINGS = {  # In lower case and without punctuation, the likeliest first.
    "filename": "filename file imagepath filepath path imagename image imageid imagefilename imagefile img "
    "imgname imgpath imgid fname imageindex patientid frame frameid",
    "class": "class classname label labelname category name classid categoryname categoryid",
    "width": "imagewidth imgwidth imagew imgw width",
    "height": "imageheight imgheight imageh imgh height",
    "crowd": "iscrowd ignore isgroupof",
    "score": "score confidence conf scores confidencescore detectionscore probability prob",
}
_ANGLE = re.compile(r"(b?box)?(angle|rotation|theta)(deg(rees?)?|rad(ians?)?|c?cw)*")
_WIDTHS = "w bboxwidth boxwidth bboxw boxw width"
_HEIGHTS = "h bboxheight boxheight bboxh boxh height"
_FOUR_COLUMNS = {  # The headings of a box's four values, and the box formats that they allow.
    ("xmin x1 left", "ymin y1 top", "xmax x2 right", "ymax y2 bottom"): ("xyxy",),
    ("x0", "y0", "x1", "y1"): ("xyxy",),
    ("xtl minx", "ytl miny", "xbr maxx", "ybr maxy"): ("xyxy",),
    ("xmin x1 x0 left bboxx bboxleft", "ymin y1 y0 top bboxy bboxtop", _WIDTHS, _HEIGHTS): ("xywh",),
    (
        "cx xc xcenter xcentre centerx centrex",
        "cy yc ycenter ycentre centery centrey",
        _WIDTHS,
        _HEIGHTS,
    ): ("cxcywh",),
    ("x boxx", "y boxy", _WIDTHS, _HEIGHTS): ("xywh", "cxcywh"),
}
_ONE_COLUMN = {
    "boxesstring": ("xyxy",),  # Global Wheat Head's.
    **{f"{word}{name}": (name,) for name in BOX_FORMATS for word in ("", "box", "bbox")},
    **dict.fromkeys(["bbox", "box", "bboxes", "boxes", "boundingbox", "boundingboxes"], ("xyxy", "xywh")),
}
_HEADERLESS = (  # keras-retinanet's, TensorFlow's, SKU-110K's, and four corners.
    "filename x y x y class",
    "filename width height class x y x y",
    "filename x y x y class width height",
    "filename x y x y x y x y class",
)


class Layout(NamedTuple):
    """The delimiter and the columns of a table."""

    delimiter: str
    columns: dict[str, int]
    """The index of each column that the table has, by its key in `_HEADINGS` or "angle"."""
    box_columns: list[int]
    """One that holds whole boxes, the four of a box's values, or those of a polygon's points."""
    box_formats: tuple[str, ...]
    """What the values may mean."""
    width: int
    """The number of columns."""
    header: list[str] | None
    first_line: int
    """The line of the header, or of the first valid row."""

    def cell(self, cells: list[str], key: str) -> str:
        """Return a row's cell in the column `key`, or "" if it has none."""
        at = self.columns.get(key, len(cells))
        return cells[at] if at < len(cells) else ""

    @property
    def has_four_corners(self) -> bool:
        """Whether the columns are those of an oriented box's corners."""
        return len(self.box_columns) == 8


def rows(path: Path, text_lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each row that is not blank."""
    # One cell may hold all of an image's regions, and the default limit is 128 KiB.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LABEL_BYTES))
    trimmed = (line.rstrip(" ") + "\n" for line in text_lines)
    # It is strict, since otherwise one stray quote would swallow the rows after it.
    reader = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(cells := [cell.strip() for cell in cells]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise AnchorkitError(f"{path}, line {line}: {error}. Check the quotes in that row.") from None


def named_rows(path: Path, limit: int, known: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number of each row below the header, and its cells by their `heading_of`.

    The header is the first row that has one of the `known` headings.
    """
    for first_line, delimiter, cells in _first_rows(head_of(path)):
        header = list(map(heading_of, cells))
        if len(header) > 1 and not set(map(heading_of, known)).isdisjoint(header):
            for line, row in rows(path, file_lines(path, limit), delimiter):
                if line > first_line and row != cells:
                    yield line, dict(zip(header, row, strict=False))
            return
    raise AnchorkitError(f"{path}: has no header with the column {' or '.join(known)}. Export it again.")


def is_table(path: Path) -> bool:
    """Tell a tool's CSV export from its JSON: by the extension, or else by the first character."""
    if suffix_of(path) in (".csv", ".tsv", ".json"):
        return suffix_of(path) != ".json"
    return not head_of(path).lstrip().startswith(("{", "["))


def head_of(path: Path) -> str:
    """Return the start of a file as text, which is enough to find its layout."""
    return read_head(path).decode("utf-8-sig", "replace")


def read_layout(path: Path, limit: int) -> Layout | None:
    """Return `layout_of` a file's first lines. A file of over `limit` bytes, or not in UTF-8, is refused."""
    return layout_of("\n".join(islice(file_lines(path, limit), _PREAMBLE_ROWS)))


def layout_of(text: str) -> Layout | None:
    """Find the delimiter and the columns. A header that names no image gives no "filename" column."""
    without_image = None
    for line, delimiter, cells in _first_rows(text):
        layout = _from_header(cells, delimiter, line) or _from_row(cells, delimiter, line)
        if layout and "filename" in layout.columns:
            return layout
        without_image = without_image or layout
    return without_image


def _first_rows(text: str) -> Iterator[tuple[int, str, list[str]]]:
    """Yield each of the first lines' number and cells, once for every delimiter."""
    for line, content in enumerate(islice(lines(text), _PREAMBLE_ROWS), 1):
        for delimiter in DELIMITERS:
            row = next(csv.reader([content[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            yield line, delimiter, [cell.strip() for cell in row]


def heading_of(cell: str) -> str:
    """Return a header's cell in lower case, without punctuation or a unit in brackets."""
    return re.sub(r"\([^()]*\)|[\W_]", "", cell.lower())


def _from_header(cells: list[str], delimiter: str, line: int) -> Layout | None:
    headings = list(map(heading_of, cells))
    box_columns, box_formats = _box_columns(headings)
    if not box_columns:
        return None
    others = ["" if at in box_columns else heading for at, heading in enumerate(headings)]
    columns = {key: at for key, names in _HEADINGS.items() if (at := _first(names, others)) is not None}
    if angles := [at for at, heading in enumerate(headings) if _ANGLE.fullmatch(heading)]:
        columns["angle"] = angles[0]
    return Layout(delimiter, columns, box_columns, box_formats, len(cells), cells, line)


def _first(names: str, headings: list[str], start: int = 0) -> int | None:
    """Find the likeliest of the names. Where it heads two columns, prefer one from `start` on."""
    name = next((name for name in names.split() if name in headings), None)
    return None if name is None else headings.index(name, start if name in headings[start:] else 0)


def _box_columns(headings: list[str]) -> tuple[list[int], tuple[str, ...]]:
    pairs = ((f"x{n}", f"y{n}") for n in count(0 if "x0" in headings else 1))
    points = [headings.index(name) for pair in takewhile(set(headings).issuperset, pairs) for name in pair]
    if len(points) > 4 and not {"xmin", "ymin", "xmax", "ymax"} <= set(headings):
        return points, ("xyxy",)
    for names, box_formats in _FOUR_COLUMNS.items():
        start = 0 if box_formats == ("xyxy",) else _first(names[0], headings) or 0
        found = [at for name in names if (at := _first(name, headings, start)) is not None]
        if len(found) == 4:
            return found, box_formats
    name = next((name for name in _ONE_COLUMN if name in headings), None)
    return ([headings.index(name)], _ONE_COLUMN[name]) if name else ([], ())


def _from_row(cells: list[str], delimiter: str, line: int) -> Layout | None:
    layouts = []
    for keys in map(str.split, _HEADERLESS):
        columns = {key: at for at, key in enumerate(keys) if key not in ("x", "y")}
        box_columns = [at for at in range(len(keys)) if at not in columns.values()]
        fits = len(cells) >= len(keys) and all(cells[: len(keys)]) and not any(cells[len(keys) :])
        if fits and all(is_number(cells[at]) for at in box_columns) and not is_number(cells[0]):
            box_formats = tuple(BOX_FORMATS) if len(box_columns) == 4 else ("xyxy",)
            layouts.append(Layout(delimiter, columns, box_columns, box_formats, len(keys), None, line))
    # With a numbered class, the sizes could be first or last. The box lies inside the right ones.
    return max(layouts, key=lambda layout: _box_is_inside(layout, cells), default=None)


def _box_is_inside(layout: Layout, cells: list[str]) -> bool:
    values = [layout.cell(cells, "width"), layout.cell(cells, "height")]
    values += [cells[at] for at in layout.box_columns[:4]]
    if not all(map(is_number, values)):
        return False
    width, height, x1, y1, x2, y2 = (float(value.replace(",", ".")) for value in values)
    return x1 < x2 <= 1.05 * width and y1 < y2 <= 1.05 * height
