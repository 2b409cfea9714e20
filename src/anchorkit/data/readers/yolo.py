"""The reader of YOLO labels: one text file an image, in fractions of its size."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import islice
from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.layout import LabelFile
from anchorkit.data.readers.table_layout import rows
from anchorkit.data.readers.yolo_config import Config, find_configs, read_config
from anchorkit.data.readers.yolo_layout import Sample, has_labels, list_samples
from anchorkit.data.readers.yolo_points import has_point_flags, kind_of_rows
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import Box, around, from_centre
from anchorkit.data.source import Source
from anchorkit.data.text import lines, split_row
from anchorkit.files import read_text
from anchorkit.limits import MAX_CLASSES, MAX_DATASET_BYTES, MAX_LABEL_BYTES

SUFFIXES = (".txt", ".yaml", ".yml", ".data")
SIZES_FILE = "image_sizes.csv"  # Beside the config: label,height,width, for images that are absent.

_LARGEST_FRACTION = 2  # A box may overhang its image, but one twice as large was written in pixels.
_ROWS_SAMPLED = 1000


def find(source: Source) -> list[Path]:
    """Return the dataset's config, or else the folder itself if it has label files."""
    return find_configs(source) or ([source.path] if has_labels(source) else [])


def read(files: list[Path], source: Source, builder: Builder) -> None:
    config = read_config(files, source, builder)
    builder.class_names = list(config.class_names)
    samples = list(list_samples(config, source, builder))
    sizes = _listed_sizes(config, builder)
    has_keypoints = cache(lambda: config.has_keypoints or _shows_keypoints(samples, builder))
    images: dict[Path, int] = {}
    for sample, split in samples:
        if sample.file in images:
            builder.list_again(images[sample.file], split)
            continue
        height, width = (None, None) if sample.image else sizes.get(sample.file, (None, None))
        image = builder.add_image(_name_of(sample, source.root), height, width, sample.image, split)
        images[sample.file] = image
        if sample.label:
            name = builder.relative(sample.label)
            builder.label_files[image] = LabelFile(sample.label, name, config.keypoint_values)
            _read_labels(sample.label, image, config, has_keypoints, builder)


def _listed_sizes(config: Config, builder: Builder) -> dict[Path, tuple[str, str]]:
    if config.path is None or not (path := config.path.with_name(SIZES_FILE)).is_file():
        return {}
    builder.sources.append(path)
    table = rows(path, read_text(path, MAX_DATASET_BYTES), ",")
    return {path.parent / cells[0]: (cells[1], cells[2]) for _, cells in table if len(cells) == 3}


def _shows_keypoints(samples: list[tuple[Sample, str]], builder: Builder) -> bool:
    """Tell from the first long rows whether they are boxes with keypoints, which no config has declared."""

    def long_rows() -> Iterator[tuple[str, list[float]]]:
        for path in filter(None, (sample.label for sample, _ in samples)):
            for line, text in enumerate(lines(read_text(path, MAX_LABEL_BYTES)), 1):
                if len(fields := split_row(text)) > 6:
                    with suppress(ValueError):
                        yield f"{path}, line {line}", list(map(float, fields[1:]))

    places, values = zip(*islice(long_rows(), _ROWS_SAMPLED), strict=True)
    kind = kind_of_rows(values)
    if kind == "keypoints":
        builder.note("Long rows are read as a box and its keypoints, since they are no polygons", places[0])
    elif kind == "either":
        finding = (
            "Long rows are read as polygons. If they are a box and keypoints, add kpt_shape to data.yaml"
        )
        builder.note(finding, places[0])
    return kind == "keypoints"


def _name_of(sample: Sample, root: Path) -> str:
    path = sample.image or sample.file.with_suffix("")
    return str(path).removeprefix(f"{root}{os.sep}").replace(os.sep, "/")


def _read_labels(
    path: Path, image: int, config: Config, has_keypoints: Callable[[], bool], builder: Builder
) -> None:
    builder.sources.append(path)
    origin = builder.add_origin(f"{path}, line")
    height, width = builder.images[image].size or (1, 1)
    class_count = len(config.class_names) or MAX_CLASSES
    for line, text in enumerate(lines(read_text(path, MAX_LABEL_BYTES)), 1):
        fields = split_row(text)
        if not fields:
            continue
        try:
            label, *values = map(float, fields)
        except ValueError:
            builder.skip(Reason.MALFORMED, f"{text.strip()!r} is not a row of numbers", origin, line, image)
            continue
        if config.has_keypoints or (len(values) > 5 and (has_keypoints() or has_point_flags(values))):
            values = values[:4]
        box = _corners(values)
        if box is None:
            reason = Reason.PREDICTION if len(values) == 5 else Reason.MALFORMED
            problem = f"{len(fields)} values, where a box has 5 and a polygon an odd number from 7"
            builder.skip(reason, problem, origin, line, image)
        elif not (label.is_integer() and 0 <= label < class_count):
            builder.skip(Reason.UNKNOWN_CLASS, f"class {fields[0]}", origin, line, image)
        elif _LARGEST_FRACTION < max(abs(box[2] - box[0]), abs(box[3] - box[1])) < math.inf:
            builder.skip(Reason.PIXEL_VALUES, text.strip(), origin, line, image)
        else:
            while label >= len(builder.class_names):
                builder.class_names.append(str(len(builder.class_names)))
            x1, y1, x2, y2 = box
            builder.add_box(
                image, int(label), (x1 * width, y1 * height, x2 * width, y2 * height), origin, line
            )


def _corners(values: list[float]) -> Box | None:
    """Return xyxy of a centre and size, or around a polygon's points."""
    if len(values) == 4:
        return from_centre(*values)
    return None if len(values) < 6 or len(values) % 2 else around(values)
