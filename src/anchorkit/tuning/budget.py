"""The short list: each choice of levels, at the largest input size that a budget of compute allows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from anchorkit.analysis.audit.audit import audit_on
from anchorkit.analysis.audit.result import Audit
from anchorkit.analysis.audit.tiles import are_images_large, tiling_for
from anchorkit.analysis.fitting.acceptance import regressions
from anchorkit.analysis.fitting.candidates import Candidate, recommend, worth_listing
from anchorkit.analysis.fitting.fit import Fit, fit_on
from anchorkit.data.splits import FittingSplit
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.resize import nominal_size
from anchorkit.progress import Progress
from anchorkit.recipes.levels import add_finer_level, keep_levels
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import option, percent
from anchorkit.tiling.plan import TileSize, Tiling, same_tiles
from anchorkit.tuning.compute import Network, cost_of_image
from anchorkit.tuning.sizing import SMALLEST_SIDE, largest_within, stretched_within

LEEWAY = 1.08
"""A candidate may exceed the budget by this factor, since inputs grow in steps of 32 pixels."""

_FINEST_STRIDE = 4
_BACKBONE_STRIDE = 32  # Coarser levels are extra layers, which can be dropped.
_NOTABLE_GROWTH = 1.15  # A larger input is a candidate only if it uses this much more compute.
_UNUSED_SHARE = 0.001  # of the positives
_NOTABLE_ENLARGEMENT = 1.05
_FINE_TUNING_BUDGET = 2.0  # for a model that cannot take a finer level
_SMALL_SHARE = 0.05  # of the boxes


@dataclass(frozen=True)
class Geometries:
    """The levels and input sizes that a recipe's network can take, and what they cost on some images.

    Attributes:
        trainer: who will train them, as `audit` takes it.
        tiling: the tiles that every geometry is put on.
    """

    given: Recipe
    network: Network
    images: FittingSplit
    trainer: str | None = None
    tiling: Tiling | None = None

    def audit(self, recipe: Recipe, progress: Progress | None = None) -> Audit:
        """Return a recipe's audit on the validation images."""
        return audit_on(self.images.validation, recipe, self.tiling, self.trainer, progress)

    def cost(self, recipe: Recipe) -> float:
        """Return the mean multiply-adds of an image under a recipe."""
        return cost_of_image(self.network, recipe, self.images.whole.image_sizes, self.tiling)

    def on_tiles(self, tile: TileSize | None, overlap: float | None) -> "Geometries":
        """Return the same geometries on the tiles that these options mean for the images to fit to."""
        return replace(self, tiling=tiling_for(self.images.fitting, self.given, tile, overlap, self.trainer))

    def finer(self) -> Recipe | None:
        """Return the given recipe with a finer level, or None if it cannot have one."""
        if self.given.generator.strides[0] >= 2 * _FINEST_STRIDE:
            with suppress(AnchorkitError):
                finer = add_finer_level(self.given)
                self.cost(finer)  # The network may refuse the level too.
                return finer
        return None

    def budget_for_finer_level(self) -> float:
        """Return the budget that pays for a finer level at the given input size."""
        finer = self.finer()
        return self.cost(finer) / self.cost(self.given) if finer else _FINE_TUNING_BUDGET

    def within(self, budget: float, *, may_stretch: bool) -> list[Recipe]:
        """Return the geometries to try, starting with the one that changes least."""
        given = self.given
        most = self.cost(given) * budget * LEEWAY
        recipes = [given if budget * LEEWAY >= 1 else None, self._resized(given, most)]
        if finer := self.finer():
            recipes.append(self._resized(finer, most))
        if len(given.generator.strides) > 2:
            with suppress(AnchorkitError):  # A user's own generator may have fixed levels.
                coarser = keep_levels(given, slice(1, None))
                recipes.append(self._resized(coarser, min(most, self.cost(coarser))))
        if may_stretch:
            recipes.append(stretched_within(given, self.images.fitting, self.cost, most))
        found = list(filter(None, recipes))
        return [recipe for index, recipe in enumerate(found) if recipe not in found[:index]]

    def _resized(self, recipe: Recipe, most: float) -> Recipe | None:
        """Return the recipe at the largest size within `most`, or as it is if that would change little."""
        current = self.cost(recipe)
        if current <= most < _NOTABLE_GROWTH * current:
            return recipe
        resized = largest_within(recipe, self.cost, most)
        if current <= most and (resized is None or self.cost(resized) < _NOTABLE_GROWTH * current):
            return recipe
        return resized


