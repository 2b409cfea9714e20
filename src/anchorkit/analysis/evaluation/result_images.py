"""Which of a dataset's images, and which split, a results file refers to.

Splits often share ids and even file names, so a wrong guess would score results against other images' labels.
Names outrank ids. Where both leave a choice, the boxes decide it, or else the user is asked.
"""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.pairs import MATCHING_IOU, NEARBY_IOU, BoxIndex, strongest
from anchorkit.data import Dataset
from anchorkit.data.class_names import listed
from anchorkit.data.layout import canonical_split
from anchorkit.data.results import Results
from anchorkit.data.splits import evaluation_splits, select_split, split_mask
from anchorkit.detections import Detections
from anchorkit.errors import AnchorkitError
from anchorkit.text import counted, option

Indices = NDArray[np.int64]
Boxes = NDArray[np.float64]

ENOUGH_EVIDENCE = 5  # detections
_PROBES_PER_IMAGE, _MOST_PROBES = 3, 2000
_UNKNOWN_SHARE = 0.1  # With more unknown images than this, the results are refused.
_SIMILAR_COVERAGE = 0.9
_STANDARD_ERRORS = 2
_SPLIT_FOLDERS = 2  # A path's split is named this close to the file, as in val/images/1.jpg.


class PlacedResults(NamedTuple):
    """A results file's detections in one split.

    Attributes:
        detections: their images are the split's, and their labels index the results' `category_ids`.
        probe_categories, probe_labels: for some confident detections that lie on a labelled box, the index of
            their category and the label of that box. They show how the file numbers its classes.
    """

    split: str
    detections: Detections
    probe_categories: Indices
    probe_labels: Indices


class _Reading(NamedTuple):
    """One way to understand the results' image ids."""

    split: str
    images: Indices  # the dataset's index for each of the results' images, or -1
    coverage: float  # the matched images, as a share of those that are in the results or in the split
    overlaps: NDArray[np.float64]  # each probe's best IoU with a labelled box


class _Probes:
    """The most confident detections, as evidence: under the right reading they lie on labelled boxes."""

    def __init__(self, results: Results, dataset: Dataset) -> None:
        order = np.lexsort([-results.scores, results.images])
        ranks = np.arange(len(order)) - np.searchsorted(results.images[order], results.images[order])
        leading = order[ranks < _PROBES_PER_IMAGE]
        self.rows = leading[np.argsort(-results.scores[leading], kind="stable")[:_MOST_PROBES]]
        self.images = results.images[self.rows]
        self._results = results
        self._dataset = dataset
        self._truth = BoxIndex(dataset)

    def against(self, images: Indices, xywh: Boxes, least: float) -> tuple[Indices, NDArray[np.float64]]:
        """Return the row and the IoU of each probe's best box, if the probes are these (n, 4) boxes."""
        own = images[self.images]
        corners = _corners(xywh, self._dataset.image_sizes[own], self._results.normalised)
        pairs = self._truth.overlapping(Detections(own, corners, self._results.scores[self.rows], own), least)
        ious, rows = strongest(pairs.detections, pairs.ious, pairs.boxes, len(own))
        return rows, ious

    def best_layout(self, images: Indices) -> tuple[Boxes, NDArray[np.float64]]:
        """Return the reading of the results' boxes that fits the labels best, and the probes' IoUs."""
        layouts = [self._results.boxes, *self._results.alternative_boxes]
        scored = [(boxes, self.against(images, boxes[self.rows], NEARBY_IOU)[1]) for boxes in layouts]
        return max(scored, key=lambda pair: pair[1].sum())

    def hits(self, images: Indices, xywh: Boxes) -> int:
        """Count the probes that lie on a labelled box."""
        return int((self.against(images, xywh, MATCHING_IOU)[0] >= 0).sum())


