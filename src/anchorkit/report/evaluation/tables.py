"""An evaluation's tables, for both the terminal and the report.

The audit imports torch, so its words are imported only where there is an audit.
"""

from collections.abc import Iterator
from typing import Any

from anchorkit.analysis.evaluation.change import Change
from anchorkit.analysis.evaluation.evaluation import Evaluation
from anchorkit.analysis.evaluation.reasons import KINDS, REASONS
from anchorkit.analysis.evaluation.split_detections import SettingsSweep
from anchorkit.report.tables import Bar, Row, Table
from anchorkit.text import ap_points, counted, option, percent, printable

PlainData = dict[str, Any]
"""`Evaluation.to_dict()`, or a part of it."""

_AP_KEYS = "AP", "AP50", "AP75"
_FEWEST_BOXES = 10


def errors(data: PlainData) -> dict[str, Table]:
    """Return the counts of undetected boxes and of false positives, keyed by their ids in the report."""
    return {
        "reasons": _counts("Why boxes are undetected", ("reason", "boxes"), data["undetected"], REASONS),
        "kinds": _counts("False positives", ("kind", "count"), data["false_detections"], KINDS),
    }


def breakdowns(evaluation: Evaluation, data: PlainData) -> dict[str, Table]:
    """Return the results by class, size and setting, keyed by their ids in the report."""
    tables = {
        "by-class": _by_class(data),
        "by-size": _by_size(evaluation, data),
    }
    if evaluation.scores.audit:
        tables["causes"] = _by_cause(data)
    tables["ap"] = _average_precision(data)
    if sweep := evaluation.scores.source.sweep:
        tables["settings"] = _settings_tried(sweep)
    return tables


def terms(data: PlainData) -> Iterator[str]:
    """Yield what the figures mean, with their values at the threshold in use."""
    yield (
        f"A box is found if a detection of its class has a confidence of at least "
        f"{data['score_threshold']:g} and an IoU (intersection over union) of at least 0.5 with it."
    )
    yield (
        f"Precision, the share of detections that are right, is {percent(data['precision'])}. Recall, the "
        f"share of boxes that are found, is {percent(data['recall'])}. F1, their harmonic mean, is "
        f"{data['F1']:.2f}."
    )
    if data["oriented"]:
        yield (
            "ProbIoU compares two Gaussians in place of the boxes, and is the more lenient: a square that is "
            "turned by 45° has a ProbIoU of 1, and an IoU of 0.71."
        )
    if "by_verdict" in data:
        yield "Anchors are the fixed boxes or points that the model predicts from."
    elif data["anchors"]:
        yield f"{data['anchors']} Give it with {option('recipe')}."


def other_side(change: Change) -> str:
    """Return the figures of the source that the evaluation is compared with."""
    other = change.other
    found = counted(int(other.found.sum()), "box")
    false = counted(sum(int(other.false_positives(kind).sum()) for kind in KINDS), "false positive")
    return (
        f"For {change.other_name}, mAP50-95 is {ap_points(other.metrics['AP'])} and mAP50 is "
        f"{ap_points(other.metrics['AP50'])}. At a confidence of {other.operating.score_threshold:g}, it "
        f"detects {found}, with {false}."
    )


def turnover(change: Change) -> Iterator[Table]:
    """Yield the boxes gained and lost, by class, by size and by the audit's verdict."""
    own, other = printable(change.own_name), printable(change.other_name)
    verdicts = f"Each box's verdict in the audit. An arrow leads from {other} to {own}."
    if not (change.own.audit and change.other.audit):
        verdicts = f"Each box's verdict in the audit of {own if change.own.audit else other}."
    notes = {
        "class": f"A box is gained if only {own} detects it, and lost if only {other} does.",
        "verdict": verdicts,
    }
    for by, groups in change.turnover.items():
        longest = max(1, *(row.gained + row.lost for row in groups.values()))
        ordered = list(groups.items())
        if by != "size":
            ordered.sort(key=lambda item: -abs(item[1].gained - item[1].lost))
        rows = [
            Row(
                _in_words(name) if by == "verdict" else printable(name),
                [*(f"{count:,}" for count in row), f"{row.gained - row.lost:+,}"],
                [{"found": row.gained / longest, "undetected": row.lost / longest}],
            )
            for name, row in ordered
        ]
        headers = "√area, px" if by == "size" else by, "boxes", "gained", "lost", "net"
        yield Table(f"Gained and lost, by {by}", headers, rows, notes.get(by, ""))


