"""Which of a dataset's images, and which split, a results file refers to.

Splits often share ids and even file names, so a wrong guess would score results against other images' labels.
Names outrank ids. Where both leave a choice, the boxes decide it, or else the user is asked.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.pairs import MATCHING_IOU, Indices
from anchorkit.analysis.evaluation.results.mistakes import refuse_common_mistakes
from anchorkit.analysis.evaluation.results.names import candidate_images
from anchorkit.analysis.evaluation.results.probes import Boxes, Probes, pixel_corners
from anchorkit.data import Dataset
from anchorkit.data.class_names import listed
from anchorkit.data.results import Results
from anchorkit.data.splits import evaluation_splits, select_split, split_mask
from anchorkit.detections import Detections
from anchorkit.errors import AnchorkitError
from anchorkit.geometry import oriented
from anchorkit.text import counted, option

_UNKNOWN_SHARE = 0.1  # With more unknown images than this, the results are refused.
_SIMILAR_COVERAGE = 0.9
_STANDARD_ERRORS = 2


class PlacedResults(NamedTuple):
    """A results file's detections in one split.

    Attributes:
        detections: their images are the split's, and their labels index the results' `category_ids`.
        probe_categories, probe_labels: for some confident detections that lie on a labelled box, the index of
            their category and the label of that box. They show how the file numbers its classes.
        beneath: for each category's index, the labels of the boxes that its best detections lie on.
    """

    split: str
    detections: Detections
    probe_categories: Indices
    probe_labels: Indices
    beneath: dict[int, Counter[int]]


class _Reading(NamedTuple):
    """One way to understand the results' image ids."""

    split: str
    images: Indices  # the dataset's index for each of the results' images, or -1
    coverage: float  # the matched images, as a share of those that are in the results or in the split
    overlaps: NDArray[np.float64]  # each probe's best IoU with a labelled box


def place_results(results: Results, dataset: Dataset, split: str | None) -> PlacedResults:
    """Match the results' images with those of `split`, or by default of the first split that they fit."""
    probes = Probes(results, dataset)
    candidates = candidate_images(results, dataset)
    reading = _choose(results, dataset, list(_readings(dataset, candidates, probes, split)), probes, split)
    boxes, _ = probes.best_layout(reading.images)
    refuse_common_mistakes(results, dataset, reading.split, reading.images, probes, boxes[probes.rows])

    in_split = split_mask(dataset, reading.split)
    sizes = dataset.image_sizes[reading.images].take(results.images, axis=0)
    corners = pixel_corners(boxes, sizes, results.normalised)
    # If another layout fits better, the values were keypoints and not corners.
    turned = results.oriented_boxes(sizes) if boxes is results.boxes else None
    if turned is not None and dataset.oriented_boxes is not None:
        corners = oriented.enclosing(turned)
    detections = Detections(results.images, corners, results.scores, results.categories, turned)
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
    beneath = _classes_beneath(results, dataset, probes.of_each_category(), reading.images, boxes)
    return PlacedResults(reading.split, placed, categories, dataset.labels[rows[rows >= 0]], beneath)


def _classes_beneath(
    results: Results, dataset: Dataset, probes: Probes, images: Indices, xywh: Boxes
) -> dict[int, Counter[int]]:
    rows, _ = probes.against(images, xywh[probes.rows], MATCHING_IOU)
    categories = results.categories[probes.rows[rows >= 0]].tolist()
    counts: dict[int, Counter[int]] = defaultdict(Counter)
    for category, label in zip(categories, dataset.labels[rows[rows >= 0]].tolist(), strict=True):
        counts[category][label] += 1
    return dict(counts)


def _readings(
    dataset: Dataset, candidates: list[list[list[int]]], probes: Probes, requested: str | None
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
    results: Results, dataset: Dataset, readings: list[_Reading], probes: Probes, requested: str | None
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


def _fits_better(reading: _Reading, other: _Reading, probes: Probes) -> bool:
    """Tell whether the disputed probes overlap the labels clearly more under `reading` than under `other`."""
    disputed = _disputed(reading, other)[probes.images]
    own, theirs = reading.overlaps[disputed], other.overlaps[disputed]
    gains = own - theirs
    is_significant = gains.sum() > _STANDARD_ERRORS * np.sqrt(np.sum(gains**2))
    return bool(is_significant or own.sum() > 2 * theirs.sum() + MATCHING_IOU)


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
    has_detections = np.bincount(results.images, minlength=len(reading.images)) > 0
    silent = np.count_nonzero(~np.isin(labelled, reading.images[has_detections]))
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
