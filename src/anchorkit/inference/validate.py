"""A detector's detections in a dataset, in the pixels of the original images, and their AP."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from anchorkit.analysis.audit.ceiling import roomy_cap
from anchorkit.analysis.evaluation.detected import Detected
from anchorkit.analysis.evaluation.matching import Detections, match
from anchorkit.analysis.evaluation.precision import coco_metrics
from anchorkit.data import Dataset
from anchorkit.data.class_names import listed, same_classes
from anchorkit.detections import Detections as Columns
from anchorkit.errors import AnchorkitError
from anchorkit.inference.detect import detect_in_images, with_limits
from anchorkit.models.detector import Detector
from anchorkit.preprocess import open_dataset_image
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe

Rows = NDArray[np.float64]
"""(n, 7) detections: the image's index, x, y, width, height, score, and the dataset's label."""


def scoring_recipe(recipe: Recipe, max_detections: int) -> Recipe:
    """Return the recipe under the threshold and the cap that AP is measured with."""
    if hasattr(recipe.selector, "for_evaluation"):
        recipe = recipe.replace(selector=recipe.selector.for_evaluation())
    return with_limits(recipe, None, max_detections)


def dataset_labels(
    class_names: Sequence[str], category_ids: Sequence[int], dataset: Dataset
) -> NDArray[np.int64]:
    """Return the dataset's label for each of a model's classes, or -1. They match by name.

    Classes known only by number go by the order, if the counts agree, and otherwise by the dataset's ids.
    """
    labels = same_classes(class_names, dataset.class_names)
    if (labels >= 0).any() or tuple(class_names) != tuple(map(str, category_ids)):
        return labels
    in_order = len(class_names) == len(dataset.class_names)
    warnings.warn(
        f"The model's classes have no names, so they are matched by {'order' if in_order else 'id'}.",
        stacklevel=4,
    )
    ids = {number: label for label, number in enumerate(dataset.category_ids)}
    return np.arange(len(class_names)) if in_order else np.array([ids.get(own, -1) for own in category_ids])


def match_classes(
    class_names: Sequence[str], category_ids: Sequence[int], dataset: Dataset
) -> NDArray[np.int64]:
    """Return `dataset_labels`, and say if boxes are left out."""
    labels = dataset_labels(class_names, category_ids, dataset)
    if (labels < 0).all():
        raise AnchorkitError(
            f"The run knows {listed(class_names)}, and the data has {listed(dataset.class_names)}. "
            "Classes are matched by name, so give data with the same names."
        )
    if unknown := [dataset.class_names[label] for label in np.setdiff1d(dataset.labels, labels)]:
        warnings.warn(f"The run does not know {listed(unknown)}. AP leaves those boxes out.", stacklevel=3)
    return labels


def detect_in_dataset(
    detector: Detector,
    recipes: Sequence[Recipe],
    dataset: Dataset,
    indices: Sequence[int],
    labels: NDArray[np.int64],
    dtype: torch.dtype = torch.float32,
    progress: Progress | None = None,
) -> tuple[list[Rows], dict[int, str]]:
    """Return the detections in these images under each recipe, and why any image is unreadable."""
    opened: list[tuple[int, tuple[int, int]]] = []
    problems = {}

    def images() -> Iterator[Image.Image]:
        # Those of one size go together, to fill batches.
        for done, index in enumerate(sorted(indices, key=lambda index: dataset.image_sizes[index].tolist())):
            if progress:
                progress("Evaluating", done, len(indices))
            try:
                image = open_dataset_image(dataset, index)
            except AnchorkitError as error:
                problems[index] = str(error)
            else:
                opened.append((index, image.size))
                yield image

    rows = [[np.zeros((0, 7))] for _ in recipes]
    for number, found in enumerate(detect_in_images(detector, recipes, images(), dtype)):
        index, file_size = opened[number]
        for own, under_one in zip(rows, found, strict=True):
            own.append(_as_rows(under_one, index, dataset.image_sizes[index, ::-1] / file_size, labels))
    return list(map(np.concatenate, rows)), problems


def average_precision(
    dataset: Dataset,
    detections: Rows,
    labels: NDArray[np.int64],
    problems: Mapping[int, str],
    max_detections: int,
) -> dict[str, Any]:
    """Return `coco_metrics`, without the images in `problems` and the classes that are not among `labels`."""
    found = as_detected(dataset, detections, labels, max_detections).within(readable(dataset, problems))
    return coco_metrics(found.dataset, match(found.dataset, found.detections, found.cap), found.classes)


def readable(dataset: Dataset, problems: Mapping[int, str]) -> NDArray[np.bool_]:
    if len(problems) == len(dataset):
        raise AnchorkitError(f"No image to evaluate on can be read. {next(iter(problems.values()), '')}")
    return ~np.isin(np.arange(len(dataset)), list(problems))


def as_detected(dataset: Dataset, rows: Rows, labels: NDArray[np.int64], cap: int) -> Detected:
    boxes = np.hstack([rows[:, 1:3], rows[:, 1:3] + rows[:, 3:5]])
    found = Detections(rows[:, 0].astype(np.int64), boxes, rows[:, 5].copy(), rows[:, 6].astype(np.int64))
    full = np.bincount(found.images, minlength=len(dataset)) >= cap
    return Detected(dataset, "", found, np.unique(labels[labels >= 0]), cap, full)


def _as_rows(
    found: dict[str, Tensor], image: int, scale: NDArray[np.float64], labels: NDArray[np.int64]
) -> Rows:
    boxes = found["boxes"].double().numpy() * np.tile(scale, 2)
    own = labels[found["labels"].numpy()]
    columns = (
        np.full(len(own), image),
        boxes[:, :2],
        boxes[:, 2:] - boxes[:, :2],
        found["scores"].numpy(),
        own,
    )
    return np.column_stack(columns)[own >= 0]


def detection_cap(dataset: Dataset, at_least: int | None = None) -> int:
    """Return the default limit on detections per image: one that holds the dataset's most crowded image."""
    usual = at_least or 100
    most = int(np.diff(dataset.offsets).max(initial=0))
    return usual if most <= usual else roomy_cap(most)


def detect_for_validation(
    detector: Detector, dataset: Dataset, indices: Sequence[int], cap: int, dtype: torch.dtype
) -> tuple[Columns, dict[int, str]]:
    """Return the detections in these images as AP is measured, and why any image is unreadable."""
    labels = np.arange(detector.recipe.num_classes)
    recipe = scoring_recipe(detector.recipe, cap)
    [rows], unreadable = detect_in_dataset(detector, [recipe], dataset, indices, labels, dtype)
    return Columns(*as_detected(dataset, rows, labels, cap).detections), unreadable


def validation_metrics(
    dataset: Dataset, detections: Columns, unreadable: Mapping[int, str], cap: int
) -> dict[str, Any]:
    """Return COCO's metrics over the readable images."""
    corners = detections.boxes
    rows = np.column_stack(
        [
            detections.images,
            corners[:, :2],
            corners[:, 2:] - corners[:, :2],
            detections.scores,
            detections.labels,
        ]
    )
    return average_precision(dataset, rows, np.arange(len(dataset.class_names)), unreadable, cap)
