"""The one rule by which two lists of classes are matched."""

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from anchorkit.data.dataset import Dataset

# darknet's list of COCO's classes uses Pascal VOC's words for these.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
# A separator at either end or between two digits has a meaning, as in "B-" or "1-2".
_SEPARATORS = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])|(?<=\d)[\s_-]+(?=[^\W\d_])")
_NUMBERED = re.compile(r"(?:class)?([0-9]{1,18})")
_LISTED = 5


def same_classes(names: Sequence[str], others: Sequence[str]) -> NDArray[np.int64]:
    """Return the index in `others` of each name, or -1.

    An exact match comes first. Otherwise letter case and the separators between words do not matter, and
    "class_3" is "3". A name that matches several in that way matches none.
    """
    if tuple(names) == tuple(others):
        return np.arange(len(names))
    exact = {name: index for index, name in enumerate(others)}
    taken = set(names)
    similar = defaultdict(list)
    for name, index in exact.items():
        if name not in taken:
            similar[_normalised(name)].append(index)
    loose = {key: indices[0] for key, indices in similar.items() if len(indices) == 1}
    return np.array([exact.get(name, loose.get(_normalised(name), -1)) for name in names], np.int64)


def dataset_labels(
    class_names: Sequence[str], category_ids: Sequence[int], dataset: "Dataset"
) -> NDArray[np.int64]:
    """Return the dataset's label for each of a model's classes, or -1.

    Classes match by name, as in `same_classes`. If the model or the dataset knows its classes only by number,
    they match by order where the counts are equal and by id where they are not, with a warning.
    """
    by_name = same_classes(class_names, dataset.class_names)
    own_numbers = _numbers(class_names, category_ids)
    data_numbers = _numbers(dataset.class_names, dataset.category_ids)
    in_order = len(class_names) == len(dataset.class_names)
    if own_numbers and data_numbers:
        # torchvision counts from 1 where YOLO's labels count from 0.
        shifts = {own - other for own, other in zip(own_numbers, data_numbers, strict=False)}
        if not (in_order and shifts in ({1}, {-1})):
            return by_name
    elif (by_name >= 0).any() or not (own_numbers or data_numbers):
        return by_name

    # Roboflow's COCO files start with a parent category, which has no boxes and which no model predicts.
    has_one_more = len(dataset.class_names) == len(class_names) + 1
    has_parent = (
        has_one_more and not data_numbers and dataset.category_ids[0] == 0 and 0 not in dataset.labels
    )
    in_order = in_order or has_parent
    unnamed = "model" if own_numbers else "dataset"
    warnings.warn(
        f"The {unnamed}'s classes have no names, so they are matched by {'order' if in_order else 'id'}.",
        stacklevel=4,
    )
    if in_order:
        return np.arange(len(class_names)) + int(has_parent)
    labels = {number: label for label, number in enumerate(data_numbers or dataset.category_ids)}
    # Numbers that start at 0 are positions in the model's list, whatever ids it was trained with.
    ids = range(len(class_names)) if data_numbers and 0 in data_numbers else category_ids
    return np.array([labels.get(number, -1) for number in ids], np.int64)


def listed(names: Sequence[str]) -> str:
    """Return the first few names for a message, and how many more there are."""
    first = ", ".join(map(repr, names[:_LISTED]))
    return f"{first} and {len(names) - _LISTED} more" if len(names) > _LISTED else first


def _normalised(name: str) -> str:
    joined = _SEPARATORS.sub("", unicodedata.normalize("NFC", name).casefold().strip())
    if numbered := _NUMBERED.fullmatch(joined):
        return numbered[1]
    return _SYNONYMS.get(joined, joined)


def _numbers(names: Sequence[str], ids: Sequence[int]) -> list[int] | None:
    """Return the classes' numbers, if every name only repeats the class's id or its position."""
    normalised = [_normalised(name) for name in names]
    for numbers in (ids, range(len(names))):
        if normalised == [str(number) for number in numbers]:
            return list(numbers)
    return None
