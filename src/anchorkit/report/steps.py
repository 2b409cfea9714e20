"""The next steps that a report prints: shell commands that run exactly as they are shown."""

import shlex
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from anchorkit.tiling.plan import Tiling


class NextStep(NamedTuple):
    """A sentence that says what a command does, and the command."""

    purpose: str
    command: str


def command(*words: object) -> str:
    """Return an `anchorkit` command line, quoted for a shell."""
    return shlex.join(["anchorkit", *map(str, words)])


def flags(options: Mapping[str, object]) -> list[str]:
    """Return the words for the options that are not None. A pair of numbers is a size, such as 480x640."""
    words = []
    for name, value in options.items():
        if value is not None:
            text = "x".join(map(str, value)) if isinstance(value, tuple) else str(value)
            words += [f"--{name.replace('_', '-')}", text]
    return words


def tile_flags(tiling: "Tiling | None") -> list[str]:
    """Return the words that name these tiles."""
    return flags({"tile": tiling.size, "overlap": tiling.overlap}) if tiling else []


def convert_to_tiles(
    data: Sequence[str], tiles: Sequence[str], trainer: str | None, *, oriented: bool = False
) -> NextStep:
    """Return the step that writes tiles for another trainer. `data` and `tiles` are a command's words."""
    yolo, other = ("yolo-obb", "dota") if oriented else ("yolo", "coco")
    target = ["--to", yolo if trainer in ("ultralytics", "yolov5", "darknet") else other]
    if trainer == "ultralytics":
        target += ["--ignore-class", "ignored-region"]
    convert = command("convert", *data, *target, *tiles, "--out", unused_name("tiles"))
    return NextStep("This writes the tiles for your trainer:", convert)


def unused_name(stem: str, suffix: str = "") -> str:
    """Return a name that nothing in the working folder has, so that the command replaces nothing."""
    names = (f"{stem}-{number}{suffix}" if number > 1 else f"{stem}{suffix}" for number in count(1))
    return next(name for name in names if not Path(name).exists())
