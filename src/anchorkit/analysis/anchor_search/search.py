"""The search for anchors. The audit runs it for its advice, so it must not import the audit."""

import numbers
from dataclasses import dataclass

import numpy as np
from cmaes import CMA
from numpy.typing import NDArray

from anchorkit.analysis.anchor_search.bounds import Array
from anchorkit.analysis.anchor_search.objective import Objective, survival_by_level
from anchorkit.analysis.anchor_search.sample import draw, every_box
from anchorkit.analysis.anchor_search.spaces import Space, spaces
from anchorkit.analysis.audit.live_model import RecipeSource, recipe_of
from anchorkit.assign.assigner import AssignerTraits
from anchorkit.data import Dataset, read_dataset
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.part import declared
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe

QUICK = 0.3
"""An `effort` that takes about a second, and comes close to the full search."""

MAX_ANCHORS_PER_CELL = 36

_PAIRS = 540_000  # the box-anchor pairs scored for one candidate at full effort
_GENERATIONS = 100
_POPULATION = 24
_STEP_SIZES = (0.3, 0.1)  # CMA-ES runs twice: once to explore, and once to converge.
# Changing a parameter by a factor of e must gain this much, so anchors that no box needs stay as they are.
_MOVE_PENALTY = 4e-4
_VIOLATION_PENALTY = 10  # larger than any value of the objective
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
    progress: Progress | None = None,
) -> Recipe:
    """Return the recipe with anchors fitted to all of `data`. Unlike `fit`, this does not check the result.

    Args:
        effort: scales the sample of boxes and the number of candidates. See `fit` for the other arguments.
    """
    dataset, recipe = load_inputs(data, recipe)
    check_settings(anchors_per_cell, scale_jitter, seed)
    if not 0 < effort <= 100:
        raise AnchorkitError(f"effort must be above 0 and at most 100, not {effort!r}.")
    options = spaces(recipe, anchors_per_cell)
    if for_new_shapes := declared(AssignerTraits, recipe.assigner).for_new_shapes:
        recipe = recipe.replace(assigner=for_new_shapes())

    rng = np.random.default_rng(seed)
    boxes = every_box(dataset, recipe)
    count = max(500, round(effort * _PAIRS / len(options[0].levels)))
    sample = draw(boxes, count, recipe.generator.strides[0], scale_jitter, rng)
    objective = Objective(recipe, sample, survival_by_level(recipe, boxes, dataset.box_images))
    searches = [_Search(space, objective, sample.sides.T, rng, space.initial) for space in options]

    report = progress or (lambda stage, done, total: None)
    stages = len(searches) + len(_STEP_SIZES)
    for done, search in enumerate(searches, start=1):
        search.scan()
        search.descend(sweeps=2)
        report("Fitting", done, stages)
    search = max(searches, key=lambda option: option.score)
    for done, step_size in enumerate(_STEP_SIZES, start=len(searches) + 1):
        search.evolve(step_size, round(_GENERATIONS * effort**0.5))
        search.descend(sweeps=6)
        report("Fitting", done, stages)
    return recipe.replace(
        generator=search.space.generator(search.best_vector), fitted_size=recipe.resize.input_size
    )


def load_inputs(data: Dataset | StrPath, recipe: RecipeSource) -> tuple[Dataset, Recipe]:
    """Open the dataset and the recipe of a fit, and refuse a dataset with no boxes."""
    recipe = recipe_of(recipe)
    dataset = data if isinstance(data, Dataset) else read_dataset(data)
    if not len(dataset.boxes):
        raise AnchorkitError(
            "The dataset has no usable boxes to fit anchors to. An audit lists any it skipped."
        )
    return dataset, recipe


def check_settings(anchors_per_cell: int | None, scale_jitter: float, seed: int) -> None:
    """Refuse settings of the search that are out of range."""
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
    """The best parameters found so far in one search space, and the methods that improve on them."""

    space: Space
    objective: Objective
    box_sides: Array  # (N, 2)
    rng: np.random.Generator
    best_vector: Array
    score: float = -np.inf

    def evaluate(self, vectors: Array) -> Array:
        """Return the (P,) scores of (P, D) parameter vectors, and remember the best vector so far."""
        vectors = self.space.constrain(vectors)
        sides = self.space.sides(vectors)
        scores = self.objective(sides, self.space.levels)
        scores -= _MOVE_PENALTY * np.abs(vectors - self.space.initial).sum(axis=1)
        scores -= _VIOLATION_PENALTY * self.space.violations(sides)
        best = scores.argmax()
        if scores[best] > self.score:
            self.best_vector = vectors[best]
            self.score = scores[best]
        return scores

    def scan(self) -> None:
        """Try the current anchors at every scale and aspect ratio, since the boxes may be far from them."""
        space = self.space
        self.evaluate(space.initial[None])
        for growth in np.arange(-3.5, 2.1, 0.5):
            self.evaluate(space.initial + growth * space.grow + np.arange(-4, 4.1)[:, None] * space.stretch)

    def descend(self, sweeps: int) -> None:
        """Run coordinate descent on groups and single parameters. It crosses the plateaus of rounding."""
        for _ in range(sweeps):
            start = self.score
            # From the coarsest level down, since a size can be reset only after the larger ones.
            for group in filter(len, reversed(self.space.groups)):
                boxes = self.rng.choice(self.box_sides, _BOXES_TO_TRY)
                self._move(group, self.space.jumps(group, boxes))
                if len(group) > 1:
                    for single in group[::-1, None]:
                        self._move(single, self.space.initial[None, single])
            if self.score - start < _MOVE_PENALTY / 10:
                return

    def evolve(self, step_size: float, generations: int) -> None:
        """Run CMA-ES, which moves all the parameters together."""
        seed = int(self.rng.integers(2**31))
        strategy = CMA(self.best_vector.copy(), step_size, seed=seed, population_size=_POPULATION)
        for _ in range(generations):
            vectors = np.array([strategy.ask() for _ in range(_POPULATION)])
            strategy.tell(list(zip(vectors, -self.evaluate(vectors), strict=True)))
            if strategy.should_stop():
                return

    def _move(self, indices: NDArray[np.int64], jumps: Array) -> None:
        values = np.vstack([jumps, self.best_vector[indices] + _STEPS])
        vectors = np.tile(self.best_vector, (len(values), 1))
        vectors[:, indices] = values
        self.evaluate(vectors)
