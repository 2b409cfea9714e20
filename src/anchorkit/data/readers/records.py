"""Records that name their class, parsed one at a time so that a bad record costs only itself."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from anchorkit.data.builder import Builder, Kind, kind_of
from anchorkit.data.screen import ANY_CLASS, Reason
from anchorkit.data.shapes import Box

T = TypeVar("T")

BAD_VALUE = (ValueError, msgspec.DecodeError, RecursionError)
"""What parsing raises for a malformed record."""


class Record(NamedTuple):
    """One annotation, with its box as xyxy in pixels."""

    class_name: str | None
    """None for an ignore region that applies to every class."""
    box: Box
    ignore: bool = False
    difficult: bool = False
    oriented: Sequence[float] = ()
    """The (cx, cy, w, h, angle) or the outline that `box` encloses, if the annotation has an angle."""
    polygon: Sequence[float] = ()
    """The outline of a shape that has no angle of its own."""


class UnusableRecord(ValueError):
    """A record that is well formed, but is not a usable box."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def add_record(
    builder: Builder, parse: Callable[[T], Record], raw: T, image: int, origin: int, number: int
) -> None:
    """Add the box that `parse` makes of `raw`, or else a skipped record that says why it failed."""
    try:
        class_name, box, ignore, difficult, oriented, polygon = parse(raw)
    except UnusableRecord as error:
        builder.skip(error.reason, str(error), origin, number, image)
    except BAD_VALUE as error:
        builder.skip(Reason.MALFORMED, str(error), origin, number, image)
    else:
        if class_name and (name := class_name.strip()):
            kind = kind_of(ignore, difficult)
            label = builder.label_of(name)
            builder.add_box(image, label, box, origin, number, kind, oriented=oriented, polygon=polygon)
        elif class_name is None or ignore:
            builder.add_box(image, ANY_CLASS, box, origin, number, Kind.IGNORE_REGION)
        else:
            builder.skip(Reason.UNKNOWN_CLASS, "no class", origin, number, image)
