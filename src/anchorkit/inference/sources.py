"""Listing what `predict` takes: files, folders, globs, videos, Pillow images, arrays and tensors."""

import glob
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from anchorkit.data.images import IMAGE_SUFFIXES
from anchorkit.data.layout import walk
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import Size
from anchorkit.inference import video
from anchorkit.preprocess import to_rgb


class Origin(NamedTuple):
    """Where an image came from, so that it can be drawn later without being kept in memory.

    Attributes:
        frame: its number in a video, from 0.
        stated_size: the (height, width) that a dataset states for it, in which its boxes are then measured.
    """

    source: Path | Image.Image
    frame: int | None = None
    stated_size: Size | None = None

    def open(self) -> Image.Image:
        """Return the image as upright RGB."""
        if self.frame is None or isinstance(self.source, Image.Image):
            return to_rgb(self.source)
        return next(islice(video.frames(self.source), self.frame, None))


def files_at(path: Path) -> list[Path]:
    """Return the file itself, or the images and videos that lie below a folder or match a glob, sorted."""
    if path.is_dir():
        candidates: Iterable[Path] = walk(path, None)
        problem = "holds no images or videos"
    elif path.exists():
        return [path]
    elif glob.has_magic(str(path)):
        candidates = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207 - It may be absolute.
        problem = "matches no image or video"
    else:
        raise AnchorkitError(f"{path}: no such file or folder. Check the path.")
    files = sorted(
        file for file in candidates if file.suffix.lower() in IMAGE_SUFFIXES or video.is_video(file)
    )
    if not files:
        raise AnchorkitError(f"{path}: {problem}. Check the path.")
    return files


def pictures(images: Any) -> Iterator[tuple[Origin, Image.Image]]:
    """Yield each image and video frame as RGB, when it is needed. All paths are checked first."""
    for source in list(_expanded(images)):
        if isinstance(source, Path) and video.is_video(source):
            for number, frame in enumerate(video.frames(source)):
                yield Origin(source, number), frame
        else:
            yield Origin(source), to_rgb(source)


def _expanded(images: Any) -> Iterator[Path | Image.Image]:
    is_one = isinstance(images, str | bytes | np.ndarray | torch.Tensor) or not isinstance(images, Iterable)
    sources = [images] if is_one else images
    for source in sources:
        if isinstance(source, Image.Image):
            yield source
        elif isinstance(source, str | os.PathLike):
            yield from files_at(Path(source))
        elif isinstance(source, np.ndarray | torch.Tensor):
            yield from map(to_rgb, source if source.ndim == 4 else [source])
        else:
            raise AnchorkitError(
                f"predict takes paths, Pillow images, arrays and tensors, not {type(source).__name__}."
            )
