"""The reader of tables of detections: a CSV with the columns of a label table, and a score."""

from pathlib import Path

from anchorkit.data.readers.table import TOTAL, box_values, boxes_in, is_comment
from anchorkit.data.readers.table_layout import Layout, heading_of, read_layout, rows
from anchorkit.data.results.columns import Collector, Results, are_fractions, bad_detection
from anchorkit.data.text import file_lines, is_number, number
from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_RESULTS_BYTES

_EXPECTED = "Use a header such as image,xmin,ymin,xmax,ymax,label,score."
_HAS_AN_ANGLE = (
    "has an angle, and tools differ on what one means. Write an oriented box's corners instead, in the "
    "columns x1,y1,x2,y2,x3,y3,x4,y4."
)
_NAME_HEADINGS = ("classname", "categoryname", "labelname", "name", "label", "category")


def read_table(path: Path, name: str) -> Results:
    """Read a table that has a header. Its boxes are in pixels, or all in fractions of the image."""
    layout = _checked_layout(path, name)
    headings = list(map(heading_of, layout.header or ()))
    # YOLOv5's tables have the class's number and its name in two columns.
    name_columns = [headings.index(heading) for heading in _NAME_HEADINGS if heading in headings]
    name_column = next((at for at in name_columns if at != layout.columns.get("class")), len(headings))
    has_ids = headings[layout.columns["filename"]] in ("imageid", "imgid")

    collector = Collector(name, "table")
    for line, cells in rows(path, file_lines(path, MAX_RESULTS_BYTES), layout.delimiter):
        values = [cells[at] if at < len(cells) else "" for at in layout.box_columns]
        if line <= layout.first_line or cells == layout.header or TOTAL.fullmatch(cells[0]):
            continue
        is_detection = all(values) and is_number(layout.cell(cells, "score"))
        if not is_detection and is_comment(cells, values, layout):
            continue
        try:
            if not (image_id := layout.cell(cells, "filename")):
                raise ValueError("it names no image")
            if any(cells[layout.width :]):
                raise ValueError(f"it has {len(cells)} cells, where the header has {layout.width}")
            image = collector.add_image(image_id, "" if has_ids else image_id)
            boxes = boxes_in(values)
            if len(boxes) > 1:
                raise ValueError("it has several boxes, and a detection needs a row of its own")
            if len(values) <= 4 and number(layout.cell(cells, "angle") or "0"):
                raise AnchorkitError(f"{name}, line {line}: {_HAS_AN_ANGLE}")
            for fields in boxes:
                box = box_values(fields, is_polygon=len(values) > 4)
                category = _category(layout, cells, name_column)
                corners = list(map(number, fields)) if len(values) == 8 else []
                collector.add(image, *category, box, number(layout.cell(cells, "score")), corners)
        except AnchorkitError:
            raise
        except ValueError as error:
            raise bad_detection(f"{name}, line {line}", error) from None
    results = collector.results([path], layout.box_formats)
    return results._replace(
        normalised=are_fractions(results),
        images_by_name=not has_ids,
        classes_by_index="class" not in layout.columns,
    )


def _checked_layout(path: Path, name: str) -> Layout:
    layout = read_layout(path, MAX_RESULTS_BYTES)
    if layout is None or layout.header is None:
        raise AnchorkitError(f"{name}: has no header that names the columns of a box. {_EXPECTED}")
    if "filename" not in layout.columns:
        raise AnchorkitError(
            f"{name}, line {layout.first_line}: has no column that names the image. {_EXPECTED}"
        )
    if "score" not in layout.columns:
        raise AnchorkitError(
            f"{name}: has no column called score or confidence, so it holds labels and not detections. "
            "Give the results first, and then the labels."
        )
    return layout


def _category(layout: Layout, cells: list[str], name_column: int) -> tuple[str, str]:
    """Return a row's category id, and its name or "". A table without classes has only class 0."""
    if "class" not in layout.columns:
        return "0", ""
    if not (category := layout.cell(cells, "class")):
        raise ValueError("it has no class")
    if not is_number(category):
        return category, category
    name = cells[name_column] if name_column < len(cells) else ""
    # pandas writes whole numbers as 2.0 when they share an array with the boxes.
    return category.removesuffix(".0"), "" if is_number(name) else name
