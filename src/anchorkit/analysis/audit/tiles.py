"""Audits boxes on tiles, and chooses the size and overlap of the tiles from the labels."""

import dataclasses
import math
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from anchorkit.analysis.audit.live_model import Predictor
from anchorkit.analysis.audit.outcomes import COVERED, Outcomes, measure
from anchorkit.data import Dataset
from anchorkit.files import read_text
from anchorkit.geometry.layout import as_size
from anchorkit.geometry.resize import nominal_size
from anchorkit.limits import MAX_TILES
from anchorkit.progress import Progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.settings import Settings
from anchorkit.tiling.plan import (
    DEFAULT_OVERLAP,
    Ints,
    TileSize,
    Tiling,
    check_tile_options,
    refuse_overlap_alone,
)
from anchorkit.tiling.views import Views, with_whole_image_if_needed

TileOptions = tuple[TileSize | None, float | None]

SIDE_WITHOUT_RECIPE = 640
"""What "auto" gives where no input size is known."""

_ENOUGH_COVERED = 0.9
_NEARLY_AS_MANY = 0.02
_SMALLEST_SHARE = 0.5  # of the input. Enlarging a tile more than twice adds passes and no detail.
_STEPS_IN_AN_OCTAVE = 1, 1.25, 1.5, 1.75
_FITS_THE_OVERLAP = 0.9  # the share of the boxes
_LEAST_OVERLAP, _MOST_OVERLAP, _OVERLAP_STEPS = 0.1, 0.4, 20
_SAMPLE_BOXES = 40_000
_LARGE_IMAGE_SCALE = 0.6
_PER_RECIPE = "rule", "shape_positives", "level_anchors"  # The other fields of `Outcomes` are per box.


class _StoredRun(msgspec.Struct):
    settings: Settings


@dataclass(frozen=True)
class TileSummary:
    """The tiles of an audit, and what they cost.

    Attributes:
        size: a tile's side in the image's own pixels.
        overlap: the share of `size` that neighbours have in common.
        per_image: the mean number of tiles in an image.
        never_whole: the number of boxes that no tile holds whole.
        whole_image: whether a pass over the whole image is needed for those.
        passes_per_image: the mean number of network passes, with that one.
    """

    size: int
    overlap: float
    per_image: float
    never_whole: int
    whole_image: bool
    passes_per_image: float

    @classmethod
    def of(cls, dataset: Dataset, tiling: Tiling) -> "TileSummary":
        """Count the tiles of a dataset."""
        images = max(len(dataset), 1)
        return cls(
            size=tiling.size,
            overlap=tiling.overlap,
            per_image=float(tiling.counts(dataset.image_sizes).sum() / images),
            never_whole=int(Views(dataset, tiling).never_whole.sum()),
            whole_image=tiling.whole_image,
            passes_per_image=float(tiling.passes(dataset.image_sizes).sum() / images),
        )

    @property
    def tiling(self) -> Tiling:
        """The tiles themselves."""
        return Tiling(self.size, self.overlap, self.whole_image)


def tiling_for(
    dataset: Dataset,
    recipe: Recipe | None,
    tile: TileSize | None,
    overlap: float | None,
    trainer: str | None = None,
    progress: Progress | None = None,
) -> Tiling | None:
    """Return the tiles that a user's `tile` and `overlap` mean for these labels, or None for whole images."""
    check_tile_options(tile, overlap)
    if tile is None or tile == "none":
        refuse_overlap_alone(overlap)
        return None
    if tile != "auto":
        share = DEFAULT_OVERLAP if overlap is None else float(overlap)
        return with_whole_image_if_needed(dataset, int(tile), share)
    if recipe is None:
        return _with_overlap(dataset, SIDE_WITHOUT_RECIPE, overlap)
    return _with_overlap(dataset, _choose_size(dataset, recipe, overlap, trainer, progress), overlap)


def stored_tiling(run: Path) -> Tiling | None:
    """Return the tiles that the run in a folder was trained on."""
    with suppress(msgspec.DecodeError):
        return Tiling.of_run(msgspec.json.decode(read_text(run / "run.json"), type=_StoredRun).settings)
    return None


def under_options(own: Tiling | None, tile: TileSize | None, overlap: float | None) -> TileOptions:
    """Return `tile` and `overlap`, with a model's own tiles wherever the user left them open."""
    check_tile_options(tile, overlap)
    if own is None or tile == "none":
        return tile, overlap
    return own.size if tile in (None, "auto") else tile, own.overlap if overlap is None else overlap


def training_labels(dataset: Dataset) -> Dataset:
    """Return the train split if it has boxes, so that every command chooses the tiles that training did."""
    training = dataset.subset(["train" in listing for listing in dataset.image_listings])
    return training if len(training.boxes) else dataset


