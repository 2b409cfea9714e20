"""A recipe with other levels. Each part that has a setting for every level says what becomes of it."""

from collections.abc import Callable
from typing import Any

from anchorkit.errors import AnchorkitError
from anchorkit.part import with_finer_level, with_levels
from anchorkit.recipes.recipe import Recipe

_PARTS = "generator", "assigner", "coder", "criterion", "one_to_one"


def add_finer_level(recipe: Recipe) -> Recipe:
    """Put a level of half the stride, with anchors of half the size, in front of the finest."""
    if recipe.generator.strides[0] % 2:
        raise AnchorkitError(f"The finest stride is {recipe.generator.strides[0]}, which cannot be halved.")
    return _changed(recipe, "with_finer_level", with_finer_level)


def keep_levels(recipe: Recipe, kept: slice) -> Recipe:
    return _changed(recipe, "with_levels", lambda part: with_levels(part, kept))


def _changed(recipe: Recipe, method: str, change: Callable[[Any], Any]) -> Recipe:
    if not hasattr(recipe.generator, method):
        raise AnchorkitError(f"{type(recipe.generator).__name__} has no {method}, so its levels cannot move.")
    return recipe.replace(**{name: change(getattr(recipe, name)) for name in _PARTS})
