"""Finding images on disk, and opening them as upright 8-bit RGB."""

import os
import re
import struct
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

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
_PIXELS_NOT_COPIED = 2**24  # Converting a larger image that needs no change would double the peak memory.
_UNSIGNED, _SIGNED, _FLOAT = 1, 2, 3  # TIFF's sample formats
_NO_RIGHT_SCALE = (
    "so no one scale to 8 bits is right. Convert it to unsigned 8 or 16 bits, scaled as in training."
)


def open_image(path: StrPath) -> Image.Image:
    """Return an image file as 8-bit RGB, turned upright as its EXIF orientation says.

    Unsigned pixels of more than 8 bits are scaled by their type's maximum, or by a PGM header's. Signed and
    floating-point pixels are refused.
    """
    with _opened(path) as image:
        is_large = image.width * image.height > _PIXELS_NOT_COPIED
        is_plain = image.mode == "RGB" and image.format in ("JPEG", "PNG", "TIFF")
        if is_large and is_plain and _orientation(image) not in _TO_UPRIGHT:
            image.load()
            image.info.clear()
            return image
        return _upright_rgb(image, str(path))


def upright_rgb(image: Image.Image) -> Image.Image:
    """Return a copy of a Pillow image as `open_image` would return its file."""
    file = isinstance(image, ImageFile.ImageFile) and image.filename
    name = str(file or "The Pillow image")
    with _reading(name):
        return _upright_rgb(image, name)


def to_eight_bits(pixels: NDArray[np.integer], bits: int) -> NDArray[np.uint8]:
    """Scale unsigned pixels of this depth to uint8 by keeping their highest bits, as OpenCV does."""
    return (pixels >> (bits - 8)).astype(np.uint8)


def read_image_size(path: StrPath) -> tuple[int, int]:
    """Return the (height, width) that `open_image` would give, from the header alone."""
    with _opened(path) as image:
        is_sideways = _orientation(image) in (5, 6, 7, 8)
        return (image.width, image.height) if is_sideways else (image.height, image.width)


def _upright_rgb(image: Image.Image, name: str) -> Image.Image:
    orientation = _orientation(image)
    image = _in_eight_bits(image, name)
    if image.mode == "P":  # Pillow warns when a palette with transparency goes straight to RGB.
        image = image.convert("RGBA")
    image = image.convert("RGB")
    image.info.clear()  # Otherwise the next reader of the orientation would turn it again.
    return image.transpose(_TO_UPRIGHT[orientation]) if orientation in _TO_UPRIGHT else image


def _in_eight_bits(image: Image.Image, name: str) -> Image.Image:
    """Scale a deep image down, which Pillow's own conversion would clip to white."""
    tags: Mapping[int, Any] = image.tag_v2 if isinstance(image, TiffImageFile) else {}
    # Pillow's mode "I" is int32, which it also uses for a 16-bit PGM and an unsigned 32-bit TIFF.
    is_signed = image.mode == "I" and image.format not in ("PPM", "TIFF")
    if image.mode == "F":
        raise AnchorkitError(f"{name}: has floating-point pixels, {_NO_RIGHT_SCALE}")
    if is_signed or _SIGNED in tags.get(ExifTags.Base.SampleFormat, ()):
        raise AnchorkitError(f"{name}: has signed integer pixels, {_NO_RIGHT_SCALE}")
    if not image.mode.startswith("I"):
        return image
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    pixels = to_eight_bits(np.asarray(image), bits)
    white_is_zero = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    return Image.fromarray(~pixels if white_is_zero else pixels)


@contextmanager
def _opened(path: StrPath) -> Iterator[Image.Image]:
    Image.init()
    with (
        _reading(str(path)),
        warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
    ):
        try:
            image = Image.open(path, formats=[name for name in _DECODERS if name in Image.OPEN])
        # Ultralytics replaces Image.open with one that imports a plug-in when a file is not recognised.
        except (UnidentifiedImageError, ImportError):
            _explain_tiff(path)
            raise
        with image:
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            yield image


@contextmanager
def _reading(name: str) -> Iterator[None]:
    """Turn Pillow's errors into one that names the image."""
    try:
        yield
    except AnchorkitError:
        raise
    except Image.DecompressionBombError:
        raise AnchorkitError(
            f"{name}: has more than the limit of {MAX_IMAGE_PIXELS:,} pixels. Cut it into parts."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, ImportError, struct.error) as error:
        cause = (isinstance(error, OSError) and error.strerror) or "damaged, or not an image"
        raise AnchorkitError(f"{name}: cannot be opened ({cause}). Replace or remove it.") from None


def _explain_tiff(path: StrPath) -> None:
    """Raise an error with the cause, if the file is a sound TIFF whose pixels Pillow does not decode."""
    with Path(path).open("rb") as file, warnings.catch_warnings(action="ignore"):
        tags = ImageFileDirectory_v2(file.read(8))
        file.seek(tags.next)
        tags.load(file)
    formats = tags.get(ExifTags.Base.SampleFormat, (_UNSIGNED,))
    if _FLOAT in formats or _SIGNED in formats:
        kind = "floating-point" if _FLOAT in formats else "signed integer"
        raise AnchorkitError(f"{path}: has {kind} pixels, {_NO_RIGHT_SCALE}")
    if (bands := tags.get(ExifTags.Base.SamplesPerPixel, 1)) not in (1, 3):
        raise AnchorkitError(f"{path}: has {bands} bands. Convert it to RGB or to greyscale.")


def _orientation(image: Image.Image) -> int | None:
    if image.format == "TIFF":  # Pillow turns these itself.
        return None
    try:  # This goes through the base class, because PNG's own getexif would decode the pixels.
        return Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except (SyntaxError, ValueError, struct.error):  # Viewers show such an image as it is stored.
        return None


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
