"""Remedies, each run on a sample of the data, with what it gains and what it costs in anchors."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anchorkit.analysis.anchor_search.search import QUICK, fit_anchors
from anchorkit.analysis.audit.outcomes import measure
from anchorkit.analysis.audit.tally import Tally, tally
from anchorkit.analysis.match_rules import covered_means
from anchorkit.assign.atss import ATSSAssigner
from anchorkit.assign.wasserstein import WassersteinAssigner
from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.progress import Progress
from anchorkit.recipes.changes import FINER_LEVEL, with_changes
from anchorkit.recipes.levels import add_finer_level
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
        sharing: the boxes that train an anchor together with another box.
        options: what makes the change in `anchorkit train`.
    """

    kind: str
    change: str
    recipe: Recipe
    tally: Tally
    anchors_per_image: float
    sharing: int = 0
    options: str = ""

    def is_comparable_to(self, other: "Remedy") -> bool:
        """Tell whether "covered" means the same for both."""
        return covered_means(self.recipe.rule) == covered_means(other.recipe.rule)

    def to_dict(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "change": self.change,
            **asdict(self.tally),
            "anchors_per_image": self.anchors_per_image,
            "sharing": self.sharing,
            "options": self.options,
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


class _Proposal(NamedTuple):
    kind: str
    change: str
    options: str
    make: Callable[[], Recipe]


def advise(dataset: Dataset, recipe: Recipe, progress: Progress | None = None) -> Advice:
    """Measure each remedy that applies to the recipe, on a seeded sample of the images that have boxes."""
    labelled = np.flatnonzero(np.diff(dataset.offsets))
    images = np.sort(np.random.default_rng(_SEED).permutation(labelled)[:SAMPLE_IMAGES])
    sample = dataset.subset(images)

    def measured(proposal: _Proposal) -> Remedy:
        changed = proposal.make()
        outcomes = measure(sample, changed, explain=False)
        anchors, sharing = float(outcomes.level_anchors.sum() / len(sample)), int(outcomes.sharing.sum())
        return Remedy(
            proposal.kind, proposal.change, changed, tally(outcomes), anchors, sharing, proposal.options
        )

    proposals = [_finer_level(recipe), _larger_input(recipe)]
    if recipe.rule.test != "centre":  # Otherwise only the cells' centres count, and not the anchors' shapes.
        fit = partial(fit_anchors, sample, recipe, seed=_SEED, effort=QUICK)
        fitted = _Proposal("fitted-anchors", "fitted anchors", "--fit-anchors", fit)
        proposals = [fitted, *proposals, *_assigners(recipe)]
    remedies = []
    for done, proposal in enumerate(proposals):
        if progress:
            progress("Trying remedies", done, len(proposals))
        try:
            remedies.append(measured(proposal))
        except AnchorkitError:
            continue  # The change passes a limit, or does not go with the recipe's other parts.
    return Advice(
        len(sample), measured(_Proposal("current", "as it is", "", lambda: recipe)), tuple(remedies)
    )


def _finer_level(recipe: Recipe) -> _Proposal:
    change = f"a finer level, stride {recipe.generator.strides[0] // 2}"
    return _Proposal("finer-level", change, f"--set {FINER_LEVEL}", partial(add_finer_level, recipe))


def _larger_input(recipe: Recipe) -> _Proposal:
    def grown(side: int) -> int:
        return 32 * round(side * _INPUT_GROWTH / 32 + 0.01)

    nominal = getattr(recipe.resize, "nominal_size", recipe.resize.input_size)
    height, width = map(grown, (nominal, nominal) if isinstance(nominal, int) else nominal)
    size = height if height == width else (height, width)
    option = f"--image-size {size_option(size)}"
    return _Proposal(
        "larger-input", option, option, partial(recipe.replace, image_size=size, fitted_size=None)
    )


def size_option(size: int | tuple[int, int]) -> str:
    """Return the value of --image-size."""
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"


def _assigners(recipe: Recipe) -> Iterator[_Proposal]:
    def proposal(kind: str, change: str, setting: str) -> _Proposal:
        return _Proposal(kind, change, f"--set {setting}", partial(with_changes, recipe, [setting]))

    for name, value in getattr(recipe.assigner, "remedies", {}).items():
        changed = recipe.replace(
            **{name: value}, border=None
        )  # A border may refuse it, which `advise` finds.
        if changed.rule != recipe.rule:  # The criterion may overrule it.
            kind = "guarantee" if changed.rule.guarantees else "assigner"
            yield proposal(kind, f"{name}={value}", f"{name}={value}".lower())
    for name, other in {"atss": ATSSAssigner, "wasserstein": WassersteinAssigner}.items():
        if other is not type(recipe.assigner):
            yield proposal("assigner", other.__name__, f"assigner={name}")
