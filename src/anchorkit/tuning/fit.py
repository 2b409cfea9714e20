"""`fit`: the anchors alone, the whole geometry within a budget, or that and a trial."""

import numbers
import tempfile
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from anchorkit import notebook
from anchorkit.analysis.anchor_search.search import check_settings, load_inputs
from anchorkit.analysis.audit.live_model import RecipeSource
from anchorkit.analysis.fitting.fit import Fit, fit_on
from anchorkit.analysis.fitting.holdout import divide
from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.progress import Progress

MAX_BUDGET = 64


def fit(
    data: Dataset | StrPath,
    recipe: RecipeSource = "retinanet",
    *,
    budget: float | None = None,
    trial: StrPath | bool = False,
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
    """Find anchors that cover more boxes on the recipe's real grid and, under a budget, levels and a size.

    Args:
        data: a dataset, or the file or folder to read one from.
        recipe: a recipe, a preset's name, the path of a recipe file or a framework's config, or a live model.
        budget: the levels and the input size may move too, within this many times the recipe's compute. It
            is 1 by default for a recipe of points, and for a trial.
        trial: train the short list, and return the winner. A folder keeps the runs, so that it can resume.
        anchors_per_cell: a new count for every level. It is delivered even if it does no better.
        scale_jitter: training scales images by 1 − this to 1 + this. In a trial, 0 means the trainer's.
        held_out: the share of the images that judge the result, chosen at random. By default they are the
            validation split, or else a quarter.
        seed: the same seed gives the same answer.
        progress: called now and then with a stage's name, the work done and the work in all.
        minutes, seeds: the trial's time limit, and the most seeds that its finalists train with.
        devices, log, settings: for the trial, as in `compare`.
    """
    check_settings(anchors_per_cell, scale_jitter, seed)
    if held_out is not None and not (isinstance(held_out, numbers.Real) and 0 < held_out < 1):
        raise AnchorkitError(f"held_out is a share of the images, above 0 and below 1, not {held_out!r}.")
    if budget is not None and not (isinstance(budget, numbers.Real) and 0 < budget <= MAX_BUDGET):
        raise AnchorkitError(
            f"The budget is a multiple of the recipe's compute, above 0 and at most {MAX_BUDGET}, not "
            f"{budget!r}. Give 1 for the same compute."
        )
    for name in () if trial else settings:
        raise AnchorkitError(f"{name} is no argument of fit, unless it is a setting for a trial's training.")
    dataset, current = load_inputs(data, recipe)
    images, progress = divide(dataset, held_out, seed), progress or notebook.progress_bar()
    options: dict[str, Any] = {"anchors_per_cell": anchors_per_cell, "seed": seed, "progress": progress}
    if budget is None and not trial and not getattr(current.generator, "is_points", False):
        return fit_on(images, current, scale_jitter=scale_jitter, **options)

    # These load networks, which a plain fit does without.
    from anchorkit.tuning.budget import fit_within

    current = current.replace(num_classes=len(dataset.class_names))  # The head's compute depends on it.
    if not trial:
        return fit_within(images, current, budget or 1.0, scale_jitter=scale_jitter, **options)
    from anchorkit.tuning.trial import Trial

    with tempfile.TemporaryDirectory() if trial is True else nullcontext(trial) as folder:
        planned = Trial(dataset, folder, minutes, seeds, devices, settings, log, progress)
        options["scale_jitter"] = scale_jitter or planned.scale_jitter
        # YOLO's trainers cannot stretch, and only training can say whether it pays.
        listed = fit_within(images, current, budget or 1.0, may_stretch=current.rule.test == "iou", **options)
        return planned.judge(listed, budget or 1.0)
