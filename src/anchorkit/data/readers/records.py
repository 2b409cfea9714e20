"""Records that name their class: parsing one so that a fault costs only itself, and files of JSON."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from anchorkit.data.builder import Builder
from anchorkit.data.screen import ANY_CLASS, Reason
from anchorkit.data.shapes import Box
from anchorkit.data.text import lines
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_text
from anchorkit.limits import MAX_DATASET_BYTES

T = TypeVar("T")

BAD_VALUE = (ValueError, msgspec.ValidationError, RecursionError)


class Record(NamedTuple):
    class_name: str | None
    """None for a region that is ignored whatever the class."""
    box: Box
    ignore: bool = False


class Unusable(ValueError):
    """A record that is well formed, and yet no box."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


def add_record(
    builder: Builder, parse: Callable[[T], Record], raw: T, image: int, origin: int, number: int
) -> None:
    """Add what `parse` makes of `raw`, or else a skipped record that says why it could not."""
    try:
        class_name, box, ignore = parse(raw)
    except Unusable as error:
        builder.skip(error.reason, str(error), origin, number, image)
    except BAD_VALUE as error:
        builder.skip(Reason.MALFORMED, str(error), origin, number, image)
    else:
        if class_name is None:
            builder.add_box(image, ANY_CLASS, box, origin, number, crowd=True)
        elif class_name := class_name.strip():
            builder.add_box(image, builder.label_of(class_name), box, origin, number, ignore)
        else:
            builder.skip(Reason.UNKNOWN_CLASS, "no class", origin, number, image)


def typed(raw: object, kind: type[T]) -> T:
    """Check decoded JSON against a struct. Numbers may be written as strings."""
    return msgspec.convert(raw, kind, strict=False)


def load_json(path: Path, limit: int) -> Any:
    text = read_text(path, limit)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise AnchorkitError(f"{path}, line {error.lineno}: {error.msg}. Correct the JSON there.") from None
    except (ValueError, RecursionError):
        raise AnchorkitError(f"{path}: is nested too deeply, or has an endless number. Check it.") from None


def json_lines(path: Path, kind: type[T], split: str, builder: Builder) -> Iterator[tuple[int, T]]:
    """Yield the number and the content of each line. One that is not a `kind` is a skipped record."""
    builder.sources.append(path)
    origin = builder.add_origin(f"{path}, line")
    for line, text in enumerate(lines(read_text(path, MAX_DATASET_BYTES)), 1):
        if text.strip():
            try:
                content = typed(json.loads(text), kind)
            except BAD_VALUE as error:
                builder.skip(Reason.MALFORMED, getattr(error, "msg", str(error)), origin, line, None, split)
            else:
                yield line, content
