"""Running a model over a dataset's images, and the AP that training reports after each epoch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from anchorkit.analysis.evaluation.ground_truth import GroundTruth
from anchorkit.analysis.evaluation.matching import match
from anchorkit.analysis.evaluation.precision import coco_metrics
from anchorkit.analysis.evaluation.probiou import probiou_metrics
from anchorkit.analysis.evaluation.split_detections import indices_within
from anchorkit.data import Dataset
from anchorkit.detections import Detections
from anchorkit.errors import AnchorkitError
from anchorkit.inference.detect import DetectOptions, detect_in_images
from anchorkit.inference.tiles import detect_in_tiles
from anchorkit.models.detector import Detector
from anchorkit.preprocess import SourceImage, dataset_image

Detect = Callable[[Iterable[SourceImage]], Iterator[list[dict[str, Tensor]]]]
"""Yields each image's detections under each of several variants, as `Model.detect` does."""

Read = Callable[[Sequence[int]], Iterator[SourceImage | str]]
"""Yields each of these images of a dataset, or why it cannot be read."""


def detect_in_dataset(
    detect: Detect,
    variants: int,
    dataset: Dataset,
    indices: Iterable[int],
    on_image: Callable[[], None] | None = None,
    read: Read | None = None,
) -> tuple[list[Detections], dict[int, str]]:
    """Return the detections in these images under each variant, and why any image could not be read."""
    opened: list[int] = []
    unreadable = {}

    def images() -> Iterator[SourceImage]:
        # Images of one size go together, so that they fill batches.
        order = sorted(indices, key=lambda index: dataset.image_sizes[index].tolist())
        in_order = read(order) if read else _read_here(dataset, order)
        for index in order:
            if on_image:
                on_image()
            image = next(in_order)
            if isinstance(image, str):
                unreadable[index] = image
            else:
                opened.append(index)
                yield image
            del image  # Otherwise it would stay in memory while the next one is decoded.

    parts: list[list[Detections]] = [[] for _ in range(variants)]
    for position, by_variant in enumerate(detect(images())):
        for part, columns in zip(parts, by_variant, strict=True):
            part.append(Detections.from_image(opened[position], columns))
    return [Detections.concatenate(part) for part in parts], unreadable


def _read_here(dataset: Dataset, indices: Sequence[int]) -> Iterator[SourceImage | str]:
    for index in indices:
        try:
            yield dataset_image(dataset, index)
        except AnchorkitError as error:
            yield str(error)


def readable_images(dataset: Dataset, unreadable: Mapping[int, str]) -> NDArray[np.bool_]:
    """Return the (N,) mask of the images that were read, or raise an error if there is none."""
    if len(unreadable) == len(dataset):
        reason = next(iter(unreadable.values()), "")
        raise AnchorkitError(f"None of the images to evaluate on can be read. {reason}")
    return ~np.isin(np.arange(len(dataset)), list(unreadable))


def detect_for_validation(
    detector: Detector,
    dataset: Dataset,
    indices: Sequence[int],
    options: DetectOptions,
    dtype: torch.dtype,
    read: Read | None = None,
) -> tuple[Detections, dict[int, str]]:
    """Return the detections in these images, and why any image could not be read."""

    def detect(
        views: Iterable[SourceImage], variants: Sequence[DetectOptions]
    ) -> Iterator[list[dict[str, Tensor]]]:
        return detect_in_images(detector, [one.applied_to(detector.recipe) for one in variants], views, dtype)

    variants = [options.with_threshold_of(detector.recipe)]
    [detections], unreadable = detect_in_dataset(
        lambda images: detect_in_tiles(detect, images, variants), 1, dataset, indices, read=read
    )
    return detections, unreadable


def validation_metrics(
    dataset: Dataset, detections: Detections, unreadable: Mapping[int, str], cap: int
) -> dict[str, Any]:
    """Return `coco_metrics` and `probiou_metrics` over the readable images. The labels are the dataset's."""
    readable = readable_images(dataset, unreadable)
    truth = GroundTruth.of(dataset.subset(readable))
    scored = detections.renumbered(images=indices_within(readable))
    metrics = coco_metrics(truth.dataset, match(truth, scored, cap), np.arange(len(dataset.class_names)))
    return metrics | probiou_metrics(truth.labelled, scored)
