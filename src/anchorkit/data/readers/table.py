"""The reader of CSV files: one box a row, or an image's boxes in one cell."""

import re
import unicodedata
from pathlib import Path

from anchorkit.data.box_format import LooseBoxes
from anchorkit.data.builder import Builder, parse_size
from anchorkit.data.images import ImageFinder
from anchorkit.data.layout import suffix_of, walk
from anchorkit.data.readers.table_layout import DELIMITERS, Layout, layout_of, rows
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import around
from anchorkit.data.source import Source
from anchorkit.data.text import is_number, is_set, number
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head, read_text
from anchorkit.limits import MAX_DATASET_BYTES

SUFFIXES = (".csv", ".tsv")

_EXPECTED = "Use the header filename,width,height,class,xmin,ymin,xmax,ymax, or rows path,x1,y1,x2,y2,class."
_NO_BOX = ("", "no_box", "[]", "none", "nan")


def find(source: Source) -> list[Path]:
    heads = {file: read_head(file).decode("utf-8-sig", "replace") for file in source.files(*SUFFIXES)}
    layouts = {file: layout_of(head) for file, head in heads.items()}
    return [file for file, layout in layouts.items() if layout and "filename" in layout.columns]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    declared = _read_classes(files[0].parent, builder)
    by_header: dict[object, LooseBoxes] = {}  # Files with the same columns mean the same by them.
    for path, split in source.with_splits(files).items():
        builder.sources.append(path)
        text = read_text(path, MAX_DATASET_BYTES)
        layout = _checked_layout(path, text, builder)
        boxes = LooseBoxes(path, layout.box_formats, usual=None if layout.header else "xyxy")
        boxes = by_header.setdefault((boxes.possible, boxes.usual, len(layout.box_columns)), boxes)
        if source.box_format not in (None, "xyxy") and len(layout.box_columns) > 4:
            raise AnchorkitError(f"{path}: its columns are a polygon's points. Leave --box-format out.")
        _read_rows(path, text, layout, source.finder(path.parent, split), declared, boxes, builder)
    for boxes in by_header.values():
        boxes.pour(builder, source.box_format)
    source.note_unread(SUFFIXES, builder.sources, builder)
    if not declared:
        builder.sort_classes()


def _checked_layout(path: Path, text: str, builder: Builder) -> Layout:
    layout = layout_of(text)
    if layout is None:
        raise AnchorkitError(f"{path}: has no columns of box corners, or of x, y, w and h. {_EXPECTED}")
    if "filename" not in layout.columns:
        raise AnchorkitError(
            f"{path}, line {layout.first_line}: has boxes, but no image column among "
            f"{', '.join(layout.header or ())[:200]}. Call that column filename."
        )
    if "angle" in layout.columns:
        builder.note("Files whose column of angles is not read, so that the boxes are taken unturned", path)
    return layout


def _read_rows(
    path: Path,
    text: str,
    layout: Layout,
    finder: ImageFinder,
    declared: bool,
    boxes: LooseBoxes,
    builder: Builder,
) -> None:
    origin = builder.add_origin(f"{path}, line")
    images: dict[str, tuple[int, tuple[str, str]]] = {}
    for line, cells in rows(path, text, layout.delimiter):
        if layout.header and (line < layout.first_line or cells == layout.header):
            continue
        name = layout.cell(cells, "filename")
        size = layout.cell(cells, "height"), layout.cell(cells, "width")
        values = [cells[at] if at < len(cells) else "" for at in layout.box_columns]
        if name not in images and _is_remark(cells, values, layout):
            if line > layout.first_line:
                builder.note("Rows passed over as remarks or totals", f"{path}, line {line}")
            elif len(filled := list(filter(None, cells))) > 4:
                raise AnchorkitError(f"{path}, line {line}: unknown columns {', '.join(filled)}. {_EXPECTED}")
            continue
        if not name or any(cells[layout.width :]):
            problem = f"{len(cells)} cells where {layout.width} are expected" if name else "no file name"
            builder.skip(Reason.MALFORMED, problem, origin, line, None, finder.split)
            continue
        if name not in images:
            images[name] = builder.add_image(name, *size, finder, finder.split), size
        image, first_size = images[name]
        if size != first_size and parse_size(*size) not in (None, builder.images[image].size):
            builder.note("Rows that give their image another size than its first row", f"{path}, line {line}")
        class_name = layout.cell(cells, "class") if "class" in layout.columns else "object"
        known = class_name and (not declared or unicodedata.normalize("NFC", class_name) in builder.labels)
        for fields in _boxes_in(values):
            try:
                box = _numbers(fields, is_polygon=len(values) > 4)
            except ValueError as error:
                builder.skip(Reason.MALFORMED, str(error), origin, line, image)
                continue
            if known:
                crowd = is_set(layout.cell(cells, "crowd"))
                boxes.add(image, builder.label_of(class_name), box, origin, line, crowd)
            else:
                builder.skip(Reason.UNKNOWN_CLASS, f"class {class_name!r}", origin, line, image)


def _boxes_in(values: list[str]) -> list[list[str]]:
    """Return the fields of each box in a row. One without any lists an image without boxes."""
    if len(values) > 1:
        return [values] if any(values) else []
    if values[0].lower() in _NO_BOX:
        return []
    parts = (re.findall(r"[^\s,\[(]+", part) for part in re.split(r"[;|\])]", values[0]))
    groups = [group for group in parts if group]
    return [[field for (field,) in groups]] if {len(group) for group in groups} == {1} else groups


def _numbers(fields: list[str], is_polygon: bool) -> list[float]:
    values = [number(field) for field in fields]
    if not is_polygon and len(values) != 4:
        raise ValueError(f"{len(values)} values, where a box has 4")
    return list(around(values)) if is_polygon else values


def _is_remark(cells: list[str], values: list[str], layout: Layout) -> bool:
    """Tell a title, a row of units or a total from a record, which has a file name, or a class and a box."""
    name = layout.cell(cells, "filename")
    if re.search(r"\.[A-Za-z]\w{2,3}$", name):
        return False
    has_class = "class" not in layout.columns or layout.cell(cells, "class")
    if "xyxy" in layout.box_formats and len(values) > 1:
        return not (has_class and any(map(is_number, values)))
    # Files with the other layouts often know images by bare ids, and list those without boxes too.
    if re.fullmatch(r"(?i)(grand )?(total|sum)s?:?", name):
        return True
    if all(value.lower() in _NO_BOX for value in values):
        return not name or len(cells) < layout.width or (" " in name and not any(cells[1:]))
    return not any(is_number(field) for fields in _boxes_in(values) for field in fields)


def _read_classes(folder: Path, builder: Builder) -> bool:
    """Declare the classes of a name,id file beside the annotations, if there is one."""
    for path in walk(folder, depth=0):
        if suffix_of(path) in SUFFIXES and path.name.lower().startswith("class"):
            text = read_text(path, MAX_DATASET_BYTES)
            table = rows(path, text, max(DELIMITERS, key=text.count))
            pairs = [cells[:2] for _, cells in table if len(cells) > 1 and not any(cells[2:])]
            ids = {name: float(value.replace(",", ".")) for name, value in pairs if name and is_number(value)}
            if ids:
                builder.sources.append(path)
                for name in sorted(ids, key=ids.__getitem__):
                    builder.label_of(name)
                return True
    return False
