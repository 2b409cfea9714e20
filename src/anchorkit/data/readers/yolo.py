"""The reader of YOLO labels: one text file for each image, in fractions of its size."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

from anchorkit.data.builder import Builder, Kind
from anchorkit.data.layout import LabelFile
from anchorkit.data.readers.side_tables import UNSCORED_FILE, side_table, stated_sizes
from anchorkit.data.readers.source import Source
from anchorkit.data.readers.yolo_config import find_configs, read_config
from anchorkit.data.readers.yolo_layout import LabelledImage, has_labels, list_samples
from anchorkit.data.readers.yolo_points import RowKind, has_point_flags, kind_of_rows
from anchorkit.data.readers.yolo_rows import RowReader
from anchorkit.data.screen import Reason
from anchorkit.data.text import lines, split_row
from anchorkit.files import read_text
from anchorkit.limits import MAX_LABEL_BYTES
from anchorkit.text import option

SUFFIXES = (".txt", ".yaml", ".yml", ".data")

_ROWS_SAMPLED = 1000


def find(source: Source) -> list[Path]:
    """Return the dataset's config, or else the folder itself if it has label files."""
    return find_configs(source) or ([source.path] if has_labels(source) else [])


def read(files: list[Path], source: Source, builder: Builder, oriented: bool = False) -> None:
    """Add every image of the selected splits, with the rows of its label file.

    If `oriented`, every polygon is read as an oriented box. Otherwise the rows show what they are.
    """
    config = read_config(files, source, builder)
    builder.class_names = list(config.class_names)
    samples = list(list_samples(config, source, builder))
    sizes = stated_sizes(config.folder, builder)
    regions = defaultdict(list)
    difficult = defaultdict(set)
    for label, line, (kind, row) in side_table(config.folder, UNSCORED_FILE, builder):
        if kind == "difficult":
            difficult[label].add(row)
        else:
            regions[label].append((line, row))
    regions_origin = builder.add_origin(f"{UNSCORED_FILE}, line") if regions else 0

    reader = RowReader(builder, len(config.class_names), config.ignored_labels)
    long_rows = cache(lambda: "oriented" if oriented else _kind_of_long_rows(samples, builder))

    def add_row(text: str, image: int, origin: int, line: int, kind: Kind) -> None:
        try:
            row = list(map(float, split_row(text)))
        except ValueError:
            builder.skip(Reason.MALFORMED, f"{text.strip()!r} is not a row of numbers", origin, line, image)
            return
        is_long = len(row) > 6
        if config.has_keypoints or (is_long and (long_rows() == "keypoints" or has_point_flags(row[1:]))):
            row = row[:5]
        if row:
            reader.add(row, image, origin, line, kind, oriented=len(row) > 6 and long_rows() == "oriented")

    images: dict[Path, int] = {}
    for sample, split in samples:
        if sample.file in images:
            builder.list_again(images[sample.file], split)
            continue
        height, width = (None, None) if sample.image else sizes.get(sample.file, (None, None))
        image = builder.add_image(_name_of(sample, source.root), height, width, sample.image, split)
        images[sample.file] = image
        if path := sample.label:
            builder.sources.append(path)
            builder.label_files[image] = LabelFile(path, builder.relative(path), config.keypoint_values)
            origin = builder.add_origin(f"{path}, line")
            marked = difficult.get(path, set())
            for line, text in enumerate(lines(read_text(path, MAX_LABEL_BYTES)), 1):
                add_row(text, image, origin, line, Kind.DIFFICULT if text.strip() in marked else Kind.BOX)
            for line, text in regions.get(path, []):
                add_row(text, image, regions_origin, line, Kind.IGNORE_REGION)


def _kind_of_long_rows(samples: list[tuple[LabelledImage, str]], builder: Builder) -> RowKind:
    """Tell from the first long rows what they hold, which no config has declared."""

    def long_rows() -> Iterator[tuple[str, list[float]]]:
        for path in filter(None, (sample.label for sample, _ in samples)):
            for line, text in enumerate(lines(read_text(path, MAX_LABEL_BYTES)), 1):
                if len(fields := split_row(text)) > 6:
                    with suppress(ValueError):
                        yield f"{path}, line {line}", list(map(float, fields[1:]))

    sampled = dict(islice(long_rows(), _ROWS_SAMPLED))
    if not sampled:
        return "polygons"
    kind = kind_of_rows(list(sampled.values()))
    first = next(iter(sampled))
    if kind == "keypoints":
        builder.warn("Long rows are read as a box and its keypoints, since they are not polygons", first)
    elif kind == "either":
        builder.warn(
            "Long rows are read as polygons. If they are a box and keypoints, add kpt_shape to data.yaml",
            first,
        )
    elif kind == "quadrilaterals":
        builder.warn(
            "Rows of four corners are read as polygons, since most are not rectangles. If they are oriented "
            f"boxes, give {option('format', 'yolo-obb')}",
            first,
        )
    return kind


def _name_of(sample: LabelledImage, root: Path) -> str:
    path = sample.image or sample.file.with_suffix("")
    return str(path).removeprefix(f"{root}{os.sep}").replace(os.sep, "/")