def place_results(results: Results, dataset: Dataset, split: str | None) -> PlacedResults:
    """Match the results' images with those of `split`, or by default of the first split that they fit."""
    probes = _Probes(results, dataset)
    candidates = _candidate_images(results, dataset)
    reading = _choose(results, dataset, list(_readings(dataset, candidates, probes, split)), probes, split)
    boxes, _ = probes.best_layout(reading.images)
    _refuse_common_mistakes(results, dataset, reading, probes, boxes[probes.rows])

    in_split = split_mask(dataset, reading.split)
    images = reading.images[results.images]
    corners = _corners(boxes, dataset.image_sizes[images], results.normalised)
    detections = Detections(results.images, corners, results.scores, results.categories)
    indices_in_split = np.append(np.cumsum(in_split) - 1, -1)[reading.images]

    rows, _ = probes.against(reading.images, boxes[probes.rows], MATCHING_IOU)
    _check_leftovers(results, dataset, reading, candidates)
    if len(rows) and (rows >= 0).mean() < 0.01:
        warnings.warn(
            f"{results.source}: almost none of its best detections lies on a labelled box. Either the model "
            "is untrained, the boxes are not in the original images' pixels, or the ids are of other images.",
            stacklevel=4,
        )
    categories = results.categories[probes.rows[rows >= 0]]
    placed = detections.renumbered(images=indices_in_split)
    return PlacedResults(reading.split, placed, categories, dataset.labels[rows[rows >= 0]])


def _candidate_images(results: Results, dataset: Dataset) -> list[list[list[int]]]:
    """Return, for each way to read the ids, the dataset's images that each of the results' may be."""
    names = _NameIndex(dataset)
    ids = defaultdict(list)
    for image, image_id in enumerate(dataset.image_ids):
        if image_id is not None:
            ids[str(image_id)].append(image)

    by_id, by_name = [], []
    for image_id, file_name in zip(results.image_ids, results.file_names, strict=True):
        with_id = [] if results.images_by_name else ids.get(image_id, [])
        with_name = names.find(file_name or image_id)
        if file_name:  # The id only chooses among images of that name.
            with_id = with_name = [image for image in with_name if image in with_id] or with_name
        by_id.append(with_id)
        by_name.append(with_name)
    return [by_name] if results.images_by_name or by_id == by_name else [by_id, by_name]


class _NameIndex:
    """Finds a dataset's images by a path, a file name or a stem."""

    def __init__(self, dataset: Dataset) -> None:
        self._listings = dataset.image_listings
        self._paths = [_parts(name) for name in dataset.image_names]
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        self._by_loose_stem: dict[str, list[int]] = defaultdict(list)
        for image, (*_, name) in enumerate(self._paths):
            self._by_name[name].append(image)
            self._by_stem[_stem(name)].append(image)
            self._by_loose_stem[_loose(_stem(name))].append(image)

    def find(self, path: str) -> list[int]:
        """Return the images that fit `path` best. Its folders choose among images of one name."""
        *folders, name = _parts(path)
        images = (
            self._by_name.get(name)
            or self._by_stem.get(name)
            or self._by_stem.get(_stem(name))
            or self._by_loose_stem.get(_loose(name))
            or self._by_loose_stem.get(_loose(_stem(name)), [])
        )
        if len(images) < 2 or not folders:
            return images
        splits = {canonical_split(folder) for folder in folders[-_SPLIT_FOLDERS:]}
        fits = [
            (not splits.isdisjoint(self._listings[image]), _shared_ending(folders, self._paths[image][:-1]))
            for image in images
        ]
        best = max(fits)
        return [image for image, fit in zip(images, fits, strict=True) if fit == best]


def _readings(
    dataset: Dataset, candidates: list[list[list[int]]], probes: _Probes, requested: str | None
) -> Iterator[_Reading]:
    """Yield the readings that match at least half of the results' images or of a split's, preferred first."""
    splits = [requested] if requested else []
    for split in dict.fromkeys([*splits, *evaluation_splits(dataset)]):
        in_split = split_mask(dataset, split)
        for choices in candidates:
            within = ([image for image in images if in_split[image]] for images in choices)
            images = np.array([found[0] if len(found) == 1 else -1 for found in within], np.int64)
            matched = int((images >= 0).sum())
            if 2 * matched >= min(len(images), in_split.sum()):
                coverage = matched / max(len(images) + in_split.sum() - matched, 1)
                yield _Reading(split, images, coverage, probes.best_layout(images)[1])


