"""Whether fitted anchors beat the current ones by more than noise, and which boxes pay for it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.anchor_search.objective import Objective, matches_by_shape, shapes_of
from anchorkit.analysis.anchor_search.sample import Sample, draw, every_box
from anchorkit.analysis.audit.audit import Audit
from anchorkit.analysis.statistics import Gain, paired_gain
from anchorkit.data import Dataset
from anchorkit.geometry.boxes import SIZE_BANDS, SIZE_EDGES
from anchorkit.recipes.recipe import Recipe

# New anchors mean a new training run, so a gain must be worth that as well as real.
_LEAST_COVERAGE_GAIN, _LEAST_QUALITY_GAIN = 0.005, 0.01
_NOTABLE_SHARE, _NOTABLE_BOXES = 0.03, 3  # of a group's coverage
_NOTABLE_QUALITY, _NOTABLE_GROUP = 0.05, 10  # a fall in the mean, and the boxes that it takes to show one
_NOTABLE_SHARING = 0.01  # of the boxes
_GROUPS_NAMED = 5
_SPARE_WORTH = 0.002  # shapes are spare if together they add less than this to the worth of a box
_DRAWS = 20_000


class Matches(NamedTuple):
    """How N boxes fare under one recipe."""

    rows: NDArray[np.int64]  # (N,) in the dataset
    covered: NDArray[np.float64]  # (N,) 0 or 1
    quality: NDArray[np.float64]  # (N,) from 0 to 1


def quality_name(recipe: Recipe) -> str:
    names = {"side-ratio": "side ratio", "shape-iou": "shape IoU"}
    return f"mean best {names.get(recipe.rule.test, 'IoU')}"


def audited_matches(audit: Audit) -> Matches:
    """Return what the exact audit found, with quality in the measure that the recipe's rule goes by."""
    test = audit.recipe.rule.test
    quality = (audit.shape_iou if test == "shape-iou" else audit.best_iou).astype(np.float64)
    if test == "side-ratio":
        quality = _closed_form(audit.recipe, every_box(audit.dataset, audit.recipe)).quality
    return Matches(np.arange(audit.boxes), 1.0 * (audit.verdicts == "covered"), quality)


def jittered_matches(dataset: Dataset, recipe: Recipe, scale_jitter: float, seed: int) -> Matches:
    """Return the matches over the scales of training, of which an audit sees only one."""
    count = max(len(dataset.boxes), _DRAWS)
    return _closed_form(recipe, _drawn(dataset, recipe, count, scale_jitter, seed))


def is_better(before: Matches, after: Matches, units: NDArray[np.int64]) -> bool:
    """Tell whether coverage rose, or else quality did while coverage held. `units` is indexed by row."""
    coverage = paired_gain(before.covered, after.covered, units[before.rows])
    quality = paired_gain(before.quality, after.quality, units[before.rows])
    coverage_fell = Gain(-coverage.change, coverage.noise).exceeds(_LEAST_COVERAGE_GAIN)
    return coverage.exceeds(_LEAST_COVERAGE_GAIN) or (
        quality.exceeds(_LEAST_QUALITY_GAIN) and not coverage_fell
    )


def losers(audit: Audit, before: Matches, after: Matches) -> Iterator[str]:
    """Yield a warning for each class and size band that gets notably worse, the worst first."""
    classes = [f"Class {name!r}" for name in audit.dataset.class_names]
    bands = [f"Size band {band} px" for band in SIZE_BANDS]
    for kind, names, groups in (
        ("classes", classes, audit.dataset.labels),
        ("size bands", bands, np.digitize(audit.sizes, SIZE_EDGES)),
    ):
        found = _losses(names, groups, before, after, quality_name(audit.recipe))
        yield from found[:_GROUPS_NAMED]
        if len(found) > _GROUPS_NAMED:
            yield f"In all, {len(found)} {kind} get worse. The audits before and after list every one."


