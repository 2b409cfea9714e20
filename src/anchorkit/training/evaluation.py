"""COCO's average precision, in the pixels of the original images."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from anchorkit.analysis.outcomes import Progress
from anchorkit.analysis.pixels import open_dataset_image
from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.recipes.recipe import Recipe
from anchorkit.training.class_names import listed, same_classes
from anchorkit.training.detector import Detector
from anchorkit.training.inference import detect_in_images, with_limits

_IOU_50, _IOU_75 = 0, 5
_SIZES = {"AP_small": 1, "AP_medium": 2, "AP_large": 3}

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
    recipe: Recipe,
    dataset: Dataset,
    indices: Sequence[int],
    labels: NDArray[np.int64],
    dtype: torch.dtype = torch.float32,
    progress: Progress | None = None,
) -> tuple[Rows, dict[int, str]]:
    """Return the detections in these images, and what is wrong with each image that could not be read."""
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

    rows = [np.zeros((0, 7))]
    for number, found in enumerate(detect_in_images(detector, recipe, images(), dtype)):
        index, file_size = opened[number]
        rows.append(_as_rows(found, index, dataset.image_sizes[index, ::-1] / file_size, labels))
    return np.concatenate(rows), problems


def average_precision(
    dataset: Dataset,
    detections: Rows,
    labels: NDArray[np.int64],
    problems: Mapping[int, str],
    max_detections: int,
) -> dict[str, Any]:
    """Return "AP", "AP50", "AP75", AP by size, "AR" and "per_class", from 0 to 1; None where there is no box.

    The images in `problems`, and the classes not among `labels`, are left out.
    """
    from hotcoco import COCO, COCOeval

    if len(problems) == len(dataset):
        raise AnchorkitError(f"No image to evaluate on can be read. {next(iter(problems.values()), '')}")
    images = [index for index in range(len(dataset)) if index not in problems]
    classes = np.unique(labels[labels >= 0]).tolist()
    truth = COCO(_as_coco(dataset, images, classes))
    evaluation = COCOeval(truth, truth.load_res(detections if len(detections) else []), "bbox")
    evaluation.params.max_dets = [max_detections]
    evaluation.evaluate()
    evaluation.accumulate()
    curves = evaluation.eval
    assert curves is not None
    precision = np.asarray(curves["precision"])[..., 0]  # IoU, recall, class, size

    def summary(table: NDArray[np.float64]) -> dict[str, float | None]:
        return {"AP": _mean(table), "AP50": _mean(table[_IOU_50]), "AP75": _mean(table[_IOU_75])}

    return {
        **summary(precision[..., 0]),
        **{name: _mean(precision[..., size]) for name, size in _SIZES.items()},
        "AR": _mean(np.asarray(curves["recall"])[:, :, 0, 0]),
        "per_class": {
            dataset.class_names[label]: summary(precision[:, :, column, 0])
            for column, label in enumerate(classes)
        },
        "images": len(images),
        "max_detections": max_detections,
    }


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


def _as_coco(dataset: Dataset, images: list[int], classes: list[int]) -> dict[str, Any]:
    crowd_images = np.repeat(np.arange(len(dataset)), np.diff(dataset.crowd_offsets))
    annotations: list[dict[str, Any]] = []
    for iscrowd, (boxes, labels, owners) in enumerate(
        [
            (dataset.boxes, dataset.labels, dataset.box_images),
            (dataset.crowd_boxes, dataset.crowd_labels, crowd_images),
        ]
    ):
        kept = np.isin(owners, images) & np.isin(labels, classes)
        for (x1, y1, x2, y2), label, image in zip(
            *(c[kept].tolist() for c in (boxes, labels, owners)), strict=True
        ):
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": iscrowd}
            annotations.append({"id": len(annotations) + 1, "image_id": image, "category_id": label, **box})
    sizes = dataset.image_sizes.tolist()
    return {
        "images": [{"id": index, "height": sizes[index][0], "width": sizes[index][1]} for index in images],
        "categories": [{"id": label, "name": str(label)} for label in classes],
        "annotations": annotations,
    }


def _mean(values: NDArray[np.float64]) -> float | None:
    measured = values[values >= 0]  # COCO writes -1 where there is no box.
    return float(measured.mean()) if measured.size else None
