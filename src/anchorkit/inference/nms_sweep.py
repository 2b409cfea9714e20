"""Trying other NMS thresholds, a higher cap and other input sizes on a sample of a split's images."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.evaluation.findings import NOTABLE_GAIN, is_improvement
from anchorkit.analysis.evaluation.ground_truth import GroundTruth
from anchorkit.analysis.evaluation.matching import match, roomy_cap
from anchorkit.analysis.evaluation.precision import MeanAP, mean_ap
from anchorkit.analysis.evaluation.split_detections import (
    Setting,
    SettingsSweep,
    indices_within,
    restricted_dataset,
)
from anchorkit.data import Dataset
from anchorkit.detect.selectors import UNLIMITED
from anchorkit.detections import Detections
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import Size
from anchorkit.geometry.resize import nominal_size
from anchorkit.inference.detect import DetectOptions
from anchorkit.inference.model import Model
from anchorkit.inference.validate import detect_in_dataset
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe

_NMS_THRESHOLDS = 0.3, 0.4, 0.5, 0.6, 0.7, 0.8
_SIZE_FACTORS = 0.75, 1.5
_SAMPLE_IMAGES, _FEWEST_SAMPLE_IMAGES = 128, 20
_SAMPLE_DETECTIONS = 150_000  # A high cap makes the sample smaller, to bound the memory.
_HIGHEST_CAP_TRIED = 30_000
_SAMPLE_TILES = 256


class ModelPasses:
    """Runs a model on a dataset's images under several sets of options, and never repeats that work.

    Attributes:
        unreadable: why any of the images so far could not be read.
    """

    def __init__(self, model: Model, dataset: Dataset, progress: Progress | None) -> None:
        self.model = model
        self.dataset = dataset
        self.unreadable: dict[int, str] = {}
        self._progress = progress
        self._done: dict[DetectOptions, NDArray[np.bool_]] = defaultdict(lambda: np.zeros(len(dataset), bool))
        self._parts: dict[DetectOptions, list[Detections]] = defaultdict(list)

    def detect(
        self, variants: Sequence[DetectOptions], images: NDArray[np.bool_], stage: str = "Evaluating"
    ) -> list[Detections]:
        """Return the detections so far under each variant, once it has seen the images of an (N,) mask."""
        groups = defaultdict(list)
        for options in dict.fromkeys(variants):
            groups[self._network_work(options), self._done[options].tobytes()].append(options)
        pending = [(group, np.flatnonzero(images & ~self._done[group[0]])) for group in groups.values()]
        total = sum(len(indices) for _, indices in pending)
        done = count()

        def advance() -> None:
            if self._progress:
                self._progress(stage, next(done), total)

        for group, indices in pending:
            parts, unreadable = detect_in_dataset(
                partial(self.model.detect_and_join, variants=group),
                len(group),
                self.dataset,
                indices.tolist(),
                advance,
            )
            self.unreadable |= unreadable
            for options, part in zip(group, parts, strict=True):
                self._parts[options].append(part)
                self._done[options] |= images
        return [Detections.concatenate(self._parts[options]) for options in variants]

    def _network_work(self, options: DetectOptions) -> Any:
        """Return what two variants must share to come from one pass: the input, and any proposals."""
        recipe = self.model.recipe
        if recipe is None or recipe.box_head is None:
            return options.image_size, options.tiling
        changed = replace(options, max_detections=options.max_per_tile or options.max_detections).applied_to(
            recipe
        )
        return options.image_size, options.tiling, repr(changed.selector), changed.postprocess


def sweep_settings(
    passes: ModelPasses,
    recipe: Recipe,
    current: DetectOptions,
    in_use: DetectOptions,
    labels: NDArray[np.int64],
) -> tuple[SettingsSweep | None, dict[Setting, DetectOptions]]:
    """Change one setting at a time, and score each change on a sample.

    Args:
        current: the options under which AP is measured.
        in_use: other options that the caller will need, which come from the same pass.
        labels: the dataset's label for each of the model's classes, or -1.

    Returns:
        The scores, or None if the sample has no box; and the best value of each setting that improves on
        `current`, which is worth running on the rest of the images.
    """
    dataset, cap = passes.dataset, current.max_detections
    assert cap is not None
    size = np.clip(_SAMPLE_DETECTIONS // cap, _FEWEST_SAMPLE_IMAGES, _SAMPLE_IMAGES)
    sample = np.random.default_rng(0).permutation(len(dataset)) < size
    applied = current.applied_to(recipe)
    nms = (applied.box_head or applied).nms
    nms_threshold = nms.iou_threshold if nms else None

    def changed(setting: Setting) -> DetectOptions:
        return replace(current, **{setting.name: setting.value})  # type: ignore[arg-type]

    settings = list(_other_limits(dataset, cap, nms_threshold))
    if current.max_per_tile:  # The cap has grown with the tiles already.
        settings = [setting for setting in settings if setting.name != "max_detections"]
    passes.detect([current, in_use, *map(changed, settings)], sample)
    sample[list(passes.unreadable)] = False
    truth = GroundTruth.of(restricted_dataset(dataset, sample, labels))
    if not len(truth.dataset.boxes):
        return None, {}

    def score(options: DetectOptions) -> MeanAP:
        [detections] = passes.detect([options], sample, "Trying other input sizes")
        in_sample = detections.renumbered(images=indices_within(sample), labels=labels)
        return mean_ap(truth.dataset, match(truth, in_sample, options.max_detections or cap))

    before = score(current)
    tried = {setting: score(changed(setting)) for setting in settings}
    if before.AP50 <= 1 - NOTABLE_GAIN:
        for setting in _other_sizes(recipe, applied):
            with suppress(AnchorkitError, RuntimeError):  # The network or the memory may not allow this size.
                tried[setting] = score(changed(setting))

    improving = [setting for setting, after in tried.items() if is_improvement(before, after)]
    # The lowest scores come first, so that the best value of each setting overwrites the others.
    best = {setting.name: setting for setting in sorted(improving, key=lambda setting: sum(tried[setting]))}
    sweep = SettingsSweep(int(sample.sum()), nms_threshold, before, tried)
    return sweep, {setting: changed(setting) for setting in best.values()}


def tiles_help(
    passes: ModelPasses, current: DetectOptions, tiled: DetectOptions, labels: NDArray[np.int64]
) -> bool:
    """Tell whether tiles improve AP on a few images. Each takes many passes, so the sample is small."""
    dataset = passes.dataset
    assert tiled.tiling is not None
    order = np.random.default_rng(0).permutation(np.flatnonzero(np.diff(dataset.offsets)))
    costs = np.cumsum(tiled.tiling.passes(dataset.image_sizes[order]))
    sample = np.isin(np.arange(len(dataset)), order[: np.searchsorted(costs, _SAMPLE_TILES) + 1])
    found = passes.detect([current, tiled], sample, "Trying tiles")
    sample[list(passes.unreadable)] = False
    truth = GroundTruth.of(restricted_dataset(dataset, sample, labels))
    if not len(truth.dataset.boxes):
        return False
    in_sample = (each.renumbered(images=indices_within(sample), labels=labels) for each in found)
    return is_improvement(*(mean_ap(truth.dataset, match(truth, each, UNLIMITED)) for each in in_sample))


def _other_limits(dataset: Dataset, cap: int, nms_threshold: float | None) -> Iterator[Setting]:
    if nms_threshold is not None:
        yield from (Setting("nms_threshold", value) for value in _NMS_THRESHOLDS if value != nms_threshold)
    if cap < _HIGHEST_CAP_TRIED:
        most_boxes = int(np.diff(dataset.offsets).max())
        yield Setting("max_detections", roomy_cap(max(cap + 1, 2 * most_boxes)))


def _other_sizes(trained: Recipe, applied: Recipe) -> list[Setting]:
    """Return a smaller and a larger input size, and the model's own if the user chose another."""
    current = nominal_size(applied.resize)
    step = min(max(trained.generator.strides), 32)

    def scaled(factor: float) -> int | Size:
        sides = np.maximum(np.round(np.multiply(current, factor) / step), 1).astype(int) * step
        return _as_typed(tuple(np.ravel(sides).tolist()))

    sizes = [*map(scaled, _SIZE_FACTORS), _as_typed(nominal_size(trained.resize))]
    return [Setting("image_size", size) for size in dict.fromkeys(sizes) if size != _as_typed(current)]


def _as_typed(size: int | tuple[int, ...]) -> int | Size:
    """Return a size as a user would give it, which is one number for a square."""
    sides = (size,) if isinstance(size, int) else size
    return sides[0] if sides[0] == sides[-1] else (sides[0], sides[1])
