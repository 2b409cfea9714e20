"""What `predict` takes: files, folders, globs, videos, Pillow images, arrays and tensors."""

import glob
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps

from anchorkit.data import open_image
from anchorkit.data.images import IMAGE_SUFFIXES
from anchorkit.data.layout import walk
from anchorkit.errors import AnchorkitError
from anchorkit.inference import video


class Origin(NamedTuple):
    """Where a picture came from, so that it can be drawn later without being held."""

    source: Path | Image.Image
    frame: int | None = None

    def open(self) -> Image.Image:
        if isinstance(self.source, Image.Image):
            return ImageOps.exif_transpose(self.source).convert("RGB")
        if self.frame is None:
            return open_image(self.source)
        return next(islice(video.frames(self.source), self.frame, None))


def files_at(path: Path) -> list[Path]:
    """Return the file itself, the images in a folder and below it, or the images and videos of a glob."""
    if path.is_dir():
        files = sorted(file for file in walk(path, None) if file.suffix.lower() in IMAGE_SUFFIXES)
        if not files:
            raise AnchorkitError(f"{path}: holds no images. Give an image, or a folder of them.")
        return files
    if path.exists():
        return [path]
    matches = sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207 - it may be absolute.
    if files := [file for file in matches if file.suffix.lower() in IMAGE_SUFFIXES or video.is_video(file)]:
        return files
    lack = "matches no image" if glob.has_magic(str(path)) else "no such file or folder"
    raise AnchorkitError(f"{path}: {lack}. Check the path.")


def pictures(images: Any) -> Iterator[tuple[Origin, Image.Image]]:
    """Yield each RGB picture as it is needed. Paths are checked first."""
    for source in list(_expanded(images)):
        if isinstance(source, Path) and video.is_video(source):
            yield from ((Origin(source, number), frame) for number, frame in enumerate(video.frames(source)))
        else:
            yield Origin(source), Origin(source).open()


def _expanded(images: Any) -> Iterator[Path | Image.Image]:
    is_one = isinstance(images, str | np.ndarray | torch.Tensor) or not isinstance(images, Iterable)
    for source in [images] if is_one else images:
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, str | os.PathLike):
            yield from files_at(Path(source))
        elif isinstance(source, np.ndarray | torch.Tensor):
            yield from map(_from_pixels, source if source.ndim == 4 else [source])
        else:
            raise AnchorkitError(
                f"predict takes paths, Pillow images, arrays and tensors, not {type(source).__name__}."
            )


def _from_pixels(pixels: Any) -> Image.Image:
    """Tensors have their channels first and arrays last, unless the shape allows only the other way."""
    shape, axes = tuple(pixels.shape), (-1, 0)
    if isinstance(pixels, torch.Tensor):
        pixels, axes = (pixels.float() if pixels.is_floating_point() else pixels).numpy(force=True), (0, -1)
    if pixels.ndim == 3 and (axis := next((a for a in axes if shape[a] in (1, 3, 4)), None)) is not None:
        pixels = np.moveaxis(pixels, axis, -1)
        pixels = pixels[..., 0] if shape[axis] == 1 else pixels[..., :3]
    elif pixels.ndim != 2:
        raise AnchorkitError(f"An image is an (H, W, 3) RGB array or a (3, H, W) tensor, not {shape}.")
    if not pixels.size:
        raise AnchorkitError(f"An image of shape {shape} has no pixels.")
    if pixels.dtype.kind == "f" and -1e-3 <= pixels.min() <= pixels.max() <= 1 + 1e-3:
        pixels = (255 * pixels).round().astype(np.uint8)
    if pixels.dtype != np.uint8:
        raise AnchorkitError(
            f"An image is uint8, or floating point from 0 to 1. This is {pixels.dtype} from {pixels.min():g} "
            f"to {pixels.max():g}. Give it as it was before any normalising."
        )
    return Image.fromarray(np.ascontiguousarray(pixels))
