"""Chooses the image ids and category ids of the COCO results that `anchorkit predict` writes."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from anchorkit.data import Dataset
from anchorkit.data.class_names import dataset_labels, listed
from anchorkit.inference.model import Model
from anchorkit.text import option


class CocoIds(NamedTuple):
    """Each file's image id, and each label's category id, or None if the results leave that class out."""

    images: Mapping[Path, int | str]
    categories: Sequence[int | None]


def coco_ids(
    model: Model, names: Mapping[Path, Path], dataset: Dataset | None, indices: Mapping[Path, int]
) -> CocoIds:
    """Return the dataset's ids where it has them, and otherwise ids from the files' names and the model.

    Args:
        names: each file's name in the results.
        indices: the index in the dataset of each file that belongs to it.
    """
    stated: dict[Path, int | str] = {}
    for file, index in indices.items():
        if dataset is not None and (image_id := dataset.image_ids[index]) is not None:
            stated[file] = image_id
    if dataset is None or not stated:
        return CocoIds(dict(zip(names, _ids_from(list(names.values())), strict=True)), model.category_ids)

    if len(set(stated.values())) < len(stated):
        warnings.warn(
            f"The dataset's splits use the same image ids. Choose one with {option('split')}.", stacklevel=3
        )
    # A file outside the dataset goes by its name, since its number could be one of the dataset's ids.
    others: dict[Path, int | str] = {file: name.as_posix() for file, name in names.items()}
    return CocoIds(others | stated, _category_ids(model, dataset))


def _category_ids(model: Model, dataset: Dataset) -> Sequence[int | None]:
    labels = dataset_labels(model.class_names, model.category_ids, dataset)
    if (labels < 0).all():
        warnings.warn(
            "The dataset has none of the model's classes, so category_id is the model's.", stacklevel=4
        )
        return model.category_ids
    if lacking := [name for name, label in zip(model.class_names, labels, strict=True) if label < 0]:
        warnings.warn(
            f"The dataset has no id for {listed(lacking)}, so the results leave those out.", stacklevel=4
        )
    return [dataset.category_ids[label] if label >= 0 else None for label in labels]


def _ids_from(names: Sequence[Path]) -> Sequence[int | str]:
    """Return the stems, as numbers if all are numbers as in COCO. If two are equal, return the paths."""
    numbered = all(name.stem.isdecimal() for name in names)
    ids: list[int | str] = [int(name.stem) if numbered else name.stem for name in names]
    return ids if len(set(ids)) == len(ids) else [name.as_posix() for name in names]
