"""Tries changes to a recipe on a sample of the data, and measures their coverage and their cost."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from anchorkit.analysis.anchor_search.search import QUICK, fit_anchors
from anchorkit.analysis.audit.tally import Tally, tally
from anchorkit.analysis.audit.tiles import TileSummary, are_images_large, measure_on_tiles, tiling_for
from anchorkit.analysis.match_rules import covered_means
from anchorkit.assign.assigner import AssignerTraits
from anchorkit.assign.atss import ATSSAssigner
from anchorkit.assign.wasserstein import WassersteinAssigner
from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import Size
from anchorkit.geometry.layout import as_size
from anchorkit.geometry.resize import nominal_size
from anchorkit.part import declared
from anchorkit.progress import Progress
from anchorkit.recipes.changes import FINER_LEVEL, with_changes
from anchorkit.recipes.levels import add_finer_level
from anchorkit.recipes.recipe import Recipe
from anchorkit.tiling.plan import Tiling
from anchorkit.tiling.views import occupied_tiles

SAMPLE_IMAGES = 1000
_SEED = 0
_INPUT_GROWTH = 1.5
_NEARLY_ALL = 0.9
_NOTABLE_GAIN = 0.01


@dataclass(frozen=True)
class Remedy:
    """One change to a recipe, and the sample's verdicts under it.

    Attributes:
        kind: "current", "fitted-anchors", "finer-level", "larger-input", "tiles", "guarantee" or
            "assigner".
        change: the change, in words.
        recipe: the changed recipe, ready for `save_recipe` or `export_config`.
        sharing: the boxes that train an anchor together with another box.
        changes: the change as NAME=VALUE settings, where it is one.
        image_size: the new input size, where that is the change.
        tiles: the new tiles, where they are the change.
    """

    kind: str
    change: str
    recipe: Recipe
    tally: Tally
    anchors_per_image: float
    sharing: int = 0
    changes: tuple[str, ...] = ()
    image_size: int | Size | None = None
    tiles: TileSummary | None = None

    @property
    def options(self) -> str:
        """The change as the command line's options spell it."""
        if self.kind == "fitted-anchors":
            return "--fit-anchors"
        if self.tiles:
            return f"--tile {self.tiles.size} --overlap {self.tiles.overlap:g}"
        if self.image_size:
            return f"--image-size {size_option(self.image_size)}"
        return " ".join(f"--set {change}" for change in self.changes)

    def is_comparable_to(self, other: "Remedy") -> bool:
        """Tell whether "covered" means the same for both."""
        return covered_means(self.recipe.rule) == covered_means(other.recipe.rule)

    def to_dict(self) -> dict[str, Any]:
        """Return the remedy as plain data."""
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

    @property
    def best(self) -> Remedy | None:
        """The cheapest remedy that gains nearly as much coverage as any, or None if none gains a point."""
        now = self.current
        options = [now, *(remedy for remedy in self.remedies if remedy.is_comparable_to(now))]
        largest_gain = max(option.tally.covered for option in options) - now.tally.covered
        enough = now.tally.covered + _NEARLY_ALL * largest_gain
        good = [option for option in options if option.tally.covered >= enough]
        best = min(good, key=lambda option: option.anchors_per_image)
        return best if best.tally.share("covered") - now.tally.share("covered") >= _NOTABLE_GAIN else None

    def to_dict(self) -> dict[str, Any]:
        """Return the advice as plain data."""
        remedies = [remedy.to_dict() for remedy in self.remedies]
        return {"images": self.images, "current": self.current.to_dict(), "remedies": remedies}


class _Proposal(NamedTuple):
    kind: str
    change: str
    make: Callable[[], Recipe]
    changes: tuple[str, ...] = ()
    image_size: int | Size | None = None


