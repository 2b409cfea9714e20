"""`fit`: fit the anchors, or the whole geometry within a budget, and perhaps let a trial choose."""

import numbers
import shutil
import tempfile
from collections.abc import Callable, Sequence
from typing import Any

from anchorkit.analysis.anchor_search.search import check_settings, load_inputs
from anchorkit.analysis.audit.audit import tiling_of
from anchorkit.analysis.audit.live_model import RecipeSource
from anchorkit.analysis.audit.tiles import TileOptions, tiling_for, under_options
from anchorkit.analysis.fitting.fit import Fit, fit_on
from anchorkit.data import Dataset
from anchorkit.data.splits import split_for_fitting
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.progress import Progress, notebook_progress
from anchorkit.settings import Settings
from anchorkit.text import option
from anchorkit.tiling.plan import TileSize
from anchorkit.tuning.sources import GivenModel, warn_of_angles

MAX_BUDGET = 64


def fit(
    data: Dataset | StrPath,
    recipe: RecipeSource | GivenModel = "retinanet",
    *,
    budget: float | None = None,
    trial: StrPath | bool = False,
    tile: TileSize | None = None,
    overlap: float | None = None,
    anchors_per_cell: int | None = None,
    scale_jitter: float = 0.0,
    held_out: float | None = None,
    seed: int = 0,
    progress: Progress | None = None,
    minutes: float = 60.0,
    seeds: int = 2,
    devices: Sequence[str] | str | None = None,
    log: Callable[[str], None] | None = None,
    **settings: Any,
) -> Fit:
    """Find anchors that cover more boxes on the recipe's real grid and, within a budget, levels and a size.

    The test split is never used.

    Args:
        data: a dataset, or the file or folder to read one from.
        recipe: a recipe, a preset's name, a recipe file, a framework's config, or a trained or live model.
        budget: lets the levels and the input size change too, within this multiple of the recipe's compute.
            It is 1 by default for anchor points and for a trial. In a trial of an Ultralytics model, the
            default is the cost of adding a finer level.
        trial: train the candidates, and return the winner. Give a folder to keep the runs, so that the trial
            can be continued. An Ultralytics model is fine-tuned in Ultralytics' trainer, and the result's
            `checkpoint` is then the winner's.
        tile: fit to tiles of this side in the images' own pixels, or "auto". The budget is then for each
            tile, though a candidate's compute counts all its passes. By default, tiles are a candidate if
            the images are large and the budget allows them.
        overlap: the share of a tile that it has in common with its neighbour.
        anchors_per_cell: a new count for every level, up to 36; for SSD, an even count from 4. Every way to
            divide it into sizes and ratios is tried. It is delivered even if it does no better.
        scale_jitter: training scales images by 1 − this to 1 + this. In a trial, 0 means the trainer's own.
        held_out: the share of the images, chosen at random, that the result is measured on. By default they
            are the validation split, or else a quarter; at most 5,000.
        seed: the same seed gives the same anchors on the same machine.
        progress: is called with a stage's name, the work done and the work in all.
        minutes: the time limit on a trial's training.
        seeds: the most seeds that a trial's finalists train with.
        devices: for a trial, as in `compare`.
        log: for a trial, as in `compare`.
        **settings: for a trial, as in `compare`. `epochs` is 10 by default.
    """
    check_settings(anchors_per_cell, scale_jitter, seed)
    _check_arguments(budget, held_out, settings, bool(trial))
    source = GivenModel.of(recipe)
    own_tiles = tiling_of(source.origin)
    tiles = under_options(own_tiles, tile, overlap)
    progress = progress or notebook_progress()
    options: dict[str, Any] = {
        "anchors_per_cell": anchors_per_cell,
        "scale_jitter": scale_jitter,
        "seed": seed,
        "progress": progress,
    }
    if not trial:
        return _fit_to_labels(data, source, budget, held_out, tiles, options)

    # These load the trainers, which other fits do without.
    from anchorkit.tuning.arms import arms_of
    from anchorkit.tuning.budget import Geometries, fit_within
    from anchorkit.tuning.trial import EPOCHS, Trial

    [(current, trainer)] = arms_of([source], {"epochs": EPOCHS, **settings})
    dataset, current = load_inputs(data, current)
    warn_of_angles(dataset, current)
    current = current.replace(num_classes=len(dataset.class_names))
    options["scale_jitter"] = scale_jitter or Settings().jitter_for_fitting
    folder = tempfile.mkdtemp(prefix="anchorkit-trial-") if trial is True else trial
    result = None
    try:
        planned = Trial(dataset, trainer, folder, minutes, seeds, devices, log, progress)
        images = planned.fitting_split(held_out, seed)
        geometries = Geometries(current, trainer.network, images, trainer.name, own_tiles)
        options["tiled"] = None if tiles == (None, None) else geometries.on_tiles(*tiles)
        budget = budget or (geometries.budget_for_finer_level() if trainer.delivers_weights else 1.0)
        result = planned.judge(fit_within(geometries, budget, for_trial=True, **options), budget)
        return result
    finally:
        if trial is True and not (result and result.checkpoint):
            shutil.rmtree(folder, ignore_errors=True)


def _fit_to_labels(
    data: Dataset | StrPath,
    source: GivenModel,
    budget: float | None,
    held_out: float | None,
    tiles: TileOptions,
    options: dict[str, Any],
) -> Fit:
    dataset, current = load_inputs(data, source.recipe)
    warn_of_angles(dataset, current)
    images = split_for_fitting(dataset, held_out, options["seed"])
    if budget is None and not current.has_points:
        return fit_on(images, current, tiling_for(images.fitting, current, *tiles), **options)

    # These load networks, which a fit of anchors does without.
    from anchorkit.tuning.budget import Geometries, fit_within
    from anchorkit.tuning.networks import network_of

    current = current.replace(num_classes=len(dataset.class_names))  # The head's compute depends on this.
    network = network_of(source, current.num_classes)
    geometries = Geometries(current, network, images, tiling=tiling_of(source.origin))
    tiled = None if tiles == (None, None) else geometries.on_tiles(*tiles)
    return fit_within(geometries, budget or 1.0, tiled=tiled, **options)


def _check_arguments(budget: Any, held_out: Any, settings: dict[str, Any], is_trial: bool) -> None:
    if held_out is not None and not (isinstance(held_out, numbers.Real) and 0 < float(held_out) < 1):
        raise AnchorkitError(
            f"{option('held_out')} is a share of the images, above 0 and below 1, not {held_out!r}."
        )
    if budget is not None and not (isinstance(budget, numbers.Real) and 0 < float(budget) <= MAX_BUDGET):
        raise AnchorkitError(
            f"The budget is a multiple of the recipe's compute, above 0 and at most {MAX_BUDGET}, not "
            f"{budget!r}. Give 1 for the same compute."
        )
    if settings and not is_trial:
        raise AnchorkitError(
            f"fit has no {option(next(iter(settings)))}, other than as a setting for a trial's training."
        )
    if settings.get("fit_anchors"):
        raise AnchorkitError(f"A trial fits its anchors already. Leave {option('fit_anchors')} out.")
