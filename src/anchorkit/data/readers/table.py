"""The reader of CSV files: with a row for each box or with all of an image's boxes in one cell."""

import re
import unicodedata
from collections.abc import Container
from pathlib import Path

from anchorkit.data.builder import Builder, kind_of, parse_size
from anchorkit.data.images import ImageFinder
from anchorkit.data.layout import suffix_of, walk
from anchorkit.data.readers.box_format import PendingBoxes
from anchorkit.data.readers.source import Source
from anchorkit.data.readers.table_angles import parse_angle
from anchorkit.data.readers.table_layout import DELIMITERS, Layout, head_of, layout_of, read_layout, rows
from anchorkit.data.screen import ANY_CLASS, Reason
from anchorkit.data.shapes import around
from anchorkit.data.text import file_lines, is_number, is_set, lines, number
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_text
from anchorkit.limits import MAX_DATASET_BYTES
from anchorkit.text import option

SUFFIXES = (".csv", ".tsv")

TOTAL = re.compile(r"(?i)(grand )?(total|sum)s?:?")
"""The first cell of the row of sums that a spreadsheet adds."""

_EXPECTED = "Use the header filename,width,height,class,xmin,ymin,xmax,ymax, or rows path,x1,y1,x2,y2,class."
_NO_BOX = ("", "no_box", "[]", "none", "nan")


def find(source: Source) -> list[Path]:
    """Return the tables that have a column of images and columns of boxes."""
    layouts = {file: layout_of(head_of(file)) for file in source.files(*SUFFIXES)}
    return [file for file, layout in layouts.items() if layout and "filename" in layout.columns]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add every image and box. A class list beside the tables gives the classes' order and ids."""
    splits = source.with_splits(files)
    layouts = {path: _checked_layout(path) for path in splits}
    declared = _declare_classes(files[0].parent, layouts, builder)
    by_header: dict[object, PendingBoxes] = {}  # Files with the same columns mean the same by them.
    for path, split in splits.items():
        builder.sources.append(path)
        layout = layouts[path]
        usual = None if layout.header else "xyxy"
        angle_heading = layout.cell(layout.header or [], "angle") if len(layout.box_columns) <= 4 else ""
        boxes = by_header.setdefault(
            (layout.box_formats, usual, len(layout.box_columns), angle_heading),
            PendingBoxes(path, layout.box_formats, usual, angle_heading),
        )
        if source.box_format not in (None, "xyxy") and len(layout.box_columns) > 4:
            raise AnchorkitError(
                f"{path}: its columns are a polygon's points. Omit the {option('box_format')} option."
            )
        _read_rows(path, layout, source.finder(path.parent, split), declared, boxes, builder)
    for boxes in by_header.values():
        boxes.add_to(builder, source.box_format)
    source.warn_of_unread(SUFFIXES, builder.sources, builder)
    if not declared:
        builder.sort_classes()
        builder.use_numbers_as_ids()


def _checked_layout(path: Path) -> Layout:
    layout = read_layout(path, MAX_DATASET_BYTES)
    if layout is None:
        raise AnchorkitError(f"{path}: has no columns of box corners, or of x, y, w and h. {_EXPECTED}")
    if "filename" not in layout.columns:
        raise AnchorkitError(
            f"{path}, line {layout.first_line}: has boxes, but no image column among "
            f"{', '.join(layout.header or ())[:200]}. Call that column filename."
        )
    return layout


