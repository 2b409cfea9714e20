"""Finding on disk the images that labels name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from anchorkit.data.layout import file_name, split_of, walk

IMAGE_SUFFIXES = frozenset(
    f".{name}"
    for name in "avif bmp gif jfif jp2 jpeg jpg mpo pgm png ppm tif tiff webp".split()  # noqa: SIM905
)


def image_key(name: str) -> str:
    """Return a file's name without its image extension, in a form that is equal on every file system."""
    stem, dot, extension = name.rpartition(".")
    return _folded(stem if dot and f".{extension.lower()}" in IMAGE_SUFFIXES else name)


def path_key(parts: Sequence[str]) -> tuple[str, ...]:
    """Return a path's folders and its `image_key`, in a form that is equal on every file system."""
    return (*map(_folded, parts[:-1]), *map(image_key, parts[-1:]))


def label_stem(path: Path) -> str:
    """Return the name that a per-image label file shares with its image."""
    return re.sub(r"(?i)\.(xml|json|txt)(\.gz)?$", "", path.name)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


_Index = dict[tuple[str, ...], list[Path]]


@dataclass(frozen=True)
class ImageFolder:
    """A folder of images, which is listed only when an image is not at the path that its labels give.

    The frames of thousands of videos may share a name, so each step of the search is a look-up in an index.
    """

    root: Path
    depth: int | None = None
    _shortlists: dict[object, _Index] = field(default_factory=dict, compare=False, repr=False)

    def best(self, wanted: PurePosixPath, base: Path, split: str) -> Path | None:
        """Return the image whose path ends most like `wanted`. Ties go to `split`, then nearest `base`."""
        key, own_split = path_key(wanted.parts[-50:]), split_of(base, self.root)
        tails = [key[start:] for start in range(len(key)) if key[start:] in self._by_tail]
        for tail in tails[: max(len(tails) - 1, 1)]:  # Once a folder's name fits, the name alone will not do.
            if len(paths := self._by_tail[tail]) == 1:
                if self._may_belong(paths[0], own_split):
                    return paths[0]
            elif by_head := self._shortlist(tail, _folded(wanted.name), own_split, split):
                head = tuple(map(_folded, base.parts))
                head = next(head[:end] for end in range(len(head), -1, -1) if head[:end] in by_head)
                # Annotations/cam1 describes JPEGImages/cam1.
                paths = by_head.get((*head, "", _folded(base.name)), by_head[head])
                return paths[0] if len(paths) == 1 else None
        return None

    @cached_property
    def _by_tail(self) -> _Index:
        """An index of the images by each ending of their path: name, folder/name, and so on."""
        index = defaultdict(list)
        for path in walk(self.root, self.depth):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                key = path_key(path.parts[len(self.root.parts) - 1 :])
                for start in range(len(key)):
                    index[key[start:]].append(path)
        return dict(index)

    def _may_belong(self, path: Path, own_split: str) -> bool:
        """Tell whether labels of this split may describe the image. train/1.xml never means test/1.jpg."""
        return not own_split or split_of(path.parent, self.root) in ("", own_split)

    def _shortlist(self, tail: tuple[str, ...], name: str, own_split: str, split: str) -> _Index:
        """Return an index of the likeliest images whose path has this ending.

        Each is listed under every start of its path, and also under (*start, "", its folder's name).
        """
        if (key := (tail, name, own_split, split)) not in self._shortlists:
            paths = [path for path in self._by_tail[tail] if self._may_belong(path, own_split)]
            paths = [path for path in paths if _folded(path.name) == name] or paths
            paths = [path for path in paths if split_of(path.parent, self.root) == split] or paths
            index = defaultdict(list)
            for path in paths:
                folders = tuple(map(_folded, path.parts[:-1]))
                for end in range(len(folders) + 1):
                    index[folders[:end]].append(path)
                    index[*folders[:end], "", folders[-1]].append(path)
            self._shortlists[key] = dict(index)
        return self._shortlists[key]


@dataclass(frozen=True)
class ImageFinder:
    """Finds the images that annotations name, though the names were written on another machine."""

    base: Path
    """The folder that the names are meant to be relative to."""
    folder: ImageFolder | None = None
    """The folder to search if an image is not there."""
    split: str = ""

    def find(self, name: str) -> Path | None:
        """Return the one file that fits `name` best, or None."""
        return self.as_written(name) or self.search(name)

    def as_written(self, name: str) -> Path | None:
        """Return the file at `name`, relative to `base` or to a usual image folder near it."""
        wanted = name.replace("\\", "/")
        for folder in (self.base, self.base / "images", self.base.parent / "JPEGImages"):
            if os.path.isfile(folder / wanted):  # noqa: PTH113 (Path.is_file raises for an overlong name)
                return folder / wanted
        return None

    def search(self, name: str) -> Path | None:
        """Return the file in `folder` whose path ends most like `name`."""
        wanted = PurePosixPath(name.replace("\\", "/"))
        return self.folder.best(wanted, self.base, self.split) if self.folder else None

    def name_for(self, label_file: Path, declared: str) -> str:
        """Return the name of a label file's image, preferring one that is named like the file.

        People rename an image and its label file, but leave the `declared` name inside unchanged.
        """
        if image_key(file_name(declared)) == image_key(label_stem(label_file)):
            return declared
        namesake = self.find(label_file.stem)
        return namesake.name if namesake else declared or label_file.stem


@dataclass(frozen=True)
class ImagePaths(Sequence[Path | None]):
    """A lazy list of each image's file, or None. A file is looked for only when its item is read."""

    names: tuple[str, ...]
    places: tuple[Path | ImageFinder | None, ...]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ImagePaths(self.names[index], self.places[index])
        place = self.places[index]
        return place.find(self.names[index]) if isinstance(place, ImageFinder) else place
