"""Two evaluations of the same boxes: the change in AP, its noise, and the boxes gained and lost."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from anchorkit.analysis.evaluation.precision import ranking_of
from anchorkit.analysis.evaluation.scores import Scores, groups_of
from anchorkit.kernels.cpu.compiler import Array

LEAVES_OUT_SEEDS = (
    "The interval (95%) is for drawing other images. It leaves out the noise of seeds: training the same "
    "recipe twice can differ by more. The compare command measures that."
)
_DRAWS, _FEWEST_DRAWS, _DETECTIONS_DRAWN = 1000, 200, 10**8
_FEWEST_IMAGES = 5


class Turnover(NamedTuple):
    boxes: int
    gained: int  # found now, and not by the other
    lost: int


@dataclass(frozen=True, eq=False)
class Change:
    """From `other` to `own`. Each is taken at its own score threshold."""

    own: Scores
    other: Scores

    @property
    def ap(self) -> float:
        return float(self.own.metrics["AP"] - self.other.metrics["AP"])

    @cached_property
    def interval(self) -> tuple[float, float]:
        """The middle 95% of the change in AP, when the same images are drawn for both, with replacement."""
        dataset, random = self.own.dataset, np.random.default_rng(0)
        own, other, images = _weighted_ap(self.own), _weighted_ap(self.other), len(dataset)
        detections = sum(len(one.matches.boxes) for one in (self.own, self.other))
        changes: list[float] = []
        while len(changes) < np.clip(_DETECTIONS_DRAWN // (detections + 1), _FEWEST_DRAWS, _DRAWS):
            weights = np.bincount(random.integers(images, size=images), minlength=images).astype(float)
            if weights[dataset.box_images].any():
                changes.append(own(weights) - other(weights))
        low, high = np.percentile(changes, (2.5, 97.5))
        return float(low), float(high)

    @property
    def within_noise(self) -> bool:
        return self.interval[0] <= 0 <= self.interval[1] or len(self.own.dataset) < _FEWEST_IMAGES

    @property
    def verdict(self) -> str:
        low, high = (100 * end for end in self.interval)
        figures = f"{100 * self.ap:+.1f} points of AP (from {low:+z.1f} to {high:+z.1f})"
        if len(self.own.dataset) < _FEWEST_IMAGES:
            return (
                f"The difference, {100 * self.ap:+.1f} points of AP, is within noise: the images are too few."
            )
        if self.within_noise:
            return f"The difference is within noise: {figures}."
        return f"It is {'better' if self.ap > 0 else 'worse'} than the other, beyond noise: {figures}."

    @cached_property
    def turnover(self) -> dict[str, dict[str, Turnover]]:
        """By "class", "size" and, with a recipe, "verdict": the other's, and then its own if that differs."""
        groups = {"class": self.own.by_class, "size": self.own.by_size}
        if audits := [one.audit for one in (self.other, self.own) if one.audit]:
            before, after = audits[0].verdicts, audits[-1].verdicts
            moves = np.where(before == after, before, np.char.add(np.char.add(before, " → "), after))
            names, codes = np.unique(moves, return_inverse=True)
            groups["verdict"] = groups_of(codes, names.tolist())
        return {by: {name: self.among(rows) for name, rows in table.items()} for by, table in groups.items()}

    def among(self, rows: Array | slice) -> Turnover:
        own, other = self.own.found[rows], self.other.found[rows]
        return Turnover(len(own), int((own & ~other).sum()), int((other & ~own).sum()))

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: self.other.metrics[name] for name in ("AP", "AP50", "AP75")},
            "score_threshold": self.other.operating.score_threshold,
            "change": self.ap,
            "interval": list(self.interval),
            "within_noise": self.within_noise,
            "verdict": self.verdict,
            "note": LEAVES_OUT_SEEDS,
            **self.among(slice(None))._asdict(),
            **{
                f"by_{by}": {name: row._asdict() for name, row in table.items()}
                for by, table in self.turnover.items()
            },
        }


def _weighted_ap(judged: Scores) -> Callable[[Array], float]:
    """Return what gives the AP when each image counts as often as its (N,) weight says."""
    dataset, ranking = judged.dataset, ranking_of(judged.dataset, judged.matches)
    states, images = judged.matches.states[ranking.rows, 0], judged.matches.detections.images[ranking.rows]

    def ap(weights: Array) -> float:
        return float(
            np.nanmean(
                ranking.curves(states, dataset.labels, weights[images], weights[dataset.box_images])[0]
            )
        )

    return ap
