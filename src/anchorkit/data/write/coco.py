"""The writer of COCO JSON."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchorkit.data.dataset import Dataset
from anchorkit.data.oriented import enclosing_notice
from anchorkit.data.screen import ANY_CLASS
from anchorkit.data.write.image_files import copy_images, file_names
from anchorkit.text import counted


def write_coco(dataset: Dataset, folder: Path) -> list[str]:
    """Write SPLIT.json for each split and images/ into an existing folder, and return warnings."""
    files = list(dataset.image_paths)
    names = file_names(dataset, files)
    # Readers of COCO often keep id 0 for the background, so classes that have no ids are numbered from 1.
    category_ids = (
        dataset.category_ids if dataset.has_category_ids else range(1, len(dataset.class_names) + 1)
    )
    categories = [{"id": i, "name": name} for i, name in zip(category_ids, dataset.class_names, strict=True)]
    used_labels = np.unique(dataset.labels).tolist() or [0]
    by_file = defaultdict(list)
    for index, listing in enumerate(dataset.image_listings):
        for split in listing or ["annotations"]:
            by_file[re.sub(r"\W", "_", split)].append(index)

    for stem, indices in by_file.items():
        ids = [dataset.image_ids[index] for index in indices]
        if len({own for own in ids if isinstance(own, int)}) < len(ids):
            ids = [index + 1 for index in indices]
        images = []
        annotations: list[dict[str, Any]] = []
        for index, image_id in zip(indices, ids, strict=True):
            height, width = dataset.image_sizes[index].tolist()
            images.append({"id": image_id, "file_name": names[index], "height": height, "width": width})
            for label, fields in _annotations(dataset, index, used_labels):
                keys = {"id": len(annotations) + 1, "image_id": image_id, "category_id": category_ids[label]}
                annotations.append(keys | fields)
        content = {"info": {}, "images": images, "categories": categories, "annotations": annotations}
        (folder / f"{stem}.json").write_text(json.dumps(content), encoding="utf-8")

    warnings = copy_images(dataset, files, [folder / "images" / name for name in names])
    if notice := enclosing_notice(dataset, "COCO"):
        warnings.append(notice)
    if count := int(dataset.difficult.sum()):
        warnings.append(
            f'{counted(count, "box")} got "difficult": 1. anchorkit leaves such boxes out of AP, but '
            "COCO's own tools count them."
        )
    return warnings


def _annotations(
    dataset: Dataset, image: int, used_labels: list[int]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the label and the other fields of each of an image's boxes and ignore regions."""
    rows = slice(*dataset.offsets[image : image + 2])
    boxes = dataset.boxes[rows]
    is_stated = dataset.areas[rows] != np.prod(boxes[:, 2:].astype(np.float64) - boxes[:, :2], axis=1)
    for row, fields in enumerate(_geometry(boxes), rows.start):
        if is_stated[row - rows.start]:
            fields["area"] = float(dataset.areas[row])
        fields["iscrowd"] = 0
        if dataset.difficult[row]:
            fields["difficult"] = 1
        yield int(dataset.labels[row]), fields

    rows = slice(*dataset.crowd_offsets[image : image + 2])
    for label, fields in zip(
        dataset.crowd_labels[rows].tolist(), _geometry(dataset.crowd_boxes[rows]), strict=True
    ):
        fields["iscrowd"] = 1
        if label == ANY_CLASS:  # A crowd in COCO has one class, so every class gets its own copy.
            yield from ((used, fields | {"all_classes": 1}) for used in used_labels)
        else:
            yield label, fields


def _geometry(boxes: NDArray[np.float32]) -> Iterator[dict[str, Any]]:
    """Yield the bbox and the area of each of (n, 4) xyxy boxes."""
    # Going through text gives the shortest decimals of each float32: 10.1, and not 10.100000381.
    for x1, y1, x2, y2 in boxes.astype(str).astype(np.float64).tolist():
        width = round(x2 - x1, 12)
        height = round(y2 - y1, 12)
        yield {"bbox": [x1, y1, width, height], "area": round(width * height, 6)}
