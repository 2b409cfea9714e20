"""The short list: each choice of levels at the input size that a budget of compute allows it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from anchorkit.analysis.audit.advice import size_option
from anchorkit.analysis.audit.audit import Audit, audit
from anchorkit.analysis.fitting import acceptance as judging
from anchorkit.analysis.fitting.candidates import Candidate, recommended, worth_having
from anchorkit.analysis.fitting.fit import Fit, fit_on
from anchorkit.analysis.fitting.holdout import Division
from anchorkit.errors import AnchorkitError
from anchorkit.models.flops import multiply_adds
from anchorkit.recipes.levels import add_finer_level, keep_levels
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import percent
from anchorkit.tuning.sizing import SMALLEST_SIDE, largest_within, size_of, stretched_within

LEEWAY = 1.08  # Inputs grow in steps of 32 pixels, so a budget can seldom be met exactly.
_NOTABLE_GROWTH = 1.15  # of the compute
_FINEST_STRIDE, _BACKBONE_STRIDE = 4, 32
_IDLE_SHARE = 0.001  # of the positives
_NOTABLE_ENLARGEMENT = 1.05

UNKNOWN = (
    "The labels cannot say how much a network loses with fewer pixels, or gains from finer cells: that "
    "differs from one dataset to the next. --trial finds out by training."
)


def fit_within(
    images: Division, given: Recipe, budget: float, *, may_stretch: bool = False, **options: Any
) -> Fit:
    """Return the fit that recommends one of the geometries within `budget`. `options` are `fit_on`'s."""
    unit, has_points = multiply_adds(given), getattr(given.generator, "is_points", False)
    fits: dict[Candidate, Fit | None] = {}
    stretched = stretched_within(given, images.fitting, unit * budget * LEEWAY) if may_stretch else None
    for recipe in (*_geometries(given, unit, budget), *filter(None, [stretched])):
        if has_points and options["anchors_per_cell"] is None:
            fitted, found = None, audit(images.judging, recipe, advice=False, progress=options["progress"])
        else:
            fitted = fit_on(images, recipe, **options)
            recipe, found = fitted.recipe, fitted.after
        if recipe.generator.strides != given.generator.strides:
            recipe = _without_idle_levels(recipe, found)
            found = audit(images.judging, recipe, advice=False)
        name = geometry_name(recipe) + ", stretched" * _newly_stretches(recipe, given)
        fits[Candidate(name, recipe, multiply_adds(recipe) / unit, found)] = fitted
    if not fits:
        raise AnchorkitError(f"A budget of {budget:g} allows no input of {SMALLEST_SIDE} pixels. Raise it.")

    candidates = worth_having(list(fits))
    chosen, before = recommended(candidates, images.units), audit(images.judging, given, advice=False)
    own = fits[chosen]
    notes = (
        images.description,
        *(own.notes[1:] if own and own.recipe == chosen.recipe else ()),
        *_enlargement(images, given, chosen),
        UNKNOWN,
    )
    start = Fit(given, before, before, True, images.held_out, "", notes, (), tuple(candidates))
    outcome = with_choice(start, chosen.recipe, chosen.audit)
    was = percent(before.served.mean())
    if outcome.kept_current:
        summary = (
            f"Keep the recipe as it is: it serves {was} of the boxes, and nothing within the budget serves "
            "enough more."
        )
    else:
        summary = (
            f"Recommended: {chosen.name}, at {chosen.compute:.2f} times the compute. It serves "
            f"{percent(chosen.served)} of the boxes, where the given recipe serves {was}."
        )
    return replace(outcome, summary=summary)


def with_choice(fit: Fit, recipe: Recipe, after: Audit) -> Fit:
    """Return the fit with this recipe as its result, and with the warnings that go with that."""
    before = fit.before
    warnings: list[str] = []
    if before.rule.test == after.rule.test:
        warnings += judging.losers(before, *map(judging.audited_matches, (before, after)))
    warnings += judging.more_sharing(before, after)
    if _newly_stretches(recipe, before.recipe):
        height, width = recipe.resize.input_size
        warnings.append(
            f"This recipe stretches every image to {height} × {width} (height × width). anchorkit's trainer "
            "does that. In another, set the resize yourself."
        )
    kept = recipe == before.recipe
    return replace(
        fit, recipe=recipe, after=before if kept else after, kept_current=kept, warnings=tuple(warnings)
    )


def geometry_name(recipe: Recipe) -> str:
    strides, size = recipe.generator.strides, size_of(recipe)
    levels = f"strides {strides[0]}-{strides[-1]}" if len(strides) > 1 else f"stride {strides[0]}"
    square = not isinstance(size, int) and size[0] == size[1]
    return f"{levels} at {size_option(size[0] if square else size)} px"  # type: ignore[index]


def _geometries(given: Recipe, unit: int, budget: float) -> Iterator[Recipe]:
    """Yield those to try, the least changed first."""
    most = unit * budget * LEEWAY
    if unit <= most:
        yield given
    resized = largest_within(given, most)
    if resized and (unit > most or multiply_adds(resized) >= _NOTABLE_GROWTH * unit):
        yield resized
    others = []
    with suppress(AnchorkitError):  # A user's own generator may have fixed levels.
        if given.generator.strides[0] >= 2 * _FINEST_STRIDE:
            others.append(largest_within(add_finer_level(given), most))
        if len(given.generator.strides) > 2:
            coarser = keep_levels(given, slice(1, None))
            others.append(coarser if multiply_adds(coarser) <= most else largest_within(coarser, most))
    yield from filter(None, others)


def _newly_stretches(recipe: Recipe, given: Recipe) -> bool:
    return type(recipe.resize) is not type(given.resize)


def _without_idle_levels(recipe: Recipe, found: Audit) -> Recipe:
    """Drop the levels past the backbone's last that next to no box trains."""
    levels, total = list(found.level_use), found.positives.sum()
    while (
        len(levels) > 1
        and levels[-1].stride > _BACKBONE_STRIDE
        and levels[-1].positives <= _IDLE_SHARE * total
    ):
        levels.pop()
    if len(levels) == len(found.level_use):
        return recipe
    return keep_levels(recipe, slice(len(levels))).replace(fitted_size=recipe.fitted_size)


def _enlargement(images: Division, given: Recipe, chosen: Candidate) -> Iterator[str]:
    sizes = images.judging.image_sizes
    old, new = ((one.resize.place(sizes).resized / sizes).mean() for one in (given, chosen.recipe))
    if new > max(old, _NOTABLE_ENLARGEMENT):
        yield f"That size enlarges the images {new:.1f} times, which adds cells but no detail."