def more_sharing(before: Audit, after: Audit) -> Iterator[str]:
    """Yield a warning if notably more boxes share an anchor."""
    if after.sharing - before.sharing >= max(_NOTABLE_BOXES, _NOTABLE_SHARING * before.boxes):
        yield (
            f"More boxes share an anchor with another box: {before.sharing:,} → {after.sharing:,} of "
            f"{before.boxes:,}. Such an anchor is pulled two ways, and can report only one of them. A finer "
            "level or a larger input parts them: try `anchorkit fit --budget 1`."
        )


def spare_anchors(dataset: Dataset, recipe: Recipe, scale_jitter: float, seed: int) -> Iterator[str]:
    """Yield a note if the boxes would do as well without some of the shapes, or of the levels."""
    objective = Objective(recipe, _drawn(dataset, recipe, _DRAWS, scale_jitter, seed))
    shapes, levels = shapes_of(recipe)
    if matches_by_shape(recipe):
        needed = _needed(objective, shapes, levels, np.arange(len(shapes)))
        if len(needed) < len(shapes):
            listed = ", ".join(f"{width:.4g} × {height:.4g}" for width, height in shapes[needed])
            yield (
                f"The boxes need only {len(needed)} of the {len(shapes)} anchors ({listed}): "
                "more anchors add nothing."
            )
    else:
        needed = _needed(objective, shapes, levels, levels)
        spare = [str(stride) for level, stride in enumerate(recipe.generator.strides) if level not in needed]
        if spare:
            subject = "level of stride {} adds" if len(spare) == 1 else "levels of stride {} add"
            yield f"The {subject.format(', '.join(spare))} next to nothing on these boxes."


def _losses(
    names: Sequence[str], groups: NDArray[np.int64], before: Matches, after: Matches, measure: str
) -> list[str]:
    counts = np.bincount(groups)
    old_share, new_share, old_quality, new_quality = (
        np.bincount(groups, values) / counts.clip(min=1)
        for values in (before.covered, after.covered, before.quality, after.quality)
    )
    fall = old_share - new_share
    less_covered = (fall >= _NOTABLE_SHARE) & ((fall * counts).round() >= _NOTABLE_BOXES)
    less_close = (old_quality - new_quality >= _NOTABLE_QUALITY) & (counts >= _NOTABLE_GROUP) & (fall >= 0)
    return [
        f"{names[i]} gets worse ({counts[i]:,} boxes): covered {old_share[i]:.0%} → {new_share[i]:.0%}, "
        f"{measure} {old_quality[i]:.2f} → {new_quality[i]:.2f}."
        for i in np.lexsort([new_quality - old_quality, -fall])
        if less_covered[i] or less_close[i]
    ]


def _needed(
    objective: Objective, shapes: NDArray[np.float32], levels: NDArray[np.int64], parts: NDArray[np.int64]
) -> list[int]:
    """Drop the least useful of the shapes' `parts` while that costs next to nothing, and return the rest."""

    def worth(kept: list[int]) -> float:
        chosen = np.isin(parts, kept)
        return float(objective(shapes[None, chosen], levels[chosen])[0])

    kept = np.unique(parts).tolist()
    enough = worth(kept) - _SPARE_WORTH
    while len(kept) > 1:
        fewer = max((kept[:i] + kept[i + 1 :] for i in reversed(range(len(kept)))), key=worth)
        if worth(fewer) < enough:
            break
        kept = fewer
    return kept


def _drawn(dataset: Dataset, recipe: Recipe, count: int, scale_jitter: float, seed: int) -> Sample:
    boxes, stride = every_box(dataset, recipe), recipe.generator.strides[0]
    return draw(boxes, count, stride, scale_jitter, np.random.default_rng(seed))


def _closed_form(recipe: Recipe, sample: Sample) -> Matches:
    objective = Objective(recipe, sample)
    shapes, levels = shapes_of(recipe)
    quality = objective.matches(shapes[None], levels)[0][0]
    return Matches(sample.rows, 1.0 * (quality >= objective.scoring.threshold), quality.astype(np.float64))
