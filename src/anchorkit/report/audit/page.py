"""Builds an audit's HTML report."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from anchorkit.analysis.audit.result import Audit
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.resize import describe_resize
from anchorkit.interop.configs.export import export_config, export_target
from anchorkit.recipes.file import recipe_to_yaml
from anchorkit.recipes.recipe import Recipe
from anchorkit.report.audit import findings, plots, tables
from anchorkit.report.audit.commands import AuditRequest, next_steps
from anchorkit.report.audit.pictures import worst_images
from anchorkit.report.page import render

_PICTURES = 6


class ExportedConfig(NamedTuple):
    """A recipe as text to paste. `target` is the framework, or None for our own recipe file."""

    target: str | None
    text: str
    caveats: list[str]


def audit_page(audits: Sequence[Audit], source: str, request: AuditRequest | None = None) -> str:
    """Return the report on the first audit. Any others, of other recipes, are compared with it."""
    audit = audits[0]
    advice = audits[0].advice
    fitted = next((r for r in advice.remedies if r.kind == "fitted-anchors"), None) if advice else None
    helps = advice and fitted and fitted.tally.covered > advice.current.tally.covered
    return filled_page(
        [audit],
        source,
        kind="Anchor audit",
        lead=findings.lead(audit),
        remarks=[*findings.remarks(audit), *findings.details(audit)],
        steps=list(next_steps(audit, request or AuditRequest(recipe=audit.recipe.name))),
        warnings=audit.warnings,
        comparisons={"comparison": tables.by_recipe(audits)} if len(audits) > 1 else {},
        advice=advice and tables.remedies(audit, advice, every_remedy=True),
        config=config_of(fitted.recipe if fitted and helps else audit.recipe),
        config_note=(
            "The fitted anchors from the table of remedies. They come from a quick search on the sample; "
            "anchorkit fit searches longer, and scores on images that it did not see."
            if helps
            else "The anchors that were audited."
        ),
    )


def filled_page(audits: Sequence[Audit], source: str, **content: Any) -> str:
    """Fill the page from one audit, or from two: before and after."""
    first, last = audits[0], audits[-1]
    return render(
        "page.html",
        audits=audits,
        source=source,
        best_iou_means=findings.BEST_IOU,
        counted_means=findings.counted_means(first),
        colours=plots.COLOURS,
        resize=describe_resize(last.recipe.resize),
        by_centres=findings.goes_by_centres(first),
        words=findings.VERDICT_WORDS,
        label_problems=list(findings.label_problems(first, 20)),
        label_problems_title=findings.label_problems_title(first),
        meanings=findings.verdict_meanings(first),
        plots=plots.size_plots(audits) if first.boxes else [],
        most_points=plots.MOST_POINTS,
        by_size=tables.by_size(audits),
        by_class=tables.by_class(audits),
        by_cause=tables.by_cause(audits),
        positives=tables.positives_by_level(audits),
        idle=list(findings.idle_anchors(last)),
        pictures=worst_images(audits, _PICTURES // len(audits)),
        missed=list(findings.missed_boxes(last, 10)),
        dropped=list(findings.dropped_images(first, 20)),
        skipped=list(findings.skipped_records(first, 20)),
        skipped_summary=findings.skipped_summary(first),
        **{"steps": []} | content,
    )


def config_of(recipe: Recipe) -> ExportedConfig | None:
    """Return the recipe as its framework wants it, else as our file; None if it has a user's own parts."""
    caveats = []
    if target := export_target(recipe):
        try:
            with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
                text = export_config(recipe, target)
            return ExportedConfig(target, text, [str(warning.message) for warning in caught])
        except AnchorkitError as error:
            caveats.append(str(error))
    with suppress(AnchorkitError):
        return ExportedConfig(None, recipe_to_yaml(recipe), caveats)
    return None
