"""Finding images on disk, and opening them upright."""

import os
import re
import struct
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from anchorkit.data.layout import file_name, split_of, walk
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.limits import MAX_IMAGE_PIXELS

IMAGE_SUFFIXES = frozenset(
    f".{name}"
    for name in "avif bmp gif jfif jp2 jpeg jpg mpo pgm png ppm tif tiff webp".split()  # noqa: SIM905
)
_DECODERS = ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF"]

_TO_UPRIGHT = {  # By EXIF orientation. From 5 on, height and width change places.
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def open_image(path: StrPath) -> Image.Image:
    """Return an image as 8-bit RGB, turned upright as its EXIF orientation says."""
    with _opened(path) as (image, orientation):
        if image.mode.startswith("I;16"):  # Pillow's conversion would clip these to white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image.info.pop("transparency", None)
        image = image.convert("RGB")
    image.info.clear()  # Or whoever reads the orientation next would turn it again.
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image


def read_image_size(path: StrPath) -> tuple[int, int]:
    """Return the (height, width) that `open_image` would give, from the header alone."""
    with _opened(path) as (image, orientation):
        return (image.width, image.height) if orientation in (5, 6, 7, 8) else (image.height, image.width)


@contextmanager
def _opened(path: StrPath) -> Iterator[tuple[Image.Image, int | None]]:
    Image.init()
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(path, formats=[name for name in _DECODERS if name in Image.OPEN]) as image,
        ):
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image, _orientation(image)
    except Image.DecompressionBombError:
        raise AnchorkitError(
            f"{path}: has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Cut it into tiles."
        ) from None
    # Ultralytics replaces Image.open, with one that imports a plug-in when a file is not recognised.
    except (OSError, ValueError, SyntaxError, EOFError, ImportError) as error:
        cause = getattr(error, "strerror", None) or "damaged, or not an image"
        raise AnchorkitError(f"{path}: cannot be opened ({cause}). Replace or remove it.") from None


def _orientation(image: Image.Image) -> int | None:
    if image.format == "TIFF":  # Pillow turns these itself.
        return None
    try:  # Through the base class, because PNG's own getexif would decode the pixels.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # Viewers show such an image as it is stored.
        return None


def image_key(name: str) -> str:
    """Return a file's name without its image extension, in a form that is equal on every file system."""
    stem, dot, extension = name.rpartition(".")
    return _folded(stem if dot and f".{extension.lower()}" in IMAGE_SUFFIXES else name)


def path_key(parts: Sequence[str]) -> tuple[str, ...]:
    """Return the folders of a path and its `image_key`, in the same form."""
    return (*map(_folded, parts[:-1]), *map(image_key, parts[-1:]))


def label_stem(path: Path) -> str:
    """Return the name that a file of one image's labels shares with the image."""
    return re.sub(r"(?i)\.(xml|json|txt)(\.gz)?$", "", path.name)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


_Index = dict[tuple[str, ...], list[Path]]


@dataclass(frozen=True)
class ImageFolder:
    """A folder of images, which is listed only when one is not where its name says.

    The frames of thousands of videos may share a name, so each step of the search is a look-up in an index.
    """

    root: Path
    depth: int | None = None
    _shortlists: dict[object, _Index] = field(default_factory=dict, compare=False, repr=False)

    def best(self, wanted: PurePosixPath, base: Path, split: str) -> Path | None:
        """Return the image whose path ends most like `wanted`; of several, one of `split`, nearest `base`."""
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
        """The images by each ending of their path: name, folder/name, and so on."""
        index = defaultdict(list)
        for path in walk(self.root, self.depth):
            if path.suffix.lower() in IMAGE_SUFFIXES:
                key = path_key(path.parts[len(self.root.parts) - 1 :])
                for start in range(len(key)):
                    index[key[start:]].append(path)
        return dict(index)

    def _may_belong(self, path: Path, own_split: str) -> bool:
        """train/1.xml never describes test/1.jpg."""
        return not own_split or split_of(path.parent, self.root) in ("", own_split)

    def _shortlist(self, tail: tuple[str, ...], name: str, own_split: str, split: str) -> _Index:
        """Return the best of the images with this ending, by each start of their path, and by that and ""
        and their folder's name."""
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
    """What the names are meant to be relative to."""
    folder: ImageFolder | None = None
    """Where else to look."""
    split: str = ""

    def find(self, name: str) -> Path | None:
        """Return the one file that fits `name` best, or None."""
        return self.as_written(name) or self.search(name)

    def as_written(self, name: str) -> Path | None:
        wanted = name.replace("\\", "/")
        for folder in (self.base, self.base / "images", self.base.parent / "JPEGImages"):
            if os.path.isfile(folder / wanted):  # noqa: PTH113 (Path.is_file raises for an overlong name)
                return folder / wanted
        return None

    def search(self, name: str) -> Path | None:
        wanted = PurePosixPath(name.replace("\\", "/"))
        return self.folder.best(wanted, self.base, self.split) if self.folder else None

    def name_for(self, label_file: Path, declared: str) -> str:
        """Prefer the image named like its label file: people rename the pair, and leave the name inside."""
        if image_key(file_name(declared)) == image_key(label_stem(label_file)):
            return declared
        namesake = self.find(label_file.stem)
        return namesake.name if namesake else declared or label_file.stem


@dataclass(frozen=True)
class ImagePaths(Sequence[Path | None]):
    """Each image's file, or None. The disk is asked only for the images that are indexed."""

    names: tuple[str, ...]
    places: tuple[Path | ImageFinder | None, ...]

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return ImagePaths(self.names[index], self.places[index])
        place = self.places[index]
        return place.find(self.names[index]) if isinstance(place, ImageFinder) else place
