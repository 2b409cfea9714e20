"""An evaluation in a few sentences, ranked by the AP at stake, each with a command that acts on it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from anchorkit.analysis.audit.audit import Audit
from anchorkit.analysis.audit.causes import CAUSES
from anchorkit.analysis.audit.ceiling import roomy_cap
from anchorkit.analysis.evaluation.blame import Blame, blame_anchors
from anchorkit.analysis.evaluation.scores import Mask, Scores
from anchorkit.text import counted, percent

_MOST, _NOTABLE = 5, 0.005
_NOTABLE_FOR_ANCHORS = 0.02  # Acting on it takes a new training.


class Subject(NamedTuple):
    """What was evaluated, as a shell takes it."""

    source: str = "MODEL"
    data: str = "DATA"
    recipe: str = "RECIPE"
    split: str = ""  # the option, if one was given


class Finding(NamedTuple):
    """`at_stake` is the AP50, from 0 to 1, that mending it would add."""

    kind: str
    at_stake: float
    text: str
    command: str


class _Fault(NamedTuple):
    kind: str
    text: str
    command: str
    boxes: Mask | None = None
    detections: Mask | None = None


def findings(judged: Scores, subject: Subject) -> tuple[list[Finding], str]:
    """Return the findings, and a sentence on whether the anchors are the trouble. No box is in two."""

    def weighed(fault: _Fault) -> Finding:
        is_real = any(mask is not None and mask.any() for mask in (fault.boxes, fault.detections))
        gain = judged.curves(fault.boxes, fault.detections).mean() - judged.metrics["AP50"] if is_real else 0
        return Finding(fault.kind, float(gain), fault.text, fault.command)

    rest, found, audit = ~judged.found, [], judged.audit
    verdict = (
        "Whether the anchors are at fault is unknown. Give the --recipe that the model was trained with."
    )
    if audit:
        blame = blame_anchors(audit, judged.found)
        anchors = weighed(_anchors(judged, audit, blame, subject))
        if anchors.at_stake >= _NOTABLE_FOR_ANCHORS:
            found, rest = [anchors], rest & ~(blame.proven | blame.likely)
            verdict = f"The {_anchor_word(audit)} are part of the trouble."
        else:
            verdict = _acquittal(audit, blame, anchors.at_stake)
        tiny = rest & (audit.sizes < audit.recipe.generator.strides[0])
        found, rest = [*found, weighed(_tiny(judged, audit, tiny, subject))], rest & ~tiny
    found += map(weighed, _others(judged, rest, subject))
    notable = sorted((one for one in found if one.at_stake >= _NOTABLE), key=lambda one: -one.at_stake)
    return [one for place, one in enumerate(notable) if place < _MOST or one.kind == "anchors"], verdict


def _anchor_word(audit: Audit) -> str:
    return "anchor points" if audit.recipe.rule.test == "centre" else "anchors"


def _anchors(judged: Scores, audit: Audit, blame: Blame, subject: Subject) -> _Fault:
    boxes = blame.proven | blame.likely
    text = f"The {_anchor_word(audit)} fit the boxes badly, which costs about {_boxes(boxes)}."
    if blame.proven.any() and blame.recalls:
        covered, others = map(percent, blame.recalls)
        text += f" At equal size, the model finds {covered} of the covered boxes and {others} of the rest."
    if blame.likely.any():
        some = f"{int(blame.likely.sum()):,} of them" if blame.proven.any() else "them"
        text += f" Too few covered boxes are of a size to compare {some} with, so size may share the blame."
    may_refit = audit.recipe.rule.test != "centre" and audit.recipe.fitted_size is None
    if boxes.any():
        causes, counts = np.unique(audit.causes[boxes], return_counts=True)
        text += f" The commonest cause: {CAUSES[causes[counts.argmax()]]}."
        may_refit &= causes[counts.argmax()] != "stride"
    refit = f"anchorkit fit {subject.data} --recipe {subject.recipe} --out fitted.yaml"
    command = refit if may_refit else _more_resolution(subject)
    return _Fault("anchors", text, command, boxes, _misplaced_on(judged, boxes))


def _misplaced_on(judged: Scores, boxes: Mask) -> Mask:
    """(D,) The near misses at these boxes, which mending the boxes would mend too."""
    return np.asarray(judged.false("misplaced") & boxes[judged.explanation.targets])


def _acquittal(audit: Audit, blame: Blame, at_stake: float) -> str:
    start = f"The {_anchor_word(audit)} are not the trouble"
    if audit.covered == audit.boxes:
        return f"{start}: every box is covered."
    if at_stake >= _NOTABLE:
        return f"{start}: better ones would add about {100 * at_stake:.1f} points of AP50 at most."
    if blame.recalls and not blame.proven.any():
        return f"{start}: at equal size, boxes that are not covered fare no worse than noise explains."
    return f"{start}: too few of the undetected boxes lack a good one."


def _tiny(judged: Scores, audit: Audit, boxes: Mask, subject: Subject) -> _Fault:
    text = (
        f"The model misses {_boxes(boxes)} smaller than its finest cells, which are "
        f"{audit.recipe.generator.strides[0]} px apart. A finer level or a larger input may find them."
    )
    return _Fault("tiny", text, _more_resolution(subject), boxes, _misplaced_on(judged, boxes))


def _more_resolution(subject: Subject) -> str:
    return f"anchorkit fit {subject.data} --recipe {subject.recipe} --budget 2 --trial --out fitted.yaml"


def _others(judged: Scores, rest: Mask, subject: Subject) -> Iterator[_Fault]:
    dataset, limits, threshold = judged.dataset, judged.detected.limits, judged.operating.score_threshold
    again = f"anchorkit eval {subject.source} {subject.data} {subject.split}".rstrip()
    look = f"{again} --report eval.html"
    longer = f"anchorkit train {subject.data} --weights {subject.source} --out longer" if limits else look
    nms = limits and limits.current.nms_threshold

    def lost_to(reason: str) -> Mask:
        return np.asarray(rest & (judged.outcomes == reason))

    boxes = lost_to("low-score")
    text = (
        f"The model sees {_boxes(boxes)}, but scores them under {threshold:g}. More training or more "
        "examples would make it surer; a lower threshold finds them now, with more false detections."
    )
    yield _Fault(
        "low-score", text, longer if limits else f"{again} --score-threshold {threshold / 2:.2g}", boxes
    )

    boxes, false = lost_to("wrong-class"), judged.false("wrong-class")
    text = f"Classes are confused: that loses {_boxes(boxes)} and makes {_false(false)}."
    for (true, taken), count in list(judged.confusions.items())[:1]:
        names = dataset.class_names
        text += f" Most often ({count:,}), {names[true]!r} is taken for {names[taken]!r}. Check their labels."
    yield _Fault("wrong-class", text, look, boxes, false)

    boxes, false = lost_to("misplaced"), _misplaced_on(judged, rest | judged.found)
    text = (
        f"Detections are near the mark but not on it: that loses {_boxes(boxes)} and makes {_false(false)}. "
        "More pixels or tighter labels help."
    )
    yield _Fault("misplaced", text, _more_resolution(subject) if judged.audit else look, boxes, false)

    boxes = lost_to("merged")
    text = (
        f"One detection stands for two close objects, which loses {_boxes(boxes)}. A higher threshold for "
        "NMS, which removes overlapping detections, keeps both."
    )
    yield _Fault(
        "merged", text, f"{again} --nms-threshold {min(nms + 0.15, 0.95):.2g}" if nms else look, boxes
    )

    boxes = lost_to("capped") & _cap_binds(judged)[dataset.box_images]
    cap = roomy_cap(max(int(np.diff(dataset.offsets).max()), judged.detected.cap + 1))
    text = (
        f"Crowded images run out of detections, which loses {_boxes(boxes)}. Raise the "
        f"cap{'' if limits else ', here and where the results are made'}."
    )
    yield _Fault("capped", text, f"{again} --max-detections {cap}", boxes)

    boxes = (lost_to("nothing") | lost_to("capped")) & ~boxes
    text = f"The model does not react to {_boxes(boxes)}. It needs more training, or more examples like them."
    yield _Fault("nothing", text, longer, boxes)

    false = judged.false("background")
    text = f"No labelled box explains {_false(false)}. Look at the surest: they may be missing labels."
    yield _Fault("background", text, look, None, false)

    false = judged.false("duplicate")
    text = (
        f"Objects are found twice, which makes {_false(false)}. A lower threshold for NMS, which removes "
        "overlapping detections, drops them."
    )
    yield _Fault(
        "duplicate", text, f"{again} --nms-threshold {max(nms - 0.15, 0.1):.2g}" if nms else look, None, false
    )


def _cap_binds(judged: Scores) -> Mask:
    """(N,) Faint detections fill the cap of most images, where raising it would add only fainter ones."""
    detections, dataset = judged.matches.detections, judged.dataset
    faint = detections.images[detections.scores < judged.operating.score_threshold]
    return np.asarray(
        (np.bincount(faint, minlength=len(dataset)) == 0) | (np.diff(dataset.offsets) > judged.detected.cap)
    )


def _boxes(mask: Mask) -> str:
    return counted(int(mask.sum()), "box")


def _false(mask: Mask) -> str:
    return counted(int(mask.sum()), "false detection")
