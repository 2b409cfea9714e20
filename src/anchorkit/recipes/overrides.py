"""Applies keywords to a recipe. Each names a part, or a setting of one of its parts."""

import dataclasses
from collections.abc import Iterator
from typing import Any, TypeVar

from anchorkit.errors import AnchorkitError, suggest
from anchorkit.geometry.layout import as_size
from anchorkit.part import Part

Owner = TypeVar("Owner")

# A second stage or head repeats the first's names, so it is changed as a whole.
_CHANGED_AS_A_WHOLE = "box_head", "one_to_one"


def overridden(recipe: Owner, keywords: dict[str, Any]) -> Owner:
    """Return a copy of the recipe with all the keywords applied at once.

    A keyword goes to the outermost field of its name. Settings apply to the new part where both are given.
    """
    pending = dict(keywords)
    image_size = pending.pop("image_size", None)
    known = ["image_size"]
    changes = _changes(recipe, pending, known)
    # A user's own dataclasses come last, so that their names never hide ours.
    for name, part in (dict(_fields(recipe)) | changes).items():
        own = dataclasses.is_dataclass(part) and not isinstance(part, Part | type)
        if pending and own and (inner := _changes(part, pending, known)):
            changes[name] = dataclasses.replace(part, **inner)
    if pending:
        name = next(iter(pending))
        raise AnchorkitError(f"This recipe has no setting {name!r}. {suggest(name, known)}")
    if image_size is not None:
        resize = changes.get("resize") or recipe.resize  # type: ignore[attr-defined]
        changes["resize"] = resize.at(image_size if isinstance(image_size, int) else as_size(image_size))
    return dataclasses.replace(recipe, **changes)  # type: ignore[type-var]


def _changes(owner: Any, pending: dict[str, Any], known: list[str]) -> dict[str, Any]:
    """Take from `pending` what belongs to `owner` or to its parts, and return its changed fields."""
    values = dict(_fields(owner))
    known += values
    changes = {name: pending.pop(name) for name in values if name in pending}
    for name, part in (values | changes).items():
        if (
            isinstance(part, Part)
            and name not in _CHANGED_AS_A_WHOLE
            and (inner := _changes(part, pending, known))
        ):
            changes[name] = dataclasses.replace(part, **inner)
    return changes


def _fields(owner: Any) -> Iterator[tuple[str, Any]]:
    return ((field.name, getattr(owner, field.name)) for field in dataclasses.fields(owner))
