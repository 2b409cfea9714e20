"""Which of a dataset's classes a results file's categories are.

A name outranks an id. Writers number classes in different ways, so ids are checked against the boxes.
"""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.results.images import PlacedResults
from anchorkit.analysis.evaluation.results.probes import ENOUGH_EVIDENCE
from anchorkit.data import Dataset
from anchorkit.data.class_names import listed, same_classes
from anchorkit.data.results import Results
from anchorkit.data.splits import split_mask
from anchorkit.errors import AnchorkitError

Labels = NDArray[np.int64]
"""The dataset's label for each of the results' categories, or -1."""

_COCO_IDS = [number for number in range(1, 91) if number not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_NEARLY_ALL = 0.8
_OWN_IDS = "are the labels' own ids"
_FROM_ZERO = "count the classes from 0"
_AFTER_PARENT = ", without the empty parent category"


def result_labels(results: Results, placed: PlacedResults, dataset: Dataset) -> Labels:
    """Match the results' categories with the classes of `dataset`, which has all its splits."""
    pairs = list(zip(results.category_ids, results.category_names, strict=True))
    names = [name or category_id for category_id, name in pairs]
    # A number is a name only if it differs from the id, as it may in a dataset of digits.
    is_named = np.array(
        [name not in ("", own) or not own.lstrip("-").isdecimal() for own, name in pairs], bool
    )
    by_name = _by_name(names, dataset)
    if not (by_name[is_named] >= 0).any():
        labels = _by_number(results, placed, dataset)
        if any(results.category_names) and is_named.any():
            warnings.warn(
                f"{results.source}: none of its class names ({listed(names)}) is in the labels "
                f"({listed(dataset.class_names)}), so its classes are matched by number.",
                stacklevel=4,
            )
        return labels

    labels = by_name if is_named.all() else np.where(is_named, by_name, _by_number(results, placed, dataset))
    if unknown := [names[category] for category in np.flatnonzero(is_named & (labels < 0))]:
        warnings.warn(
            f"{results.source}: the labels have no class {listed(unknown)}, so those detections are "
            "left out.",
            stacklevel=4,
        )
    if results.format == "dota":
        _check_class_files(results, labels, dataset, placed.split)
    return labels


def _check_class_files(results: Results, labels: Labels, dataset: Dataset, split: str) -> None:
    """Report the labelled classes that DOTA's results lack, as they do when only one file is given."""
    labelled = dataset.labels[split_mask(dataset, split)[dataset.box_images]]
    if absent := [dataset.class_names[label] for label in np.setdiff1d(labelled, labels)]:
        warnings.warn(
            f"{results.source}: has no detection of {listed(absent)}, so mAP includes an AP of 0 for each. "
            "Give a folder with a file for each class.",
            stacklevel=5,
        )


def _by_name(names: Sequence[str], dataset: Dataset) -> Labels:
    """Match names, which may repeat. Roboflow's parent category often has the name of a real class."""
    distinct = list(dict.fromkeys(names))
    first = int(_has_empty_parent(dataset) and dataset.class_names[0] in dataset.class_names[1:])
    labels = same_classes(distinct, dataset.class_names[first:])
    table = dict(zip(distinct, np.where(labels >= 0, labels + first, -1), strict=True))
    return np.array([table[name] for name in names], np.int64)


def _by_number(results: Results, placed: PlacedResults, dataset: Dataset) -> Labels:
    """Take the ids as the format defines them, unless the boxes clearly support another numbering."""

    def agreeing(labels: Labels) -> int:
        return int((labels[placed.probe_categories] == placed.probe_labels).sum())

    numberings = _numberings(results, dataset)
    stated = numberings.pop(_FROM_ZERO if results.classes_by_index else _OWN_IDS)
    is_doubtful = (stated < 0).any() or (_has_empty_parent(dataset) and (stated == 0).any())

    complete = [numbering for numbering, labels in numberings.items() if (labels >= 0).all()]
    if complete:
        best = max(complete, key=lambda numbering: agreeing(numberings[numbering]))
        support, usual_support = agreeing(numberings[best]), agreeing(stated)
        if is_doubtful:
            has_no_choice = len(stated) == 1 and len(np.unique(dataset.labels)) == 1 and not usual_support
            is_better = support > 2 * usual_support or (
                has_no_choice and numberings[best][0] in dataset.labels
            )
        else:
            is_better = support >= 2 * usual_support + 2 * ENOUGH_EVIDENCE
        if is_better:
            _refuse_another_order(results, placed, dataset, numberings[best])
            warnings.warn(
                f"{results.source}: its class numbers {best}, and the labels' ids are {_ids(dataset)}. The "
                "boxes confirm this, so it is read that way.",
                stacklevel=5,
            )
            return numberings[best]
    _refuse_another_order(results, placed, dataset, stated)
    _check_numbers(results, dataset, stated, agreeing(stated), len(placed.probe_labels))
    return stated


def _numberings(results: Results, dataset: Dataset) -> dict[str, Labels]:
    """Return the labels under each way that writers number classes, keyed by a description of it."""
    count = len(dataset.class_names)
    numbers: dict[str, Sequence[int | None]] = {_OWN_IDS: dataset.category_ids}
    if _has_empty_parent(dataset):
        numbers[_FROM_ZERO + _AFTER_PARENT] = [None, *range(count - 1)]
    numbers[_FROM_ZERO] = range(count)
    numbers["count the classes from 1"] = range(1, count + 1)
    if count == len(_COCO_IDS):
        numbers["are COCO's, from 1 to 90"] = _COCO_IDS

    numberings = {}
    for numbering, class_numbers in numbers.items():
        labels = {str(number): label for label, number in enumerate(class_numbers) if number is not None}
        numberings[numbering] = np.array([labels.get(own, -1) for own in results.category_ids], np.int64)
    numberings["are the classes' names"] = _by_name(results.category_ids, dataset)
    return numberings


def _refuse_another_order(results: Results, placed: PlacedResults, dataset: Dataset, labels: Labels) -> None:
    """Raise an error if the boxes show that the numbers follow another list of classes than the labels'.

    A weak model also takes one class for another, but it still finds that other class under its own number.
    """
    recognised = {
        labels[category]
        for category, beneath in placed.beneath.items()
        if beneath[labels[category]] > (1 - _NEARLY_ALL) * beneath.total()
    }
    moved = {}
    for category, beneath in placed.beneath.items():
        [(label, count)] = beneath.most_common(1)
        if count >= max(ENOUGH_EVIDENCE, _NEARLY_ALL * beneath.total()) and label not in recognised:
            moved[label] = f"its {results.category_ids[category]} finds {dataset.class_names[label]!r}"
    if len(moved) > 1 and (labels >= 0).any():
        first, second, *_ = sorted(moved.values())
        raise AnchorkitError(
            f"{results.source}: its class numbers follow another order than the labels' classes "
            f"({listed(dataset.class_names)}): {first}, and {second}. Give labels in the model's own order, "
            "such as the data.yaml that it was trained on, or name each detection's class."
        )


def _check_numbers(results: Results, dataset: Dataset, labels: Labels, agreeing: int, probes: int) -> None:
    """Report ids that the labels lack, and classes that mostly disagree with the boxes beneath them."""
    unknown = [own for own, label in zip(results.category_ids, labels, strict=True) if label < 0]
    mostly_wrong = 4 * agreeing < probes
    if unknown and (mostly_wrong or len(unknown) == len(labels)):
        raise AnchorkitError(
            f"{results.source}: has the category_id {listed(unknown)}, but the labels' ids are "
            f"{_ids(dataset)} and their names {listed(dataset.class_names)}. Write those ids or names."
        )
    if unknown:
        warnings.warn(
            f"{results.source}: the labels have no category_id {listed(unknown)}, so those detections are "
            "left out.",
            stacklevel=6,
        )
    elif mostly_wrong and probes >= 2 * ENOUGH_EVIDENCE:
        warnings.warn(
            f"{results.source}: most detections that lie on a box have another class. Check that its class "
            "numbers follow the labels' order of classes.",
            stacklevel=6,
        )


def _has_empty_parent(dataset: Dataset) -> bool:
    """Tell whether the first class may be the one that Roboflow adds to a COCO export: id 0, with no box."""
    return len(dataset.class_names) > 1 and dataset.category_ids[0] == 0 and not (dataset.labels == 0).any()


def _ids(dataset: Dataset) -> str:
    return listed([str(category_id) for category_id in dataset.category_ids])
