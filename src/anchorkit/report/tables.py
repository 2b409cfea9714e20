"""Defines the tables of plain text cells that the terminal and the HTML report show, and writes CSV."""

import csv
import io
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

Bar = dict[str, float]
"""The length of each segment, as a fraction of the full bar, by verdict or else "amount"."""


class Row(NamedTuple):
    """One row: its label, its cells, and any bars to draw beside them."""

    label: str
    cells: Sequence[str]
    bars: Sequence[Bar] = ()


@dataclass(frozen=True)
class Table:
    """A titled table. `headers` starts with the labels' column, and `note` explains unfamiliar columns."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Row]
    note: str = ""


def csv_file(columns: Iterable[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Return UTF-8 with a BOM, without which spreadsheets garble names in other scripts."""
    content = io.BytesIO()
    with io.TextIOWrapper(content, "utf-8-sig", newline="") as text:
        csv.writer(text).writerows(chain([columns], rows))
        text.flush()
        return content.getvalue()