def are_images_large(dataset: Dataset, recipe: Recipe) -> bool:
    """Tell whether the recipe shrinks the typical image so much that tiles are worth their cost."""
    placement = recipe.resize.place(dataset.image_sizes)
    scales = (placement.resized / placement.original).min(axis=1)
    return bool(len(scales) and np.median(scales) <= _LARGE_IMAGE_SCALE)


def input_side(recipe: Recipe) -> int:
    """Return the side of the largest tile that the recipe's resize does not shrink."""
    return min(as_size(nominal_size(recipe.resize)))


def measure_on_tiles(
    dataset: Dataset,
    recipe: Recipe,
    tiling: Tiling | None,
    predictor: Predictor | None = None,
    **options: Any,
) -> Outcomes:
    """Do as `measure` does, but give each box the outcome of its best view.

    That is a tile that holds the box whole, if there is one. Counts of anchors are over all views.
    """
    if tiling is None:
        return measure(dataset, recipe, predictor=predictor, **options)
    # Without the view of the whole image, a large box could be an object in no view at all.
    views = Views(dataset, with_whole_image_if_needed(dataset, tiling.size, tiling.overlap))
    predictor = predictor and dataclasses.replace(predictor, views=views)
    outcomes = measure(views.as_dataset(), recipe, predictor=predictor, **options)
    best = _best_pieces(views, outcomes)
    names = [field.name for field in dataclasses.fields(outcomes) if field.name not in _PER_RECIPE]
    columns = {name: vars(outcomes)[name][best] for name in names}
    neighbours = columns["neighbours"]
    columns["neighbours"] = np.where(neighbours >= 0, views.objects.rows[neighbours], -1)
    return dataclasses.replace(outcomes, **columns)


def _best_pieces(views: Views, outcomes: Outcomes) -> Ints:
    """Return, for each of the dataset's boxes, the index of its best piece among `views.objects`."""
    pieces = views.objects
    whole_in_tile = (pieces.visible == 1) & ~views.is_whole[pieces.views]
    troubled = outcomes.crowded_out | outcomes.too_large
    order = np.lexsort(
        [-outcomes.best_iou, -pieces.visible, troubled, outcomes.verdicts, ~whole_in_tile, pieces.rows]
    )
    return order[np.searchsorted(pieces.rows[order], np.arange(len(views.dataset.boxes)))]


def _choose_size(
    dataset: Dataset, recipe: Recipe, overlap: float | None, trainer: str | None, progress: Progress | None
) -> int:
    """Return the largest side that covers 90% of the boxes, or else nearly as many as any side does."""
    sides = _sides_to_try(dataset, recipe)
    if not len(dataset.boxes):
        return sides[0]
    shuffled = np.random.default_rng(0).permutation(np.flatnonzero(np.diff(dataset.offsets)))
    enough = np.searchsorted(np.cumsum(np.diff(dataset.offsets)[shuffled]), _SAMPLE_BOXES) + 1
    sample = dataset.subset(np.sort(shuffled[:enough]))
    covered: dict[int, float] = {}
    for side in sides:
        if progress:
            progress("Choosing the tiles", len(covered), len(sides))
        tiling = _with_overlap(sample, side, overlap)
        verdicts = measure_on_tiles(sample, recipe, tiling, explain=False, trainer=trainer).verdicts
        covered[side] = (verdicts == COVERED).mean()
        if covered[side] >= _ENOUGH_COVERED:
            return side
    return max(side for side, share in covered.items() if share >= max(covered.values()) - _NEARLY_AS_MANY)


def _sides_to_try(dataset: Dataset, recipe: Recipe) -> list[int]:
    """Return the sides to try, from one that holds every image whole down to half of the input."""
    longest = int(dataset.image_sizes.max(initial=1))
    smallest = input_side(recipe) * _SMALLEST_SHARE
    octaves = range(max(math.ceil(math.log2(longest / smallest)), 0))
    sides = {round(smallest * 2**octave * step) for octave in octaves for step in _STEPS_IN_AN_OCTAVE}
    within_limit = longest / (math.isqrt(MAX_TILES) - 1) / (1 - _MOST_OVERLAP)
    return [longest, *sorted((side for side in sides if within_limit < side < longest), reverse=True)]


def _with_overlap(dataset: Dataset, size: int, overlap: float | None) -> Tiling:
    """Return tiles of this size. By default the overlap is the least that nine boxes in ten fit into."""
    if overlap is None:
        longer_sides = (dataset.boxes[:, 2:] - dataset.boxes[:, :2]).max(axis=1)
        needed = np.quantile(longer_sides, _FITS_THE_OVERLAP) / size if len(longer_sides) else DEFAULT_OVERLAP
        overlap = min(max(math.ceil(needed * _OVERLAP_STEPS) / _OVERLAP_STEPS, _LEAST_OVERLAP), _MOST_OVERLAP)
    return with_whole_image_if_needed(dataset, size, float(overlap))
