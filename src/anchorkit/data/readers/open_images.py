"""The reader of Open Images' CSV of boxes, whose corners are fractions of the image."""

from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.layout import walk
from anchorkit.data.readers.records import Record, UnusableRecord, add_record
from anchorkit.data.readers.source import Source
from anchorkit.data.readers.table_layout import Layout, head_of, heading_of, layout_of, rows
from anchorkit.data.readers.yolo_rows import LARGEST_FRACTION
from anchorkit.data.screen import Reason
from anchorkit.data.text import file_lines, is_number, is_set, lines, number
from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_DATASET_BYTES, MAX_LABEL_BYTES

SUFFIXES = (".csv", ".tsv")


def find(source: Source) -> list[Path]:
    """Return the tables of Open Images' boxes."""
    return list(filter(_is_open_images, source.files(*SUFFIXES)))


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add every image and box. A group (`IsGroupOf`) is an ignore region of its class."""
    for path, split in source.selected_files(files).items():
        _read_file(path, split, source, builder)
    names = _display_names(files[0].parent, builder)
    builder.rename_classes([names.get(mid, mid) for mid in builder.class_names])
    builder.sort_classes()


def _is_open_images(path: Path) -> bool:
    """Tell whether a table has Open Images' headings and fractions. One in pixels is a plain CSV."""
    head = head_of(path)
    layout = layout_of(head)
    if not layout or not {"imageid", "labelname", "xmin"} <= set(map(heading_of, layout.header or ())):
        return False
    sample = [line.split(layout.delimiter) for line in islice(lines(head), layout.first_line, 100)]
    cells = [row[at].strip(' "') for row in sample for at in layout.box_columns if at < len(row)]
    small = [float(cell.replace(",", ".")) <= LARGEST_FRACTION for cell in cells if is_number(cell)]
    return 4 * sum(small) >= 3 * len(small)


def _read_file(path: Path, split: str, source: Source, builder: Builder) -> None:
    builder.sources.append(path)
    layout = layout_of(head_of(path))
    if not layout or not layout.header or layout.box_formats != ("xyxy",) or len(layout.box_columns) != 4:
        raise AnchorkitError(f"{path}: needs Open Images' header, with ImageID, XMin, XMax, YMin and YMax.")
    finder = source.finder(path.parent, split)
    origin = builder.add_origin(f"{path}, line")
    shortest = max(layout.box_columns) + 1
    images: dict[str, int] = {}
    for line, cells in rows(path, file_lines(path, MAX_DATASET_BYTES), layout.delimiter):
        if line <= layout.first_line or cells == layout.header:
            continue
        name = layout.cell(cells, "filename")
        if not name or len(cells) < shortest or any(cells[layout.width :]):
            builder.skip(Reason.MALFORMED, "no ImageID, or too many or few cells", origin, line, None, split)
            continue
        if name not in images:
            images[name] = builder.add_image(name, None, None, finder, split)
        parse = partial(_parse, layout, builder.images[images[name]].size or (1, 1))
        add_record(builder, parse, cells, images[name], origin, line)


def _parse(layout: Layout, size: tuple[int, int], cells: list[str]) -> Record:
    x1, y1, x2, y2 = [number(cells[at]) for at in layout.box_columns]
    if max(x2, y2) > LARGEST_FRACTION:
        raise UnusableRecord(Reason.PIXEL_VALUES, f"XMax {x2:g}, YMax {y2:g}")
    height, width = size
    box = x1 * width, y1 * height, x2 * width, y2 * height
    return Record(layout.cell(cells, "class"), box, ignore=is_set(layout.cell(cells, "crowd")))


def _display_names(folder: Path, builder: Builder) -> dict[str, str]:
    """Return the names of the classes in use, from a class-descriptions file beside the boxes."""
    names: dict[str, str] = {}
    for path in walk(folder, depth=0):
        if "class-descriptions" in path.name.lower():
            builder.sources.append(path)
            table = rows(path, file_lines(path, MAX_LABEL_BYTES), ",")
            names |= {row[0]: row[1] for _, row in table if row[0] in builder.labels and any(row[1:2])}
    uses = Counter(names.values())
    return {mid: name if uses[name] == 1 else f"{name} ({mid})" for mid, name in names.items()}
