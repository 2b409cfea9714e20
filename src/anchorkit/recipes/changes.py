"""Applies the command line's `--set NAME=VALUE` changes to a recipe. Each value is YAML."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import yaml

from anchorkit.errors import AnchorkitError
from anchorkit.files import YamlLoader
from anchorkit.part import Part, field_types, holds_part
from anchorkit.recipes.file import build_part, part_named
from anchorkit.recipes.levels import add_coarser_level, add_finer_level, drop_levels
from anchorkit.recipes.overrides import overridden
from anchorkit.recipes.recipe import Recipe

FINER_LEVEL = "finer_level=true"


def with_changes(recipe: Recipe, changes: Iterable[str]) -> Recipe:
    """Apply changes such as "assigner=atss", "offset=0.5" and "box_head.max_detections=300", all at once.

    A name is a keyword of `preset`, or a part's name and a dot before one of its own. "finer_level=true",
    "coarser_level=true" and "drop_level=32" come last, so that a list for each level is for the old levels.
    """
    changes = list(changes)
    try:
        keywords: dict[str, Any] = {}
        for name, value in map(_parsed, changes):
            if keywords.setdefault(name, value) != value:
                raise AnchorkitError(f"{name} is given two values. Keep one.")
        finer = _switch(keywords, "finer_level")
        coarser = _switch(keywords, "coarser_level")
        dropped = keywords.pop("drop_level", [])
        if keywords:
            recipe = recipe.replace(**_keywords(recipe, keywords))
        if finer:
            recipe = add_finer_level(recipe)
        if coarser:
            recipe = add_coarser_level(recipe)
        if dropped != []:
            recipe = drop_levels(recipe, dropped if isinstance(dropped, list) else [dropped])
        return recipe
    except AnchorkitError as error:
        raise AnchorkitError(f"--set {' --set '.join(changes):.200}: {error}") from None


def _switch(keywords: dict[str, Any], name: str) -> bool:
    value = keywords.pop(name, False)
    if not isinstance(value, bool):
        raise AnchorkitError(f"{name} is true or false, not {value!r:.60}.")
    return value


def _parsed(change: str) -> tuple[str, Any]:
    name, _, text = (part.strip() for part in change.lower().partition("="))
    if not name or not text:
        raise AnchorkitError("Give NAME=VALUE, such as assigner=atss or offset=0.5.")
    try:  # A bare list needs no brackets, which a shell would take for a pattern.
        value = yaml.load(f"[{text}]" if "," in text and text[0] not in "[{" else text, YamlLoader)
    except yaml.YAMLError:
        raise AnchorkitError(f"{text!r:.60} is not a number, a word or a list. Check its brackets.") from None
    return name.replace("-", "_"), value


def _keywords(owner: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Turn the names of parts into parts, and dotted names into changed parts."""
    keywords = {name: _value(owner, name, value) for name, value in given.items() if "." not in name}
    inner: dict[str, dict[str, Any]] = {}
    for name, value in given.items():
        if "." in name:
            outer, _, rest = name.partition(".")
            inner.setdefault(outer, {})[rest] = value
    for name, settings in inner.items():
        part = keywords.get(name, vars(owner).get(name))
        if not isinstance(part, Part):
            raise AnchorkitError(
                f"This recipe has no part {name!r:.60}. `anchorkit show --parts` lists them."
            )
        keywords[name] = overridden(part, _keywords(part, settings))
    return keywords


def _value(owner: Any, name: str, value: Any) -> Any:
    hint = _hint(owner, name)
    if hint is None or not holds_part(hint):
        # "none" means None, unless it is one of the setting's own choices.
        return None if value == "none" and "'none'" not in repr(hint) else value
    if value in (None, "none"):
        return None
    settings = value if isinstance(value, dict) else {"type": value}
    return build_part(settings | {"type": part_named(str(settings.get("type", "")), hint)}, name)


def _hint(owner: Any, name: str) -> Any:
    """Return the annotation of the outermost field of this name, or None."""
    hints = field_types(type(owner))  # type: ignore[arg-type]
    parts = (getattr(owner, field.name) for field in dataclasses.fields(owner))
    inner = (_hint(part, name) for part in parts if isinstance(part, Part))
    return hints.get(name) or next(filter(None, inner), None)
