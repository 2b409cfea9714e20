"""The reader of Open Images' CSV of boxes, whose corners are fractions of the image."""

from collections import Counter
from functools import partial
from itertools import islice
from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.layout import walk
from anchorkit.data.readers.records import Record, Unusable, add_record
from anchorkit.data.readers.table_layout import Layout, heading_of, layout_of, rows
from anchorkit.data.screen import Reason
from anchorkit.data.source import Source
from anchorkit.data.text import is_number, is_set, lines, number
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head, read_text
from anchorkit.limits import MAX_DATASET_BYTES, MAX_LABEL_BYTES

SUFFIXES = (".csv", ".tsv")

_LARGEST_FRACTION = 2


def find(source: Source) -> list[Path]:
    return list(filter(_is_open_images, source.files(*SUFFIXES)))


def read(files: list[Path], source: Source, builder: Builder) -> None:
    for path, split in source.chosen(files).items():
        _read_file(path, split, source, builder)
    names = _display_names(files[0].parent, builder)
    builder.rename_classes([names.get(mid, mid) for mid in builder.class_names])
    builder.sort_classes()


def _is_open_images(path: Path) -> bool:
    """Files that keep these headings but hold pixels are plain CSVs."""
    head = read_head(path).decode("utf-8-sig", "replace")
    layout = layout_of(head)
    if not layout or not {"imageid", "labelname", "xmin"} <= set(map(heading_of, layout.header or ())):
        return False
    sample = [line.split(layout.delimiter) for line in islice(lines(head), layout.first_line, 100)]
    cells = [row[at].strip(' "') for row in sample for at in layout.box_columns if at < len(row)]
    small = [float(cell.replace(",", ".")) <= _LARGEST_FRACTION for cell in cells if is_number(cell)]
    return 4 * sum(small) >= 3 * len(small)


def _read_file(path: Path, split: str, source: Source, builder: Builder) -> None:
    builder.sources.append(path)
    text = read_text(path, MAX_DATASET_BYTES)
    layout = layout_of(text)
    if not layout or not layout.header or layout.box_formats != ("xyxy",) or len(layout.box_columns) != 4:
        raise AnchorkitError(f"{path}: needs Open Images' header, with ImageID, XMin, XMax, YMin and YMax.")
    finder, origin = source.finder(path.parent, split), builder.add_origin(f"{path}, line")
    images: dict[str, int] = {}
    for line, cells in rows(path, text, layout.delimiter):
        if line <= layout.first_line or cells == layout.header:
            continue
        name = layout.cell(cells, "filename")
        if not name or len(cells) <= max(layout.box_columns) or any(cells[layout.width :]):
            builder.skip(Reason.MALFORMED, "no ImageID, or too many or few cells", origin, line, None, split)
            continue
        if name not in images:
            images[name] = builder.add_image(name, None, None, finder, split)
        parse = partial(_parse, layout, *builder.images[images[name]].size or (1, 1))
        add_record(builder, parse, cells, images[name], origin, line)


def _parse(layout: Layout, height: int, width: int, cells: list[str]) -> Record:
    x1, y1, x2, y2 = (number(cells[at]) for at in layout.box_columns)
    if max(x2, y2) > _LARGEST_FRACTION:
        raise Unusable(Reason.PIXEL_VALUES, f"XMax {x2:g}, YMax {y2:g}")
    box = x1 * width, y1 * height, x2 * width, y2 * height
    return Record(layout.cell(cells, "class"), box, ignore=is_set(layout.cell(cells, "crowd")))


def _display_names(folder: Path, builder: Builder) -> dict[str, str]:
    """Return the names of the classes in use, from a class-descriptions file beside the boxes."""
    names: dict[str, str] = {}
    for path in walk(folder, depth=0):
        if "class-descriptions" in path.name.lower():
            builder.sources.append(path)
            table = rows(path, read_text(path, MAX_LABEL_BYTES), ",")
            names |= {row[0]: row[1] for _, row in table if row[0] in builder.labels and any(row[1:2])}
    uses = Counter(names.values())
    return {mid: name if uses[name] == 1 else f"{name} ({mid})" for mid, name in names.items()}
