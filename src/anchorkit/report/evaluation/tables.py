"""An evaluation's tables and sentences, for the terminal and the page alike."""

from collections.abc import Iterator
from typing import Any

from anchorkit.analysis.audit.causes import CAUSES
from anchorkit.analysis.audit.outcomes import VERDICTS
from anchorkit.analysis.evaluation.change import Change
from anchorkit.analysis.evaluation.evaluation import Evaluation
from anchorkit.analysis.evaluation.reasons import KINDS, REASONS
from anchorkit.report.audit.findings import verdict_meanings
from anchorkit.report.tables import Bar, Row, Table
from anchorkit.text import counted, percent, printable

Plain = dict[str, Any]
"""`Evaluation.to_dict()`"""

AT_STAKE = "The points are the AP50, from 0 to 100, that mending each would add. They do not add up."
_FEW_BOXES = 10


def lead(data: Plain) -> str:
    found = f"{data['found']:,} of {counted(data['boxes'], 'box')} ({percent(data['found'], data['boxes'])})"
    false = counted(sum(data["false_detections"].values()), "false detection")
    return f"It finds {found}, with {false}."


def remarks(data: Plain) -> Iterator[str]:
    threshold, best = data["score_threshold"], data["best_F1"]
    yield (
        f"A box is found if a detection of its class scores {threshold:g} or more and overlaps it by half: "
        "an IoU (intersection over union) of 0.5."
    )
    yield (
        "At that threshold, precision (the share of detections that are right) is "
        f"{percent(data['precision'])}, and recall (the share of boxes found) {percent(data['recall'])}. F1, "
        "which balances the two, is "
        f"{data['F1']:.3f}"
    ) + (
        ": no threshold gives more."
        if best["F1"] <= data["F1"]
        else f"; a threshold of {best['score_threshold']:g} gives {best['F1']:.3f}."
    )
    if limits := data["limits"]:
        yield _limits(limits, data["images"])
    if "by_verdict" in data:
        yield (
            "Anchors are the fixed boxes, or points, from which the model starts. In training, a box is "
            "covered if an anchor that fits it learns it, a fallback if only a poor one does, and missed if "
            "none does."
        )


def _limits(limits: Plain, images: int) -> str:
    current, best = limits["current"], limits["best"]
    on = f" on a sample of {counted(limits['images'], 'image')}" if limits["images"] < images else ""
    cap = f"--max-detections {best['max_detections']}"
    options = cap if best["nms_threshold"] is None else f"--nms-threshold {best['nms_threshold']:g} {cap}"
    limited = "the cap" + " and NMS (the removal of overlapping detections)" * (
        best["nms_threshold"] is not None
    )
    if best == current:
        return f"The settings of {limited} are the best of those tried{on}: {options}."
    return (
        f"Other settings of {limited} raise AP{on} from {current['AP']:.3f} to {best['AP']:.3f}: {options}."
    )


def average_precision(data: Plain) -> Table:
    def row(name: str, scores: Plain) -> Row:
        cells = ["-" if scores.get(key) is None else f"{scores[key]:.3f}" for key in ("AP", "AP50", "AP75")]
        return Row(name, cells)

    sizes = [row(f"{size} boxes", {"AP": data[f"AP_{size}"]}) for size in ("small", "medium", "large")]
    note = (
        "AP is COCO's average precision over every score threshold, from 0 to 1. AP50 asks for an IoU of "
        "0.5, AP75 for 0.75, and AP is the mean from 0.5 to 0.95. Small is under 32 px in the image, and "
        "large "
        "over 96."
    )
    return Table("Average precision", ("", "AP", "AP50", "AP75"), [row("all", data), *sizes], note)


def reasons(data: Plain) -> Table:
    return _counts("Why boxes are not found", ("reason", "boxes"), data["undetected"], REASONS)


def kinds(data: Plain) -> Table:
    return _counts("What the false detections are", ("kind", "count"), data["false_detections"], KINDS)


