"""One pass of a model over a split: its detections, and the NMS threshold and cap that would score best."""

import warnings
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.audit.ceiling import roomy_cap
from anchorkit.analysis.evaluation.detected import BestLimits, Detected, Limits, part_of
from anchorkit.analysis.evaluation.matching import match
from anchorkit.analysis.evaluation.precision import coco_metrics
from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import Size
from anchorkit.inference.detect import for_inference
from anchorkit.inference.validate import (
    as_detected,
    detect_in_dataset,
    match_classes,
    readable,
    scoring_recipe,
)
from anchorkit.models.detector import Detector
from anchorkit.progress import Progress
from anchorkit.settings import Settings

_NMS_THRESHOLDS = 0.3, 0.4, 0.5, 0.6, 0.7, 0.8
_SMALLEST_CAPS = 100, 300
_DETECTIONS_TRIED, _FEWEST_IMAGES = 150_000, 20  # These bound the sample on which other limits are tried.
_NOTABLE_GAIN = 0.001


class _Model(Protocol):
    @property
    def detector(self) -> Detector: ...
    @property
    def class_names(self) -> tuple[str, ...]: ...
    @property
    def category_ids(self) -> tuple[int, ...]: ...
    @property
    def settings(self) -> Settings: ...


class Survey(NamedTuple):
    detected: Detected
    readable: NDArray[np.bool_]  # (N,)

    def readable_part(self) -> Detected:
        return self.detected.within(self.readable)


def survey(
    model: _Model,
    dataset: Dataset,
    split: str,
    max_detections: int | None,
    image_size: Size | int | None,
    nms_threshold: float | None,
    progress: Progress | None,
    *,
    tries_limits: bool = True,
) -> Survey:
    """None leaves a setting as the model has it."""
    detector, cap = (
        model.detector,
        model.settings.max_detections if max_detections is None else max_detections,
    )
    base = for_inference(detector.recipe, image_size=image_size, nms_threshold=nms_threshold)
    recipe, dataset = scoring_recipe(base, cap), part_of(dataset, split)
    if not len(dataset.boxes):
        raise AnchorkitError(f"There is no box to measure AP against (split: {split}).")
    labels = match_classes(model.class_names, model.category_ids, dataset)

    most, nms = int(np.diff(dataset.offsets).max()), (base.box_head or base).nms
    caps = sorted({*_SMALLEST_CAPS, roomy_cap(most), roomy_cap(2 * most), cap})
    thresholds: list[float | None] = (
        [None] if nms is None else [*dict.fromkeys([nms.iou_threshold, *_NMS_THRESHOLDS])]
    )
    others = [scoring_recipe(for_inference(base, nms_threshold=value), caps[-1]) for value in thresholds]
    count = max(_DETECTIONS_TRIED // caps[-1], _FEWEST_IMAGES) * tries_limits
    in_sample = np.random.default_rng(0).permutation(len(dataset)) < count

    def detect(images: NDArray[np.bool_], before: int) -> tuple[list[np.ndarray], dict[int, str]]:
        advance = progress and (lambda stage, done, _: progress(stage, before + done, len(dataset)))
        recipes = [recipe, *others] if images is in_sample else [recipe]
        return detect_in_dataset(
            detector, recipes, dataset, np.flatnonzero(images).tolist(), labels, progress=advance
        )

    ([first, *tried], problems), ([rest], more_problems) = detect(in_sample, 0), detect(~in_sample, count)
    is_readable = readable(dataset, problems | more_problems)
    for problem in (problems | more_problems).values():
        warnings.warn(f"Skipping an image. {problem}", stacklevel=3)
    if most > cap:
        warnings.warn(
            f"An image holds {most:,} boxes, but only {cap:,} detections count. Raise --max-detections.",
            stacklevel=3,
        )
    sample = in_sample & is_readable
    samples = [as_detected(dataset, rows, labels, cap).within(sample) for rows in (first, *tried)]
    limits = _best_limits(samples, thresholds, caps) if len(samples[0].dataset.boxes) else None
    detected = as_detected(dataset, np.concatenate([first, rest]), labels, cap)
    return Survey(replace(detected, split=split, recipe=detector.recipe, limits=limits), is_readable)


def _best_limits(samples: list[Detected], thresholds: list[float | None], caps: list[int]) -> BestLimits:
    """The first sample is under the limits in use, the others under each threshold and the top cap."""

    def scored(sample: Detected, threshold: float | None, cap: int) -> Limits:
        # Greedy NMS under a lower cap keeps the first of what it keeps under a higher one.
        matches = match(sample.dataset, sample.detections.best(cap, of_each_class=False), cap)
        return Limits(threshold, cap, coco_metrics(sample.dataset, matches, sample.classes[:0])["AP"])

    current = scored(samples[0], thresholds[0], samples[0].cap)
    tried = [current]
    tried += [
        scored(one, value, cap) for cap in caps for one, value in zip(samples[1:], thresholds, strict=True)
    ]
    highest = max(limits.AP for limits in tried)
    best = next(limits for limits in tried if highest - _NOTABLE_GAIN <= limits.AP)
    return BestLimits(len(samples[0].dataset), current, best)
