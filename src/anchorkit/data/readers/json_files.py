"""Loading of JSON and JSON Lines files, with errors that give the line."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from anchorkit.data.builder import Builder
from anchorkit.data.readers.records import BAD_VALUE
from anchorkit.data.screen import Reason
from anchorkit.data.text import file_lines
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_bytes, read_text
from anchorkit.limits import MAX_DATASET_BYTES

T = TypeVar("T")

# Everything up to the next NaN or Infinity that is not inside a string.
_UP_TO_CONSTANT = re.compile(rb'(?:[^"NI-]++|-(?!I)|"(?:[^"\\]++|\\.)*+")*+(NaN|-?Infinity)', re.DOTALL)


def typed(raw: object, kind: type[T]) -> T:
    """Check JSON against a struct, whether it is decoded or still raw. Numbers may be written as strings."""
    if isinstance(raw, msgspec.Raw):
        return msgspec.json.decode(raw, type=kind, strict=False)
    return msgspec.convert(raw, kind, strict=False)


def load_json(path: Path, limit: int) -> Any:
    """Return the whole content of a JSON file of at most `limit` bytes."""
    text = read_text(path, limit)
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise AnchorkitError(f"{path}, line {error.lineno}: {error.msg}. Correct the JSON there.") from None
    except (ValueError, RecursionError):
        raise AnchorkitError(
            f"{path}: is nested too deeply, or has a number that is too long. Check it."
        ) from None


def load_large_json(path: Path, kind: Any) -> Any:
    """Decode a whole dataset's file as `kind`, whose `msgspec.Raw` parts stay undecoded slices of it.

    Raises:
        msgspec.ValidationError: The file is valid JSON of another structure.
    """
    content = read_bytes(path, MAX_DATASET_BYTES)
    text = memoryview(content)
    if content.startswith(codecs.BOM_UTF8):
        text = text[len(codecs.BOM_UTF8) :]
    try:
        try:
            return msgspec.json.decode(text, type=kind)
        except msgspec.DecodeError:
            if b"NaN" not in content and b"Infinity" not in content:
                raise
            return msgspec.json.decode(_quote_constants(text), type=kind)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        place = re.search(r"byte (\d+)", str(error))
        line = content.count(b"\n", 0, int(place[1]) if place else None) + 1
        raise AnchorkitError(
            f"{path}, line {line}: {error}. Correct it, or export it again as UTF-8."
        ) from None
    except RecursionError:
        raise AnchorkitError(f"{path}: is nested too deeply to hold annotations. Check the path.") from None


def _quote_constants(text: memoryview) -> bytes:
    """Put quotes around the NaN and Infinity that Python's json module writes, which JSON does not allow."""
    pieces: list[bytes | memoryview] = []
    position = 0
    while found := _UP_TO_CONSTANT.match(text, position):
        pieces += [text[position : found.start(1)], b'"%s"' % found[1]]
        position = found.end()
    return b"".join([*pieces, text[position:]])


def json_lines(path: Path, kind: type[T], split: str, builder: Builder) -> Iterator[tuple[int, T]]:
    """Yield the number and the content of each line. A line that is not a `kind` is a skipped record."""
    builder.sources.append(path)
    origin = builder.add_origin(f"{path}, line")
    for line, text in enumerate(file_lines(path, MAX_DATASET_BYTES), 1):
        if text.strip():
            try:
                content = typed(json.loads(text), kind)
            except BAD_VALUE as error:
                problem = error.msg if isinstance(error, json.JSONDecodeError) else str(error)
                builder.skip(Reason.MALFORMED, problem, origin, line, None, split)
            else:
                yield line, content
