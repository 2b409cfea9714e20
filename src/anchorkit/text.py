"""Formats names, numbers and options for people to read."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Control characters, the marks that reorder or break lines, and the halves of surrogate pairs.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

_names_flags = ContextVar("names_flags", default=False)


@contextmanager
def naming_flags() -> Iterator[None]:
    """Make `option` name the command line's flags, for as long as a command runs."""
    token = _names_flags.set(True)
    try:
        yield
    finally:
        _names_flags.reset(token)


def option(keyword: str, value: object = None, *, flag: str | None = None) -> str:
    """Return an option as its caller would type it: "--image-size 640" in a command, or "image_size=640".

    Args:
        keyword: the option's name in Python.
        value: None gives the name alone. True and False give a switch, such as "--resume" or "--no-resume".
        flag: the command line's name, where it is not the keyword with hyphens.
    """
    if not _names_flags.get():
        return keyword if value is None else f"{keyword}={value!r}"
    flag = flag or f"--{keyword.replace('_', '-')}"
    if value is False:
        return f"--no-{flag.removeprefix('--')}"
    return flag if value is None or value is True else f"{flag} {value}"


def printable(text: object) -> str:
    """Return text on one line, with control characters escaped, as in "\\x1b"."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def percent(part: float, whole: float = 1) -> str:
    """Return a share to a tenth of a per cent. Only none reads as 0% and only all as 100%."""
    if not part or not whole:
        return "0%"
    if part == whole:
        return "100%"
    share = 100 * part / whole
    if share < 0.05:
        return "<0.1%"
    return ">99.9%" if share >= 99.95 else f"{share:.1f}%"


def ap_points(value: float | None, *, signed: bool = False) -> str:
    """Return an AP, or a change in AP, on the scale that people read: 0.4321 becomes "43.2"."""
    if value is None:
        return "-"
    return f"{100 * value:+z.1f}" if signed else f"{100 * value:z.1f}"


def counted(count: int, noun: str) -> str:
    """Return "1 box", "2 boxes" and the like."""
    if count == 1:
        return f"1 {noun}"
    ending = "es" if noun.endswith(("x", "s", "tch")) else "s"
    return f"{count:,} {noun}{ending}"


def inert(text: str) -> str:
    """Return text that a spreadsheet will not take for a formula."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
