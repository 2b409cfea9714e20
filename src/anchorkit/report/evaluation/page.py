"""The report on an evaluation: one HTML file that needs no network and runs no script."""

from typing import NamedTuple

import numpy as np

from anchorkit.analysis.evaluation.change import LEAVES_OUT_SEEDS
from anchorkit.analysis.evaluation.evaluation import Evaluation
from anchorkit.analysis.evaluation.scores import Scores
from anchorkit.report.evaluation import tables
from anchorkit.report.evaluation.examples import galleries
from anchorkit.report.page import render

_COLOURS = {"found": "#2a9d9f", "undetected": "#c9283e", "label": "#19d3c5", "detection": "#ff8a1e"}
_INK, _OTHER = "#17212b", "#9aa7b3"
_CLASS_COLOURS = "#2a9d9f", "#f0b03f", "#c9283e", "#4a6fa5", "#8e5ea2", "#7aa640", "#d9772b"
_MATRIX_CLASSES = 10


class Curve(NamedTuple):
    name: str
    colour: str
    path: str  # SVG path data, on a square of 100


class Matrix(NamedTuple):
    """Rows are what was labelled, and columns what was detected. The last of each is "none"."""

    names: list[str]
    counts: list[list[int]]


def evaluation_page(evaluation: Evaluation, model: str, source: str) -> str:
    data, judged, change = evaluation.to_dict(), evaluation.judged, evaluation.change
    return render(
        "evaluation.html",
        evaluation=evaluation,
        data=data,
        model=model,
        source=source,
        colours=_COLOURS,
        lead=tables.lead(data),
        remarks=list(tables.remarks(data)),
        at_stake=tables.AT_STAKE,
        against_note=change and f"{tables.the_other(change)} {LEAVES_OUT_SEEDS}",
        turnover=list(tables.turnover(change)) if change else [],
        errors={"reasons": tables.reasons(data), "kinds": tables.kinds(data)},
        breakdowns={
            "by-size": tables.by_size(evaluation, data),
            "causes": tables.by_cause(data),
            "by-class": tables.by_class(data),
            "ap": tables.average_precision(data),
        },
        curves=_curves(evaluation),
        matrix=_matrix(judged),
        galleries=[gallery for gallery in galleries(judged) if gallery.crops],
    )


def _curves(evaluation: Evaluation) -> list[Curve]:
    """Return those of the commonest classes, of any other model, and of all classes."""

    def curve(name: str, colour: str, precision: np.ndarray) -> Curve:
        points = (f"{recall} {100 - 100 * value:.1f}" for recall, value in enumerate(precision))
        return Curve(name, colour, "M" + "L".join(points))

    judged = evaluation.judged
    own, groups = dict(zip(judged.by_class, judged.curves(), strict=True)), judged.by_class
    commonest = sorted(own, key=lambda name: -len(groups[name])) if len(own) > 1 else []
    curves = [curve(name, colour, own[name]) for name, colour in zip(commonest, _CLASS_COLOURS, strict=False)]
    if evaluation.change:
        curves.append(curve("the other", _OTHER, evaluation.change.other.curves().mean(axis=0)))
    return [*curves, curve("all classes", _INK, np.mean(list(own.values()), axis=0))]


def _matrix(judged: Scores) -> Matrix:
    dataset, detections, names = judged.dataset, judged.matches.detections, judged.dataset.class_names
    stray = detections.labels[
        judged.false("background") | judged.false("misplaced") | judged.false("duplicate")
    ]
    pairs, confused = (
        np.reshape(list(judged.confusions), (-1, 2)).astype(int),
        list(judged.confusions.values()),
    )
    present = np.bincount(np.concatenate([dataset.labels, stray, pairs.ravel()]), minlength=len(names))
    mixed = np.bincount(pairs.ravel(), np.repeat(confused, 2), len(names))
    shown = np.sort(np.lexsort([-present, -mixed])[: min(_MATRIX_CLASSES, np.count_nonzero(present))])
    others = ["other classes"] * int(np.count_nonzero(present) > len(shown))
    places = np.full(len(names), len(shown))
    places[shown] = np.arange(len(shown))

    counts = np.zeros((len(shown) + len(others) + 1,) * 2, int)
    rows = places[dataset.labels]
    np.add.at(counts, (rows, np.where(judged.found, rows, -1)), 1)
    np.add.at(counts, (places[pairs[:, 0]], places[pairs[:, 1]]), np.array(confused, int))
    np.add.at(counts[-1], places[stray], 1)
    return Matrix([*(names[label] for label in shown), *others], counts.tolist())
