"""Adds and drops a recipe's levels. Each part that has a setting for every level adjusts its own."""

from collections.abc import Callable, Collection
from typing import Any

from anchorkit.errors import AnchorkitError
from anchorkit.part import with_coarser_level, with_finer_level, with_levels
from anchorkit.recipes.recipe import Recipe


def add_finer_level(recipe: Recipe) -> Recipe:
    """Add a level of half the finest stride, with anchors of half the size."""
    if recipe.generator.strides[0] % 2:
        raise AnchorkitError(f"The finest stride is {recipe.generator.strides[0]}, which cannot be halved.")
    return _changed(recipe, with_finer_level)


def add_coarser_level(recipe: Recipe) -> Recipe:
    """Add a level of twice the coarsest stride, with anchors of twice the size."""
    return _changed(recipe, with_coarser_level)


def keep_levels(recipe: Recipe, kept: slice) -> Recipe:
    """Keep only a slice of the levels, which run from the finest to the coarsest."""
    return _changed(recipe, lambda part: with_levels(part, kept))


def drop_levels(recipe: Recipe, strides: Collection[object]) -> Recipe:
    """Remove the levels of these strides. They must be the finest or the coarsest ones."""
    present = recipe.generator.strides
    listed = ", ".join(map(str, present))
    for stride in strides:
        if stride not in present:
            raise AnchorkitError(f"No level has the stride {stride!r:.60}. The strides are {listed}.")
    kept = [level for level, stride in enumerate(present) if stride not in strides]
    if not kept:
        raise AnchorkitError("That would drop every level. Keep at least one.")
    if kept[-1] - kept[0] >= len(kept):
        raise AnchorkitError(
            f"Only the finest or the coarsest levels can be dropped. The strides are {listed}."
        )
    return keep_levels(recipe, slice(kept[0], kept[-1] + 1))


def _changed(recipe: Recipe, change: Callable[[Any], Any]) -> Recipe:
    generator = change(recipe.generator)
    if generator is recipe.generator:
        raise AnchorkitError(f"{type(generator).__name__} does not say how to change its levels.")
    return recipe.replace(
        generator=generator,
        assigner=change(recipe.assigner),
        coder=change(recipe.coder),
        criterion=change(recipe.criterion),
        one_to_one=change(recipe.one_to_one),
    )
