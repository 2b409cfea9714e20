"""Writing a dataset as COCO or YOLO, with a copy of each image that is found."""

import csv
import json
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import NDArray

from anchorkit.data.dataset import Dataset
from anchorkit.data.images import IMAGE_SUFFIXES, image_key
from anchorkit.data.layout import examples
from anchorkit.data.readers.yolo import SIZES_FILE

_YOLO_SPLITS = ("train", "val", "test")
_LONGEST_STEM = 60  # Characters, so that a name fits in 255 bytes in any script.


def write_coco(dataset: Dataset, folder: Path) -> list[str]:
    """Write SPLIT.json for each split, and images/. Return what the user should know."""
    files = list(dataset.image_paths)
    names = _file_names(dataset, files)
    ids = list(dataset.image_ids)
    # Readers of COCO often keep class 0 for the background, so labels that were no ids start from 1.
    category_ids = [number + all(i is None for i in ids) for number in dataset.category_ids]
    categories = [{"id": i, "name": name} for i, name in zip(category_ids, dataset.class_names, strict=True)]
    columns = [
        (_decimals(dataset.boxes), dataset.labels.tolist(), dataset.offsets.tolist()),
        (
            _decimals(dataset.crowd_boxes),
            dataset.crowd_labels.clip(0).tolist(),
            dataset.crowd_offsets.tolist(),
        ),
    ]
    by_file = defaultdict(list)
    for index, listing in enumerate(dataset.image_listings):
        for split in listing or ["annotations"]:
            by_file[re.sub(r"\W", "_", split)].append(index)
    for stem, indices in by_file.items():
        keeps_ids = len({ids[index] for index in indices if isinstance(ids[index], int)}) == len(indices)
        images, annotations = [], []
        for index in indices:
            image_id, (height, width) = (
                ids[index] if keeps_ids else index + 1,
                dataset.image_sizes[index].tolist(),
            )
            images.append({"id": image_id, "file_name": names[index], "height": height, "width": width})
            for iscrowd, (boxes, labels, offsets) in enumerate(columns):
                for row in range(offsets[index], offsets[index + 1]):
                    x1, y1, x2, y2 = boxes[row]
                    sides = [round(x2 - x1, 12), round(y2 - y1, 12)]
                    owner = {"image_id": image_id, "category_id": category_ids[labels[row]]}
                    box = {
                        "bbox": [x1, y1, *sides],
                        "area": round(sides[0] * sides[1], 6),
                        "iscrowd": iscrowd,
                    }
                    annotations.append(owner | box)
        numbered = [{"id": number, **annotation} for number, annotation in enumerate(annotations, 1)]
        content = {"info": {}, "images": images, "categories": categories, "annotations": numbered}
        (folder / f"{stem}.json").write_text(json.dumps(content), encoding="utf-8")
    return _copy_images(dataset, files, [folder / "images" / name for name in names])


def write_yolo(dataset: Dataset, folder: Path) -> list[str]:
    """Write data.yaml, labels/SPLIT/ and images/SPLIT/. Return what the user should know."""
    files = list(dataset.image_paths)
    listings = [[s for s in listing if s in _YOLO_SPLITS] or ["train"] for listing in dataset.image_listings]
    places = [
        f"{splits[0]}/{name}" for splits, name in zip(listings, _file_names(dataset, files), strict=True)
    ]
    for split in {splits[0] for splits in listings}:
        (folder / "images" / split).mkdir(parents=True)
        (folder / "labels" / split).mkdir(parents=True)

    values, cut = _fractions(dataset)
    rows = [
        f"{label} {x:.10g} {y:.10g} {width:.10g} {height:.10g}\n"
        for label, (x, y, width, height) in zip(dataset.labels.tolist(), values.tolist(), strict=True)
    ]
    sizes = []
    for index, place in enumerate(places):
        label = Path("labels", place).with_suffix(".txt")
        (folder / label).write_text("".join(rows[dataset.offsets[index] : dataset.offsets[index + 1]]))
        if files[index] is None:
            sizes.append([label.as_posix(), *dataset.image_sizes[index].tolist()])
    if sizes:
        with (folder / SIZES_FILE).open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([["label", "height", "width"], *sizes])

    notes = list(_write_config(dataset, listings, places, folder))
    if len(cut):
        lines = examples([dataset.box_location(row) for row in cut.tolist()])
        notes.append(f"Boxes cut to their image, as YOLO trainers would drop the image for them: {lines}.")
    return notes + _copy_images(dataset, files, [folder / "images" / place for place in places])


