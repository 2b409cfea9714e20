"""Opening images as upright 8-bit RGB. Labels that state their sizes are read without this and Pillow."""

import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.TiffImagePlugin import ImageFileDirectory_v2, TiffImageFile

from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.limits import MAX_IMAGE_PIXELS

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
