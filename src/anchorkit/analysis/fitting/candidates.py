"""The geometries that a budget allows, and which of them to recommend from the labels alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from anchorkit.analysis.audit.result import Audit
from anchorkit.analysis.statistics import Gain, paired_gain
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import percent

# A change is recommended only if it serves this much more of the boxes. With anchor boxes, other levels have
# lowered AP even where they served a quarter more, so they need more evidence.
_LEAST_GAIN = 0.02
_LEAST_GAIN_FOR_OTHER_LEVELS = 0.10

# A candidate is listed if it serves this much more of the boxes, or needs at most this share of the compute.
_NOTABLE_GAIN = 0.01
_NOTABLE_SAVING = 0.85


@dataclass(frozen=True, eq=False)
class Candidate:
    """One choice of levels and input size, with any anchors fitted to it.

    Attributes:
        name: its strides and its input size, in words.
        recipe: the given recipe with this geometry.
        compute: its multiply-adds on the dataset's images, as a multiple of the given recipe's.
        audit: its audit on the images that the fit is measured on.
    """

    name: str
    recipe: Recipe
    compute: float
    audit: Audit

    @property
    def served(self) -> float:
        """The share of the boxes that are covered, by an anchor of their own that can reach their edges."""
        return float(self.audit.served.mean())


def recommend(candidates: Sequence[Candidate], units: NDArray[np.int64]) -> tuple[Candidate, list[str]]:
    """Choose a candidate, and explain why any that is cheaper and serves as many boxes was passed over.

    Args:
        candidates: in order of how much they change, starting with the least.
        units: (G,) each box's cluster, as `paired_gain` takes it.
    """
    first = chosen = candidates[0]
    for other in candidates[1:]:
        if _gain(chosen, other, units).exceeds(_gain_needed(first, other)):
            chosen = other
    if chosen is not first:  # The recipe changes anyway, so any gain will do among changes of equal risk.
        as_safe = [other for other in candidates if _gain_needed(first, other) <= _gain_needed(first, chosen)]
        chosen = max(_as_good_and_cheaper(as_safe, chosen), key=lambda other: other.served, default=chosen)

    reasons = []
    for other in _as_good_and_cheaper(candidates, chosen):
        gain, needed = _gain(chosen, other, units), _gain_needed(first, other)
        if gain.change > needed:
            reason = "its gain is within the noise of so few images"
        elif needed == _LEAST_GAIN_FOR_OTHER_LEVELS:
            reason = f"other levels must serve {100 * needed:g} points more, since they can lower AP"
        else:
            reason = f"a change must serve {100 * needed:g} points more to be worth training again"
        reasons.append(
            f"The candidate with {other.name} serves {percent(other.served)} of the boxes at "
            f"{other.compute:.2f} times the compute. It is not recommended because {reason}."
        )
    return chosen, reasons


def worth_listing(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Keep the candidates that have the first one's levels, serve notably more, or cost notably less."""

    def beats(one: Candidate, other: Candidate) -> bool:
        gain = one.served - other.served
        is_cheaper = one.compute <= _NOTABLE_SAVING * other.compute
        return gain >= _NOTABLE_GAIN or (is_cheaper and gain > -_NOTABLE_GAIN)

    resized = [one for one in candidates if _differ_only_in_size(one, candidates[0])]
    return [one for one in candidates if one in resized or all(beats(one, other) for other in resized)]


def _gain(before: Candidate, after: Candidate, units: NDArray[np.int64]) -> Gain:
    return paired_gain(before.audit.served.astype(float), after.audit.served.astype(float), units)


def _gain_needed(first: Candidate, other: Candidate) -> float:
    return (
        _LEAST_GAIN
        if first.recipe.has_points or _differ_only_in_size(first, other)
        else _LEAST_GAIN_FOR_OTHER_LEVELS
    )


def _as_good_and_cheaper(candidates: Sequence[Candidate], chosen: Candidate) -> list[Candidate]:
    return [one for one in candidates if one.served >= chosen.served and one.compute < chosen.compute]


def _differ_only_in_size(one: Candidate, other: Candidate) -> bool:
    first, second = one.recipe, other.recipe
    return first.generator.strides == second.generator.strides and type(first.resize) is type(second.resize)