def by_class(data: Plain) -> Table:
    scores, rows = data["per_class"], []
    for name in sorted(data["by_class"], key=lambda name: scores[name]["AP"]):
        own, best = data["by_class"][name], data["by_class"][name]["best_F1"]
        cells = [f"{own['boxes']:,}", *(f"{scores[name][key]:.3f}" for key in ("AP", "AP50", "AP75"))]
        cells += [percent(own["precision"]), percent(own["recall"])]
        cells += [f"{best['score_threshold']:.3g}", f"{best['F1']:.3f}"] if best["F1"] else ["-", "-"]
        rows.append(Row(printable(name), cells, [_recall_bar(own)]))
    headers = "class", "boxes", "AP", "AP50", "AP75", "precision", "recall", "threshold", "best F1"
    return Table(
        "By class", headers, rows, "The worst come first. The threshold is the class's own of best F1."
    )


def by_size(evaluation: Evaluation, data: Plain) -> Table:
    audit, rows = evaluation.judged.audit, []
    verdicts = [name for name in VERDICTS if name in data.get("by_verdict", ())]
    for name, own in data["by_size"].items():
        main = max(own["undetected"], key=own["undetected"].get) if own["found"] < own["boxes"] else "-"
        cells = [f"{own['boxes']:,}", percent(own["found"], own["boxes"]), main]
        cells += [_recall(own["by_verdict"].get(verdict)) for verdict in verdicts]
        rows.append(Row(name, cells, [_recall_bar(own)]))
    note = "Sizes are in the images' own pixels."
    if audit:
        meanings = verdict_meanings(audit)
        note = (
            "Sizes are after the resize. The last columns give the recall by what training offered a box. "
            + " ".join(f"{verdict.capitalize()}: {meanings[verdict]}." for verdict in verdicts)
        )
    return Table("By size", ("√area, px", "boxes", "recall", "main reason", *verdicts), rows, note)


def by_cause(data: Plain) -> Table:
    """Each cause beside the covered boxes of its size band, where both are enough to compare."""
    rows = [
        Row(f"{band} px: {CAUSES[cause]}", [_recall(own), _recall(table["by_verdict"].get("covered"))])
        for band, table in data["by_size"].items()
        for cause, own in table.get("by_cause", {}).items()
        if own["boxes"] >= _FEW_BOXES
    ]
    note = f"Each is beside the covered boxes of its size. Groups of fewer than {_FEW_BOXES} are left out."
    return Table(
        "Recall of the boxes that are not covered", ("size and cause", "recall", "if covered"), rows, note
    )


def the_other(change: Change) -> str:
    other = change.other
    found = counted(int(other.found.sum()), "box")
    false = counted(sum(int(other.false(kind).sum()) for kind in KINDS), "false detection")
    return (
        f"The other's AP is {other.metrics['AP']:.3f}. The tables take it at a threshold of "
        f"{other.operating.score_threshold:g}, where it finds {found}, with {false}."
    )


def turnover(change: Change) -> Iterator[Table]:
    notes = {
        "class": "A box is gained if only this one finds it, and lost if only the other does.",
        "verdict": "What training offered each box. An arrow leads from the other's recipe to this one's.",
    }
    for by, table in change.turnover.items():
        most = max(max(row.gained + row.lost for row in table.values()), 1)
        names = (
            sorted(table, key=lambda name: -abs(table[name].gained - table[name].lost))
            if by != "size"
            else table
        )
        rows = [
            Row(
                printable(name),
                [*(f"{count:,}" for count in table[name]), f"{table[name].gained - table[name].lost:+,}"],
                [{"found": table[name].gained / most, "undetected": table[name].lost / most}],
            )
            for name in names
        ]
        headers = "√area, px" if by == "size" else by, "boxes", "gained", "lost", "net"
        yield Table(f"Gained and lost, by {by}", headers, rows, notes.get(by, ""))


def _counts(title: str, headers: tuple[str, str], counts: dict[str, int], meanings: dict[str, str]) -> Table:
    total = sum(counts.values())
    rows = [
        Row(f"{name}: {meanings[name]}", [f"{count:,}", percent(count, total)], [{"amount": count / total}])
        for name, count in sorted(counts.items(), key=lambda item: -item[1])
        if count
    ]
    return Table(title, (*headers, "share"), rows)


def _recall(tally: Plain | None) -> str:
    return f"{tally['recall']:.0%} of {tally['boxes']:,}" if tally else "-"


def _recall_bar(tally: Plain) -> Bar:
    return {"found": tally["found"] / tally["boxes"], "undetected": 1 - tally["found"] / tally["boxes"]}