def _choose(
    results: Results, dataset: Dataset, readings: list[_Reading], probes: _Probes, requested: str | None
) -> _Reading:
    """Return the first reading that no other beats. Refuse to guess between two splits."""

    def rivals(reading: _Reading, others: list[_Reading]) -> list[_Reading]:
        return [other for other in others if _disputed(reading, other).any()]

    def is_refuted(reading: _Reading) -> bool:
        return any(_fits_better(other, reading, probes) for other in rivals(reading, readings))

    eligible = [reading for reading in readings if requested in (None, reading.split)]
    if not eligible:
        split = requested or evaluation_splits(dataset)[0]
        raise _unknown_images(results, range(len(results.image_ids)), dataset, split)
    credible = [reading for reading in eligible if not is_refuted(reading)]
    if not credible:
        better = max(readings, key=lambda reading: reading.overlaps.sum())
        if better.split != eligible[0].split:
            raise AnchorkitError(
                f"{results.source}: its detections fit the images of {_named(better.split)}, not those of "
                f"{_named(eligible[0].split)} that have the same ids. Give {option('split', better.split)}."
            )
        credible = [better]
    fullest = [
        reading
        for reading in credible
        if all(reading.coverage >= _SIMILAR_COVERAGE * other.coverage for other in rivals(reading, credible))
    ]
    in_first_split = [reading for reading in fullest if reading.split == fullest[0].split]
    chosen = max(in_first_split, key=lambda reading: reading.coverage)
    for other in rivals(chosen, fullest):
        if other.split not in (chosen.split, "all"):
            raise AnchorkitError(
                f"{results.source}: its images fit both {_named(chosen.split)} and {_named(other.split)}, "
                f"and its boxes do not tell them apart. Say which it is with {option('split')}."
            )
    return chosen


def _disputed(reading: _Reading, other: _Reading) -> NDArray[np.bool_]:
    """Return which of the results' images the two readings take for different images."""
    return np.asarray((reading.images != other.images) & (reading.images >= 0) & (other.images >= 0))


def _fits_better(reading: _Reading, other: _Reading, probes: _Probes) -> bool:
    """Tell whether the disputed probes overlap the labels clearly more under `reading` than under `other`."""
    disputed = _disputed(reading, other)[probes.images]
    own, theirs = reading.overlaps[disputed], other.overlaps[disputed]
    gains = own - theirs
    is_significant = gains.sum() > _STANDARD_ERRORS * np.sqrt(np.sum(gains**2))
    return bool(is_significant or own.sum() > 2 * theirs.sum() + MATCHING_IOU)


def _refuse_common_mistakes(
    results: Results, dataset: Dataset, reading: _Reading, probes: _Probes, xywh: Boxes
) -> None:
    """Raise an error if another box layout, or ids that are off by one, would fit the labels far better."""
    hits = probes.hits(reading.images, xywh)
    for mistake, images, boxes in _common_mistakes(results, dataset, reading, probes, xywh):
        other_hits = probes.hits(images, boxes)
        if other_hits > 2 * hits and other_hits >= min(ENOUGH_EVIDENCE, len(boxes)):
            raise AnchorkitError(f"{results.source}: {mistake}")


