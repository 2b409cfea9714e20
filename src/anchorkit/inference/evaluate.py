"""`evaluate`: a model or a results file, perhaps beside another, on a dataset."""

import math
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from anchorkit import notebook
from anchorkit.analysis.audit.live_model import RecipeSource, recipe_of
from anchorkit.analysis.evaluation.change import Change
from anchorkit.analysis.evaluation.detected import Detected, evaluation_splits
from anchorkit.analysis.evaluation.evaluation import Evaluation, judge
from anchorkit.analysis.evaluation.findings import Subject
from anchorkit.analysis.evaluation.identify import identify
from anchorkit.data import Dataset, read_dataset
from anchorkit.data.results import read_results
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.geometry.grid import Size
from anchorkit.progress import Progress

if TYPE_CHECKING:
    from anchorkit.inference.load import ModelSource

Source: TypeAlias = "ModelSource | Sequence[Mapping[str, Any]]"


def evaluate(
    source: Source,
    data: Dataset | StrPath,
    *,
    recipe: RecipeSource | None = None,
    against: "Source | None" = None,
    split: str | None = None,
    score_threshold: float | None = None,
    max_detections: int | None = None,
    image_size: Size | int | None = None,
    nms_threshold: float | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Measure COCO's AP, give each undetected box and each false detection a reason, and say what to change.

    Args:
        source: anything that `load_model` takes; or COCO results, as a .json file or a list of dicts.
        recipe: the one that `source` was trained with, for the audit's verdicts. By default a model's own.
        against: another such source, to compare with on the same images.
        split: by default the one that the results are of; for a model test, or else val, or else all.
        score_threshold: a box is found by a detection that scores this or more. By default that of best F1.
        max_detections: the most that an image gives; by default a run's, and otherwise 100.
        image_size, nms_threshold: for a model; by default its recipe's. For results, the size is `recipe`'s.
    """
    sources = [source] if against is None else [source, against]
    _check(sources, score_threshold, max_detections, nms_threshold)
    trained_with = None if recipe is None else recipe_of(recipe)
    if image_size is not None and is_results(source):
        if trained_with:
            trained_with = trained_with.replace(image_size=image_size)
        elif all(map(is_results, sources)):
            raise AnchorkitError(
                "For results, --image-size is that of the --recipe. Give one, or leave it out."
            )
    opened: list[Any] = [read_results(one) if is_results(one) else _model(one) for one in sources]  # type: ignore[arg-type]
    dataset = data if isinstance(data, Dataset) else read_dataset(data)
    splits, progress = [split] if split else evaluation_splits(dataset), progress or notebook.progress_bar()
    if not len(dataset.boxes):
        raise AnchorkitError(f"There is no box to measure AP against (split: {splits[0]}).")

    # Results come first, since they are of one split already, and a model can run on any.
    found: dict[int, Detected] = {}
    readable: Any = True
    runs = [one for one, given in zip(opened, sources, strict=True) if not is_results(given)]
    cap = max_detections or max((run.settings.max_detections for run in runs), default=None)
    for at in sorted(range(len(sources)), key=lambda at: not is_results(sources[at])):
        if is_results(sources[at]):
            found[at] = identify(opened[at], dataset, splits, cap)
        else:
            from anchorkit.inference.nms_sweep import survey

            settings = cap, image_size, nms_threshold, progress
            found[at], opens = survey(opened[at], dataset, splits[0], *settings, tries_limits=at == 0)
            readable &= opens
        splits = [found[at].split]

    classes = np.intersect1d(found[0].classes, found[len(found) - 1].classes)
    if len(classes) < max(len(one.classes) for one in found.values()):
        warnings.warn("The two know different classes. Only those that both know count.", stacklevel=2)
    images = np.ones(len(found[0].dataset), bool) & readable
    own, *other = (
        judge(
            replace(found[at], classes=classes).within(images),
            None if at else trained_with,
            score_threshold,
            progress,
        )
        for at in range(len(sources))
    )
    return Evaluation(own, Change(own, other[0]) if other else None, Subject())


def is_results(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        return Path(source).name.lower().endswith((".json", ".json.gz"))
    return isinstance(source, list | tuple)


def _model(source: Any) -> Any:
    from anchorkit.inference.load import load_model  # Results need neither the train extra nor torchvision.

    return load_model(source)


def _check(sources: list[Source], threshold: Any, cap: Any, nms_threshold: float | None) -> None:
    if threshold is not None and not (
        isinstance(threshold, numbers.Real) and 0 <= float(threshold) < math.inf
    ):
        raise AnchorkitError(f"--score-threshold is a score, such as 0.25, not {threshold!r}.")
    if cap is not None and not (isinstance(cap, numbers.Integral) and int(cap) > 0):
        raise AnchorkitError(f"--max-detections is a count, such as 300, not {cap!r}.")
    if nms_threshold is not None and all(map(is_results, sources)):
        raise AnchorkitError("Results have been through NMS already. Give --nms-threshold with a model.")
