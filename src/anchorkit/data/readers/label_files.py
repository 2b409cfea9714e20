"""The layout that VisDrone, DOTA and KITTI share: a text file for each image, with a line for each object."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import groupby, islice
from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.images import label_stem
from anchorkit.data.layout import is_about_dataset, split_of
from anchorkit.data.readers.records import Record, add_record
from anchorkit.data.readers.source import Source
from anchorkit.data.text import lines, split_row
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head, read_text
from anchorkit.limits import MAX_LABEL_BYTES

_FILES_SAMPLED = 5
_LINES_SAMPLED = 10


def find_label_files(source: Source, is_row: Callable[[list[str]], bool]) -> list[Path]:
    """Return the text files of each folder in whose first files most rows satisfy `is_row`."""
    found = []
    for _, group in groupby(source.files(".txt"), lambda path: path.parent):
        paths = [path for path in group if not (source.is_folder and is_about_dataset(path))]
        heads = islice(filter(bytes.strip, map(read_head, paths)), _FILES_SAMPLED)
        texts = (head[:2000].decode("utf-8-sig", "replace") for head in heads)
        rows = [split_row(line) for text in texts for line in islice(lines(text), _LINES_SAMPLED)]
        votes = [is_row(row) for row in rows if len(row) >= 5]
        if votes and 2 * sum(votes) >= len(votes):
            found += paths
    return found


def read_label_files(
    files: list[Path],
    source: Source,
    builder: Builder,
    parse: Callable[[list[str]], Record],
    heading: re.Pattern[str] | None = None,
    sizes: Mapping[Path, Sequence[str]] | None = None,
) -> None:
    """Add each file's image, and a record for each line that is not blank or a `heading`.

    `sizes` gives the height and width of absent images, by their label files.
    """
    finder_in = cache(lambda folder: source.finder(_images_beside(folder), split_of(folder, source.root)))
    label_of: dict[Path, Path] = {}
    for path in files:
        finder = finder_in(path.parent)
        stem = label_stem(path)
        file = finder.find(stem)
        if file and label_of.setdefault(file, path) != path:
            raise AnchorkitError(f"{label_of[file]} and {path} both describe {file.name}. Give one folder.")
        builder.sources.append(path)
        height, width = sizes[path] if sizes and path in sizes and not file else (None, None)
        image = builder.add_image(file.name if file else stem, height, width, finder, finder.split)
        origin = builder.add_origin(f"{path}, line")
        for line, text in enumerate(lines(read_text(path, MAX_LABEL_BYTES)), 1):
            if (fields := split_row(text)) and not (heading and heading.match(text)):
                add_record(builder, parse, fields, image, origin, line)


def _images_beside(folder: Path) -> Path:
    """Return the folder of the images: for KITTI's label_2, image_2 and not the other camera's image_3."""
    twins = (folder.parent / name for name in (folder.name.replace("label", "image"), "images"))
    return next((twin for twin in twins if twin != folder and twin.is_dir()), folder)
