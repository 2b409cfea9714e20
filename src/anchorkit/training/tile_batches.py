"""Builds training batches from tiles, which are cut from the images as they are needed."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.clipping import clipped
from anchorkit.geometry.grid import Size
from anchorkit.geometry.oriented import enclosing
from anchorkit.preprocess import open_dataset_image
from anchorkit.recipes.recipe import Recipe
from anchorkit.settings import Settings
from anchorkit.tiling.plan import MIN_VISIBLE, Floats, Ints, Tiling, areas_of, clip_to_windows
from anchorkit.tiling.views import Views
from anchorkit.training import augment
from anchorkit.training.augment import Pasted, Pieces, Sample
from anchorkit.training.dataloader import Batches, PlacedSample

_POOL_PIXELS = 2**27  # 512 MiB as Pillow holds them


class _Round(NamedTuple):
    """One pass over the views, in which those of a few images at a time, a pool, are shuffled together."""

    views: Ints
    pools: Ints  # ascending


class TileBatches(Batches):
    """Batches of tiles. Each lies at a random place around one of the objects of a tile of the grid.

    A pool's images stay in memory while its tiles are drawn, so a loading process decodes an image once in a
    round, however many tiles it has.
    """

    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        settings: Settings,
        tiling: Tiling,
        rank: int = 0,
        processes: int = 1,
    ) -> None:
        self.views = Views(dataset, tiling)
        self.tiles_per_round = len(self.views.for_training(settings.empty_tiles, np.random.default_rng(0)))
        super().__init__(
            dataset, recipe, settings, settings.tiles_per_epoch or self.tiles_per_round, rank, processes
        )
        self.resize = recipe.resize
        self._object_starts = np.searchsorted(self.views.objects.views, np.arange(len(self.views) + 1))
        self._rounds: dict[int, _Round] = {}
        self._pool: tuple[int, int] | None = None
        self._decoded: dict[int, Image.Image] = {}

    def _placed(self, epoch: int, place: int) -> PlacedSample:
        settings = self.settings
        drawn = epoch * self.steps_per_epoch * self.batch_size + place
        random = np.random.default_rng([settings.seed, drawn, 3])
        number, position = divmod(drawn, self.tiles_per_round)
        pool = self._enter_pool(number, position)
        view = self._readable_from(number, position)
        placement = self.resize.place(self._size_of(view))
        height, width = placement.resized[0].tolist()

        if self._wants_mosaic(epoch, random) and not self.views.is_whole[view]:
            others = [self._readable_from(number, other) for other in random.integers(*pool, size=3).tolist()]
            parts = []
            for part, window in zip([view, *others], augment.quarters((height, width), random), strict=True):
                left, top, right, bottom = window
                quarter = self._sample(part, (bottom - top, right - left), random)
                parts.append(Pasted(quarter, top, left, window))
            sample = augment.collage(parts, (height, width))
        else:
            sample = self._sample(view, (height, width), random)
        sample = augment.recoloured(sample, settings.colour_jitter, random)
        return PlacedSample(sample, placement.origin[0], placement.padded[0])

    def _sample(self, view: int, size: Size, random: np.random.Generator) -> Sample:
        """Return `size` input pixels from around a view, at about the scale that it has in prediction."""
        index = int(self.views.images[view])
        extent = self.dataset.image_sizes[index, ::-1]
        placement = self.resize.place(self._size_of(view))
        jitter = (1 + self.settings.scale_jitter) ** random.uniform(-1, 1)
        scale = jitter * (placement.resized / placement.original)[0, ::-1]
        width, height = np.minimum(size[::-1], np.floor(extent * scale)).clip(min=1).astype(int).tolist()
        span = np.minimum([width, height] / scale, extent)
        corner = self._corner(view, span, random).clip(0, extent - span)
        window = np.concatenate([corner, corner + span])

        boxes, labels, iscrowd = self._annotations(index)
        cut = _oriented_pieces if boxes.shape[1] == 5 else _upright_pieces
        pieces, ignored, visible = cut(boxes, extent, window, (height, width))
        iscrowd |= ignored
        if self.views.is_whole[view]:
            around = enclosing(boxes) if boxes.shape[1] == 5 else boxes
            iscrowd |= ~self.views.tiling.is_large(clip_to_windows(around, [0, 0, *extent]))

        image = self._decoded[index]
        in_file = clip_to_windows(window * np.tile(image.size / extent, 2), [0, 0, *image.size])
        image = image.resize((width, height), Image.Resampling.BILINEAR, tuple(in_file.tolist()))
        sample = Sample(image, (height, width), pieces[visible], labels[visible], iscrowd[visible])
        sample = augment.flipped(sample, self.settings.flip, random)
        return augment.framed(augment.rotated(sample, self.settings.rotation, random), size, random)

    def _corner(self, view: int, span: Floats, random: np.random.Generator) -> Floats:
        """Return the (x, y) of a window of this span that holds one of the view's objects, if it has any."""
        first, stop = self._object_starts[view : view + 2]
        if first == stop:
            held = self.views.windows[view]
        else:
            held = self.dataset.boxes[self.views.objects.rows[random.integers(first, stop)]]
        return held[:2] + random.random(2) * (held[2:] - span - held[:2])

    def _size_of(self, view: int) -> Size:
        left, top, right, bottom = self.views.windows[view].tolist()
        return bottom - top, right - left

    def _round(self, number: int) -> _Round:
        if number not in self._rounds:
            random = np.random.default_rng([self.settings.seed, number, 4])
            views = random.permutation(self.views.for_training(self.settings.empty_tiles, random))
            images = random.permutation(np.unique(self.views.images[views]))
            pixels = self.dataset.image_sizes[images].prod(axis=1)
            # Pools of equal size, so that the last is not left with an image or two.
            count = -(-pixels.sum() // _POOL_PIXELS)
            pool_of = np.zeros(len(self.dataset), np.int64)
            pool_of[images] = (np.cumsum(pixels) - pixels) * count // pixels.sum()
            pools = pool_of[self.views.images[views]]
            order = np.argsort(pools, kind="stable")
            self._rounds = {number: _Round(views[order], pools[order])}
        return self._rounds[number]

    def _enter_pool(self, number: int, position: int) -> tuple[int, int]:
        """Forget the images of other pools. Return where this position's pool starts and stops."""
        views, pools = self._round(number)
        start, stop = np.searchsorted(pools, [pools[position], pools[position] + 1]).tolist()
        if self._pool != (number, start):
            self._pool = number, start
            needed = set(self.views.images[views[start:stop]].tolist())
            self._decoded = {index: image for index, image in self._decoded.items() if index in needed}
        return start, stop

    def _readable_from(self, number: int, position: int) -> int:
        """Return the first view from this position on whose image can be read, and decode that image."""
        views = self._round(number).views
        for offset in range(len(views)):
            view = int(views[(position + offset) % len(views)])
            index = int(self.views.images[view])
            if index not in self._decoded and index not in self._problems:
                try:
                    self._decoded[index] = open_dataset_image(self.dataset, index)
                except AnchorkitError as error:
                    self._problems[index] = str(error)
            if index in self._decoded:
                return view
        raise AnchorkitError(next(iter(self._problems.values())))


def _upright_pieces(boxes: NDArray[np.float32], extent: Ints, window: Floats, size: Size) -> Pieces:
    """Return what a window holds of the boxes in an image of this (x, y) extent, once it is `size` pixels."""
    in_image = clip_to_windows(boxes, [0, 0, *extent])
    pieces = clip_to_windows(in_image, window)
    ignored = areas_of(pieces) < MIN_VISIBLE * areas_of(in_image)
    scale = size[::-1] / (window[2:] - window[:2])
    pieces = ((pieces - np.tile(window[:2], 2)) * np.tile(scale, 2)).astype(np.float32)
    pieces = clip_to_windows(pieces, [0, 0, *size[::-1]])
    return Pieces(pieces, ignored, areas_of(pieces) > 0)


def _oriented_pieces(boxes: NDArray[np.float32], extent: Ints, window: Floats, size: Size) -> Pieces:
    """Do as `_upright_pieces` does, for (G, 5) boxes."""
    _, in_image = clipped(boxes, [0, 0, *extent])
    pieces = augment.oriented_pieces(boxes, window, in_image, MIN_VISIBLE)
    scale = size[::-1] / (window[2:] - window[:2])
    return pieces._replace(boxes=augment.moved(pieces.boxes, scale, -scale * window[:2]))
