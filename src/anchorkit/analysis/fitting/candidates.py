"""Geometries that a budget allows, and which of them the labels alone speak for."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anchorkit.analysis.audit.audit import Audit
from anchorkit.analysis.statistics import paired_gain
from anchorkit.recipes.recipe import Recipe

# The share of the boxes that a change must newly serve to be recommended. More pixels seldom do harm. Other
# levels have cost AP on data where they served a quarter more, so they need more evidence.
_FOR_ANOTHER_SIZE, _FOR_OTHER_LEVELS = 0.02, 0.10
_NOTABLE_GAIN, _NOTABLE_SAVING = 0.01, 0.85


@dataclass(frozen=True, eq=False)
class Candidate:
    """One choice of levels and input size, with any anchors fitted to it.

    Attributes:
        name: its strides and its size, in words.
        compute: its multiply-adds, as a multiple of the given recipe's.
        audit: on the images that judge the fit.
    """

    name: str
    recipe: Recipe
    compute: float
    audit: Audit

    @property
    def served(self) -> float:
        """The share of the boxes that are covered, by an anchor of their own that can reach their edges."""
        return float(self.audit.served.mean())


def recommended(candidates: Sequence[Candidate], units: np.ndarray) -> Candidate:
    """Choose among candidates, of which the first changes least. `units` group the boxes that depend."""
    best = candidates[0]
    for other in candidates[1:]:
        same_levels = _differ_only_in_size(other, candidates[0])
        gain = paired_gain(best.audit.served.astype(float), other.audit.served.astype(float), units)
        if gain.exceeds(_FOR_ANOTHER_SIZE if same_levels else _FOR_OTHER_LEVELS):
            best = other
    return best


def worth_having(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Keep those with the levels of the first, and those that serve notably more or cost notably less."""

    def outdoes(one: Candidate, other: Candidate) -> bool:
        gain, cheaper = one.served - other.served, one.compute <= _NOTABLE_SAVING * other.compute
        return gain >= _NOTABLE_GAIN or (cheaper and gain > -_NOTABLE_GAIN)

    usual = [one for one in candidates if _differ_only_in_size(one, candidates[0])]
    return [one for one in candidates if one in usual or all(outdoes(one, other) for other in usual)]


def _differ_only_in_size(one: Candidate, other: Candidate) -> bool:
    first, second = one.recipe, other.recipe
    return first.generator.strides == second.generator.strides and type(first.resize) is type(second.resize)