def _common_mistakes(
    results: Results, dataset: Dataset, reading: _Reading, probes: _Probes, xywh: Boxes
) -> Iterator[tuple[str, Indices, Boxes]]:
    """Yield each mistake that writers of COCO results make, with the images and boxes that were meant."""
    if results.format != "coco":
        return
    first, second = xywh[:, :2], xywh[:, 2:]
    layouts = {
        "[x, y, width, height]": xywh,
        "[x1, y1, x2, y2]": np.hstack([first, second - first]),
        "[centre x, centre y, width, height]": np.hstack([first - second / 2, second]),
    }
    sides = np.tile(dataset.image_sizes[reading.images[probes.images], ::-1], 2)
    advice = "Write bbox as [x, y, width, height] in the original image's pixels."
    for layout, boxes in layouts.items():
        yield f"its boxes are {layout}. {advice}", reading.images, boxes
        yield f"its boxes are {layout}, as fractions of the image. {advice}", reading.images, boxes * sides

    in_split = np.flatnonzero(split_mask(dataset, reading.split)).tolist()
    for shift, word in ((1, "lower"), (-1, "higher")):
        ids = ((dataset.image_ids[image], image) for image in in_split)
        shifted = {str(image_id - shift): image for image_id, image in ids if isinstance(image_id, int)}
        images = np.array([shifted.get(image_id, -1) for image_id in results.image_ids], np.int64)
        yield f"each image_id is one {word} than in the labels. Write the labels' own ids.", images, xywh


def _check_leftovers(
    results: Results, dataset: Dataset, reading: _Reading, candidates: list[list[list[int]]]
) -> None:
    """Report the images that only the results have, and the labelled images that they lack."""
    unplaced = np.flatnonzero(reading.images < 0).tolist()
    unknown = [image for image in unplaced if not any(choices[image] for choices in candidates)]
    if len(unknown) > _UNKNOWN_SHARE * len(reading.images):
        raise _unknown_images(results, unknown, dataset, reading.split)
    if unplaced:
        warnings.warn(
            f"{results.source}: the detections in {counted(len(unplaced), 'image')} are left out, because no "
            f"single image of {_named(reading.split)} matches {listed(_written(results, unplaced))}.",
            stacklevel=5,
        )
    labelled = np.flatnonzero(split_mask(dataset, reading.split) & (np.diff(dataset.offsets) > 0))
    silent = len(np.setdiff1d(labelled, reading.images[results.images]))
    if silent > len(labelled) / 2:
        warnings.warn(
            f"{results.source}: has no detection in {silent:,} of the "
            f"{counted(len(labelled), 'labelled image')}, so all their boxes count as undetected. Check that "
            "it covers these images.",
            stacklevel=5,
        )


def _unknown_images(results: Results, images: Sequence[int], dataset: Dataset, split: str) -> AnchorkitError:
    part = select_split(dataset, split)
    if results.images_by_name or any(results.file_names):
        key = "file name"
        own = list(part.image_names)
    else:
        pairs = zip(part.image_ids, part.image_names, strict=True)
        key = "image_id"
        own = [name if image_id is None else str(image_id) for image_id, name in pairs]
    return AnchorkitError(
        f"{results.source}: has the {key} {listed(_written(results, images))}, which match no image's id or "
        f"file name in {_named(split)}: {listed(own)}. Give the labels, or the {option('split')}, that the "
        "results were made on."
    )


def _written(results: Results, images: Sequence[int]) -> list[str]:
    return [results.file_names[image] or results.image_ids[image] for image in images]


def _named(split: str) -> str:
    return "the dataset" if split == "all" else f"the {split} split"


def _parts(path: str) -> list[str]:
    return path.replace("\\", "/").split("/")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def _loose(stem: str) -> str:
    """Ignore letter case and leading zeros. Ultralytics writes a numeric stem as a number."""
    return stem.lstrip("0") if stem.isdecimal() else stem.casefold()


def _shared_ending(folders: list[str], others: list[str]) -> int:
    """Count the last folders that two paths have in common."""
    count = 0
    while count < min(len(folders), len(others)) and folders[-1 - count] == others[-1 - count]:
        count += 1
    return count


def _corners(xywh: Boxes, image_sizes: NDArray[np.int64], normalised: bool) -> Boxes:
    """Return (n, 4) xyxy pixels, given each box's image's (n, 2) height and width."""
    corners = np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])
    return corners * np.tile(image_sizes[:, ::-1], 2) if normalised else corners
