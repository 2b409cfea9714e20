"""Builds the blocks of terminal output. Users' names are always `Text`, so they are never read as markup."""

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
_BAR_WIDTH = 16
_WIDTH_FOR_BARS = 100
_WIDEST = 110
_MAX_ROWS = 20


def print_blocks(blocks: Iterable[RenderableType]) -> None:
    """Print to stdout, with colour if it is a terminal."""
    console = Console(highlight=False)
    console.width = min(console.width, _WIDEST) if console.is_terminal else _WIDEST
    with console.capture() as captured:
        for block in blocks:
            console.print(block, soft_wrap=isinstance(block, Text) and block.no_wrap)
    sys.stdout.writelines(f"{line.rstrip()}\n" for line in captured.get().splitlines())


def listing(title: str, entries: Iterable[tuple[str, str]]) -> Blocks:
    """Yield a title and a line for each (location, description) pair, or nothing if there are none."""
    for index, (place, what) in enumerate(entries):
        if not index:
            yield from paragraph(title, "bold")
        # The line is not wrapped, so that it can be searched for.
        yield Text.assemble("  ", (place, "cyan"), ": ", what, no_wrap=True)


def titled(table: tables.Table) -> Blocks:
    """Yield a table with its title and its note, or nothing if it has no rows."""
    if table.rows:
        yield from paragraph(table.title, "bold")
        yield _Table(table)
        if table.note:
            yield note(table.note)
    if len(table.rows) > _MAX_ROWS:
        yield note(f"These are the first {_MAX_ROWS} of {len(table.rows):,}. --report lists more.")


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
        for row in self._table.rows[:_MAX_ROWS]:
            grid.add_row(
                Text(row.label), *map(Text, row.cells), *map(_bar, row.bars[-1:] if with_bars else ())
            )
        yield indented(grid)


def _bar(bar: tables.Bar) -> Text:
    ends = [round(end * _BAR_WIDTH) for end in accumulate(bar.values(), initial=0)]
    segments = zip((SEGMENTS[kind] for kind in bar), pairwise(ends), strict=True)
    return Text.assemble(*((mark * (stop - start), colour) for (mark, colour), (start, stop) in segments))


def pairs(rows: Iterable[tuple[str, str]], gap: int = 2) -> RenderableType:
    """Return (name, value) rows in two columns."""
    grid = rich.table.Table.grid(padding=(0, gap))
    grid.add_column(style="dim", no_wrap=True)
    grid.add_column(overflow="fold")
    for name, value in rows:
        grid.add_row(Text(name), Text(value))
    return indented(grid)


def bullets(lines: Iterable[str]) -> RenderableType:
    """Return a bulleted list."""
    return pairs((("•", printable(line)) for line in lines), gap=1)


def paragraph(text: str, style: str) -> Blocks:
    """Yield a blank line and the text."""
    yield Text()
    yield Text(text, style)


def command_line(command: str, indent: int = 2) -> Text:
    """Return a command on one line, so that it can be copied."""
    return Text(" " * indent + printable(command), "cyan", no_wrap=True)


def note(text: str) -> RenderableType:
    """Return dim, indented text."""
    return indented(Text(text, "dim"))


def indented(block: RenderableType) -> RenderableType:
    """Return the block with a left margin."""
    return Padding(block, (0, 0, 0, 2), expand=False)
