"""What folders and file names say about a dataset: which files there are, and their splits."""

import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from anchorkit.errors import AnchorkitError, suggest
from anchorkit.files import read_head
from anchorkit.limits import MAX_FOLDER_FILES
from anchorkit.text import option

SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    "trainval": "trainval",
}
_CLASS_LISTS = ("classes.txt", "_classes.txt", "_darknet.labels")


class LabelFile(NamedTuple):
    """The file of one image's YOLO labels."""

    path: Path
    name: str
    """The path relative to the dataset's folder."""
    keypoint_values: int
    """How many values follow each box, according to the config's kpt_shape."""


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
    """Tell whether an image of these splits is in `split`. "trainval" includes train and val."""
    return any(name == split or (split == "trainval" and name in ("train", "val")) for name in listing)


def no_such_split(name: str, splits: Sequence[str]) -> str:
    """Return the error message for a split that is not among `splits`."""
    advice = suggest(name, splits) if splits else f"It has no splits, so omit the {option('split')} option."
    return f"The dataset has no split {name!r}. {advice}"


def is_class_list(path: Path) -> bool:
    """Tell whether a file is named like a list of YOLO class names."""
    return path.name.lower() in _CLASS_LISTS or suffix_of(path) == ".names"


def is_about_dataset(path: Path) -> bool:
    """Tell whether a text file is named like a list or a note, rather than like one image's labels."""
    stem = path.stem.lower()
    return is_class_list(path) or stem in SPLITS or stem.startswith(("readme", "licen", "notes", "require"))


def locate(written: PurePosixPath, base: Path, exists: Callable[[Path], bool]) -> Path | None:
    """Find a path from a config in `base`, though it was written for another machine or working folder.

    Leading folders are dropped until the rest exists, but never the one that names the split. Letter case
    is ignored where it has to be.
    """
    top = PurePosixPath()
    tails = [PurePosixPath(*written.parts[at:]) for at in range(1, min(len(written.parts), 50))]
    split = split_of(top.joinpath(*written.parts[-2:]), top)
    inside = [base / tail for tail in tails if ".." not in tail.parts and split in ("", split_of(tail, top))]
    if written.parts[:1] == ("..",):  # Roboflow writes ../train/images for a folder beside the file.
        places = [*inside[:1], base / written, base.parent / written, *inside[1:]]
    else:
        places = [base / written, *inside[:1], base.parent / written, *inside[1:]]
    return next(filter(exists, map(spelt_as_on_disk, places)), None)


def spelt_as_on_disk(path: Path) -> Path:
    """Return the path that macOS or Windows would open for `path`, since they ignore letter case.

    Each part that does not exist as written is replaced by the only entry that differs from it in case or in
    the encoding of its accents, if there is one.
    """
    path = Path(os.path.normpath(path))
    found = Path(path.anchor)
    parts = path.relative_to(found).parts
    for depth, part in enumerate(parts):
        if not os.path.lexists(found / part):
            try:
                matches = _entries_by_folded_name(found, found.stat().st_mtime_ns).get(fold_case(part), [])
            except (OSError, ValueError):
                matches = []
            if len(matches) != 1:
                return found.joinpath(*parts[depth:])
            part = matches[0]
        found /= part
    return found


@lru_cache(16)
def _entries_by_folded_name(folder: Path, _modified: int) -> dict[str, list[str]]:
    """List a folder once for many look-ups. The time is part of the key, so that a change is seen."""
    entries: dict[str, list[str]] = {}
    for entry in folder.iterdir():
        entries.setdefault(fold_case(entry.name), []).append(entry.name)
    return entries


def fold_case(name: str) -> str:
    """Return a file's name in a form that is equal on every file system."""
    return unicodedata.normalize("NFC", name).casefold()


def file_name(written: str) -> str:
    """Return the last part of a POSIX or Windows path."""
    return written.replace("\\", "/").rpartition("/")[2]


def suffix_of(path: Path) -> str:
    """Return the extension in lower case. For "a.json.gz" it is ".json"."""
    _, dot, extension = path.name.lower().removesuffix(".gz").rpartition(".")
    return dot + extension if dot else ""


def walk(root: Path, depth: int | None = None) -> Iterator[Path]:
    """Yield the visible files under `root` in name order, from at most `depth` folders down.

    Links are followed, and a folder that they reach twice is entered once. A training run that was saved
    inside `root` is skipped, since its images and tables are not data.
    """
    entered = set()
    count = 0
    for name, folders, files in os.walk(root, followlinks=True):
        folder = Path(name)
        if (real := folder.resolve()) in entered:
            folders.clear()
            continue
        entered.add(real)
        if folder != root and "run.json" in files and b'"anchorkit_run"' in read_head(folder / "run.json"):
            folders.clear()
            continue
        count += len(files) + len(folders)
        if count > MAX_FOLDER_FILES:
            raise AnchorkitError(
                f"{root}: holds more than the limit of {MAX_FOLDER_FILES:,} files. Give a subfolder."
            )
        deepest = len(folder.parts) - len(root.parts) == depth
        folders[:] = [] if deepest else sorted(f for f in folders if not f.startswith((".", "__MACOSX")))
        yield from (folder / file for file in sorted(files) if not file.startswith("."))


def examples(names: Iterable[object]) -> str:
    """List the first three names, for a message."""
    names = list(names)
    return ", ".join(map(str, names[:3])) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
