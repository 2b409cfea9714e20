"""`evaluate`: score a model or a results file on a dataset, perhaps beside another.

Models and recipes need torch, which takes seconds to import. A results file alone does not, so whatever
concerns those is imported where it is used.
"""

import math
import numbers
import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from anchorkit.analysis.evaluation.change import Change
from anchorkit.analysis.evaluation.evaluation import Evaluation
from anchorkit.analysis.evaluation.ground_truth import GroundTruth
from anchorkit.analysis.evaluation.request import EvaluationRequest
from anchorkit.analysis.evaluation.results.source import ResultsSource
from anchorkit.analysis.evaluation.scores import Scores
from anchorkit.analysis.evaluation.split_detections import SplitDetections
from anchorkit.data import Dataset, read_dataset
from anchorkit.data.layout import canonical_split
from anchorkit.data.oriented import enclosing_notice
from anchorkit.data.results import is_results, read_results
from anchorkit.data.splits import evaluation_splits, images_to_evaluate, select_split
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.progress import Progress, notebook_progress
from anchorkit.text import option
from anchorkit.tiling.plan import TileSize, Tiling, check_tile_options

if TYPE_CHECKING:
    from anchorkit.analysis.audit.live_model import RecipeSource
    from anchorkit.analysis.audit.result import Audit
    from anchorkit.analysis.evaluation.tile_chooser import TileChooser
    from anchorkit.geometry.grid import Size
    from anchorkit.inference.evaluate_model import EvaluatedModel
    from anchorkit.inference.load import ModelSource
    from anchorkit.inference.model import Model
    from anchorkit.recipes.recipe import Recipe

Source: TypeAlias = "Model | ModelSource | Sequence[Mapping[str, Any]]"
Opened: TypeAlias = "ResultsSource | EvaluatedModel"