def _average_precision(data: PlainData) -> Table:
    rows = [Row("all boxes", [ap_points(data[key]) for key in _AP_KEYS])]
    for size in ("small", "medium", "large"):
        if data[f"AP_{size}"] is not None:
            rows.append(Row(f"{size} boxes", [ap_points(data[f"AP_{size}"]), "", ""]))
    if data["oriented"]:
        rows.append(
            Row(
                "by ProbIoU, as in Ultralytics",
                [ap_points(data["AP_probiou"]), ap_points(data["AP50_probiou"]), ""],
            )
        )
    note = (
        "COCO's average precision, from 0 to 100. mAP50 requires an IoU of 0.5, and mAP50-95 is the mean "
        "over IoUs from 0.5 to 0.95. Small is under 32 × 32 px in the image, and large is over 96 × 96."
    )
    return Table("Average precision", ("", "mAP50-95", "mAP50", "mAP75"), rows, note)


def _by_class(data: PlainData) -> Table:
    metrics = data["per_class"]
    rows = []
    for name in sorted(data["by_class"], key=lambda name: metrics[name]["AP"]):
        tally = data["by_class"][name]
        best = tally["best_F1"]
        cells = [f"{tally['boxes']:,}", *(ap_points(metrics[name][key]) for key in _AP_KEYS)]
        cells += [percent(tally["precision"]), percent(tally["recall"])]
        cells += [f"{best['score_threshold']:.3g}", f"{best['F1']:.2f}"] if best["F1"] else ["-", "-"]
        rows.append(Row(printable(name), cells, [_recall_bar(tally)]))
    headers = "class", "boxes", "AP50-95", "AP50", "AP75", "precision", "recall", "threshold", "best F1"
    note = "The worst class comes first. The threshold is the confidence at which that class has its best F1."
    return Table("By class", headers, rows, note)


def _by_size(evaluation: Evaluation, data: PlainData) -> Table:
    verdicts = []
    note = "Sizes are in the images' own pixels."
    if audit := evaluation.scores.audit:
        from anchorkit.report.audit.findings import verdict_meanings

        meanings = verdict_meanings(audit)
        verdicts = list(data["by_verdict"])
        note = "Sizes are in input pixels. The last columns give the recall by the audit's verdict."
        for verdict in verdicts:
            note += f" {_in_words(verdict).capitalize()}: {meanings[verdict]}."
    rows = []
    for band, tally in data["by_size"].items():
        reasons = tally["undetected"]
        main_reason = max(reasons, key=reasons.get) if tally["found"] < tally["boxes"] else "-"
        cells = [f"{tally['boxes']:,}", percent(tally["found"], tally["boxes"]), main_reason]
        cells += [_recall(tally["by_verdict"].get(verdict)) for verdict in verdicts]
        rows.append(Row(band, cells, [_recall_bar(tally)]))
    return Table(
        "By size", ("√area, px", "boxes", "recall", "main reason", *map(_in_words, verdicts)), rows, note
    )


def _by_cause(data: PlainData) -> Table:
    from anchorkit.analysis.audit.causes import CAUSES

    rows = [
        Row(f"{band} px: {CAUSES[cause]}", [_recall(tally), _recall(in_band["by_verdict"].get("covered"))])
        for band, in_band in data["by_size"].items()
        for cause, tally in in_band.get("by_cause", {}).items()
        if tally["boxes"] >= _FEWEST_BOXES
    ]
    note = f"Each is beside the covered boxes of its size. Groups under {_FEWEST_BOXES} boxes are left out."
    return Table("Recall of uncovered boxes", ("size and cause", "recall", "if covered"), rows, note)


def _settings_tried(sweep: SettingsSweep) -> Table:
    rows = [Row("as evaluated", [ap_points(value) for value in sweep.current])]
    for (name, value), result in sweep.tried.items():
        typed = "x".join(map(str, value)) if isinstance(value, tuple) else value
        rows.append(Row(option(name, typed), [ap_points(value) for value in result]))
    note = f"Each was scored on {counted(sweep.images, 'image')}, with the other settings unchanged."
    return Table("Settings tried", ("", "mAP50-95", "mAP50"), rows, note)


def _counts(title: str, headers: tuple[str, str], counts: dict[str, int], meanings: dict[str, str]) -> Table:
    total = sum(counts.values())
    rows = [
        Row(f"{name}: {meanings[name]}", [f"{count:,}", percent(count, total)], [{"amount": count / total}])
        for name, count in sorted(counts.items(), key=lambda item: -item[1])
        if count
    ]
    return Table(title, (*headers, "share"), rows)


def _in_words(verdicts: str) -> str:
    """Return a verdict, or a change such as "missed → covered", as people read it."""
    from anchorkit.report.audit.findings import VERDICT_WORDS

    return " → ".join(VERDICT_WORDS[verdict] for verdict in verdicts.split(" → "))


def _recall(tally: PlainData | None) -> str:
    return f"{tally['recall']:.0%} of {tally['boxes']:,}" if tally else "-"


def _recall_bar(tally: PlainData) -> Bar:
    recall = tally["found"] / tally["boxes"]
    return {"found": recall, "undetected": 1 - recall}