def fit_within(
    geometries: Geometries,
    budget: float,
    *,
    tiled: Geometries | None = None,
    for_trial: bool = False,
    **options: Any,
) -> Fit:
    """Return the fit that recommends one of the geometries within a budget.

    Args:
        tiled: the geometries on the tiles that the user asked for. The budget is then for each tile, and only
            the given recipe stays as it is. By default, tiles are a candidate for large images.
        for_trial: also list the candidates that only training can judge.
        options: the keywords of `fit_on`.
    """
    given, images = geometries.given, geometries.images
    unit = geometries.cost(given)
    anchor_fits: dict[Candidate, Fit | None] = {}
    searched = tiled or geometries
    # YOLO's trainers cannot stretch images, and their assigners are not by IoU.
    for recipe in searched.within(budget, may_stretch=for_trial and given.rule.test == "iou"):
        candidate, fitted = _candidate(searched, recipe, unit, options)
        anchor_fits[candidate] = fitted
    tile_notes = []
    if tiled is None and geometries.tiling is None and are_images_large(images.whole, given):
        automatic = geometries.on_tiles("auto", None)
        compute = automatic.cost(given) / unit
        if 1 < compute <= budget * LEEWAY:
            candidate, fitted = _candidate(automatic, given, unit, options)
            anchor_fits[candidate] = fitted
        elif compute > 1:
            tile_notes.append(
                f"The images are large. On {automatic.tiling}, the given recipe serves "
                f"{percent(automatic.audit(given).served.mean())} of the boxes, at {compute:.1f} times the "
                f"compute. That is beyond the budget, so give {option('tile', 'auto')} to fit to tiles."
            )
    if not anchor_fits:
        raise AnchorkitError(f"A budget of {budget:g} allows no input of {SMALLEST_SIDE} pixels. Raise it.")

    before = geometries.audit(given)
    listed = worth_listing(list(anchor_fits))
    chosen, reasons = recommend(listed, images.units)
    notes = [images.description]
    if (anchor_fit := anchor_fits[chosen]) and anchor_fit.recipe == chosen.recipe:
        notes += anchor_fit.notes[1:]
    notes += [*reasons, *_enlargement_note(images, given, chosen), *tile_notes]
    if for_trial:
        listed = [one for one in anchor_fits if one in listed or _may_help_small_boxes(one, before)]
    else:
        notes.append(f"Compute is counted on {geometries.network.description}, and on these images.")
        notes.append(
            "The labels cannot say what a network gains from finer cells or loses with fewer pixels. "
            f"{option('trial', True)} finds out by training."
        )

    served_before = percent(before.served.mean())
    if chosen.recipe == given and same_tiles(chosen.audit.tiling, geometries.tiling):
        summary = (
            f"Keep the recipe as it is: it serves {served_before} of the boxes, and no candidate within the "
            "budget serves enough more."
        )
    else:
        summary = (
            f"Recommended: {chosen.name}, at {chosen.compute:.2f} times the compute. It serves "
            f"{percent(chosen.served)} of the boxes, where the given recipe serves {served_before}."
        )
    unchanged = Fit(given, before, before, True, images.held_out, summary, tuple(notes), (), tuple(listed))
    return with_choice(unchanged, chosen.recipe, chosen.audit)


