"""The error that anchorkit raises for input it cannot use."""

import difflib
from collections.abc import Iterable


class AnchorkitError(ValueError):
    """Raised for bad input. The message says where the problem is and what to do, in one line."""


def suggest(name: object, known: Iterable[str]) -> str:
    """Return a sentence that offers the known name closest to `name`, or else lists them all."""
    choices = {choice.lower(): choice for choice in sorted(known)}
    close = difflib.get_close_matches(str(name).lower(), choices, n=1)
    return f"Did you mean {choices[close[0]]!r}?" if close else f"Choose from: {', '.join(choices.values())}."
