"""Cuts a dataset's images into files, for trainers that cannot tile."""

import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from anchorkit.data import Dataset
from anchorkit.data.images import ImagePaths
from anchorkit.data.write.image_files import file_names
from anchorkit.data.write.yolo import trainer_splits
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.oriented import transformed
from anchorkit.preprocess import dataset_image
from anchorkit.progress import Progress
from anchorkit.tiling.plan import Ints, Tiling
from anchorkit.tiling.views import EMPTY_SHARE, Views

_JPEG_SUFFIXES = ".jpg", ".jpeg", ".jfif"
_JPEG_QUALITY = 95


def write_tiles(dataset: Dataset, tiling: Tiling, folder: Path, progress: Progress) -> Dataset:
    """Write the tiles into an existing folder, and return them as a dataset that a writer can take.

    All tiles of an image are in its split. Empty tiles make up at most a tenth of those for training, and the
    other splits keep every tile. A view of a whole image is shrunk to the size of a tile.
    """
    dataset = _with_splits(dataset)
    views = Views(dataset, tiling, small_boxes_in_whole=True)
    wanted = _wanted_views(views)
    names = file_names(dataset, list(dataset.image_paths))
    files: dict[int, Path] = {}
    problems = []
    starts = np.searchsorted(views.images[wanted], np.arange(1, len(dataset)))
    for index, own in enumerate(np.split(wanted, starts)):
        progress("Cutting", index, len(dataset))
        if len(own):
            try:
                files |= _write_views(views, own, folder / names[index])
            except AnchorkitError as error:
                problems.append(str(error))
    if not files:
        raise AnchorkitError(f"There is no image to cut into tiles. {''.join(problems[:1])}".strip())
    for problem in problems:
        warnings.warn(f"Skipping an image. {problem}", stacklevel=2)

    tiles = _shrunk(views.as_dataset(), tiling).subset(list(files))
    tile_names = tuple(file.name for file in files.values())
    return replace(
        tiles,
        image_names=tile_names,
        image_paths=ImagePaths(tile_names, tuple(files.values())),
        image_ids=(None,) * len(files),
    )


def _with_splits(dataset: Dataset) -> Dataset:
    """Give the images a val split before they are cut, since tiles of one image must not be in two splits."""
    listings, notes = trainer_splits(dataset)
    if not any("val" in listing for listing in listings):
        listings = [[*listing, "val"] if "train" in listing else listing for listing in listings]
        notes.append("There are too few images to hold any out, so val has the training tiles.")
    for note in notes:
        warnings.warn(note, stacklevel=3)
    return replace(dataset, image_listings=tuple(map(tuple, listings)))


def _wanted_views(views: Views) -> Ints:
    trains = np.array(["train" in listing for listing in views.dataset.image_listings])[views.images]
    chosen = views.for_training(EMPTY_SHARE, np.random.default_rng(0), among=trains)
    return np.union1d(chosen, np.flatnonzero(~trains))


def _write_views(views: Views, chosen: Ints, name: Path) -> dict[int, Path]:
    """Write some views of one image beside `name`. Tiles of a JPEG are JPEGs, and any others are lossless."""
    source = dataset_image(views.dataset, int(views.images[chosen[0]]))
    suffix = ".jpg" if name.suffix.lower() in _JPEG_SUFFIXES else ".png"
    files = {}
    for view in chosen.tolist():
        left, top, right, bottom = views.windows[view].tolist()
        if views.is_whole[view]:
            place = "whole"
            pixels = source.image
        else:
            place = f"{left}_{top}"
            pixels = source._replace(window=(left, top, right, bottom)).visible()
        [(height, width)] = _fitted(np.array([[bottom - top, right - left]]), views.tiling).tolist()
        files[view] = name.with_name(f"{name.stem}_{place}{suffix}")
        pixels.resize((width, height), Image.Resampling.BILINEAR).save(files[view], quality=_JPEG_QUALITY)
    return files


def _fitted(sizes: Ints, tiling: Tiling) -> Ints:
    """Shrink those of the (V, 2) sizes that are larger than a tile."""
    scale = np.minimum(tiling.size / sizes.max(axis=1, keepdims=True), 1)
    return np.round(sizes * scale).astype(np.int64).clip(min=1)


def _shrunk(tiles: Dataset, tiling: Tiling) -> Dataset:
    sizes = _fitted(tiles.image_sizes, tiling)
    scale = (sizes / tiles.image_sizes)[:, [1, 0, 1, 0]].astype(np.float32)
    box_scale = scale[tiles.box_images]
    turned = tiles.oriented_boxes
    if turned is not None:
        turned = transformed(turned, box_scale[:, :2, None] * np.eye(2, 3)).astype(np.float32)
    return replace(
        tiles,
        image_sizes=sizes,
        oriented_boxes=turned,
        boxes=tiles.boxes * box_scale,
        areas=tiles.areas * box_scale[:, 0] * box_scale[:, 1],
        crowd_boxes=tiles.crowd_boxes * np.repeat(scale, np.diff(tiles.crowd_offsets), axis=0),
    )
