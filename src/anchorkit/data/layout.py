"""What folders and file names say about a dataset: which files there are, and their splits."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_FOLDER_FILES

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    "trainval": "trainval",
}
_CLASS_LISTS = ("classes.txt", "_classes.txt", "_darknet.labels")


class LabelFile(NamedTuple):
    """An image's YOLO labels."""

    path: Path
    name: str
    """The path as locations give it."""
    keypoint_values: int
    """How many values follow each box, by the config's kpt_shape."""


def canonical_split(name: str) -> str:
    """Return "val" for "Valid" or "val2017", and so on. Other names are only put in lower case."""
    name = name.strip().lower()
    return SPLITS.get(name.rstrip("0123456789"), name)


def ordered_splits(names: Iterable[str]) -> tuple[str, ...]:
    """Return each split once: train, val and test, then the others by name."""
    rank = {"train": 0, "val": 1, "test": 2}
    return tuple(sorted(set(names) - {""}, key=lambda name: (rank.get(name, len(rank)), name)))


def split_of(path: PurePath, root: PurePath) -> str:
    """Return the split that the innermost part of `path` names, or "".

    Below `root` a word is enough ("instances_val2017.json"). The name of `root` counts only as a whole, and
    those above it not at all, since "my-test-project" says nothing about the data.
    """
    for part in reversed(path.parts[len(root.parts) :] if path.is_relative_to(root) else ()):
        named = {SPLITS[word] for word in re.findall("[a-z]+", part.lower()) if word in SPLITS}
        if len(named) == 1:
            return named.pop()
    return SPLITS.get(canonical_split(root.name), "")


def lists_split(listing: Iterable[str], split: str) -> bool:
    """Tell whether an image of these splits is in `split`. "trainval" takes in both of its halves."""
    return any(name == split or (split == "trainval" and name in ("train", "val")) for name in listing)


def is_class_list(path: Path) -> bool:
    return path.name.lower() in _CLASS_LISTS or suffix_of(path) == ".names"


def is_about_dataset(path: Path) -> bool:
    """Tell whether a text file is named like a list or a note, rather than like one image's labels."""
    stem = path.stem.lower()
    return is_class_list(path) or stem in SPLITS or stem.startswith(("readme", "licen", "notes", "require"))


def locate(written: PurePosixPath, base: Path, exists: Callable[[Path], bool]) -> Path | None:
    """Find a path from a config in `base`, though it was written for another machine or working folder.

    Leading folders are dropped until the rest exists, but never the one that names the split.
    """
    top = PurePosixPath()
    tails = [PurePosixPath(*written.parts[at:]) for at in range(1, min(len(written.parts), 50))]
    split = split_of(top.joinpath(*written.parts[-2:]), top)
    inside = [base / tail for tail in tails if ".." not in tail.parts and split in ("", split_of(tail, top))]
    if written.parts[:1] == ("..",):  # Roboflow writes ../train/images for a folder beside the file.
        places = [*inside[:1], base / written, base.parent / written, *inside[1:]]
    else:
        places = [base / written, *inside[:1], base.parent / written, *inside[1:]]
    return next(filter(exists, (Path(os.path.normpath(place)) for place in places)), None)


def file_name(written: str) -> str:
    """Return the last part of a path from any system."""
    return written.replace("\\", "/").rpartition("/")[2]


def suffix_of(path: Path) -> str:
    """Return the extension in lower case, looking past ".gz"."""
    _, dot, extension = path.name.lower().removesuffix(".gz").rpartition(".")
    return dot + extension if dot else ""


def walk(root: Path, depth: int | None = None) -> Iterator[Path]:
    """Yield the visible files under `root` in name order, from at most `depth` folders down.

    Links are followed, and a folder that they reach twice is entered once.
    """
    entered, count = set(), 0
    for name, folders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        if (real := folder.resolve()) in entered:
            folders.clear()
            continue
        entered.add(real)
        count += len(files) + len(folders)
        if count > MAX_FOLDER_FILES:
            raise AnchorkitError(
                f"{root}: holds more than the limit of {MAX_FOLDER_FILES:,} files. Give a folder further in."
            )
        deepest = len(folder.parts) - len(root.parts) == depth
        folders[:] = [] if deepest else sorted(f for f in folders if not f.startswith((".", "__MACOSX")))
        yield from (folder / file for file in sorted(files) if not file.startswith("."))


def examples(names: Iterable[object]) -> str:
    """List the first three names, for a message."""
    names = list(names)
    return ", ".join(map(str, names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
