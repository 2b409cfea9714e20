"""A fit as text for a terminal or a log."""

from rich.text import Text

from anchorkit.analysis.fitting.fit import Fit
from anchorkit.report.audit import findings, tables
from anchorkit.report.audit.terminal import cell_anchor_blocks
from anchorkit.report.blocks import (
    Blocks,
    bullets,
    pairs,
    paragraph,
    titled,
)
from anchorkit.report.fit import trials
from anchorkit.text import printable


def fit_blocks(fit: Fit, source: str) -> Blocks:
    audits = [fit.before] if fit.kept_current else [fit.before, fit.after]
    yield Text(f"{printable(fit.before.recipe.name)} fitted to {printable(source)}", "dim")
    yield from paragraph(printable(fit.summary), "bold")
    yield bullets(fit.notes)
    for table in trials.fit_tables(fit):
        yield from titled(table)
    yield from titled(tables.before_and_after(audits))
    yield from titled(tables.by_size(audits))
    yield from titled(tables.by_class(audits))
    if not getattr(fit.recipe.generator, "is_points", False):
        yield from cell_anchor_blocks(fit.recipe.anchors())
    yield Text()
    yield pairs(findings.glossary(fit.before))
