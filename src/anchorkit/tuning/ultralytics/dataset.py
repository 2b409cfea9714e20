"""The user's labels in the model's own classes, and a copy of them that Ultralytics can read."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import filelock
import numpy as np

from anchorkit.data import ANY_CLASS, Dataset
from anchorkit.data.class_names import same_classes
from anchorkit.data.oriented import boxes_for
from anchorkit.data.write import write_yolo
from anchorkit.runs.fingerprint import digest
from anchorkit.tiling.plan import Tiling
from anchorkit.tiling.write import write_tiles

_TILES = "tiles"
_WRITTEN = ".written"  # This file appears last, so an interrupted copy is made again.


def unknown_classes(dataset: Dataset, names: Sequence[str]) -> list[str]:
    """Return the dataset's labelled classes that are not among a model's `names`."""
    places = same_classes(dataset.class_names, names)
    labelled = np.union1d(dataset.labels, dataset.crowd_labels[dataset.crowd_labels != ANY_CLASS])
    return [dataset.class_names[label] for label in labelled.tolist() if places[label] < 0]


def in_classes_of_model(dataset: Dataset, names: Sequence[str], *, single_class: bool) -> Dataset:
    """Renumber the classes as the model numbers them, so that each keeps its trained outputs.

    If the model lacks some of them, the dataset's own classes stay, as they would in Ultralytics.
    """
    if single_class:
        names = ["item"]  # Ultralytics' trainer gives the merged class this name.
        places = np.zeros(len(dataset.class_names), np.int64)
    elif unknown_classes(dataset, names):
        return dataset
    else:
        places = same_classes(dataset.class_names, names)
    regions = dataset.crowd_labels
    return replace(
        dataset,
        labels=places[dataset.labels],
        crowd_labels=np.where(regions == ANY_CLASS, ANY_CLASS, places[regions]),
        class_names=tuple(names),
        category_ids=tuple(range(len(names))),
    )


def as_ignore_regions(dataset: Dataset, names: Sequence[str]) -> Dataset:
    """Turn the boxes of these classes into ignore regions for every class, as the patch treats them."""
    is_ignored = np.isin(dataset.class_names, names)[dataset.labels]
    region_images = np.repeat(np.arange(len(dataset)), np.diff(dataset.crowd_offsets))
    images = np.concatenate([region_images, dataset.box_images[is_ignored]])
    order = np.argsort(images, kind="stable")
    return replace(
        dataset.with_boxes(~is_ignored),
        crowd_boxes=np.concatenate([dataset.crowd_boxes, dataset.boxes[is_ignored]])[order],
        crowd_labels=np.concatenate([dataset.crowd_labels, np.full(is_ignored.sum(), ANY_CLASS)])[order],
        crowd_offsets=np.searchsorted(images[order], np.arange(len(dataset) + 1)),
    )


def yolo_copy(
    dataset: Dataset,
    parent: Path,
    ignored: Sequence[str],
    tiling: Tiling | None = None,
    *,
    oriented: bool = False,
) -> Path:
    """Write the dataset in YOLO's layout below `parent`, unless it is there, and return its data.yaml.

    Ultralytics writes caches beside the labels that it reads, so it is never given the user's own files.
    The images are links where that is safe. The folder is hidden, so that no reader takes it for the user's.

    Args:
        ignored: the model's classes that stand for ignore regions. If its last class is one and has no boxes,
            the dataset's own ignore regions are written as that class, as `convert` writes them.
        tiling: write these tiles in place of the images.
        oriented: write labels for an OBB model.
    """
    last = len(dataset.class_names) - 1
    ignore_class = None
    if dataset.class_names[last] in ignored and last not in dataset.labels:
        ignore_class = dataset.class_names[last]
        dataset = replace(
            dataset, class_names=dataset.class_names[:last], category_ids=dataset.category_ids[:last]
        )
    places = repr([str(path and path.resolve()) for path in dataset.image_paths])
    layout = repr((dataset.class_names, ignore_class, dataset.image_listings, places, tiling)).encode(
        errors="backslashreplace"
    )
    boxes = boxes_for(dataset, oriented)
    labels = boxes, dataset.labels, dataset.offsets, dataset.crowd_boxes, dataset.image_sizes
    folder = parent / f".dataset-{digest(layout, *labels)}"
    with filelock.FileLock(parent / ".dataset-lock"):  # Runs on other devices may start at the same time.
        if not (folder / _WRITTEN).exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            if tiling:
                (folder / _TILES).mkdir()
                dataset = write_tiles(dataset, tiling, folder / _TILES, lambda *_: None)
            write_yolo(dataset, folder, oriented=oriented, ignore_class=ignore_class, link_images=True)
            (folder / _WRITTEN).touch()
    return folder / "data.yaml"
