"""The tables that `convert` writes beside a data.yaml, for what YOLO's and DOTA's labels cannot hold.

Trainers do not read them.
"""

from collections.abc import Iterator
from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.readers.table_layout import rows
from anchorkit.data.text import file_lines
from anchorkit.limits import MAX_DATASET_BYTES

SIZES_FILE = "image_sizes.csv"
"""Rows of label,height,width, for the images that are absent."""
UNSCORED_FILE = "unscored.csv"
"""Rows of label,kind,row: an "ignore" region, or a row of the label file that is a "difficult" box."""


def side_table(folder: Path | None, name: str, builder: Builder) -> Iterator[tuple[Path, int, list[str]]]:
    """Yield the label file, the line and the other two cells of each row, if `folder` has this table."""
    if folder and (path := folder / name).is_file():
        builder.sources.append(path)
        for line, cells in rows(path, file_lines(path, MAX_DATASET_BYTES), ","):
            if len(cells) == 3:
                yield path.parent / cells[0], line, cells[1:]


def stated_sizes(folder: Path | None, builder: Builder) -> dict[Path, list[str]]:
    """Return the height and width of the absent images, by their label files."""
    return {label: size for label, _, size in side_table(folder, SIZES_FILE, builder)}
