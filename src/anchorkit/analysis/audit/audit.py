"""Runs an audit: reads the dataset, finds the recipe and its trainer, and measures every box."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from anchorkit.analysis.audit.advice import advise
from anchorkit.analysis.audit.live_model import Predictor, RecipeSource, predictor_for, recipe_of
from anchorkit.analysis.audit.result import Audit, angle_notice
from anchorkit.analysis.audit.tiles import (
    TileOptions,
    TileSummary,
    measure_on_tiles,
    stored_tiling,
    tiling_for,
    under_options,
)
from anchorkit.data import Dataset, read_dataset
from anchorkit.data.oriented import rotated_mask
from anchorkit.files import StrPath
from anchorkit.part import declared
from anchorkit.progress import Progress, notebook_progress
from anchorkit.recipes.recipe import Recipe
from anchorkit.tiling.plan import TileSize, Tiling

_FEW_ROTATED = 0.05  # Up to this share of the boxes, rotation is more likely a slip of the hand.


def audit(
    data: Dataset | StrPath,
    recipe: RecipeSource | None = None,
    *,
    advice: bool = True,
    tile: TileSize | None = None,
    overlap: float | None = None,
    trainer: str | None = None,
    progress: Progress | None = None,
) -> Audit:
    """Apply a recipe's resize and assignment to every image, and give each usable box a verdict and a cause.

    Args:
        data: a dataset, or the file or folder to read one from.
        recipe: a recipe, a preset's name, or the path of a recipe file or a framework's config. Or a live
            model, which is run on every image if its assigner reads predictions. By default
            "retinanet", or "yolov8-obb" if over 5% of the boxes are rotated.
        advice: also measure a few remedies, on a seeded sample of at most 1,000 images.
        tile: cut each image into tiles of this side, in its own pixels, and give each box the verdict of its
            best tile. "auto" takes the largest side at which 90% of the boxes are covered. By default a run
            is audited on its own tiles, which "none" turns off.
        overlap: the share of a tile that it has in common with its neighbour. By default 0.2, or with "auto"
            what nine boxes in ten fit into.
        trainer: the framework that will train on these boxes. Under "ultralytics", a box that its loader
            deletes is unassigned. By default it is a model's own trainer, or else the recipe's framework.
        progress: called now and then with a stage's name, the work done and the total work.
    """
    if recipe is None:
        data = data if isinstance(data, Dataset) else read_dataset(data)
        recipe = usual_recipe(data)
    loaded = recipe_of(recipe)  # A wrong recipe is refused before a large dataset is read.
    dataset = data if isinstance(data, Dataset) else read_dataset(data)
    trainer = trainer or trainer_of(recipe, loaded)
    progress = progress or notebook_progress()
    if notice := angle_notice(dataset, loaded):
        warnings.warn(notice, stacklevel=2)
    predictor = predictor_for(recipe, dataset, loaded, trainer)
    options = under_options(tiling_of(recipe), tile, overlap)
    result = _measured(dataset, loaded, options, trainer, progress, predictor)
    if advice and len(dataset.boxes):
        return replace(result, advice=advise(dataset, result.recipe, trainer, progress, result.tiling))
    return result


def usual_recipe(dataset: Dataset) -> str:
    """Return the preset that is audited when none is named."""
    return "yolov8-obb" if rotated_mask(dataset).sum() > _FEW_ROTATED * len(dataset.boxes) else "retinanet"


def audit_on(
    dataset: Dataset,
    recipe: Recipe,
    tiling: Tiling | None,
    trainer: str | None = None,
    progress: Progress | None = None,
) -> Audit:
    """Audit a recipe without advice or warnings, on tiles that are already chosen or on whole images."""
    options = (tiling.size, tiling.overlap) if tiling else (None, None)
    return _measured(dataset, recipe, options, trainer or recipe.framework, progress or notebook_progress())


def _measured(
    dataset: Dataset,
    recipe: Recipe,
    tile_options: TileOptions,
    trainer: str | None,
    progress: Progress | None,
    predictor: Predictor | None = None,
) -> Audit:
    recipe = recipe.replace(num_classes=max(len(dataset.class_names), 1))
    tiling = tiling_for(dataset, recipe, *tile_options, trainer, progress)
    outcomes = measure_on_tiles(dataset, recipe, tiling, predictor, progress=progress, trainer=trainer)
    return Audit(
        dataset, recipe, outcomes, trainer, tiles=TileSummary.of(dataset, tiling) if tiling else None
    )


class _ModelTraits(NamedTuple):
    trainer: str | None = None
    tiling: Tiling | None = None


def tiling_of(source: RecipeSource) -> Tiling | None:
    """Return the tiles that `source` was trained on, if it is one of our runs or its folder."""
    if isinstance(source, str | Path) and Path(source, "run.json").is_file():
        return stored_tiling(Path(source))
    return declared(_ModelTraits, source).tiling


def trainer_of(source: RecipeSource, recipe: Recipe) -> str | None:
    """Return the framework that trains what `source` names, whose recipe is `recipe`."""
    if isinstance(source, str | Path) and Path(source, "run.json").is_file():
        return "anchorkit"
    return declared(_ModelTraits, source).trainer or recipe.framework
