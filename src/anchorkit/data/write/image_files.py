"""The names and the copies of a converted dataset's images, and the tables that go with them."""

import csv
import os
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from anchorkit.data.dataset import Dataset
from anchorkit.data.images import IMAGE_SUFFIXES, image_key
from anchorkit.data.layout import examples
from anchorkit.text import option

_LONGEST_STEM = 60  # Characters, so that a name fits in 255 bytes in any script.
_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"


def file_names(dataset: Dataset, files: list[Path | None]) -> list[str]:
    """Return a name for each image that is safe in one flat folder, and whose stem no other has."""
    paths = [re.split(r"[\\/]", name) for name in dataset.image_names]
    uses = Counter(image_key(parts[-1]) for parts in paths)
    names = []
    taken = set()
    repeats = Counter[str]()
    for parts, file in zip(paths, files, strict=True):
        name = parts[-1] if uses[image_key(parts[-1])] == 1 else "_".join(parts[-3:])
        name = re.sub('[\x00-\x1f<>:"|?*\ud800-\udfff]', "_", name)
        suffix = Path(name).suffix if Path(name).suffix.lower() in IMAGE_SUFFIXES else ""
        stem = name.removesuffix(suffix)
        if len(stem.encode()) > 4 * _LONGEST_STEM:
            stem = stem[-_LONGEST_STEM:]
        stem = unique = stem.lstrip(". ") or "image"
        while image_key(f"{unique}.jpg") in taken:
            repeats[stem] += 1
            unique = f"{stem}_{repeats[stem] + 1}"
        taken.add(image_key(f"{unique}.jpg"))
        names.append(unique + ((file and file.suffix) or suffix or ".jpg"))
    return names


def copy_images(
    dataset: Dataset, files: list[Path | None], targets: list[Path], link: bool = False
) -> list[str]:
    """Copy or link each image's file to its target, and return a warning if any was not found."""
    for file, target in zip(files, targets, strict=True):
        if file:
            target.parent.mkdir(parents=True, exist_ok=True)
            if link and not _is_unfinished_jpeg(file):
                with suppress(OSError):  # Windows allows links only with a privilege.
                    target.symlink_to(file.absolute())
                    continue
            shutil.copyfile(file, target)
    absent = [name for name, file in zip(dataset.image_names, files, strict=True) if file is None]
    if not absent:
        return []
    return [f"These images were not found or copied (see the {option('images')} option): {examples(absent)}."]


def write_table(path: Path, header: list[str], rows: Sequence[Sequence[object]]) -> None:
    """Write a CSV file, unless it would have no rows."""
    if rows:
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([header, *rows])


def _is_unfinished_jpeg(path: Path) -> bool:
    """Tell whether Ultralytics would repair a file in place, which through a link changes the original."""
    with path.open("rb") as file:
        if file.read(2) != _JPEG_START:
            return False
        file.seek(-2, os.SEEK_END)
        return file.read(2) != _JPEG_END
