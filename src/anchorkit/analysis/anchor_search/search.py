"""The search for anchors. It imports nothing of the audit, whose advice runs it."""

import numbers
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from cmaes import CMA
from numpy.typing import NDArray

from anchorkit.analysis.anchor_search.bounds import Array
from anchorkit.analysis.anchor_search.objective import Objective, survival_by_level
from anchorkit.analysis.anchor_search.sample import draw, every_box
from anchorkit.analysis.anchor_search.spaces import Space, spaces
from anchorkit.analysis.audit.live_model import RecipeSource, recipe_of
from anchorkit.data import Dataset, read_dataset
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.recipes.recipe import Recipe

QUICK = 0.3
"""An `effort` that takes about a second, and comes close to the full search."""

MAX_ANCHORS_PER_CELL = 36

_PAIRS = 540_000  # boxes × shapes that one candidate costs at full effort
_GENERATIONS, _POPULATION = 100, 24
_STEP_SIZES = (0.3, 0.1)  # of the runs of CMA-ES: one to explore, one to settle
# Moving a number by a factor of e must gain this much, so anchors that no box needs stay where they are.
_PULL_HOME = 4e-4
_FAULT_COST = 10  # more than any anchors are worth
_STEPS = np.outer([0.015, 0.04, 0.1, 0.2, 0.4, 0.8, 1.6], [-1, 1]).reshape(-1, 1)
_BOXES_TO_TRY = 16


def fit_anchors(
    data: Dataset | StrPath,
    recipe: RecipeSource = "retinanet",
    *,
    anchors_per_cell: int | None = None,
    scale_jitter: float = 0.0,
    seed: int = 0,
    effort: float = 1.0,
    progress: Callable[[str, int, int], None] | None = None,
) -> Recipe:
    """Return the recipe with anchors fitted to all of `data`: the search of `fit`, and no judging.

    Args:
        effort: scales the sample of boxes and the number of candidates. See `fit` for the other arguments.
    """
    dataset, recipe = load_inputs(data, recipe)
    check_settings(anchors_per_cell, scale_jitter, seed)
    if not 0 < effort <= 100:
        raise AnchorkitError(f"effort must be above 0 and at most 100, not {effort!r}.")
    options = spaces(recipe, anchors_per_cell)
    if hasattr(recipe.assigner, "for_new_shapes"):
        recipe = recipe.replace(assigner=recipe.assigner.for_new_shapes())

    rng = np.random.default_rng(seed)
    boxes = every_box(dataset, recipe)
    count = max(500, round(effort * _PAIRS / len(options[0].levels)))
    sample = draw(boxes, count, recipe.generator.strides[0], scale_jitter, rng)
    objective = Objective(recipe, sample, survival_by_level(recipe, boxes, dataset.box_images))
    searches = [_Search(space, objective, sample.sides.T, rng, space.home) for space in options]

    report, stages = progress or (lambda stage, done, total: None), len(searches) + len(_STEP_SIZES)
    for done, search in enumerate(searches, start=1):
        search.travel()
        search.descend(sweeps=2)
        report("Fitting", done, stages)
    search = max(searches, key=lambda option: option.score)
    for done, step_size in enumerate(_STEP_SIZES, start=len(searches) + 1):
        search.evolve(step_size, round(_GENERATIONS * effort**0.5))
        search.descend(sweeps=6)
        report("Fitting", done, stages)
    return recipe.replace(
        generator=search.space.generator(search.point), fitted_size=recipe.resize.input_size
    )


def load_inputs(data: Dataset | StrPath, recipe: RecipeSource) -> tuple[Dataset, Recipe]:
    recipe = recipe_of(recipe)
    dataset = data if isinstance(data, Dataset) else read_dataset(data)
    if not len(dataset.boxes):
        raise AnchorkitError(
            "The dataset has no usable boxes to fit anchors to. An audit lists any it skipped."
        )
    return dataset, recipe


def check_settings(anchors_per_cell: int | None, scale_jitter: float, seed: int) -> None:
    if anchors_per_cell is not None and not (
        isinstance(anchors_per_cell, numbers.Integral) and 1 <= anchors_per_cell <= MAX_ANCHORS_PER_CELL
    ):
        raise AnchorkitError(
            f"Anchors per cell must be a whole number from 1 to {MAX_ANCHORS_PER_CELL}, "
            f"not {anchors_per_cell!r}."
        )
    if not (isinstance(scale_jitter, numbers.Real) and 0 <= scale_jitter < 1):
        raise AnchorkitError(
            f"Scale jitter must be at least 0 and below 1, not {scale_jitter!r}. "
            "For training that scales images by 0.8 to 1.2, give 0.2."
        )
    if not (isinstance(seed, numbers.Integral) and seed >= 0):
        raise AnchorkitError(f"The seed must be a whole number from 0, not {seed!r}.")


@dataclass
class _Search:
    """The best point so far in one space, and the ways to improve on it."""

    space: Space
    objective: Objective
    box_sides: Array  # (N, 2)
    rng: np.random.Generator
    point: Array
    score: float = -np.inf

    def offer(self, points: Array) -> Array:
        """Score (P, D) points, and keep the best if it is the best so far."""
        points = self.space.settled(points)
        sides = self.space.sides(points)
        scores = self.objective(sides, self.space.levels)
        scores -= _PULL_HOME * np.abs(points - self.space.home).sum(axis=1)
        scores -= _FAULT_COST * self.space.faults(sides)
        best = scores.argmax()
        if scores[best] > self.score:
            self.point, self.score = points[best], scores[best]
        return scores

    def travel(self) -> None:
        """Try the current anchors at every scale and lean: the boxes may be far from them all."""
        space = self.space
        self.offer(space.home[None])
        for growth in np.arange(-3.5, 2.1, 0.5):
            self.offer(space.home + growth * space.grow + np.arange(-4, 4.1)[:, None] * space.stretch)

    def descend(self, sweeps: int) -> None:
        """Move one group or one number at a time. This crosses the plateaus that rounding makes."""
        for _ in range(sweeps):
            start = self.score
            # From the coarsest level down, since a size can return home only once those above it have.
            for group in filter(len, reversed(self.space.groups)):
                boxes = self.rng.choice(self.box_sides, _BOXES_TO_TRY)
                self._move(group, self.space.jumps(group, boxes))
                for at in group[::-1, None] if len(group) > 1 else ():
                    self._move(at, self.space.home[None, at])
            if self.score - start < _PULL_HOME / 10:
                return

    def evolve(self, step_size: float, generations: int) -> None:
        """Run CMA-ES, which moves all the numbers together."""
        seed = int(self.rng.integers(2**31))
        strategy = CMA(self.point.copy(), step_size, seed=seed, population_size=_POPULATION)
        for _ in range(generations):
            points = np.array([strategy.ask() for _ in range(_POPULATION)])
            strategy.tell(list(zip(points, -self.offer(points), strict=True)))
            if strategy.should_stop():
                return

    def _move(self, at: NDArray[np.int64], jumps: Array) -> None:
        places = np.vstack([jumps, self.point[at] + _STEPS])
        points = np.tile(self.point, (len(places), 1))
        points[:, at] = places
        self.offer(points)