def _read_rows(
    path: Path,
    layout: Layout,
    finder: ImageFinder,
    declared: bool,
    boxes: PendingBoxes,
    builder: Builder,
) -> None:
    origin = builder.add_origin(f"{path}, line")
    images: dict[str, tuple[int, tuple[str, str]]] = {}
    for line, cells in rows(path, file_lines(path, MAX_DATASET_BYTES), layout.delimiter):
        if layout.header and (line < layout.first_line or cells == layout.header):
            continue
        name = layout.cell(cells, "filename")
        size = layout.cell(cells, "height"), layout.cell(cells, "width")
        values = [cells[at] if at < len(cells) else "" for at in layout.box_columns]
        if name not in images and is_comment(cells, values, layout):
            if line > layout.first_line:
                builder.warn("These rows are skipped as comments or totals", f"{path}, line {line}")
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
            builder.warn(
                "These rows give their image another size than its first row", f"{path}, line {line}"
            )
        class_name = layout.cell(cells, "class") if "class" in layout.columns else "object"
        known = class_name and (not declared or unicodedata.normalize("NFC", class_name) in builder.labels)
        for fields in boxes_in(values):
            try:
                box = box_values(fields, is_polygon=len(values) > 4)
            except ValueError as error:
                builder.skip(Reason.MALFORMED, str(error), origin, line, image)
                continue
            ignore = is_set(layout.cell(cells, "crowd"))
            if known or (ignore and not class_name):
                label = builder.label_of(class_name) if known else ANY_CLASS
                boxes.add(image, label, box, origin, line, kind_of(ignore))
                if layout.has_four_corners:
                    boxes.corners.extend(map(number, fields))
                elif boxes.angle_heading:
                    boxes.angles.append(parse_angle(layout.cell(cells, "angle")))
            else:
                builder.skip(Reason.UNKNOWN_CLASS, f"class {class_name!r}", origin, line, image)


def boxes_in(values: list[str]) -> list[list[str]]:
    """Return the fields of each box in a row. A row that has none lists an image without boxes."""
    if len(values) > 1:
        return [values] if any(values) else []
    if values[0].lower() in _NO_BOX:
        return []
    parts = (re.findall(r"[^\s,\[(]+", part) for part in re.split(r"[;|\])]", values[0]))
    groups = [group for group in parts if group]
    return [[field for (field,) in groups]] if {len(group) for group in groups} == {1} else groups


def box_values(fields: list[str], is_polygon: bool) -> list[float]:
    """Return a box's four values, or the xyxy box around a polygon."""
    values = [number(field) for field in fields]
    if not is_polygon and len(values) != 4:
        raise ValueError(f"{len(values)} values, where a box has 4")
    return list(around(values)) if is_polygon else values


def is_comment(cells: list[str], values: list[str], layout: Layout) -> bool:
    """Tell a title, a row of units or a total from a record, which has a file name, or a class and a box."""
    name = layout.cell(cells, "filename")
    if re.search(r"\.[A-Za-z]\w{2,3}$", name):
        return False
    has_class = "class" not in layout.columns or layout.cell(cells, "class")
    if "xyxy" in layout.box_formats and len(values) > 1:
        return not (has_class and any(map(is_number, values)))
    # Files with the other layouts often know images by bare ids, and list those without boxes too.
    if TOTAL.fullmatch(name):
        return True
    if all(value.lower() in _NO_BOX for value in values):
        return not name or len(cells) < layout.width or (" " in name and not any(cells[1:]))
    return not any(is_number(field) for fields in boxes_in(values) for field in fields)


def _declare_classes(folder: Path, layouts: dict[Path, Layout], builder: Builder) -> bool:
    """Declare the classes of a name,id file beside the tables, and return whether there is one."""
    for path in walk(folder, depth=0):
        if suffix_of(path) not in SUFFIXES or not path.name.lower().startswith("class") or path in layouts:
            continue
        text = read_text(path, MAX_DATASET_BYTES)
        table = rows(path, lines(text), max(DELIMITERS, key=text.count))
        pairs = [cells[:2] for _, cells in table if len(cells) > 1 and not any(cells[2:])]
        ids = {
            unicodedata.normalize("NFC", name): float(value.replace(",", "."))
            for name, value in pairs
            if name and is_number(value)
        }
        if not ids:
            continue
        builder.sources.append(path)
        if not any(_uses_a_class(table_path, layout, ids) for table_path, layout in layouts.items()):
            builder.warn("These lists of classes share no name with the boxes, and are not used", path)
            continue
        for name in sorted(ids, key=ids.__getitem__):
            builder.label_of(name)
        if len({value for value in ids.values() if value.is_integer()}) == len(ids):
            builder.category_ids = sorted(map(int, ids.values()))
        return True
    return False


def _uses_a_class(path: Path, layout: Layout, names: Container[str]) -> bool:
    if "class" not in layout.columns:
        return "object" in names
    table = rows(path, file_lines(path, MAX_DATASET_BYTES), layout.delimiter)
    return any(unicodedata.normalize("NFC", layout.cell(cells, "class")) in names for _, cells in table)
