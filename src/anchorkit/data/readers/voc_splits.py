"""The splits of a Pascal VOC dataset, from the lists in its ImageSets/Main."""

from collections import defaultdict
from functools import cache
from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.images import label_stem, path_key
from anchorkit.data.layout import (
    canonical_split,
    examples,
    lists_split,
    ordered_splits,
    split_of,
    suffix_of,
    walk,
)
from anchorkit.data.text import filled_lines
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_text
from anchorkit.limits import MAX_DATASET_BYTES


def read_image_sets(
    files: list[Path], root: Path, builder: Builder
) -> tuple[dict[Path, list[str]], list[str]]:
    """Return the splits that list each file, and the lines that match no file."""

    @cache
    def dataset_folder_of(folder: Path) -> Path | None:
        around = (home for home in (folder, *folder.parents) if home.is_relative_to(root))
        return next((home for home in around if (home / "ImageSets").is_dir()), None)

    homes = defaultdict(list)
    for path in files:
        if home := dataset_folder_of(path.parent):
            homes[home].append(path)
    listings: dict[Path, list[str]] = {}
    unmatched: list[str] = []
    for home, paths in homes.items():
        listings |= _match(home, paths, _read_lists(home, builder), unmatched)
    for splits in listings.values():
        if "trainval" in splits and ("train" in splits or "val" in splits):
            splits.remove("trainval")
        splits.sort(key=ordered_splits(splits).index)
    return listings, unmatched


def _read_lists(home: Path, builder: Builder) -> list[tuple[str, str]]:
    entries = []
    for path in walk(home / "ImageSets" / "Main", depth=0):
        if suffix_of(path) == ".txt" and "_" not in path.name:  # "cat_train.txt" is a list for one class.
            builder.sources.append(path)
            split = canonical_split(path.stem)
            entries += [(line, split) for line in filled_lines(read_text(path, MAX_DATASET_BYTES))]
    return entries


def _match(
    home: Path, files: list[Path], entries: list[tuple[str, str]], unmatched: list[str]
) -> dict[Path, list[str]]:
    """Give each line to the files whose path ends most like it, since folders may share their stems."""
    by_tail = defaultdict(list)
    for path in files:
        key = path_key([*path.parent.relative_to(home).parts, label_stem(path)])
        for start in range(len(key)):
            by_tail[key[start:]].append(path)
    folders = {tail[0] for tail in by_tail if len(tail) == 2} - {"annotations"}
    claims: dict[tuple[str, ...], list[str]] = defaultdict(list)
    loose = []
    for line, split in entries:
        key = path_key(line.replace("\\", "/").split("/")[-50:])
        tail = next((key[start:] for start in range(len(key)) if key[start:] in by_tail), None)
        if tail is None or (len(tail) == 1 < len(key) and key[-2] in folders):
            unmatched.append(line)
        elif len(tail) == 1 < len(key):
            loose.append((tail, line, split))
        else:
            claims[tail].append(split)
    named_in_full = {tail[-1:] for tail in claims if len(tail) > 1}
    for tail, line, split in loose:  # cam2/0 is not the cam1/0 that another line names.
        if tail in named_in_full:
            unmatched.append(line)
        else:
            claims[tail].append(split)

    listings = defaultdict(list)
    for tail, splits in claims.items():
        meant = {split: _best_matches(by_tail[tail], split, home) for split in set(splits)}
        shared = [paths for split, paths in meant.items() if len(paths) > 1 and split != "trainval"]
        if len(shared) > 1 and not set(shared[0]).isdisjoint(shared[1]):
            raise AnchorkitError(
                f"{home / 'ImageSets'}: several splits list {tail[-1]!r}, which could mean "
                f"{examples(path.relative_to(home) for path in shared[0])}. List each with its folder."
            )
        for split in splits if len(by_tail[tail]) == 1 else dict.fromkeys(splits):
            for path in meant[split]:
                listings[path].append(split)
    return listings


def _best_matches(paths: list[Path], split: str, home: Path) -> list[Path]:
    """Of the files that fit a line, prefer those in the split's own folder, then those nearest the top."""
    if len(paths) > 1:
        paths = [path for path in paths if lists_split([split_of(path.parent, home)], split)] or paths
    top = min(len(path.parts) for path in paths)
    return [path for path in paths if len(path.parts) == top]
