"""A fit's candidates, and recipes that were trained alike, as tables."""

from collections.abc import Iterator

from anchorkit.analysis.fitting.comparison import Comparison
from anchorkit.analysis.fitting.fit import Fit
from anchorkit.report.blocks import Blocks, bullets, paragraph, titled
from anchorkit.report.tables import Row, Table
from anchorkit.text import percent, printable


def comparison_blocks(comparison: Comparison) -> Blocks:
    yield from paragraph(printable(comparison.verdict), "bold")
    yield bullets(comparison.notes)
    yield from titled(_arms(comparison))


def fit_tables(fit: Fit) -> Iterator[Table]:
    if fit.trial:
        yield _arms(fit.trial)
    if fit.candidates:
        yield _candidates(fit)


def _candidates(fit: Fit) -> Table:
    entries = [(one.name, one.recipe, one.compute, one.audit) for one in fit.candidates]
    if all(one.recipe != fit.before.recipe for one in fit.candidates):
        entries.insert(0, ("as given", fit.before.recipe, 1.0, fit.before))
    rows = [
        Row(
            name + " (chosen)" * (recipe == fit.recipe),
            [f"×{compute:.2f}", percent(audit.overall.share("covered")), percent(audit.served.mean())],
            [{"amount": float(audit.served.mean())}],
        )
        for name, recipe, compute, audit in entries
    ]
    note = (
        "A stride is the distance between a level's cells, in pixels. Compute is in multiply-adds, against "
        "the given recipe's. A box is served if it is covered and has its anchors to itself."
    )
    return Table("Candidates", ("geometry", "compute", "covered", "served"), rows, note)


def _arms(comparison: Comparison) -> Table:
    arms = sorted(comparison.arms, key=lambda arm: (-arm.epochs, -arm.mean))
    highest = max(arm.mean for arm in arms) or 1
    rows = [
        Row(
            printable(arm.name),
            [
                f"×{arm.compute:.2f}",
                str(arm.epochs),
                str(len(arm.ap)),
                f"{100 * arm.mean:.1f}",
                "-" if arm.spread is None else f"±{100 * arm.spread:.1f}",
                f"{100 * sum(arm.ap50) / len(arm.ap50):.1f}",
            ],
            [{"amount": arm.mean / highest}],
        )
        for arm in arms
    ]
    note = (
        "AP is COCO's average precision, from 0 to 100, and its spread is the standard deviation over seeds."
    )
    if len(comparison.finalists) < len(arms):
        note += " Those with fewer epochs were dropped then, so their AP is an early one."
    return Table("In training", ("recipe", "compute", "epochs", "seeds", "AP", "spread", "AP50"), rows, note)
