"""The writer of DOTA's labels."""

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray

from anchorkit.data.dataset import Dataset
from anchorkit.data.layout import examples
from anchorkit.data.readers.dota import CUT_BY_TILING, class_words
from anchorkit.data.readers.side_tables import SIZES_FILE
from anchorkit.data.screen import ANY_CLASS
from anchorkit.data.write.image_files import copy_images, file_names, write_table
from anchorkit.geometry.oriented import corners, from_upright


def write_dota(dataset: Dataset, folder: Path) -> list[str]:
    """Write SPLIT/labelTxt/, SPLIT/images/ and the classes' data.yaml into a folder, and return warnings."""
    words = class_words(dataset.class_names)
    used_labels = np.unique(dataset.labels).tolist() or [0]
    files = list(dataset.image_paths)
    names = file_names(dataset, files)
    written = []
    targets = []
    sizes = []
    for index, listing in enumerate(dataset.image_listings):
        text = "".join(f"{row}\n" for row in _rows(dataset, index, words, used_labels))
        for split in listing or [""]:
            part = Path(re.sub(r"\W", "_", split))
            label = (part / "labelTxt" / names[index]).with_suffix(".txt")
            (folder / label).parent.mkdir(parents=True, exist_ok=True)
            (folder / label).write_text(text, encoding="utf-8")
            written.append(index)
            targets.append(folder / part / "images" / names[index])
            if files[index] is None:
                sizes.append([label.as_posix(), *dataset.image_sizes[index].tolist()])
    write_table(folder / SIZES_FILE, ["label", "height", "width"], sizes)
    config = {"names": list(dataset.class_names)}
    (folder / "data.yaml").write_text(yaml.safe_dump(config, allow_unicode=True), "utf-8")

    warnings = copy_images(dataset.subset(written), [files[index] for index in written], targets)
    pairs = zip(dataset.class_names, words, strict=True)
    if renamed := [f"{name!r} as {word}" for name, word in pairs if name != word]:
        warnings.append(f"A class in DOTA is one word, so these are spelt otherwise: {examples(renamed)}.")
    return warnings


def _rows(dataset: Dataset, image: int, words: list[str], used_labels: list[int]) -> Iterator[str]:
    """Yield the row of each of an image's boxes and ignore regions."""
    own = slice(*dataset.offsets[image : image + 2])
    boxes = (
        from_upright(dataset.boxes[own]) if dataset.oriented_boxes is None else dataset.oriented_boxes[own]
    )
    for points, label, difficult in zip(
        _corner_texts(boxes), dataset.labels[own], dataset.difficult[own], strict=True
    ):
        yield f"{points} {words[label]} {int(difficult)}"

    own = slice(*dataset.crowd_offsets[image : image + 2])
    regions = _corner_texts(from_upright(dataset.crowd_boxes[own]))
    for points, label in zip(regions, dataset.crowd_labels[own], strict=True):
        # A region in DOTA has one class, so every class gets its own copy.
        for each in used_labels if label == ANY_CLASS else [label]:
            yield f"{points} {words[each]} {CUT_BY_TILING}"


def _corner_texts(boxes: NDArray[np.floating]) -> list[str]:
    """Return the eight coordinates of each of (n, 5) boxes, to a thousandth of a pixel."""
    points = corners(boxes).round(3) + 0.0  # The sum turns -0.0 into 0.0.
    # DOTA goes clockwise from the object's front, or else from the top left.
    order = (points.sum(axis=2).argmin(axis=1)[:, None] + np.arange(4)) % 4
    points = np.take_along_axis(points, order[..., None], axis=1)
    return [" ".join(map(str, values)) for values in points.reshape(-1, 8).tolist()]
