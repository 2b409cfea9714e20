"""A dataset's labels as its tiles see them. No image is opened."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.clipping import clipped
from anchorkit.geometry.oriented import enclosing
from anchorkit.limits import MAX_TILE_PIECES
from anchorkit.text import option
from anchorkit.tiling.plan import (
    MIN_VISIBLE,
    Floats,
    Ints,
    Tiling,
    areas_of,
    clip_to_windows,
    expand,
    seams_of,
)

EMPTY_SHARE = 0.1
"""The usual share of training tiles that hold no object."""


@dataclass(frozen=True, eq=False)
class Cut:
    """What V views hold of some boxes: P pieces, ordered by view."""

    views: Ints  # (P,)
    rows: Ints  # (P,) the box that each is a piece of
    boxes: NDArray[np.float32]  # (P, 4) xyxy in the view's pixels
    visible: Floats  # (P,) the share of the box that the view holds
    oriented_boxes: NDArray[np.float32] | None  # (P, 5) in the view's pixels, where the labels have angles

    def __getitem__(self, chosen: NDArray[np.bool_] | Ints) -> "Cut":
        turned = None if self.oriented_boxes is None else self.oriented_boxes[chosen]
        return Cut(self.views[chosen], self.rows[chosen], self.boxes[chosen], self.visible[chosen], turned)


class Views:
    """The V views of a dataset, image by image: an image's tiles, and then any view of the whole image.

    Attributes:
        images: (V,) each view's image.
        windows: (V, 4) xyxy in that image's pixels.
        is_whole: (V,) whether it is the extra view of a whole image.
        objects: the pieces that are trained on as objects.
        ignored: the pieces that are neither objects nor background. A tile holds too little of their box, or
            they are in the view of a whole image and small enough to be left to the tiles, unless
            `small_boxes_in_whole` makes those objects.
    """

    def __init__(self, dataset: Dataset, tiling: Tiling, *, small_boxes_in_whole: bool = False) -> None:
        self.dataset = dataset
        self.tiling = tiling
        sizes = dataset.image_sizes
        passes = tiling.passes(sizes)
        if passes.sum() > MAX_TILE_PIECES:
            raise AnchorkitError(
                f"The images would have {passes.sum():,} {tiling}, and the limit is {MAX_TILE_PIECES:,}. "
                f"Give a larger {option('tile')}."
            )
        self._starts = np.cumsum(passes) - passes
        self._counts = tiling.counts(sizes)
        self.images, numbers = expand(passes)
        self.is_whole = numbers == self._counts[self.images]
        self.windows = tiling.windows_of(sizes[self.images], numbers)
        self.windows[self.is_whole] = np.pad(sizes[self.images[self.is_whole], ::-1], ((0, 0), (2, 0)))

        pieces = self._cut(dataset.boxes, dataset.offsets, dataset.oriented_boxes)
        suits_whole = small_boxes_in_whole | tiling.is_large(dataset.boxes)[pieces.rows]
        is_object = np.where(self.is_whole[pieces.views], suits_whole, pieces.visible >= MIN_VISIBLE)
        self.objects = pieces[is_object]
        self.ignored = pieces[~is_object]

    def __len__(self) -> int:
        return len(self.images)

    @property
    def never_whole(self) -> NDArray[np.bool_]:
        """(G,) whether no tile holds all of each box."""
        objects = self.objects
        held = objects.rows[(objects.visible == 1) & ~self.is_whole[objects.views]]
        return np.bincount(held, minlength=len(self.dataset.boxes)) == 0

    @property
    def object_counts(self) -> Ints:
        """(V,) how many objects each view holds."""
        return np.bincount(self.objects.views, minlength=len(self))

    def for_training(
        self, empty_share: float, random: np.random.Generator, among: NDArray[np.bool_] | bool = True
    ) -> Ints:
        """Return the views that hold an object, and enough empty tiles to make up `empty_share` of all."""
        occupied = among & (self.object_counts > 0)
        empty = np.flatnonzero(among & ~occupied & ~self.is_whole)
        if empty_share < 1 and occupied.any():
            empty = random.permutation(empty)[: round(occupied.sum() * empty_share / (1 - empty_share))]
        return np.union1d(np.flatnonzero(occupied), empty)

    def as_dataset(self) -> Dataset:
        """Return a dataset whose images are the views, with `objects` as its boxes, row for row.

        Its ignore regions are `ignored` and the dataset's own. Each view has the name and file of its image.
        """
        source = self.dataset
        objects = self.objects
        crowds = self._cut(source.crowd_boxes, source.crowd_offsets)
        region_views = np.concatenate([self.ignored.views, crowds.views])
        region_labels = np.concatenate([source.labels[self.ignored.rows], source.crowd_labels[crowds.rows]])
        order = np.argsort(region_views, kind="stable")
        bare = replace(
            source.with_boxes(np.zeros(len(source.boxes), bool)),
            crowd_offsets=np.zeros_like(source.crowd_offsets),
            skipped=(),
            label_files=(),
        )
        return replace(
            bare.subset(self.images),
            image_sizes=(self.windows[:, 2:] - self.windows[:, :2])[:, ::-1].copy(),
            boxes=objects.boxes,
            oriented_boxes=objects.oriented_boxes,
            labels=source.labels[objects.rows],
            areas=source.areas[objects.rows] * objects.visible,
            difficult=source.difficult[objects.rows],
            offsets=np.searchsorted(objects.views, np.arange(len(self) + 1)),
            box_origins=source.box_origins[objects.rows],
            crowd_boxes=np.concatenate([self.ignored.boxes, crowds.boxes])[order],
            crowd_labels=region_labels[order],
            crowd_offsets=np.searchsorted(region_views[order], np.arange(len(self) + 1)),
        )

    def _cut(self, boxes: Floats, offsets: Ints, oriented_boxes: Floats | None = None) -> Cut:
        images = np.repeat(np.arange(len(self.dataset)), np.diff(offsets))
        sizes = self.dataset.image_sizes[images]
        rows, numbers, _ = self.tiling.pieces(boxes, sizes)
        if self.tiling.whole_image:
            seen_whole = np.flatnonzero(self._counts[images] > 1)
            rows = np.concatenate([rows, seen_whole])
            numbers = np.concatenate([numbers, self._counts[images[seen_whole]]])
        views = self._starts[images[rows]] + numbers
        windows = self.windows[views]
        whole = boxes[rows].astype(np.float64)
        # Only seams cut, so a box that overhangs its image is treated as it is without tiles.
        seams = seams_of(windows, sizes[rows])
        pieces = clip_to_windows(whole, seams)
        visible = areas_of(pieces) / areas_of(whole)
        turned = None
        if oriented_boxes is not None:
            is_cut = visible < 1
            exact = oriented_boxes[rows].astype(np.float64)
            exact[is_cut], visible[is_cut] = clipped(exact[is_cut], seams[is_cut])
            pieces[is_cut] = clip_to_windows(enclosing(exact[is_cut]), pieces[is_cut])
            exact[:, :2] -= windows[:, :2]
            turned = exact.astype(np.float32)
        moved = (pieces - windows[:, [0, 1, 0, 1]]).astype(np.float32)
        order = np.lexsort([rows, views])
        # A tile may touch the enclosing box of an oriented box, and hold none of the box itself.
        return Cut(views, rows, moved, visible, turned)[order[visible[order] > 0]]


def occupied_tiles(dataset: Dataset, tiling: Tiling | None) -> Dataset:
    """Return the tiles that hold objects as a dataset, whose boxes have the scale that anchors must fit."""
    if tiling is None:
        return dataset
    views = Views(dataset, replace(tiling, whole_image=False))
    return views.as_dataset().subset(views.object_counts > 0)


def with_whole_image_if_needed(dataset: Dataset, size: int, overlap: float) -> Tiling:
    """Return these tiles, with a pass over the whole image only if some box is whole in none of them."""
    tiling = Tiling(size, overlap, whole_image=False)
    return replace(tiling, whole_image=bool(Views(dataset, tiling).never_whole.any()))
