"""Remedies, each run on a sample of the data, with what it gains and what it costs in anchors."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from anchorkit.analysis.fitting.search import QUICK, fit_anchors
from anchorkit.analysis.outcomes import Progress, measure
from anchorkit.analysis.rules import covered_means
from anchorkit.analysis.tally import Tally, tally
from anchorkit.assign.atss import ATSSAssigner
from anchorkit.assign.wasserstein import WassersteinAssigner
from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.part import with_finer_level
from anchorkit.recipes.recipe import Recipe

SAMPLE_IMAGES = 1000
_SEED = 0
_INPUT_GROWTH = 1.5


@dataclass(frozen=True)
class Remedy:
    """One change to a recipe, and how the sample fares with it.

    Attributes:
        kind: "current", "fitted-anchors", "finer-level", "larger-input", "guarantee" or "assigner".
        change: the change, in words.
        recipe: the changed recipe, ready for `save_recipe` or `export_config`.
    """

    kind: str
    change: str
    recipe: Recipe
    tally: Tally
    anchors_per_image: float

    def is_comparable_to(self, other: "Remedy") -> bool:
        """Tell whether "covered" means the same for both."""
        return covered_means(self.recipe.rule) == covered_means(other.recipe.rule)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "change": self.change,
            **asdict(self.tally),
            "anchors_per_image": self.anchors_per_image,
        }


@dataclass(frozen=True)
class Advice:
    """The current recipe and its remedies, all measured on the same `images` images."""

    images: int
    current: Remedy
    remedies: tuple[Remedy, ...]

    def to_dict(self) -> dict[str, Any]:
        remedies = [remedy.to_dict() for remedy in self.remedies]
        return {"images": self.images, "current": self.current.to_dict(), "remedies": remedies}


# A remedy's kind, its change in words, and how to make its recipe.
Proposal = tuple[str, str, Callable[[], Recipe]]


def advise(dataset: Dataset, recipe: Recipe, progress: Progress | None = None) -> Advice:
    """Measure each remedy that applies to the recipe, on a seeded sample of the images that have boxes."""
    labelled = np.flatnonzero(np.diff(dataset.offsets))
    images = np.sort(np.random.default_rng(_SEED).permutation(labelled)[:SAMPLE_IMAGES])
    sample = dataset.subset(images)

    def measured(kind: str, change: str, changed: Recipe) -> Remedy:
        outcomes = measure(sample, changed, explain=False)
        return Remedy(
            kind, change, changed, tally(outcomes), float(outcomes.level_anchors.sum() / len(sample))
        )

    proposals = [*_finer_level(recipe), _larger_input(recipe)]
    if recipe.rule.test != "centre":  # Otherwise only the cells' centres count, and not the anchors' shapes.
        fit = partial(fit_anchors, sample, recipe, seed=_SEED, effort=QUICK)
        proposals = [("fitted-anchors", "fitted anchors", fit), *proposals, *_assigners(recipe)]
    remedies = []
    for done, (kind, change, make) in enumerate(proposals):
        if progress:
            progress("Trying remedies", done, len(proposals))
        try:
            remedies.append(measured(kind, change, make()))
        except AnchorkitError:
            continue  # The change passes a limit, or does not go with the recipe's other parts.
    return Advice(len(sample), measured("current", "as it is", recipe), tuple(remedies))


def _finer_level(recipe: Recipe) -> Iterator[Proposal]:
    """Put a level of half the stride, with anchors of half the size, in front of the finest."""

    def make() -> Recipe:
        names = "generator", "assigner", "coder", "criterion", "one_to_one"
        return recipe.replace(**{name: with_finer_level(getattr(recipe, name)) for name in names})

    if hasattr(recipe.generator, "with_finer_level"):
        yield "finer-level", f"a finer level, stride {recipe.generator.strides[0] // 2}", make


def _larger_input(recipe: Recipe) -> Proposal:
    def grown(side: int) -> int:
        return 32 * round(side * _INPUT_GROWTH / 32 + 0.01)

    nominal = getattr(recipe.resize, "nominal_size", recipe.resize.input_size)
    height, width = map(grown, (nominal, nominal) if isinstance(nominal, int) else nominal)
    size = height if height == width else (height, width)
    text = size if isinstance(size, int) else f"{size[0]}x{size[1]}"
    return "larger-input", f"--image-size {text}", partial(recipe.replace, image_size=size)


def _assigners(recipe: Recipe) -> Iterator[Proposal]:
    for name, value in getattr(recipe.assigner, "remedies", {}).items():
        changed = recipe.replace(
            **{name: value}, border=None
        )  # A border may refuse it, which `advise` finds.
        if changed.rule != recipe.rule:  # The criterion may overrule it.
            kind = "guarantee" if changed.rule.guarantees else "assigner"
            yield kind, f"{name}={value}", partial(recipe.replace, **{name: value})
    for other in (ATSSAssigner(), WassersteinAssigner()):
        if type(other) is not type(recipe.assigner):
            yield "assigner", type(other).__name__, partial(recipe.replace, assigner=other)
