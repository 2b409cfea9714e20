"""A fit as text for a terminal or a log."""

from rich.text import Text

from anchorkit.analysis.fitting.fit import Fit
from anchorkit.report.audit import findings, tables
from anchorkit.report.audit.terminal import cell_anchor_blocks
from anchorkit.report.blocks import Blocks, bullets, pairs, paragraph, titled
from anchorkit.report.fit import trials
from anchorkit.text import printable


def fit_blocks(fit: Fit, source: str, *, verbose: bool = False) -> Blocks:
    """Yield the outcome and the table that decided it. `verbose` adds the other tables and the anchors."""
    audits = [fit.before] if fit.kept_current else [fit.before, fit.after]
    yield Text(f"Recipe: {printable(fit.before.recipe.name)}. Data: {printable(source)}.", "dim")
    yield from paragraph(printable(fit.summary), "bold")
    yield bullets(fit.notes)
    deciding, *details = [*trials.fit_tables(fit), tables.before_and_after(audits)]
    yield from titled(deciding)
    if not verbose:
        return
    for table in (*details, tables.by_size(audits), tables.by_class(audits)):
        yield from titled(table)
    if not fit.recipe.has_points:
        yield from cell_anchor_blocks(fit.recipe.anchors())
    yield Text()
    yield pairs(findings.glossary(fit.before))
