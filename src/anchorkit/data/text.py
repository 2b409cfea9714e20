"""Parsing of lines, numbers and flags, as people type them."""

import io
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

from anchorkit.files import read_bytes, read_text

_LINE = re.compile(r"([^\r\n]*)(?:\r\n?|\n|\Z)")
_COMMENT = re.compile(r"#(?!N/A|[A-Z/0]+[!?]).*")  # A spreadsheet's errors, such as #REF!, are bad values.
_THOUSANDS_OR_DECIMAL = re.compile(r"\s*-?[1-9]\d{0,2},\d{3}\s*")


def lines(text: str) -> Iterator[str]:
    """Yield the lines that an editor would number, one at a time and without their ends."""
    return (line[1] for line in _LINE.finditer(text))


def file_lines(path: Path, limit: int) -> Iterator[str]:
    """Yield the lines of a UTF-8 file without their ends, and without holding all of its text in memory."""
    is_plain = path.is_file() and path.suffix.lower() != ".gz" and path.stat().st_size <= limit
    # read_bytes unpacks a gzip, and refuses a file that is too large or cannot be read.
    stream = path.open("rb") if is_plain else io.BytesIO(read_bytes(path, limit))
    with io.TextIOWrapper(stream, "utf-8-sig") as file:
        count = 0
        try:
            for line in file:
                count += 1
                yield line.removesuffix("\n")
        except UnicodeDecodeError:  # read_text names the line at fault, or unpacks a gzip of another name.
            yield from islice(lines(read_text(path, limit)), count, None)


def filled_lines(text: str) -> list[str]:
    """Return the lines that are not blank, stripped."""
    return [stripped for line in lines(text) if (stripped := line.strip())]


def split_row(text: str) -> list[str]:
    """Split a row of a label file. Commas are decimal if spaces or semicolons already separate the values."""
    if "#" in text:
        text = _COMMENT.sub("", text)
    text = text.replace('"', "")
    if "," not in text and ";" not in text:
        return text.split()
    fields = [field for part in re.split(r"[\s;]+", text) if (field := part.strip(","))]
    if len(fields) >= 5:
        return [field.replace(",", ".") for field in fields]
    return re.findall(r"[^\s;,]+", text)


def is_set(flag: object) -> bool:
    """Tell whether a flag is 1, true or yes. The -1 that some formats write for "unknown" is not."""
    return bool(flag) and str(flag).strip().lower() in ("1", "1.0", "1,0", "1.00", "true", "yes")


def marks_ignore(attributes: Mapping[str, object]) -> bool:
    """Tell whether a shape's own attributes make it an ignore region."""
    names = ("ignore", "ignored", "iscrowd", "is_crowd", "crowd")
    return any(is_set(value) for name, value in attributes.items() if name.lower() in names)


def number(text: str) -> float:
    """Read a number with a decimal point or comma. The ValueError's message is meant for the user."""
    if "," in text and _THOUSANDS_OR_DECIMAL.fullmatch(text):
        raise ValueError(f"the comma in {text!r} could mark thousands or decimals")
    try:
        return float(text.replace(",", "."))
    except ValueError:
        raise ValueError(f"{text!r} is not a number") from None


def is_number(text: str) -> bool:
    """Tell whether text is a number with a decimal point or comma."""
    try:
        float(text.replace(",", "."))
    except ValueError:
        return False
    return True