def _fractions(dataset: Dataset) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """Return (G, 4) centres and sizes from 0 to 1, and the rows of the boxes that had to be cut for that."""

    def centred(corners: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])

    corners = dataset.boxes / np.tile(dataset.image_sizes[dataset.box_images, ::-1], 2)
    values = centred(corners)
    cut = np.flatnonzero(((values < 0) | (values > 1)).any(axis=1))
    values[cut] = centred(corners[cut].clip(0, 1))
    return values, cut


def _write_config(
    dataset: Dataset, listings: list[list[str]], places: list[str], folder: Path
) -> Iterator[str]:
    entries = {}
    overlap = any(len(splits) > 1 for splits in listings)  # Folders cannot say that, but lists can.
    for split in _YOLO_SPLITS:
        if members := [place for place, splits in zip(places, listings, strict=True) if split in splits]:
            entries[split] = f"{split}.txt" if overlap else f"images/{split}"
            if overlap:
                text = "".join(f"./images/{place}\n" for place in members)
                (folder / entries[split]).write_text(text, encoding="utf-8")
    if dataset.splits and any(set(_YOLO_SPLITS).isdisjoint(listing) for listing in dataset.image_listings):
        yield "Images that are not in train, val or test were put in train."
    for split in ("train", "val"):
        if split not in entries:
            entries[split] = next(iter(entries.values()))
            yield f"Trainers need a {split} split, so data.yaml names {entries[split]} for that too."
    config = {**entries, "nc": len(dataset.class_names), "names": dict(enumerate(dataset.class_names))}
    (folder / "data.yaml").write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), "utf-8")


def _decimals(boxes: NDArray[np.float32]) -> list[list[float]]:
    """Return the shortest decimals that give these float32 values back: 10.1, and not 10.100000381."""
    return boxes.astype(str).astype(np.float64).tolist()


def _file_names(dataset: Dataset, files: list[Path | None]) -> list[str]:
    """Return a name for each image that is safe in one flat folder, and whose stem no other has."""
    paths = [re.split(r"[\\/]", name) for name in dataset.image_names]
    uses = Counter(image_key(parts[-1]) for parts in paths)
    names, taken, repeats = [], set(), Counter[str]()
    for parts, file in zip(paths, files, strict=True):
        name = parts[-1] if uses[image_key(parts[-1])] == 1 else "_".join(parts[-3:])
        name = re.sub('[\x00-\x1f<>:"|?*\ud800-\udfff]', "_", name)
        suffix = Path(name).suffix if Path(name).suffix.lower() in IMAGE_SUFFIXES else ""
        stem = name.removesuffix(suffix)
        if len(stem.encode()) > 4 * _LONGEST_STEM:
            stem = stem[-_LONGEST_STEM:]
        stem = unique = stem.lstrip(". ") or "image"
        while image_key(f"{unique}.jpg") in taken:
            repeats[stem] += 1
            unique = f"{stem}_{repeats[stem] + 1}"
        taken.add(image_key(f"{unique}.jpg"))
        names.append(unique + ((file and file.suffix) or suffix or ".jpg"))
    return names


def _copy_images(dataset: Dataset, files: list[Path | None], targets: list[Path]) -> list[str]:
    for file, target in zip(files, targets, strict=True):
        if file:
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)
    absent = [name for name, file in zip(dataset.image_names, files, strict=True) if file is None]
    return [f"Images not found, and so not copied (see --images): {examples(absent)}."] if absent else []
