"""A fit's report: the audit's page, with every panel before and after."""

from anchorkit.analysis.fitting.fit import Fit
from anchorkit.report.audit import findings, tables
from anchorkit.report.audit.page import config_of, filled_page
from anchorkit.report.fit import trials
from anchorkit.text import percent

_NEGLIGIBLE_GAIN = 0.01  # in coverage


def fit_page(fit: Fit, source: str) -> str:
    """Return the report on a fit, with every panel before and after."""
    audits = [fit.before] if fit.kept_current else [fit.before, fit.after]
    what = "geometry" if fit.candidates else "anchors"
    return filled_page(
        audits,
        source,
        kind="Anchor fit",
        lead=_headline(fit),
        remarks=[*fit.notes, f"Before the fit: {findings.lead(fit.before)}"],
        warnings=(*fit.warnings, *fit.before.warnings),
        comparisons={f"choice-{index}": table for index, table in enumerate(trials.fit_tables(fit))}
        | {"comparison": tables.before_and_after(audits)},
        advice=None,
        config=config_of(fit.recipe),
        config_note=f"The current {what}, which the fit keeps."
        if fit.kept_current
        else f"The fitted {what}.",
        stages=[f"Current {what}", f"Fitted {what}"],
    )


def _headline(fit: Fit) -> str:
    before, after = (audit.overall.share("covered") for audit in (fit.before, fit.after))
    if fit.candidates or after - before < _NEGLIGIBLE_GAIN:
        return fit.summary
    boxes = "the boxes in held-out images" if fit.held_out else "the boxes that they were fitted to"
    return f"Fitted anchors cover {percent(after)} of {boxes}, up from {percent(before)}."