def _candidate(
    geometries: Geometries, recipe: Recipe, unit: float, options: dict[str, Any]
) -> tuple[Candidate, Fit | None]:
    """Return a geometry with its anchors fitted, and that fit if it has anchors."""
    given = geometries.given
    if given.has_points and options["anchors_per_cell"] is None:
        fitted = None
        found = geometries.audit(recipe, options["progress"])
    else:
        fitted = fit_on(geometries.images, recipe, geometries.tiling, **options)
        recipe, found = fitted.recipe, fitted.after
    if recipe.generator.strides != given.generator.strides:
        recipe, found = _without_unused_levels(recipe, found, geometries)
    name = geometry_name(recipe)
    if _newly_stretches(recipe, given):
        name += ", stretched"
    if geometries.tiling:
        name += f", on tiles of {geometries.tiling.size} px"
    return Candidate(name, recipe, geometries.cost(recipe) / unit, found), fitted


def with_choice(fit: Fit, recipe: Recipe, after: Audit) -> Fit:
    """Return the fit with this recipe as its result, and with the warnings about that recipe."""
    before = fit.before
    warnings = list(regressions(before, after))
    if _newly_stretches(recipe, before.recipe):
        height, width = recipe.resize.input_size
        warnings.append(
            f"This recipe stretches every image to {height} × {width} (height × width). anchorkit's trainer "
            "does that. In another trainer, set the resize yourself."
        )
    kept = recipe == before.recipe and same_tiles(after.tiling, before.tiling)
    return replace(
        fit, recipe=recipe, after=before if kept else after, kept_current=kept, warnings=tuple(warnings)
    )


def geometry_name(recipe: Recipe) -> str:
    """Return a recipe's levels and input size in words, such as "strides 4-32 at 640 px"."""
    strides = recipe.generator.strides
    levels = f"strides {strides[0]}-{strides[-1]}" if len(strides) > 1 else f"stride {strides[0]}"
    size = nominal_size(recipe.resize)
    sides = [size] if isinstance(size, int) else dict.fromkeys(size)
    return f"{levels} at {'x'.join(map(str, sides))} px"


def _newly_stretches(recipe: Recipe, given: Recipe) -> bool:
    return type(recipe.resize) is not type(given.resize)


def _may_help_small_boxes(candidate: Candidate, before: Audit) -> bool:
    """Return whether it gives a finer level to boxes that have only a few anchor points each.

    Such boxes count as served, and yet a finer level can detect them far better.
    """
    stride = before.recipe.generator.strides[0]
    is_finer = candidate.recipe.generator.strides[0] < stride
    small = before.sides.min(axis=1) < 2 * stride
    return before.recipe.has_points and is_finer and bool(small.mean() >= _SMALL_SHARE)


def _without_unused_levels(recipe: Recipe, found: Audit, geometries: Geometries) -> tuple[Recipe, Audit]:
    """Drop the levels beyond the backbone's last that almost no box trains, and audit what is left."""
    levels = list(found.level_use)
    few = _UNUSED_SHARE * found.positives.sum()
    while len(levels) > 1 and levels[-1].stride > _BACKBONE_STRIDE and levels[-1].positives <= few:
        levels.pop()
    if len(levels) < len(found.level_use):
        with suppress(AnchorkitError):
            fewer = keep_levels(recipe, slice(len(levels))).replace(fitted_size=recipe.fitted_size)
            geometries.cost(fewer)  # The network may need those levels.
            return fewer, geometries.audit(fewer)
    return recipe, found


def _enlargement_note(images: FittingSplit, given: Recipe, chosen: Candidate) -> Iterator[str]:
    tiling = chosen.audit.tiling
    sizes = images.validation.image_sizes.clip(max=tiling.size) if tiling else images.validation.image_sizes
    old, new = ((one.resize.place(sizes).resized / sizes).mean() for one in (given, chosen.recipe))
    if new > max(old, _NOTABLE_ENLARGEMENT):
        yield f"That size enlarges the images {new:.1f} times, which adds cells but no detail."