def evaluate(
    source: Source,
    data: Dataset | StrPath,
    *,
    recipe: "RecipeSource | None" = None,
    against: "Source | None" = None,
    split: str | None = None,
    score_threshold: float | None = None,
    max_detections: int | None = None,
    image_size: "Size | int | None" = None,
    nms_threshold: float | None = None,
    tile: TileSize | None = None,
    overlap: float | None = None,
    advice: bool = True,
    progress: Progress | None = None,
) -> Evaluation:
    """Measure COCO's AP, give each undetected box and each false positive a reason, and say what to change.

    Images that a run was trained on are left out, unless `split` is "train" or "all".

    Oriented detections on oriented labels go by their true IoU. If only one side has angles, its enclosing
    boxes are taken, with a warning.

    Args:
        source: anything that `load_model` takes; a file or folder of results; or COCO results as a list of
            dicts.
        data: the ground truth, as a `Dataset` or a path.
        recipe: the recipe that `source` was trained with, for the audit's verdicts. By default a model's own.
        against: another such source, to compare with on the same images.
        split: by default, the split that results were made on. For a model it is test, or else val, or else
            every image.
        score_threshold: the confidence that a detection needs to find a box. By default the one with the best
            F1. AP does not depend on it.
        max_detections: the most detections of an image that count. By default 100, or a model's own limit,
            raised if necessary to hold the most crowded image.
        image_size: a model's input size. For results, it is the size at which `recipe` is audited.
        nms_threshold: the IoU threshold of a model's NMS.
        tile: run a model on tiles of this side, in the image's own pixels, and score the joined detections.
            "auto" takes the model's own tiles or chooses from the training labels, and "none" takes whole
            images. By default the model's own, if it has any. For results, `recipe` is audited on them.
        overlap: the share of a tile that it has in common with its neighbour.
        advice: try other NMS thresholds, caps, input sizes and tiles on a model. Without it, it runs once.
        progress: called with a stage's name, the work done and the work in all.
    """
    _check_numbers(score_threshold, max_detections)
    check_tile_options(tile, overlap)
    progress = progress or notebook_progress()
    trained_with = None if recipe is None else _open_recipe(recipe)
    sources = [_open(source, image_size, nms_threshold, max_detections, advice, progress)]
    if against is not None:
        sources.append(_open(against, image_size, nms_threshold, max_detections, False, progress))
    _check_model_settings(sources, trained_with, image_size, nms_threshold)
    only_results = all(isinstance(opened, ResultsSource) for opened in sources)
    if only_results and trained_with is None and (tile not in (None, "none") or overlap is not None):
        raise AnchorkitError(
            f"These detections cannot be made again on tiles. Leave {option('tile')} out, or give the model."
        )
    if trained_with and image_size is not None and sources[0].recipe is None:
        trained_with = trained_with.replace(image_size=image_size)

    # Choose the images. Results were made on one split already, whereas a model can run on any.
    dataset = data if isinstance(data, Dataset) else read_dataset(data)
    chosen = canonical_split(split) if split else None
    _require_boxes(select_split(dataset, chosen) if chosen else dataset, chosen or "all")
    for opened in sources:
        chosen = opened.find_split(dataset, chosen)
    chosen = chosen or evaluation_splits(dataset)[0]
    part = select_split(dataset, chosen)
    records = [opened.trained_on(dataset, chosen) for opened in sources]
    trained = np.any([np.zeros(len(part), bool), *(mask for mask in records if mask is not None)], axis=0)
    images = images_to_evaluate(part, trained, split)
    if images.trained_on:
        warnings.warn(images.description, stacklevel=2)

    # Detect. Two sources are compared on the images that both could read, and the classes that both know.
    chooser = _tile_chooser(dataset, progress) if trained_with or not only_results else None
    sources = [opened.prepared(chooser, tile, overlap) for opened in sources]
    cap = int(max_detections or max(opened.default_cap(part) for opened in sources))
    detected = [opened.detect(part, images.scored, cap) for opened in sources]
    if merging := [opened.merged_class for opened in sources if opened.merged_class is not None]:
        detected = [each.as_one_class(merging[0]) for each in detected]
    classes = np.intersect1d(detected[0].classes, detected[-1].classes)
    if any(len(each.classes) > len(classes) for each in detected):
        warnings.warn("The two know different classes, so only those that both know count.", stacklevel=2)
    readable = detected[0].readable & detected[-1].readable
    detected = [each.restricted(readable, classes) for each in detected]
    if notice := _enclosing_notice(detected, sources):
        warnings.warn(notice, stacklevel=2)
    if any(map(_lacks_angles, detected)):
        detected = [each.upright() for each in detected]

    # Match and explain.
    truth = GroundTruth.of(detected[0].dataset)
    _require_boxes(truth.dataset, chosen)
    tiling = sources[0].tiling
    if chooser and trained_with and isinstance(sources[0], ResultsSource):
        tiling = chooser.choose(trained_with, tile, overlap, None)
    own_audit = _audit(truth.dataset, sources[0], trained_with, tiling, progress)
    scores = Scores(detected[0], truth, own_audit, score_threshold, chooser)
    _warn_of_mirrored_angles(scores, sources[0])
    change = None
    if against is not None:
        other_audit = _audit(truth.dataset, sources[1], None, sources[1].tiling, progress)
        other = Scores(detected[1], truth, other_audit, score_threshold)
        _warn_of_mirrored_angles(other, sources[1])
        change = Change(scores, other, sources[0].path or "the source", sources[1].path or "the baseline")

    request = EvaluationRequest(
        source=sources[0].path,
        against=None if against is None else sources[1].path,
        data=_path_of(data),
        recipe=_path_of(recipe),
        is_results=isinstance(sources[0], ResultsSource),
        trainer=sources[0].trainer,
        knows_training_images=records[0] is not None,
        has_training_images=not {"val", "test"}.issuperset(dataset.image_splits),
        settings={
            "split": split,
            "score_threshold": score_threshold,
            "max_detections": max_detections,
            "image_size": image_size,
            "nms_threshold": nms_threshold,
            "tile": tile,
            "overlap": overlap,
        },
    )
    return Evaluation(scores, change, chosen, images, request, notice)


