"""Counts the boxes that even a perfect model cannot report, because of the detection limit and NMS."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from anchorkit.analysis.evaluation.matching import roomy_cap
from anchorkit.data import Dataset
from anchorkit.data.oriented import boxes_for
from anchorkit.detect.selectors import UNLIMITED
from anchorkit.recipes.recipe import Recipe
from anchorkit.tiling.plan import Tiling, expand
from anchorkit.tiling.views import Views

_THRESHOLDS = 0.5, 0.6, 0.7, 0.8, 0.9


class Ceiling(NamedTuple):
    """The boxes that inference would lose. The two counts are independent, so a box may be in both.

    Attributes:
        over_cap: the sum, over images, of the boxes beyond `cap`. On tiles, those beyond it in every tile.
        nms_merged: the boxes that NMS drops when it is given the labels themselves, in their order.
        freeing_cap: a round cap that holds every image's boxes.
        freeing_threshold: the lowest NMS threshold that keeps nine in ten of the merged boxes, if any does.
    """

    cap: int | None
    over_cap: int
    freeing_cap: int
    nms_threshold: float | None
    nms_merged: int
    freeing_threshold: float | None


def ceiling_of(dataset: Dataset, recipe: Recipe, tiling: Tiling | None = None) -> Ceiling:
    """Count the losses by passing the labels through the recipe's detection limit and NMS."""
    last = recipe.box_head or recipe
    counts = np.diff(dataset.offsets)
    cap = last.postprocess.max_detections
    nms = last.nms
    over = _over_cap(dataset, cap, tiling) if cap else 0
    by_cap = cap, over, roomy_cap(int(counts.max(initial=0)))
    if nms is None or not len(dataset.boxes):
        return Ceiling(*by_cap, nms.iou_threshold if nms else None, 0, None)

    # DIoU-NMS measures distances in fractions of the image.
    sides = np.tile(dataset.image_sizes[dataset.box_images, ::-1], 2) if nms.distance_exponent else 1
    boxes = torch.tensor(boxes_for(dataset, recipe.oriented) / sides, dtype=torch.float32)
    groups = torch.tensor(dataset.labels * (last.postprocess.suppress_within != "image"))

    def merged_at(threshold: float) -> int:
        kept = replace(nms, iou_threshold=threshold).keep(
            boxes, groups, torch.tensor(dataset.offsets), UNLIMITED, (1, 1)
        )
        return len(boxes) - int(kept.sum())

    merged = merged_at(nms.iou_threshold)
    higher = (value for value in _THRESHOLDS if merged and value > nms.iou_threshold)
    freeing = next((value for value in higher if 10 * merged_at(value) <= merged), None)
    return Ceiling(*by_cap, nms.iou_threshold, merged, freeing)


def _over_cap(dataset: Dataset, cap: int, tiling: Tiling | None) -> int:
    if tiling is None:
        return int((np.diff(dataset.offsets) - cap).clip(0).sum())
    views = Views(dataset, tiling)
    _, ranks = expand(views.object_counts)
    return len(np.setdiff1d(views.objects.rows, views.objects.rows[ranks < cap]))
