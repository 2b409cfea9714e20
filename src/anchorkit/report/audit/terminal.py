"""Formats audits and recipes for a terminal or a log."""

from collections.abc import Sequence

import rich.table
from rich.console import RenderableType
from rich.text import Text

from anchorkit.analysis.audit.result import Audit
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.geometry.resize import describe_resize
from anchorkit.recipes.recipe import Recipe
from anchorkit.report.audit import findings, tables
from anchorkit.report.audit.commands import AuditRequest, next_steps
from anchorkit.report.blocks import (
    SEGMENTS,
    Blocks,
    bullets,
    command_line,
    indented,
    listing,
    note,
    pairs,
    paragraph,
    titled,
)
from anchorkit.text import counted, percent, printable

_BOXES_LISTED = 3
_RECORDS_LISTED = 10


def audit_blocks(audit: Audit, source: str, request: AuditRequest, *, verbose: bool = False) -> Blocks:
    """Yield the answer and the next step, and then the evidence. `verbose` adds the tables by level."""
    yield _title(audit, source)
    yield from paragraph(findings.lead(audit), "bold")
    yield bullets(
        [*findings.remarks(audit), *findings.details(audit)] if verbose else findings.remarks(audit)
    )
    for step in next_steps(audit, request):
        yield from paragraph(step.purpose, "bold")
        yield command_line(step.command)
    yield Text()
    yield _verdicts(audit)
    if audit.advice and (audit.advice.best or verbose):
        yield from titled(tables.remedies(audit, audit.advice, every_remedy=verbose))
    if audit.boxes:
        yield from titled(tables.by_size([audit]))
        if verbose or len(audit.by_class) > 1:
            yield from titled(tables.by_class([audit]))
        if verbose:
            yield from _level_blocks(audit)
    yield from listing("The largest unassigned boxes", findings.missed_boxes(audit, _BOXES_LISTED))
    yield from _dropped(audit)
    yield from _faulty_labels(audit)
    if not verbose:
        yield from paragraph("--verbose adds the causes and the levels, and --report shows pictures.", "dim")


def comparison_blocks(audits: Sequence[Audit], source: str) -> Blocks:
    """Yield one table that compares several recipes on the same dataset."""
    first = audits[0]
    yield Text(
        f"{printable(source)}: {counted(first.images, 'image')}, {counted(first.boxes, 'box')}", "bold"
    )
    yield from titled(tables.by_recipe(audits))
    yield Text()
    for audit in audits:
        resize = describe_resize(audit.recipe.resize)
        yield note(f"{printable(audit.recipe.name)}: {resize}; a covered box has {audit.covered_means}.")
        if audit.tiles:
            yield from map(note, findings.tile_remarks(audit.tiles, audit.boxes))
    if first.skipped:
        yield note(f"Skipped: {findings.skipped_summary(first)}.")
    for audit in audits:
        yield from _dropped(audit)
    yield from _faulty_labels(first)


def recipe_blocks(recipe: Recipe, anchors: AnchorGrid) -> Blocks:
    """Yield a recipe's main parts, its levels and its cell anchors."""
    height, width = anchors.image_size
    yield Text(
        f"{printable(recipe.name)}: {len(anchors):,} anchors on an input of {height} × {width}", "bold"
    )
    parts = {
        "resize": describe_resize(recipe.resize),
        "assigner": recipe.assigner,
        "border": recipe.border,
        "coder": recipe.coder,
    }
    yield Text()
    yield pairs((name, printable(part)) for name, part in parts.items() if part is not None)
    yield from titled(tables.levels(anchors))
    if not recipe.has_points:
        yield from cell_anchor_blocks(anchors)


def cell_anchor_blocks(anchors: AnchorGrid) -> Blocks:
    """Yield the width and height of each level's anchors."""
    yield from paragraph("Cell anchors, width × height in input pixels", "bold")
    sides = [(level.cell_anchors[:, 2:] - level.cell_anchors[:, :2]).tolist() for level in anchors.levels]
    yield pairs(
        (f"level {index}", "  ".join(f"{round(w, 1):g}×{round(h, 1):g}" for w, h in level))
        for index, level in enumerate(sides)
    )


def _title(audit: Audit, source: str) -> Text:
    size = f"{counted(audit.images, 'image')}, {counted(audit.boxes, 'box')}"
    resize = describe_resize(audit.recipe.resize)
    return Text(printable(f"{audit.recipe.name} on {source}: {size}; {resize}"), "dim")


def _verdicts(audit: Audit) -> RenderableType:
    grid = rich.table.Table.grid(padding=(0, 2))
    for justify in ("left", "right", "right", "left"):
        grid.add_column(justify=justify, overflow="fold")
    counts = {"covered": audit.covered, "fallback": audit.fallback, "missed": audit.missed}
    for verdict, meaning in findings.verdict_meanings(audit).items():
        mark, colour = SEGMENTS[verdict]
        name = Text(f"{mark} {findings.VERDICT_WORDS[verdict]}", colour)
        grid.add_row(
            name, f"{counts[verdict]:,}", percent(counts[verdict], audit.boxes), Text(meaning, "dim")
        )
    if audit.skipped:
        summary = Text(findings.skipped_summary(audit), "dim")
        grid.add_row("  skipped", f"{sum(audit.skipped.values()):,}", "", summary)
    if audit.boxes and not findings.goes_by_centres(audit):
        grid.add_row("  best IoU", f"{audit.mean_best_iou:.3f}", "", Text(findings.BEST_IOU, "dim"))
    if audit.boxes:
        mean = Text(findings.counted_means(audit), "dim")
        grid.add_row(f"  {audit.counted}", f"{audit.positives_per_box:.1f}", "", mean)
    return indented(grid)


def _level_blocks(audit: Audit) -> Blocks:
    if not findings.goes_by_centres(audit):
        yield from titled(tables.by_level(audit))
    yield from titled(tables.positives_by_level([audit]))
    yield from map(note, findings.idle_anchors(audit))
    yield from titled(tables.by_cause([audit]))


def _dropped(audit: Audit) -> Blocks:
    title = f"Images that the trainer of {printable(audit.recipe.name)} drops whole"
    yield from listing(title, findings.dropped_images(audit, _RECORDS_LISTED))


def _faulty_labels(audit: Audit) -> Blocks:
    problems = list(findings.label_problems(audit, _BOXES_LISTED))
    records = list(findings.skipped_records(audit, _RECORDS_LISTED))
    yield from listing(findings.label_problems_title(audit), problems)
    yield from listing("Skipped records", records)
    more_records = 0 < len(records) < len(audit.dataset.skipped)
    if more_records or len(problems) < sum(audit.label_problems.counts.values()):
        yield note("--boxes FILE.csv lists every one.")
