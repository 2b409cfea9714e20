"""Whether fitted anchors beat the current ones by more than noise, and which boxes get worse."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.anchor_search.objective import Objective, matches_by_shape, shapes_of
from anchorkit.analysis.anchor_search.sample import BoxSample, draw, every_box
from anchorkit.analysis.audit.result import Audit
from anchorkit.analysis.statistics import Gain, paired_gain
from anchorkit.data import Dataset
from anchorkit.geometry.size_bands import SIZE_BANDS, SIZE_EDGES
from anchorkit.recipes.recipe import Recipe
from anchorkit.tiling.views import Views

# New anchors mean a new training run, so a gain must be large enough to be worth one.
_LEAST_COVERAGE_GAIN = 0.005
_LEAST_QUALITY_GAIN = 0.01

# A class or a size band gets a warning if it loses this share of its coverage and this many boxes,
_NOTABLE_SHARE = 0.03
_NOTABLE_BOXES = 3
# or if its mean quality falls by this much and it has this many boxes.
_NOTABLE_QUALITY = 0.05
_NOTABLE_GROUP = 10

_NOTABLE_SHARING = 0.01  # as a share of the boxes
_MOST_GROUPS_NAMED = 5
_NEGLIGIBLE_SCORE = 0.002  # Anchors are unneeded if together they add less than this to the objective.
_SAMPLED_BOXES = 20_000


class Coverage(NamedTuple):
    """How well one recipe's anchors match N boxes."""

    rows: NDArray[np.int64]  # (N,) each box's row in the dataset
    covered: NDArray[np.float64]  # (N,) 0 or 1
    quality: NDArray[np.float64]  # (N,) the best match, from 0 to 1


def quality_name(recipe: Recipe) -> str:
    """Return the name of the measure by which the recipe's assigner matches boxes."""
    names = {"side-ratio": "side ratio", "shape-iou": "shape IoU"}
    return f"mean best {names.get(recipe.rule.test, 'IoU')}"


def audited_coverage(audit: Audit) -> Coverage:
    """Return the coverage that an audit found, with quality in the assigner's own measure."""
    test = audit.recipe.rule.test
    quality = (audit.shape_iou if test == "shape-iou" else audit.best_iou).astype(np.float64)
    if test == "side-ratio":
        quality = _side_ratio_quality(audit)
    return Coverage(np.arange(audit.boxes), (audit.verdicts == "covered").astype(np.float64), quality)


def _side_ratio_quality(audit: Audit) -> NDArray[np.float64]:
    """Return each box's quality. On tiles it is that of the box's best piece."""
    if audit.tiling is None:
        return _closed_form_coverage(audit.recipe, every_box(audit.dataset, audit.recipe)).quality
    views = Views(audit.dataset, audit.tiling)
    pieces = _closed_form_coverage(audit.recipe, every_box(views.as_dataset(), audit.recipe))
    quality = np.zeros(audit.boxes)
    np.maximum.at(quality, views.objects.rows, pieces.quality)
    return quality


def jittered_coverage(dataset: Dataset, recipe: Recipe, scale_jitter: float, seed: int) -> Coverage:
    """Return the coverage over the range of scales used in training. An audit sees only one scale."""
    count = max(len(dataset.boxes), _SAMPLED_BOXES)
    return _closed_form_coverage(recipe, _sample(dataset, recipe, count, scale_jitter, seed))


def is_better(before: Coverage, after: Coverage, units: NDArray[np.int64]) -> bool:
    """Return whether coverage rose, or quality rose while coverage held. `units` is indexed by row."""
    coverage = paired_gain(before.covered, after.covered, units[before.rows])
    quality = paired_gain(before.quality, after.quality, units[before.rows])
    coverage_fell = Gain(-coverage.change, coverage.noise).exceeds(_LEAST_COVERAGE_GAIN)
    return coverage.exceeds(_LEAST_COVERAGE_GAIN) or (
        quality.exceeds(_LEAST_QUALITY_GAIN) and not coverage_fell
    )