def _open(
    source: Any,
    image_size: "Size | int | None",
    nms_threshold: float | None,
    max_detections: int | None,
    advice: bool,
    progress: Progress | None,
) -> Opened:
    if is_results(source):
        return ResultsSource(read_results(source), _path_of(source))
    from anchorkit.inference.evaluate_model import EvaluatedModel
    from anchorkit.inference.load import load_model

    return EvaluatedModel(load_model(source), image_size, nms_threshold, max_detections, advice, progress)


def _open_recipe(source: "RecipeSource") -> "Recipe":
    from anchorkit.analysis.audit.live_model import recipe_of

    return recipe_of(source)


def _tile_chooser(dataset: Dataset, progress: Progress | None) -> "TileChooser":
    from anchorkit.analysis.evaluation.tile_chooser import TileChooser

    return TileChooser(dataset, progress)


def _lacks_angles(found: SplitDetections) -> bool:
    return len(found.detections) > 0 and found.detections.oriented_boxes is None


def _enclosing_notice(detected: list[SplitDetections], sources: list[Opened]) -> str:
    """Say which boxes are scored as their enclosing ones, because the labels or a source have no angles."""
    dataset = detected[0].dataset
    has_angles = any(each.detections.oriented_boxes is not None for each in detected)
    upright = [opened for found, opened in zip(detected, sources, strict=True) if _lacks_angles(found)]
    if has_angles and dataset.oriented_boxes is None:
        return "The labels have no angles, so each detection's enclosing upright box was taken."
    if not upright:
        return ""
    if has_angles:
        name = upright[0].path or "One of the two"
        return f"{name} has no angles, so both are scored on enclosing upright boxes, to be comparable."
    return enclosing_notice(
        dataset, "The results file" if isinstance(upright[0], ResultsSource) else "The model"
    )


def _warn_of_mirrored_angles(scores: Scores, opened: Opened) -> None:
    if scores.has_mirrored_angles:
        warnings.warn(
            f"{opened.path or 'The source'}: its angles mirror those of the labels, so its AP is too low. "
            "Angles are clockwise on the screen: change the sign of those that are not.",
            stacklevel=3,
        )


def _audit(
    dataset: Dataset, opened: Opened, given: "Recipe | None", tiling: Tiling | None, progress: Progress | None
) -> "Audit | None":
    """Return the audit of the scored boxes, under the given recipe or else the model's own."""
    if given is None and opened.recipe is None:
        return None
    from anchorkit.analysis.audit.audit import audit_on

    if given:
        return audit_on(dataset, given, tiling, opened.trainer, progress)
    assert opened.recipe is not None
    with suppress(AnchorkitError):  # Its assigner may be the user's own, which a run folder only names.
        return audit_on(dataset, opened.recipe, tiling, opened.trainer, progress)
    return None


def _path_of(source: object) -> str | None:
    return str(source) if isinstance(source, str | os.PathLike) else None


def _require_boxes(dataset: Dataset, split: str) -> None:
    if not len(dataset.boxes):
        raise AnchorkitError(f"There is no ground-truth box to measure AP against (split: {split}).")


def _check_numbers(threshold: Any, cap: Any) -> None:
    is_confidence = isinstance(threshold, numbers.Real) and 0 <= float(threshold) < math.inf
    if threshold is not None and not is_confidence:
        raise AnchorkitError(
            f"{option('score_threshold')} must be a confidence, such as 0.25, not {threshold!r}."
        )
    if cap is not None and not (isinstance(cap, numbers.Integral) and int(cap) > 0):
        raise AnchorkitError(f"{option('max_detections')} must be a count, such as 300, not {cap!r}.")


def _check_model_settings(
    sources: list[Opened],
    given: "Recipe | None",
    image_size: "Size | int | None",
    nms_threshold: float | None,
) -> None:
    """Refuse the settings that only a model with a recipe takes, if there is no such model."""
    if any(opened.recipe for opened in sources):
        return
    if nms_threshold is not None:
        raise AnchorkitError(
            f"These detections have been through NMS already, so leave {option('nms_threshold')} out."
        )
    if image_size is not None and given is None:
        raise AnchorkitError(
            f"These detections cannot be made again at another size. Leave {option('image_size')} out, or "
            f"give the {option('recipe')} to audit at that size."
        )
