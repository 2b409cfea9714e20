"""Audits and recipes as text for a terminal or a log."""

from collections.abc import Sequence

import rich.table
from rich.console import RenderableType
from rich.text import Text

from anchorkit.analysis.audit.audit import Audit
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.recipes.recipe import Recipe
from anchorkit.report.audit import findings, tables
from anchorkit.report.blocks import (
    SEGMENTS,
    Blocks,
    bullets,
    indented,
    listing,
    note,
    pairs,
    paragraph,
    titled,
)
from anchorkit.text import counted, percent, printable

_MISSED_LISTED, _SKIPPED_LISTED = 3, 10


def audit_blocks(audit: Audit, source: str) -> Blocks:
    yield _title(audit, source)
    yield from paragraph(findings.lead(audit), "bold")
    yield bullets(findings.remarks(audit))
    yield Text()
    yield _verdicts(audit)
    if audit.boxes:
        for table in (tables.by_size([audit]), tables.by_class([audit])):
            yield from titled(table)
        if not findings.goes_by_centres(audit):
            yield from titled(tables.by_level(audit))
        yield from titled(tables.positives_by_level([audit]))
        yield from (note(line) for line in findings.idle_anchors(audit))
        yield from titled(tables.by_cause([audit]))
    yield from listing("The largest missed boxes", findings.missed_boxes(audit, _MISSED_LISTED))
    yield from _dropped(audit)
    yield from _skipped(audit)
    if audit.advice:
        yield from titled(tables.remedies(audit.advice))
        yield note(findings.advice_note(audit.advice))


def comparison_blocks(audits: Sequence[Audit], source: str) -> Blocks:
    first = audits[0]
    yield Text(
        f"{printable(source)}: {counted(first.images, 'image')}, {counted(first.boxes, 'box')}", "bold"
    )
    yield from titled(tables.by_recipe(audits))
    yield Text()
    for audit in audits:
        name, resize = printable(audit.recipe.name), findings.resize_rule(audit.recipe)
        yield note(f"{name}: {resize}; covered by {audit.covered_means}.")
    if first.skipped:
        yield note(f"Skipped: {findings.skipped_summary(first)}.")
    for audit in audits:
        yield from _dropped(audit)
    yield from _skipped(first)


def recipe_blocks(recipe: Recipe, anchors: AnchorGrid) -> Blocks:
    height, width = anchors.image_size
    yield Text(
        f"{printable(recipe.name)}: {len(anchors):,} anchors on an input of {height} × {width}", "bold"
    )
    parts = {
        "resize": findings.resize_rule(recipe),
        "assigner": recipe.assigner,
        "border": recipe.border,
        "coder": recipe.coder,
    }
    yield Text()
    yield pairs((name, printable(part)) for name, part in parts.items() if part is not None)
    yield from titled(tables.levels(anchors))
    if not getattr(recipe.generator, "is_points", False):
        yield from cell_anchor_blocks(anchors)


def _title(audit: Audit, source: str) -> Text:
    size = f"{counted(audit.images, 'image')}, {counted(audit.boxes, 'box')}"
    return Text(
        printable(f"{audit.recipe.name} on {source}: {size}; {findings.resize_rule(audit.recipe)}"), "dim"
    )


def _verdicts(audit: Audit) -> RenderableType:
    grid = rich.table.Table.grid(padding=(0, 2))
    for justify in ("left", "right", "right", "left"):
        grid.add_column(justify=justify, overflow="fold")
    for verdict, meaning in findings.verdict_meanings(audit).items():
        count = getattr(audit, verdict)
        mark, colour = SEGMENTS[verdict]
        grid.add_row(
            Text(f"{mark} {verdict}", colour), f"{count:,}", percent(count, audit.boxes), Text(meaning, "dim")
        )
    grid.add_row(
        "  skipped", f"{sum(audit.skipped.values()):,}", "", Text(findings.skipped_summary(audit), "dim")
    )
    if audit.boxes and not findings.goes_by_centres(audit):
        grid.add_row("  best IoU", f"{audit.mean_best_iou:.3f}", "", Text(findings.BEST_IOU, "dim"))
    if audit.boxes:
        mean = Text(findings.counted_means(audit), "dim")
        grid.add_row(f"  {audit.counted}", f"{audit.positives_per_box:.1f}", "", mean)
    return indented(grid)


def cell_anchor_blocks(anchors: AnchorGrid) -> Blocks:
    yield from paragraph("Cell anchors, width × height in input pixels", "bold")
    sides = [(level.cell_anchors[:, 2:] - level.cell_anchors[:, :2]).tolist() for level in anchors.levels]
    yield pairs(
        (f"level {index}", "  ".join(f"{round(w, 1):g}×{round(h, 1):g}" for w, h in level))
        for index, level in enumerate(sides)
    )


def _dropped(audit: Audit) -> Blocks:
    title = f"Images that the trainer of {printable(audit.recipe.name)} drops whole"
    yield from listing(title, findings.dropped_images(audit, _SKIPPED_LISTED))


def _skipped(audit: Audit) -> Blocks:
    records = list(findings.skipped_records(audit, _SKIPPED_LISTED))
    yield from listing("Skipped records", records)
    if records and len(records) < len(audit.dataset.skipped):
        yield note("--boxes FILE.csv lists every one.")
