"""Results as text for a terminal or a log. Users' names are always `Text`, and never read as markup."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise

import rich.table
from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.text import Text

from anchorkit.analysis.audit import Audit
from anchorkit.analysis.fit import Fit
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.recipes.recipe import Recipe
from anchorkit.report import findings, tables
from anchorkit.text import counted, percent, printable

Blocks = Iterator[RenderableType]

# The marks differ too, so that a bar reads without colour.
_SEGMENTS = {
    "covered": ("█", "green"),
    "fallback": ("▒", "yellow"),
    "missed": ("·", "red"),
    "amount": ("█", "blue"),
}
_BAR_WIDTH, _WIDTH_FOR_BARS, _WIDEST = 16, 100, 110
_MOST_ROWS, _MISSED_LISTED, _SKIPPED_LISTED = 20, 3, 10


def print_blocks(blocks: Iterable[RenderableType]) -> None:
    """Print to stdout, with colour if it is a terminal."""
    console = Console(highlight=False)
    console.width = min(console.width, _WIDEST) if console.is_terminal else _WIDEST
    with console.capture() as captured:
        for block in blocks:
            console.print(block, soft_wrap=isinstance(block, Text) and block.no_wrap)
    sys.stdout.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def audit_blocks(audit: Audit, source: str) -> Blocks:
    yield _title(audit, source)
    yield from _paragraph(findings.lead(audit), "bold")
    yield _pairs((("•", printable(remark)) for remark in findings.remarks(audit)), gap=1)
    yield Text()
    yield _verdicts(audit)
    if audit.boxes:
        for table in (tables.by_size([audit]), tables.by_class([audit])):
            yield from _table(table)
        if not findings.goes_by_centres(audit):
            yield from _table(tables.by_level(audit))
        yield from _table(tables.positives_by_level([audit]))
        yield from (_note(line) for line in findings.idle_anchors(audit))
        yield from _table(tables.by_cause([audit]))
    yield from _listing("The largest missed boxes", findings.missed_boxes(audit, _MISSED_LISTED))
    yield from _dropped(audit)
    yield from _skipped(audit)
    if audit.advice:
        yield from _table(tables.remedies(audit.advice))
        yield _note(findings.advice_note(audit.advice))


def comparison_blocks(audits: Sequence[Audit], source: str) -> Blocks:
    first = audits[0]
    yield Text(
        f"{printable(source)}: {counted(first.images, 'image')}, {counted(first.boxes, 'box')}", "bold"
    )
    yield from _table(tables.by_recipe(audits))
    yield Text()
    for audit in audits:
        name, resize = printable(audit.recipe.name), findings.resize_rule(audit.recipe)
        yield _note(f"{name}: {resize}; covered by {audit.covered_means}.")
    if first.skipped:
        yield _note(f"Skipped: {findings.skipped_summary(first)}.")
    for audit in audits:
        yield from _dropped(audit)
    yield from _skipped(first)


def fit_blocks(fit: Fit, source: str) -> Blocks:
    audits = [fit.before] if fit.kept_current else [fit.before, fit.after]
    yield Text(f"{printable(fit.before.recipe.name)} fitted to {printable(source)}", "dim")
    yield from _paragraph(printable(fit.summary), "bold")
    yield _pairs((("•", printable(note)) for note in fit.notes), gap=1)
    yield from _table(tables.before_and_after(audits))
    yield from _table(tables.by_size(audits))
    yield from _table(tables.by_class(audits))
    yield from _cell_anchors(fit.recipe.anchors())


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
    yield _pairs((name, printable(part)) for name, part in parts.items() if part is not None)
    yield from _table(tables.levels(anchors))
    if not getattr(recipe.generator, "is_points", False):
        yield from _cell_anchors(anchors)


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
        mark, colour = _SEGMENTS[verdict]
        grid.add_row(
            Text(f"{mark} {verdict}", colour), f"{count:,}", percent(count, audit.boxes), Text(meaning, "dim")
        )
    grid.add_row(
        "  skipped", f"{sum(audit.skipped.values()):,}", "", Text(findings.skipped_summary(audit), "dim")
    )
    if audit.boxes and not findings.goes_by_centres(audit):
        grid.add_row(
            "  best IoU", f"{audit.mean_best_iou:.3f}", "", Text("mean best IoU with any anchor", "dim")
        )
    if audit.boxes:
        mean = Text(f"mean {audit.counted} per box", "dim")
        grid.add_row(f"  {audit.counted}", f"{audit.positives_per_box:.1f}", "", mean)
    return _indented(grid)


def _cell_anchors(anchors: AnchorGrid) -> Blocks:
    yield from _paragraph("Cell anchors, width × height in input pixels", "bold")
    sides = [(level.cell_anchors[:, 2:] - level.cell_anchors[:, :2]).tolist() for level in anchors.levels]
    yield _pairs(
        (f"level {index}", "  ".join(f"{round(w, 1):g}×{round(h, 1):g}" for w, h in level))
        for index, level in enumerate(sides)
    )


def _dropped(audit: Audit) -> Blocks:
    title = f"Images that the trainer of {printable(audit.recipe.name)} drops whole"
    yield from _listing(title, findings.dropped_images(audit, _SKIPPED_LISTED))


def _skipped(audit: Audit) -> Blocks:
    records = list(findings.skipped_records(audit, _SKIPPED_LISTED))
    yield from _listing("Skipped records", records)
    if records and len(records) < len(audit.dataset.skipped):
        yield _note("--boxes FILE.csv lists every one.")


def _listing(title: str, entries: Iterable[tuple[str, str]]) -> Blocks:
    for index, (place, what) in enumerate(entries):
        if not index:
            yield from _paragraph(title, "bold")
        yield Text.assemble(
            "  ", (place, "cyan"), ": ", what, no_wrap=True
        )  # whole, so that it can be searched


def _table(table: tables.Table) -> Blocks:
    if table.rows:
        yield from _paragraph(table.title, "bold")
        yield _Table(table)
    if len(table.rows) > _MOST_ROWS:
        yield _note(f"These are the first {_MOST_ROWS} of {len(table.rows):,}. --report lists more.")


class _Table:
    """Drops the bars where the terminal is narrow."""

    def __init__(self, table: tables.Table) -> None:
        self._table = table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Blocks:
        with_bars = options.max_width >= _WIDTH_FOR_BARS
        grid = rich.table.Table(box=None, pad_edge=False, header_style="dim")
        for index, header in enumerate(self._table.headers):
            grid.add_column(header, justify="right" if index else "left", overflow="fold", no_wrap=index > 0)
        if with_bars:
            grid.add_column(no_wrap=True)
        for row in self._table.rows[:_MOST_ROWS]:
            grid.add_row(
                Text(row.label), *map(Text, row.cells), *map(_bar, row.bars[-1:] if with_bars else ())
            )
        yield _indented(grid)


def _bar(bar: tables.Bar) -> Text:
    ends = [round(end * _BAR_WIDTH) for end in accumulate(bar.values(), initial=0)]
    segments = zip((_SEGMENTS[kind] for kind in bar), pairwise(ends), strict=True)
    return Text.assemble(*((mark * (stop - start), colour) for (mark, colour), (start, stop) in segments))


def _pairs(rows: Iterable[tuple[str, str]], gap: int = 2) -> RenderableType:
    grid = rich.table.Table.grid(padding=(0, gap))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in rows:
        grid.add_row(Text(name), Text(value))
    return _indented(grid)


def _paragraph(text: str, style: str) -> Blocks:
    yield Text()
    yield Text(text, style)


def _note(text: str) -> RenderableType:
    return _indented(Text(text, "dim"))


def _indented(block: RenderableType) -> RenderableType:
    return Padding(block, (0, 0, 0, 2), expand=False)
