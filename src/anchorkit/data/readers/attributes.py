"""The choice of the attribute that holds the class, for tools whose users name their own attributes."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.layout import examples
from anchorkit.errors import AnchorkitError

_CLASS_WORDS = ("class", "label", "categor", "species", "type", "kind", "object", "name")  # Likeliest first.
_FLAG_VALUES = {"true", "false", "yes", "no", "0", "1"}


def class_attribute(attributes: Iterable[tuple[str, str]], path: Path, builder: Builder) -> str | None:
    """Return the name of the attribute that holds the class, or None if no region has an attribute.

    Args:
        attributes: The name and the value of each attribute that is filled in, over all of a file's regions.
    """
    values = defaultdict(set)
    for name, value in attributes:
        values[name].add(value.lower())
    names = [name for name, seen in values.items() if not seen <= _FLAG_VALUES or _is_named_class(name)]
    if len(names) <= 1:
        return names[0] if names else None
    for word in _CLASS_WORDS:
        named = [name for name in names if name.lower() == word]
        named = named or [name for name in names if word in name.lower()]
        if len(named) == 1:
            builder.warn(f"Regions have several attributes, and {named[0]!r} is read as the class", path)
            return named[0]
    raise AnchorkitError(
        f"{path}: its regions have the attributes {examples(map(repr, names))}, and any could be the class. "
        "Rename that one to 'class'."
    )


def _is_named_class(name: str) -> bool:
    return bool(re.search("|".join(_CLASS_WORDS), name.lower()))