def regressions(before: Audit, after: Audit) -> Iterator[str]:
    """Yield a warning for each class and size band that gets notably worse, and for more shared anchors."""
    if before.rule.test == after.rule.test:  # Otherwise "covered" means two different things.
        old, new = audited_coverage(before), audited_coverage(after)
        # An anchor point has no shape, so its IoU with a box says nothing.
        measure = None if after.recipe.has_points else quality_name(before.recipe)
        classes = [f"Class {name!r}" for name in before.dataset.class_names]
        bands = [f"Size band {band} px" for band in SIZE_BANDS]
        for kind, names, groups in (
            ("classes", classes, before.dataset.labels),
            ("size bands", bands, np.digitize(before.sizes, SIZE_EDGES)),
        ):
            found = _groups_that_get_worse(names, groups, old, new, measure)
            yield from found[:_MOST_GROUPS_NAMED]
            if len(found) > _MOST_GROUPS_NAMED:
                yield f"In all, {len(found)} {kind} get worse. The audits before and after list every one."
    if after.sharing - before.sharing >= max(_NOTABLE_BOXES, _NOTABLE_SHARING * before.boxes):
        yield (
            f"More boxes share an anchor with another box: {before.sharing:,} → {after.sharing:,} of "
            f"{before.boxes:,}. A shared anchor is trained towards both boxes and can detect only one. A "
            "finer level or a larger input separates them, and a fit with a budget tries both."
        )


def unneeded_anchors(dataset: Dataset, recipe: Recipe, scale_jitter: float, seed: int) -> Iterator[str]:
    """Yield a note if the boxes would be matched as well without some of the anchors or levels."""
    objective = Objective(recipe, _sample(dataset, recipe, _SAMPLED_BOXES, scale_jitter, seed))
    shapes, levels = shapes_of(recipe)
    if matches_by_shape(recipe):
        needed = _needed_groups(objective, shapes, levels, np.arange(len(shapes)))
        if len(needed) < len(shapes):
            listed = ", ".join(f"{width:.4g} × {height:.4g}" for width, height in shapes[needed])
            yield (
                f"The boxes need only {len(needed)} of the {len(shapes)} anchors ({listed}): "
                "more anchors add nothing."
            )
    else:
        needed = _needed_groups(objective, shapes, levels, levels)
        spare = [str(stride) for level, stride in enumerate(recipe.generator.strides) if level not in needed]
        if spare:
            subject = "level of stride {} adds" if len(spare) == 1 else "levels of stride {} add"
            yield f"The {subject.format(', '.join(spare))} almost nothing for these boxes."


def _groups_that_get_worse(
    names: Sequence[str], groups: NDArray[np.int64], before: Coverage, after: Coverage, measure: str | None
) -> list[str]:
    """Describe each group that gets worse, the worst first. Quality counts only if it has a `measure`."""
    counts = np.bincount(groups)
    old_share, new_share, old_quality, new_quality = (
        np.bincount(groups, values) / counts.clip(min=1)
        for values in (before.covered, after.covered, before.quality, after.quality)
    )
    fall = old_share - new_share
    is_worse = (fall >= _NOTABLE_SHARE) & ((fall * counts).round() >= _NOTABLE_BOXES)
    if measure:
        is_worse |= (old_quality - new_quality >= _NOTABLE_QUALITY) & (counts >= _NOTABLE_GROUP) & (fall >= 0)
    sentences = []
    for group in np.lexsort([new_quality - old_quality, -fall]):
        if is_worse[group]:
            change = f"covered {old_share[group]:.0%} → {new_share[group]:.0%}"
            if measure:
                change += f", {measure} {old_quality[group]:.2f} → {new_quality[group]:.2f}"
            sentences.append(f"{names[group]} gets worse ({counts[group]:,} boxes): {change}.")
    return sentences


def _needed_groups(
    objective: Objective, shapes: NDArray[np.float32], levels: NDArray[np.int64], groups: NDArray[np.int64]
) -> list[int]:
    """Drop the least useful group of shapes while that costs almost nothing, and return the groups left."""

    def score(kept: list[int]) -> float:
        chosen = np.isin(groups, kept)
        return float(objective(shapes[None, chosen], levels[chosen])[0])

    kept = np.unique(groups).tolist()
    enough = score(kept) - _NEGLIGIBLE_SCORE
    while len(kept) > 1:
        fewer = max((kept[:i] + kept[i + 1 :] for i in reversed(range(len(kept)))), key=score)
        if score(fewer) < enough:
            break
        kept = fewer
    return kept


def _sample(dataset: Dataset, recipe: Recipe, count: int, scale_jitter: float, seed: int) -> BoxSample:
    finest_stride = recipe.generator.strides[0]
    return draw(every_box(dataset, recipe), count, finest_stride, scale_jitter, np.random.default_rng(seed))


def _closed_form_coverage(recipe: Recipe, sample: BoxSample) -> Coverage:
    objective = Objective(recipe, sample)
    shapes, levels = shapes_of(recipe)
    quality = objective.matches(shapes[None], levels)[0][0]
    covered = quality >= objective.scoring.threshold
    return Coverage(sample.rows, covered.astype(np.float64), quality.astype(np.float64))
