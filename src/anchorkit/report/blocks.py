"""The pieces of a terminal's report. Users' names are always `Text`, and never read as markup."""

import sys
from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise

import rich.table
from rich.console import Console, ConsoleOptions, RenderableType
from rich.padding import Padding
from rich.text import Text

from anchorkit.report import tables
from anchorkit.text import printable

Blocks = Iterator[RenderableType]

# The marks differ too, so that a bar reads without colour.
SEGMENTS = {
    "covered": ("█", "green"),
    "fallback": ("▒", "yellow"),
    "missed": ("·", "red"),
    "found": ("█", "green"),
    "undetected": ("·", "red"),
    "amount": ("█", "blue"),
}
_BAR_WIDTH, _WIDTH_FOR_BARS, _WIDEST = 16, 100, 110
_MOST_ROWS = 20


def print_blocks(blocks: Iterable[RenderableType]) -> None:
    """Print to stdout, with colour if it is a terminal."""
    console = Console(highlight=False)
    console.width = min(console.width, _WIDEST) if console.is_terminal else _WIDEST
    with console.capture() as captured:
        for block in blocks:
            console.print(block, soft_wrap=isinstance(block, Text) and block.no_wrap)
    sys.stdout.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def listing(title: str, entries: Iterable[tuple[str, str]]) -> Blocks:
    for index, (place, what) in enumerate(entries):
        if not index:
            yield from paragraph(title, "bold")
        yield Text.assemble(
            "  ", (place, "cyan"), ": ", what, no_wrap=True
        )  # whole, so that it can be searched


def titled(table: tables.Table) -> Blocks:
    if table.rows:
        yield from paragraph(table.title, "bold")
        yield _Table(table)
        yield from [note(table.note)] if table.note else ()
    if len(table.rows) > _MOST_ROWS:
        yield note(f"These are the first {_MOST_ROWS} of {len(table.rows):,}. --report lists more.")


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
        yield indented(grid)


def _bar(bar: tables.Bar) -> Text:
    ends = [round(end * _BAR_WIDTH) for end in accumulate(bar.values(), initial=0)]
    segments = zip((SEGMENTS[kind] for kind in bar), pairwise(ends), strict=True)
    return Text.assemble(*((mark * (stop - start), colour) for (mark, colour), (start, stop) in segments))


def pairs(rows: Iterable[tuple[str, str]], gap: int = 2) -> RenderableType:
    grid = rich.table.Table.grid(padding=(0, gap))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in rows:
        grid.add_row(Text(name), Text(value))
    return indented(grid)


def bullets(lines: Iterable[str]) -> RenderableType:
    return pairs((("•", printable(line)) for line in lines), gap=1)


def paragraph(text: str, style: str) -> Blocks:
    yield Text()
    yield Text(text, style)


def note(text: str) -> RenderableType:
    return indented(Text(text, "dim"))


def indented(block: RenderableType) -> RenderableType:
    return Padding(block, (0, 0, 0, 2), expand=False)