def advise(
    dataset: Dataset,
    recipe: Recipe,
    trainer: str | None,
    progress: Progress | None = None,
    tiling: Tiling | None = None,
) -> Advice:
    """Measure each remedy that applies to the recipe, on a seeded sample of the images that have boxes."""
    labelled = np.flatnonzero(np.diff(dataset.offsets))
    sample = dataset.subset(np.sort(np.random.default_rng(_SEED).permutation(labelled)[:SAMPLE_IMAGES]))

    def measured(proposal: _Proposal, on_tiles: Tiling | None = tiling) -> Remedy:
        changed = proposal.make()
        outcomes = measure_on_tiles(sample, changed, on_tiles, explain=False, trainer=trainer)
        return Remedy(
            proposal.kind,
            proposal.change,
            changed,
            tally(outcomes),
            anchors_per_image=float(outcomes.level_anchors.sum() / len(sample)),
            sharing=int(outcomes.sharing.sum()),
            changes=proposal.changes,
            image_size=proposal.image_size,
        )

    proposals = [_finer_level(recipe), _larger_input(recipe)]
    if recipe.rule.test != "centre":  # Otherwise only the cells' centres count, and not the anchors' shapes.
        fit = partial(fit_anchors, occupied_tiles(sample, tiling), recipe, seed=_SEED, effort=QUICK)
        proposals = [_Proposal("fitted-anchors", "fitted anchors", fit), *proposals, *_assigners(recipe)]
    remedies = []
    for done, proposal in enumerate(proposals):
        if progress:
            progress("Trying remedies", done, len(proposals))
        try:
            remedies.append(measured(proposal))
        except AnchorkitError:
            continue  # The change exceeds a limit, or does not fit the recipe's other parts.
    current = measured(_Proposal("current", "as it is", lambda: recipe))
    if tiling is None and are_images_large(sample, recipe):
        chosen = tiling_for(sample, recipe, "auto", None, trainer, progress)
        if chosen and chosen.counts(sample.image_sizes).max() > 1:
            on_tiles = measured(_Proposal("tiles", str(chosen), lambda: recipe), chosen)
            remedies.append(replace(on_tiles, tiles=TileSummary.of(sample, chosen)))
    return Advice(len(sample), current, tuple(remedies))


def size_option(size: int | Size) -> str:
    """Return a size as the command line takes it: "640" or "480x640"."""
    return str(size) if isinstance(size, int) else f"{size[0]}x{size[1]}"


def _finer_level(recipe: Recipe) -> _Proposal:
    change = f"a finer level, stride {recipe.generator.strides[0] // 2}"
    return _Proposal("finer-level", change, partial(add_finer_level, recipe), (FINER_LEVEL,))


def _larger_input(recipe: Recipe) -> _Proposal:
    def grown(side: int) -> int:
        return 32 * round(side * _INPUT_GROWTH / 32 + 0.01)

    height, width = map(grown, as_size(nominal_size(recipe.resize)))
    size = height if height == width else (height, width)
    make = partial(recipe.replace, image_size=size, fitted_size=None)
    return _Proposal("larger-input", f"an input size of {size_option(size)}", make, image_size=size)


def _assigners(recipe: Recipe) -> Iterator[_Proposal]:
    def proposal(kind: str, change: str, setting: str) -> _Proposal:
        return _Proposal(kind, change, partial(with_changes, recipe, [setting]), (setting,))

    for name, value in declared(AssignerTraits, recipe.assigner).remedies.items():
        # A border rule may refuse the change. `advise` finds that out, and leaves the remedy out.
        changed = recipe.replace(**{name: value}, border=None)
        if changed.rule != recipe.rule:  # The criterion may overrule the change.
            kind = "guarantee" if changed.rule.guarantees else "assigner"
            yield proposal(kind, f"{name}={value}", f"{name}={value}".lower())
    for name, other in {"atss": ATSSAssigner, "wasserstein": WassersteinAssigner}.items():
        if other is not type(recipe.assigner):
            yield proposal("assigner", other.__name__, f"assigner={name}")
