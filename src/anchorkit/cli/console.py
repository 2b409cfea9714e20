"""Prints progress and warnings on stderr, which leaves stdout for results."""

import sys

from anchorkit.text import printable


def say(text: object) -> None:
    """Print one line on stderr."""
    print(printable(text), file=sys.stderr)
