"""The writer of YOLO labels, in Ultralytics' layout."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import yaml

from anchorkit.data.dataset import Dataset
from anchorkit.data.layout import examples
from anchorkit.data.oriented import boxes_for, enclosing_notice
from anchorkit.data.readers.side_tables import SIZES_FILE, UNSCORED_FILE
from anchorkit.data.splits import split_for_training
from anchorkit.data.write.image_files import copy_images, file_names, write_table
from anchorkit.data.write.yolo_rows import label_rows
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.oriented import from_upright
from anchorkit.text import counted, option

_YOLO_SPLITS = ("train", "val", "test")


def write_yolo(
    dataset: Dataset,
    folder: Path,
    *,
    oriented: bool = False,
    ignore_class: str | None = None,
    link_images: bool = False,
) -> list[str]:
    """Write data.yaml, labels/SPLIT/ and images/SPLIT/ into an existing folder, and return warnings.

    Args:
        oriented: Write each box's four corners, for Ultralytics' OBB task.
        ignore_class: The name of one more class, as whose boxes the ignore regions are written. Without it
            they go to a side file that only anchorkit reads.
        link_images: Link to the images instead of copying them, where that is safe.
    """
    class_names = _class_names(dataset, ignore_class)
    files = list(dataset.image_paths)
    listings, warnings = trainer_splits(dataset)
    places = [
        f"{splits[0]}/{name}" for splits, name in zip(listings, file_names(dataset, files), strict=True)
    ]
    for split in {splits[0] for splits in listings}:
        (folder / "images" / split).mkdir(parents=True)
        (folder / "labels" / split).mkdir(parents=True)

    if not oriented and (notice := enclosing_notice(dataset, "YOLO's detection format")):
        warnings.append(notice)
    boxes = boxes_for(dataset, oriented)
    box_rows, clipped = label_rows(boxes, dataset.labels, dataset.offsets, dataset.image_sizes)
    region_boxes = from_upright(dataset.crowd_boxes) if oriented else dataset.crowd_boxes
    region_labels = dataset.crowd_labels
    if ignore_class:
        region_labels = np.full_like(region_labels, class_names.index(ignore_class))
    region_rows, _ = label_rows(region_boxes, region_labels, dataset.crowd_offsets, dataset.image_sizes)
    sizes = []
    unscored = []
    for index, place in enumerate(places):
        label = Path("labels", place).with_suffix(".txt").as_posix()
        own = slice(*dataset.offsets[index : index + 2])
        rows = box_rows[own]
        unscored += [[label, "difficult", rows[row]] for row in np.flatnonzero(dataset.difficult[own])]
        regions = region_rows[slice(*dataset.crowd_offsets[index : index + 2])]
        if ignore_class:
            rows += regions
        else:
            unscored += [[label, "ignore", row] for row in regions]
        (folder / label).write_text("".join(f"{row}\n" for row in rows))
        if files[index] is None:
            sizes.append([label, *dataset.image_sizes[index].tolist()])
    write_table(folder / SIZES_FILE, ["label", "height", "width"], sizes)
    write_table(folder / UNSCORED_FILE, ["label", "kind", "row"], unscored)

    entries = _write_splits(listings, places, folder)
    for split in ("train", "val"):
        if split not in entries:
            entries[split] = next(iter(entries.values()))
            warnings.append(
                f"Trainers need a {split} split, so data.yaml names {entries[split]} for that too. Add a "
                "separate split before you train, or the model will be scored on its own training images."
            )
    config = {**entries, "nc": len(class_names), "names": dict(enumerate(class_names))}
    if ignore_class:
        config["ignore"] = [ignore_class]
    (folder / "data.yaml").write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), "utf-8")
    if len(clipped):
        lines = examples([dataset.box_location(row) for row in clipped.tolist()])
        warnings.append(
            f"These boxes were clipped to their image, which YOLO trainers would otherwise drop: {lines}."
        )
    return warnings + copy_images(
        dataset, files, [folder / "images" / place for place in places], link_images
    )


def trainer_splits(dataset: Dataset) -> tuple[list[list[str]], list[str]]:
    """Return the splits that each image is written to, and warnings about any that changed.

    Trainers need a val split. Where there is none, it gets the images that `anchorkit train` would hold out.
    """
    listings = [[split for split in listing if split in _YOLO_SPLITS] for listing in dataset.image_listings]
    warnings = []
    if dataset.splits and not all(listings):
        warnings.append("Images that are not in train, val or test were put in train.")
    listings = [splits or ["train"] for splits in listings]
    if "val" not in dataset.splits and ["train"] in listings and len(dataset.boxes):
        with suppress(AnchorkitError):  # Only the test split has boxes.
            chosen = split_for_training(dataset, seed=0)
            if chosen.held_out:
                for image in chosen.validation.tolist():
                    listings[image] = ["val"]
                count = counted(len(chosen.validation), "image")
                warnings.append(
                    f"The dataset has no val split, so one was made of {count}, chosen at random."
                )
    return listings, warnings


def _class_names(dataset: Dataset, ignore_class: str | None) -> list[str]:
    """Return the classes to declare. A dataset that was written with this ignore class has it already."""
    names = list(dataset.class_names)
    if ignore_class is None:
        return names
    if not ignore_class or ignore_class != ignore_class.strip() or not ignore_class.isprintable():
        raise AnchorkitError(
            f"{option('ignore_class')} is {ignore_class!r}. Give a name such as ignored-region."
        )
    if ignore_class not in names:
        return [*names, ignore_class]
    if names.index(ignore_class) in dataset.labels:
        raise AnchorkitError(
            f"The dataset has boxes of the class {ignore_class!r}. Give {option('ignore_class')} a new name."
        )
    return names


def _write_splits(listings: list[list[str]], places: list[str], folder: Path) -> dict[str, str]:
    """Return data.yaml's entry for each split that has images. If splits overlap, write lists of images."""
    entries = {}
    overlap = any(len(splits) > 1 for splits in listings)
    for split in _YOLO_SPLITS:
        if members := [place for place, splits in zip(places, listings, strict=True) if split in splits]:
            entries[split] = f"{split}.txt" if overlap else f"images/{split}"
            if overlap:
                text = "".join(f"./images/{place}\n" for place in members)
                (folder / entries[split]).write_text(text, encoding="utf-8")
    return entries
