"""The HTML report of an evaluation."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anchorkit.analysis.evaluation.change import INTERVAL_NOTE
from anchorkit.analysis.evaluation.evaluation import Evaluation
from anchorkit.analysis.evaluation.reasons import KINDS
from anchorkit.analysis.evaluation.scores import Scores
from anchorkit.report.evaluation import summary, tables
from anchorkit.report.evaluation.commands import closing_step, findings_to_show
from anchorkit.report.evaluation.examples import galleries
from anchorkit.report.evaluation.suspects import suspect_galleries
from anchorkit.report.page import render
from anchorkit.text import ap_points

_COLOURS = {"found": "#2a9d9f", "undetected": "#c9283e", "label": "#19d3c5", "detection": "#ff8a1e"}
_OVERALL_COLOUR, _OTHER_COLOUR = "#17212b", "#9aa7b3"
_CLASS_COLOURS = "#2a9d9f", "#f0b03f", "#c9283e", "#4a6fa5", "#8e5ea2", "#7aa640", "#d9772b"
_MATRIX_CLASSES = 10


class PrecisionCurve(NamedTuple):
    """One line of the precision-recall chart."""

    name: str
    colour: str
    path: str  # SVG path data, on a square of 100


class ConfusionMatrix(NamedTuple):
    """Rows are true classes and columns are detected ones. Each has one more entry than `names`, for none."""

    names: list[str]
    counts: list[list[int]]


def evaluation_page(evaluation: Evaluation) -> str:
    """Return the report as one HTML file."""
    request = evaluation.request
    if "report" not in request.outputs:  # The report must not advise writing a report.
        evaluation = replace(evaluation, request=replace(request, outputs=request.outputs | {"report"}))
    data = evaluation.to_dict()
    change = evaluation.change
    examples = [*galleries(evaluation.scores), *suspect_galleries(evaluation.scores, evaluation.suspects)]
    return render(
        "evaluation.html",
        data=data,
        source=change.own_name if change else request.source or "the model",
        other=change and change.other_name,
        dataset=request.data or "the dataset",
        colours=_COLOURS,
        ap_points=ap_points,
        headline=summary.headline(evaluation),
        remarks=list(summary.remarks(evaluation)),
        terms=list(tables.terms(data)),
        findings_title=summary.findings_title(evaluation),
        findings=[(summary.gain(finding), finding) for finding in findings_to_show(evaluation)],
        gains_note=summary.GAINS_NOTE,
        anchors=evaluation.scores.audit and evaluation.anchors,
        closing_step=closing_step(evaluation),
        against_note=change and f"{tables.other_side(change)} {INTERVAL_NOTE}",
        turnover=list(tables.turnover(change)) if change else [],
        errors=tables.errors(data),
        breakdowns=tables.breakdowns(evaluation, data),
        curves=_curves(evaluation),
        matrix=_confusion_matrix(evaluation.scores),
        galleries=[gallery for gallery in examples if gallery.crops],
    )


def _curves(evaluation: Evaluation) -> list[PrecisionCurve]:
    """Return the curves of the commonest classes, of any other source, and of all classes together."""

    def curve(name: str, colour: str, precision: np.ndarray) -> PrecisionCurve:
        points = (f"{recall} {100 - 100 * value:.1f}" for recall, value in enumerate(precision))
        return PrecisionCurve(name, colour, "M" + "L".join(points))

    scores = evaluation.scores
    precisions = scores.curves()
    by_class = dict(zip(scores.by_class, precisions, strict=True))
    curves = []
    if len(by_class) > 1:
        commonest = sorted(by_class, key=lambda name: -len(scores.by_class[name]))
        coloured = zip(commonest, _CLASS_COLOURS, strict=False)
        curves = [curve(name, colour, by_class[name]) for name, colour in coloured]
    overall = "all classes"
    if change := evaluation.change:
        curves.append(curve(change.other_name, _OTHER_COLOUR, change.other.curves().mean(axis=0)))
        overall = change.own_name
    return [*curves, curve(overall, _OVERALL_COLOUR, precisions.mean(axis=0))]


def _confusion_matrix(scores: Scores) -> ConfusionMatrix:
    """Return the matrix of the most confused classes, with the rest in one row and column."""
    dataset = scores.dataset
    class_count = len(dataset.class_names)
    unconfused = np.any([scores.false_positives(kind) for kind in KINDS if kind != "wrong-class"], axis=0)
    false_labels = scores.detections.labels[unconfused]
    pairs = np.reshape(list(scores.confusions), (-1, 2)).astype(int)
    pair_counts = np.array(list(scores.confusions.values()), int)

    occurrences = np.bincount(
        np.concatenate([dataset.labels, false_labels, pairs.ravel()]), minlength=class_count
    )
    confusions = np.bincount(pairs.ravel(), np.repeat(pair_counts, 2), class_count)
    present = np.count_nonzero(occurrences)
    shown = np.sort(np.lexsort([-occurrences, -confusions])[: min(_MATRIX_CLASSES, present)])
    names = [dataset.class_names[label] for label in shown]
    if present > len(shown):
        names.append("other classes")
    places = np.full(class_count, len(shown))
    places[shown] = np.arange(len(shown))

    counts = np.zeros((len(names) + 1, len(names) + 1), int)
    rows = places[dataset.labels]
    np.add.at(counts, (rows, np.where(scores.found, rows, -1)), 1)
    np.add.at(counts, (places[pairs[:, 0]], places[pairs[:, 1]]), pair_counts)
    np.add.at(counts[-1], places[false_labels], 1)
    return ConfusionMatrix(names, counts.tolist())
