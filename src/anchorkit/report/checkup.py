"""Formats the results of `anchorkit check` for a terminal or a bug report."""

from collections.abc import Sequence

from rich.table import Table
from rich.text import Text

from anchorkit.analysis.selfcheck import Checkup, Verdict
from anchorkit.report.blocks import Blocks
from anchorkit.text import printable


def checkup_blocks(checkup: Checkup) -> Blocks:
    """Yield the versions, a row for each check, and the failures."""
    backend = f"reference, since {checkup.note}" if checkup.note else checkup.backend
    facts = {"device": f"{checkup.device} ({checkup.hardware})", "backend": backend, **checkup.versions}
    grid = Table.grid(padding=(0, 2))
    for name, value in facts.items():
        grid.add_row(Text(name, "dim"), Text(printable(value or "none")))
    yield grid
    for heading, verdicts in (("operator", checkup.operators), ("preset", checkup.presets)):
        yield Text()
        yield _table(heading, verdicts)
    yield Text()
    everything = [*checkup.operators, *checkup.presets]
    for verdict in everything:
        if verdict.problem:
            yield Text(f"{verdict.name}: {printable(verdict.problem)}.", "red")
    yield Text(f"{len(everything) - len(checkup.failed)} of {len(everything)} checks passed.", "bold")


def _table(heading: str, verdicts: Sequence[Verdict]) -> Table:
    table = Table(heading, "verdict", box=None, pad_edge=False, header_style="dim")
    for header in ("ms", "reference ms", "speed-up"):
        table.add_column(header, justify="right")
    for verdict in verdicts:
        table.add_row(
            verdict.name,
            Text("FAILED", "red") if verdict.problem else Text("ok", "green"),
            *(
                f"{time:,.2f}" if time else ""
                for time in (verdict.milliseconds, verdict.reference_milliseconds)
            ),
            f"{verdict.speed_up:,.1f}×" if verdict.speed_up else "",
        )
    return table
