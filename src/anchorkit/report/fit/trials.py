"""The tables of a fit's candidates, and of the arms of a trial or a comparison."""

import statistics
from collections.abc import Iterator

from anchorkit.analysis.fitting.comparison import Arm, Comparison
from anchorkit.analysis.fitting.fit import Fit
from anchorkit.report.blocks import Blocks, bullets, paragraph, titled
from anchorkit.report.tables import Row, Table
from anchorkit.text import ap_points, percent, printable
from anchorkit.tiling.plan import same_tiles


def comparison_blocks(comparison: Comparison) -> Blocks:
    """Yield the verdict, the notes and the table of arms."""
    yield from paragraph(printable(comparison.verdict), "bold")
    yield bullets(comparison.notes)
    yield from titled(_arms(comparison))


def fit_tables(fit: Fit) -> Iterator[Table]:
    """Yield the tables of a fit's trial and of its candidates, if it has them."""
    if fit.trial:
        yield _arms(fit.trial)
    if fit.candidates:
        yield _candidates(fit)


def _candidates(fit: Fit) -> Table:
    entries = [(one.name, one.recipe, one.compute, one.audit) for one in fit.candidates]
    if all(
        one.recipe != fit.before.recipe or not same_tiles(one.audit.tiling, fit.before.tiling)
        for one in fit.candidates
    ):
        entries.insert(0, ("as given", fit.before.recipe, 1.0, fit.before))
    rows = [
        Row(
            f"{name} (chosen)" if fit.is_result(recipe, audit.tiling) else name,
            [f"×{compute:.2f}", percent(audit.overall.share("covered")), percent(audit.served.mean())],
            [{"amount": float(audit.served.mean())}],
        )
        for name, recipe, compute, audit in entries
    ]
    note = (
        "Compute is in multiply-adds, relative to the given recipe. A box is served if it is covered and "
        "shares none of its anchors."
    )
    return Table("Candidates", ("geometry", "compute", "covered", "served"), rows, note)


def _arms(comparison: Comparison) -> Table:
    stable = [arm for arm in comparison.arms if not arm.diverged]
    stable.sort(key=lambda arm: (-arm.epochs, -arm.mean))
    highest = max(arm.mean for arm in stable) or 1
    rows = [_row(arm, highest) for arm in stable]
    for arm in comparison.arms:
        if arm.diverged:
            cells = [f"×{arm.compute:.2f}", "-", "-", "diverged", "-", "-"]
            rows.append(Row(printable(arm.name), cells, [{"amount": 0.0}]))
    note = "AP is the mean over seeds on the validation images, and its spread is their standard deviation."
    if len(comparison.finalists) < len(stable):
        note += " Arms with fewer epochs were dropped then, so their AP is an early one."
    headers = "arm", "compute", "epochs", "seeds", "mAP50-95", "spread", "mAP50"
    return Table("After training", headers, rows, note)


def _row(arm: Arm, highest: float) -> Row:
    cells = [
        f"×{arm.compute:.2f}",
        str(arm.epochs),
        str(len(arm.ap)),
        ap_points(arm.mean),
        "-" if arm.spread is None else f"±{ap_points(arm.spread)}",
        ap_points(statistics.mean(arm.ap50)),
    ]
    return Row(printable(arm.name), cells, [{"amount": arm.mean / highest}])
