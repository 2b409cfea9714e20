"""Which images and classes a results file means. Writers disagree on ids, so the boxes serve as evidence."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.detected import Detected, part_of
from anchorkit.analysis.evaluation.matching import Detections, Sweep
from anchorkit.analysis.evaluation.reasons import boxes_under
from anchorkit.data import Dataset
from anchorkit.data.class_names import listed, same_classes
from anchorkit.data.results import Results
from anchorkit.errors import AnchorkitError
from anchorkit.text import counted

COCO_CAP = 100
_COCO_IDS = [n for n in range(1, 91) if n not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]
_WITNESSES, _ENOUGH = 2000, 5  # detections
_FEW_STRANGERS = 0.1  # of the results' images

Ints = NDArray[np.int64]


class _Reading(NamedTuple):
    """One way to take the image ids."""

    split: str
    dataset: Dataset
    images: Ints  # the dataset's image for each of the results', or -1
    under: Ints  # the labelled box that each witness is then in place on, or -1
    agreement: float


def identify(results: Results, dataset: Dataset, splits: Sequence[str], cap: int | None) -> Detected:
    """Place the results in the first of `splits` that they fit, or say why they fit none."""
    everything = Detections(results.images, results.boxes, results.scores, results.categories)
    leading = everything.best(3, of_each_class=False)
    witnesses = leading.take(np.argsort(-leading.scores, kind="stable")[:_WITNESSES])
    reading = _images(results, witnesses, dataset, splits)
    part, images = reading.dataset, reading.images[results.images]
    labels = _labels(results, witnesses, reading)[results.categories]
    detections = Detections(images, _corners(results.boxes), results.scores, labels)
    detections = detections.take((images >= 0) & (labels >= 0))

    counts = np.bincount(images[images >= 0], minlength=len(part))
    labelled = np.diff(part.offsets) > 0
    if (silent := int((counts[labelled] == 0).sum())) > labelled.sum() / 2:
        warnings.warn(
            f"{results.source}: has no detection in {silent:,} of the "
            f"{counted(int(labelled.sum()), 'labelled image')}, whose boxes all count as undetected. Check "
            "that it covers these images.",
            stacklevel=2,
        )
    # A round count that no image passes is the writer's own cap, such as Ultralytics' 300.
    most, limit = int(counts.max(initial=0)), cap or COCO_CAP
    full = counts >= (most if cap is None and most and most % COCO_CAP == 0 else limit)
    counting = detections.best(limit, of_each_class=True)
    full |= np.bincount(counting.images, minlength=len(part)) < np.bincount(
        detections.images, minlength=len(part)
    )
    return Detected(part, reading.split, detections, np.arange(len(part.class_names)), limit, full)


def _images(results: Results, witnesses: Detections, dataset: Dataset, splits: Sequence[str]) -> _Reading:
    def read(
        split: str, part: Dataset, images: Ints, boxes: NDArray[np.float64] = witnesses.boxes
    ) -> _Reading:
        own = images[witnesses.images]
        under = boxes_under(Sweep.of(part), own, _corners(boxes))
        return _Reading(split, part, images, under, (under >= 0).sum() / ((own >= 0).sum() + _ENOUGH))

    parts = {split: part_of(dataset, split) for split in splits}
    readings = [
        read(split, part, images)
        for split, part in parts.items()
        for images in _image_matches(results, part)
        if 2 * (images >= 0).sum() >= min(len(images), len(part))
    ]
    best = max((reading.agreement for reading in readings), default=0)
    fitting = [reading for reading in readings if reading.agreement >= best / 2]
    if not fitting:
        raise _strangers(results, results.image_ids, parts[splits[0]], splits[0])
    chosen = max(
        (one for one in fitting if one.split == fitting[0].split), key=lambda one: (one.images >= 0).sum()
    )

    for fault, images, boxes in _misreadings(results, witnesses, chosen):
        other = read(chosen.split, chosen.dataset, images, boxes)
        if other.agreement > 2 * chosen.agreement and (other.under >= 0).sum() >= min(_ENOUGH, len(boxes)):
            raise AnchorkitError(f"{results.source}: {fault}")
    unplaced = [own for own, image in zip(results.image_ids, chosen.images, strict=True) if image < 0]
    if unplaced:
        known = np.max([images >= 0 for images in _image_matches(results, dataset, unique=False)], axis=0)
        if (~known).mean() > _FEW_STRANGERS:
            unknown = [own for own, is_known in zip(results.image_ids, known, strict=True) if not is_known]
            raise _strangers(results, unknown, chosen.dataset, chosen.split)
        warnings.warn(
            f"{results.source}: the detections in {counted(len(unplaced), 'image')} are left out, since "
            f"{_named(chosen.split)} has no single image with such an image_id: {listed(unplaced)}.",
            stacklevel=3,
        )
    if len(witnesses.scores) and (chosen.under >= 0).mean() < 0.01:
        warnings.warn(
            f"{results.source}: next to none of its best detections lies on a labelled box. Unless the "
            "model is untrained, its boxes are not in the original images' pixels, or its ids are of other "
            "images.",
            stacklevel=3,
        )
    return chosen


def _image_matches(results: Results, dataset: Dataset, *, unique: bool = True) -> Iterator[Ints]:
    """Yield each result image's place in the dataset, or -1: by id, and by its name's ending or stem."""
    names = [PurePosixPath(name.replace("\\", "/")) for name in dataset.image_names]
    stated = [PurePosixPath(name.replace("\\", "/")) for name in results.file_names]
    as_paths = [PurePosixPath(own.replace("\\", "/")) for own in results.image_ids]
    tries = [
        (results.image_ids, [str(own) for own in dataset.image_ids]),
        (list(map(str, stated)), list(map(str, names))),
        ([name.name for name in stated], [name.name for name in names]),
        (list(map(str, as_paths)), list(map(str, names))),
        ([name.name for name in as_paths], [name.name for name in names]),
        # Ultralytics writes the stem, as a number if it is one.
        (list(map(_plain, results.image_ids)), [_plain(name.stem) for name in names]),
    ]
    for keys, own in tries:
        counts = Counter(own)
        places = {key: place for place, key in enumerate(own) if counts[key] == 1 or not unique}
        yield np.array([places.get(key, -1) for key in keys], np.int64)


def _misreadings(
    results: Results, witnesses: Detections, reading: _Reading
) -> Iterator[tuple[str, Ints, NDArray[np.float64]]]:
    """Yield the mistakes that writers make, each with the images and xywh boxes that were then meant."""
    part, stated = reading.dataset, witnesses.boxes
    first, second = stated[:, :2], stated[:, 2:]
    forms = {
        "[x, y, width, height]": stated,
        "[x1, y1, x2, y2]": np.hstack([first, second - first]),
        "[centre x, centre y, width, height]": np.hstack([first - second / 2, second]),
    }
    sides = np.tile(part.image_sizes[reading.images[witnesses.images], ::-1], 2)
    wanted = "Write bbox as [x, y, width, height] in the original image's pixels."
    for form, boxes in forms.items():
        yield f"its boxes are {form}. {wanted}", reading.images, boxes
        yield f"its boxes are {form}, as fractions of the image. {wanted}", reading.images, boxes * sides
    numbers = [int(own) if own.isdecimal() and len(own) < 19 else -9 for own in results.image_ids]
    places = {str(own): place for place, own in enumerate(part.image_ids)}
    for shift, word in ((1, "lower"), (-1, "higher")):
        images = np.array([places.get(str(number + shift), -1) for number in numbers], np.int64)
        yield f"each image_id is one {word} than in the labels. Write the labels' own ids.", images, stated


def _labels(results: Results, witnesses: Detections, reading: _Reading) -> Ints:
    """Return the dataset's label for each of the results' categories, or -1."""
    dataset, count, placed = reading.dataset, len(reading.dataset.class_names), reading.under >= 0
    numberings = {
        "": dataset.category_ids,
        "counts the classes from 0": range(count),
        "counts the classes from 1": range(1, count + 1),
    }
    if count == len(_COCO_IDS):
        numberings["is COCO's, from 1 to 90"] = _COCO_IDS
    options = {}
    for how, ids in numberings.items():
        places = {str(own): label for label, own in enumerate(ids)}
        options[how] = np.array([places.get(own, -1) for own in results.category_ids], np.int64)
    options["is the class's name"] = same_classes(results.category_ids, dataset.class_names)

    def agreeing(labels: Ints) -> int:
        return int((labels[witnesses.labels[placed]] == dataset.labels[reading.under[placed]]).sum())

    stated = options.pop("")
    unknown = [own for own, label in zip(results.category_ids, stated, strict=True) if label < 0]
    whole = [how for how, labels in options.items() if (labels >= 0).all()]
    own_ids = listed([str(own) for own in dataset.category_ids])
    if whole:
        how = max(whole, key=lambda how: agreeing(options[how]))
        lead = agreeing(options[how]) - 2 * agreeing(stated)
        if lead >= (1 if unknown else 2 * _ENOUGH) or (unknown and count == 1 and len(stated) == 1):
            warnings.warn(
                f"{results.source}: its category_id {how}, where the labels' ids are {own_ids}. The boxes "
                "bear that out, so it is read that way.",
                stacklevel=3,
            )
            return options[how]
    astray = 4 * agreeing(stated) < placed.sum()
    if unknown and (astray or len(unknown) == len(stated)):
        raise AnchorkitError(
            f"{results.source}: has the category_id {listed(unknown)}, but the labels' ids are {own_ids}. "
            "Write the labels' own ids, or the classes' names."
        )
    if unknown:
        warnings.warn(
            f"{results.source}: the labels have no category_id {listed(unknown)}, so those detections are "
            "left out.",
            stacklevel=3,
        )
    elif astray and placed.sum() >= 2 * _ENOUGH:
        warnings.warn(
            f"{results.source}: most detections that lie on a box have another class. Check that its "
            "category_id follows the labels' order of classes.",
            stacklevel=3,
        )
    return stated


def _strangers(results: Results, ids: list[str], dataset: Dataset, split: str) -> AnchorkitError:
    own = [
        name if own is None else str(own)
        for own, name in zip(dataset.image_ids, dataset.image_names, strict=True)
    ]
    return AnchorkitError(
        f"{results.source}: has the image_id {listed(ids)}, which match no image's id or file name in "
        f"{_named(split)}: {listed(own)}. Give the labels, or the --split, that the results were made on."
    )


def _named(split: str) -> str:
    return "the dataset" if split == "all" else f"the {split} split"


def _plain(stem: str) -> str:
    return stem.lstrip("0") if stem.isdecimal() else stem


def _corners(boxes: NDArray[np.float64]) -> NDArray[np.float64]:
    return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])
