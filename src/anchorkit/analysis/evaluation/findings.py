"""What to change, as data. `report.evaluation.commands` turns each remedy into a command.

A setting that can be tried is tried, and its finding states the measured gain. Any other finding states an
upper bound: the gain if all of its errors disappeared.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from anchorkit.analysis.evaluation.attribution import Attribution, attribute_to_anchors
from anchorkit.analysis.evaluation.matching import match
from anchorkit.analysis.evaluation.precision import MeanAP, mean_ap
from anchorkit.analysis.evaluation.scores import Mask, Scores
from anchorkit.analysis.evaluation.split_detections import Setting
from anchorkit.text import ap_points, counted, percent

if TYPE_CHECKING:
    from anchorkit.analysis.audit.result import Audit

Remedy = Literal[
    "refit-anchors",
    "change-geometry",
    "train-on-tiles",
    "train-rotated",
    "train-more",
    "check-labels",
    "inspect",
]

NOTABLE_GAIN = 0.005  # of mAP50
_NOTABLE_FOR_ANCHORS = 0.02  # Acting on this finding takes a new training.
_NOTABLE_F1_GAIN = 0.01
_MOST_FINDINGS = 5
_SMALL_IN_STRIDES = 2


class Finding(NamedTuple):
    """One thing to change.

    Attributes:
        kind: a reason, a kind of false positive, "anchors", "tiny", "input-size", "tiles",
            "train-on-tiles" or "threshold".
        at_stake: an upper bound on the mAP50, from 0 to 1, that acting on it can add.
        text: what is wrong, and what helps.
        command: a shell command that acts on it, or "" if this evaluation has done all that one could. MODEL,
            RESULTS and DATA stand for what was given as a Python object.
        measured: the change in mAP50 that the command gives, or None where it cannot be measured.
    """

    kind: str
    at_stake: float
    text: str
    command: str
    measured: float | None = None


class Problem(NamedTuple):
    """A finding that has no command yet: either a `setting` to change, or `remedies` with the best first."""

    kind: str
    at_stake: float
    text: str
    remedies: tuple[Remedy, ...] = ()
    setting: Setting | None = None


class Diagnosis(NamedTuple):
    """The problems by falling `at_stake`, and a sentence on the anchors, which is "" without a recipe."""

    problems: list[Problem]
    anchors: str


class _Errors(NamedTuple):
    """Undetected boxes and false positives that have a common cause."""

    kind: str
    text: str
    remedies: tuple[Remedy, ...]
    boxes: Mask | None = None
    detections: Mask | None = None


def diagnose(scores: Scores) -> Diagnosis:
    """Return up to five problems, and beyond those any that was measured or concerns the geometry."""
    measured = list(_measured_problems(scores))
    geometry: list[Problem] = []
    unexplained = ~scores.found
    anchors = ""
    if scores.audit:
        geometry, unexplained, anchors = _geometry_problems(scores, scores.audit)
        geometry += _shrinking_problems(scores, scores.audit)

    # The measured gain of a setting replaces the upper bound on it.
    covered_kinds = {problem.kind for problem in measured}
    errors = _other_errors(scores, unexplained, covered_kinds)
    bounded = [_with_upper_bound(scores, each) for each in errors if each.kind not in covered_kinds]
    notable = _by_stake([problem for problem in bounded if problem.at_stake >= NOTABLE_GAIN])
    room = max(_MOST_FINDINGS - len(measured) - len(geometry), 1)
    return Diagnosis(_by_stake([*measured, *geometry, *notable[:room]]), anchors)


def is_improvement(before: MeanAP, after: MeanAP) -> bool:
    """Tell whether a setting adds notable mAP50, and does not take as much from mAP50-95."""
    return after.AP50 - before.AP50 >= NOTABLE_GAIN and sum(after) > sum(before)


def _by_stake(problems: list[Problem]) -> list[Problem]:
    return sorted(problems, key=lambda problem: -problem.at_stake)


def _with_upper_bound(scores: Scores, errors: _Errors) -> Problem:
    gain = 0.0
    if any(mask is not None and mask.any() for mask in (errors.boxes, errors.detections)):
        gain = float(scores.curves(errors.boxes, errors.detections).mean() - scores.ap50_in_use)
    return Problem(errors.kind, gain, errors.text, errors.remedies)


def _measured_problems(scores: Scores) -> Iterator[Problem]:
    """Score each variant of the source, and yield those that do better; and a better confidence threshold."""
    before = MeanAP(scores.metrics["AP"], scores.metrics["AP50"])
    for setting, detections, cap in scores.source.variants:
        after = mean_ap(scores.dataset, match(scores.truth, detections, cap))
        if is_improvement(before, after):
            kind, change = _described(setting, scores)
            text = (
                f"{change} takes mAP50 from {ap_points(before.AP50)} to {ap_points(after.AP50)}, and "
                f"mAP50-95 from {ap_points(before.AP)} to {ap_points(after.AP)}."
            )
            yield Problem(kind, after.AP50 - before.AP50, text, setting=setting)

    current, best = scores.operating, scores.best_f1
    if best.F1 - current.F1 >= _NOTABLE_F1_GAIN:
        text = (
            f"A confidence threshold of {best.score_threshold:g} instead of {current.score_threshold:g} "
            f"takes F1 from {current.F1:.2f} to {best.F1:.2f}. AP does not depend on the threshold."
        )
        yield Problem("threshold", 0.0, text, setting=Setting("score_threshold", best.score_threshold))


def _described(setting: Setting, scores: Scores) -> tuple[str, str]:
    """Return the kind of finding that a better setting makes, and the start of a sentence on it."""
    value, sweep = setting.value, scores.source.sweep
    if setting.name == "max_detections":
        return "capped", f"Raising the limit on detections from {scores.source.cap:,} to {value:,}"
    if setting.name == "tile":
        return "tiles", "The images are large. Running the model on tiles, at several passes per image,"
    if setting.name == "image_size":
        size = "{} × {}".format(*value) if isinstance(value, tuple) else value
        return "input-size", f"Running the model at an input size of {size}"
    assert sweep and sweep.nms_threshold is not None and not isinstance(value, tuple | str)
    if value > sweep.nms_threshold:
        return "merged", f"NMS suppresses close objects. Raising its IoU threshold to {value:g}"
    return "duplicate", f"NMS lets duplicates through. Lowering its IoU threshold to {value:g}"


def _geometry_problems(scores: Scores, audit: "Audit") -> tuple[list[Problem], Mask, str]:
    """Return the problems of the anchors and the grid, the (G,) undetected boxes left, and the verdict."""
    problems = []
    unexplained = ~scores.found
    attribution = attribute_to_anchors(audit, scores.found)
    anchors = _with_upper_bound(scores, _anchor_errors(scores, audit, attribution))
    if anchors.at_stake >= _NOTABLE_FOR_ANCHORS:
        problems.append(anchors)
        unexplained &= ~attribution.boxes

    stride = min(audit.recipe.generator.strides)
    tiny_boxes = unexplained & (audit.sizes < stride)
    level = "a P2 level" if stride == 8 else "a finer level"
    text = (
        f"The model fails to detect {_boxes(tiny_boxes)} smaller than a cell of its finest grid, which has "
        f"stride {stride}. Training with {level} may recover them."
    )
    near_misses = _near_misses(scores, tiny_boxes)
    tiny = _with_upper_bound(scores, _Errors("tiny", text, ("change-geometry",), tiny_boxes, near_misses))
    if tiny.at_stake >= NOTABLE_GAIN:
        problems.append(tiny)
        unexplained &= ~tiny_boxes

    if anchors in problems:
        verdict = f"The {_anchor_word(audit)} cause some of the errors, so a better geometry should help."
    elif tiny in problems:
        verdict = f"The stride-{stride} grid is too coarse for the smallest objects."
    else:
        verdict = _anchors_ok_message(audit, attribution, anchors.at_stake)
    return problems, unexplained, verdict


def _shrinking_problems(scores: Scores, audit: "Audit") -> list[Problem]:
    """Return the problem of large images, whose small objects are lost when they are shrunk to the input."""
    if audit.tiles or scores.tile_chooser is None:
        return []
    side = _SMALL_IN_STRIDES * min(audit.recipe.generator.strides)
    boxes = ~scores.found & (audit.sizes < side)
    text = (
        f"The images are shrunk so much that {counted(int(boxes.sum()), 'undetected box')} measure under "
        f"{side} px in the input. Training on tiles keeps their detail."
    )
    errors = _Errors("train-on-tiles", text, ("train-on-tiles",), boxes, _near_misses(scores, boxes))
    problem = _with_upper_bound(scores, errors)
    if problem.at_stake < _NOTABLE_FOR_ANCHORS:
        return []
    # Where the boxes are covered already, "auto" gives one tile per image, which would change nothing.
    chooser = scores.tile_chooser
    tiling = chooser.suggest(scores.dataset, audit.recipe, audit.trainer)
    return [problem] if tiling and np.median(tiling.counts(chooser.training.image_sizes)) > 1 else []


def _anchor_errors(scores: Scores, audit: "Audit", attribution: Attribution) -> _Errors:
    from anchorkit.analysis.audit.causes import CAUSES  # The audit imports torch.

    boxes = attribution.boxes
    text = f"The {_anchor_word(audit)} fit some objects badly, which leaves about {_boxes(boxes)} undetected."
    if attribution.significant.any() and attribution.recalls:
        covered, others = map(percent, attribution.recalls)
        text += f" At equal size, recall is {covered} for covered boxes and {others} for the rest."
    if attribution.likely.any():
        text += (
            f" For {_boxes(attribution.likely)}, too few covered boxes have the same size to compare "
            "with, so size may be part of the cause."
        )
    can_refit = not audit.recipe.has_points and audit.recipe.fitted_size is None
    if boxes.any():
        causes, counts = np.unique(audit.causes[boxes], return_counts=True)
        commonest = causes[counts.argmax()]
        text += f" The commonest cause: {CAUSES[commonest]}."
        can_refit = can_refit and commonest != "stride"
    remedy: Remedy = "refit-anchors" if can_refit else "change-geometry"
    return _Errors("anchors", text, (remedy,), boxes, _near_misses(scores, boxes))


def _anchors_ok_message(audit: "Audit", attribution: Attribution, at_stake: float) -> str:
    start = f"The {_anchor_word(audit)} are not the cause"
    if audit.covered == audit.boxes:
        return f"{start}: they cover every box."
    if at_stake >= NOTABLE_GAIN:
        return f"{start}: better ones would add at most {ap_points(at_stake)} mAP50."
    if attribution.recalls and not attribution.significant.any():
        return f"{start}: at equal size, uncovered boxes do not have a significantly lower recall."
    return f"{start}: very few of the undetected boxes are uncovered."


def _other_errors(scores: Scores, unexplained: Mask, measured_kinds: set[str]) -> Iterator[_Errors]:
    """Yield the errors by their reason or kind. `unexplained` is (G,) the boxes that no finding has yet."""

    def undetected(reason: str) -> Mask:
        return np.asarray(unexplained & (scores.outcomes == reason))

    boxes = undetected("low-score")
    text = (
        f"The model locates {_boxes(boxes)} with a confidence below {scores.operating.score_threshold:g}. "
        "More training or more examples may raise it."
    )
    yield _Errors("low-score", text, ("train-more",), boxes)

    boxes = undetected("nothing")
    text = f"There is no detection at all for {_boxes(boxes)}. More training or more such examples may help."
    yield _Errors("nothing", text, ("train-more",), boxes)

    boxes = undetected("wrong-class")
    false = scores.false_positives("wrong-class")
    text = f"Confusing classes causes {_cost(boxes, false)}."
    if scores.confusions:
        (true, detected), count = next(iter(scores.confusions.items()))
        names = scores.dataset.class_names
        text += f" Most often ({count:,}), {names[true]!r} is detected as {names[detected]!r}."
    yield _Errors("wrong-class", f"{text} Check the labels.", ("check-labels", "train-more"), boxes, false)

    boxes = undetected("misplaced")
    false = _near_misses(scores, unexplained | scores.found, ("misplaced",))
    text = f"Poor localisation causes {_cost(boxes, false)}. More training or more exact labels may help."
    yield _Errors("misplaced", text, ("train-more", "check-labels"), boxes, false)

    boxes = undetected("wrong-angle")
    false = _near_misses(scores, unexplained | scores.found, ("wrong-angle",))
    text = f"Wrong angles cause {_cost(boxes, false)}."
    if scores.has_mirrored_angles:
        text += " They are the labels' angles mirrored, so change their sign."
        yield _Errors("wrong-angle", text, ("inspect",), boxes, false)
    else:
        text += " More training on rotated images, or more exact labels, may help."
        yield _Errors("wrong-angle", text, ("train-rotated", "train-more", "check-labels"), boxes, false)

    false = scores.false_positives("background")
    text = f"No labelled box explains {_false(false)}. The most confident may be unlabelled objects."
    yield _Errors("background", text, ("check-labels",), None, false)

    yield from _nms_errors(scores, undetected("merged"), measured_kinds)

    if scores.source.sweep is None:  # Otherwise a higher limit was tried.
        boxes = undetected("capped")
        text = (
            f"The limit on detections may have cut off {_boxes(boxes)} in crowded images. Raise it where the "
            "detections are made."
        )
        yield _Errors("capped", text, ("inspect",), boxes)


def _nms_errors(scores: Scores, merged: Mask, measured_kinds: set[str]) -> Iterator[_Errors]:
    """Yield merged objects and duplicates. Their cures are opposite, so only the commoner gets advice."""
    duplicates = scores.false_positives("duplicate")
    merged_text = f"One detection covers two close objects, which leaves {_boxes(merged)} undetected."
    duplicate_text = f"Detecting an object twice causes {_false(duplicates)}."
    sweep = scores.source.sweep
    if sweep is None and merged.sum() >= duplicates.sum():
        merged_text += " If the model uses NMS, a higher IoU threshold may keep both."
    elif sweep is None:
        duplicate_text += " NMS with a lower IoU threshold may remove them."
    elif sweep.nms_threshold is not None and not measured_kinds & {"merged", "duplicate"}:
        merged_text += " Other NMS thresholds were tried, and did not do notably better."
        duplicate_text += " Other NMS thresholds were tried, and did not do notably better."
    yield _Errors("merged", merged_text, ("inspect",), merged)
    yield _Errors("duplicate", duplicate_text, ("inspect",), None, duplicates)


def _near_misses(scores: Scores, boxes: Mask, kinds: tuple[str, ...] = ("misplaced", "wrong-angle")) -> Mask:
    """Return (D,) the false positives near these (G,) boxes. Detecting the boxes would remove them."""
    false = np.any([scores.false_positives(kind) for kind in kinds], axis=0)
    return np.asarray(false & boxes[scores.explanation.targets])


def _anchor_word(audit: "Audit") -> str:
    return "anchor points" if audit.recipe.has_points else "anchors"


def _cost(boxes: Mask, false: Mask) -> str:
    parts = []
    if boxes.any():
        parts.append(counted(int(boxes.sum()), "undetected box"))
    if false.any():
        parts.append(_false(false))
    return " and ".join(parts)


def _boxes(mask: Mask) -> str:
    return counted(int(mask.sum()), "box")


def _false(mask: Mask) -> str:
    return counted(int(mask.sum()), "false positive")
