"""Names and numbers as people read them."""

import re

# Control characters, the marks that reorder or break lines, and the halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: object) -> str:
    """Return text on one line, with whatever a terminal or a page would act on spelt out, as in "\\x1b"."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def percent(part: float, whole: float = 1) -> str:
    """Return a share to a tenth of a per cent. Only none reads as 0% and only all as 100%."""
    if not part or not whole:
        return "0%"
    if part == whole:
        return "100%"
    share = 100 * part / whole
    return "<0.1%" if share < 0.05 else ">99.9%" if share >= 99.95 else f"{share:.1f}%"


def counted(count: int, noun: str) -> str:
    """Return "1 box", "2 boxes" and the like."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('x', 's')) else 's'}"


def inert(text: str) -> str:
    """Return text that a spreadsheet will not take for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
