"""Counts the positive anchors that each box really gets in training, after augmentation."""

import csv
import io
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from anchorkit.assign.assignment import Assignment
from anchorkit.files import StrPath, read_text, write_atomically
from anchorkit.geometry.size_bands import SIZE_BANDS
from anchorkit.kernels import operators
from anchorkit.kernels.types import Targets
from anchorkit.limits import MAX_DATASET_BYTES
from anchorkit.text import counted, inert, percent, printable

ACCOUNT_FILE = "assignment.csv"
_FORMAT_VERSION = 1
_CLASSES_SHOWN = 5


@dataclass(frozen=True)
class Count:
    """The counts for a group of boxes. A box counts once for each step that saw it.

    `without_positive` is the number of unassigned boxes, and `positives` the number of positive anchors.
    """

    boxes: int
    without_positive: int
    positives: int

    @property
    def positives_per_box(self) -> float:
        """The mean number of positive anchors for a box."""
        return self.positives / max(self.boxes, 1)


class Account:
    """Counts the boxes that training saw, the unassigned ones and the positive anchors, by class and size.

    Pass one to `Recipe.loss`. The counts stay on the device: adding to them never waits, and reading them
    does.

    Args:
        class_names: the names to show. By default, classes are shown by number.
    """

    def __init__(self, class_names: Sequence[str] = ()) -> None:
        self.class_names = tuple(class_names)
        self._table: Tensor | None = None

    def add(self, assignment: Assignment, targets: Targets, num_classes: int) -> None:
        """Count one step's boxes."""
        paired = None
        if assignment.shares_anchors:
            pairs = assignment.trained_pairs(targets)
            paired = torch.where(pairs.anchors >= 0, pairs.boxes, -1)
        if targets.oriented_boxes is not None:  # Its size is its own, and not that of the box around it.
            targets = targets._replace(boxes=functional.pad(targets.sides, (2, 0)))
        self.add_counts(operators.tally_positives(assignment.matched, paired, targets, num_classes))

    def add_counts(self, counts: Tensor) -> None:
        """Add another account's `counts`, such as those of another process."""
        table = self._table
        if table is not None and len(table) != len(counts):  # The head has been replaced.
            table = None
        self._table = counts if table is None else table.to(counts.device) + counts

    def reset(self) -> None:
        """Set all counts to zero."""
        self._table = None

    @property
    def counts(self) -> Tensor:
        """The fields of `Count` as a (classes, size bands, 3) int64 tensor on the device."""
        if self._table is None:
            return torch.zeros(len(self.class_names), len(SIZE_BANDS), 3, dtype=torch.int64)
        return self._table

    @property
    def overall(self) -> Count:
        """The counts over all boxes."""
        return Count(*self._read().sum(axis=(0, 1)).tolist())

    @property
    def by_class(self) -> dict[str, Count]:
        """The counts of each class that was seen, by name."""
        rows = self._read().sum(axis=1)
        return _named(rows, [*self.class_names, *map(str, range(len(self.class_names), len(rows)))])

    @property
    def by_size(self) -> dict[str, Count]:
        """The counts for each band of √area in input pixels, such as "16-32"."""
        return _named(self._read().sum(axis=0), SIZE_BANDS)

    def to_dict(self) -> dict[str, Any]:
        """Return the overall counts, with "by_class" and "by_size", as plain data."""
        tables = {"by_class": self.by_class, "by_size": self.by_size}
        return _plain(self.overall) | {
            key: {name: _plain(count) for name, count in table.items()} for key, table in tables.items()
        }

    def write_epoch(self, path: StrPath, epoch: int) -> None:
        """Write the counts to a CSV file as one epoch's rows, replacing any rows from that epoch on."""
        path, text = Path(path), io.StringIO()
        writer = csv.writer(text)
        writer.writerow(["epoch", "group", "name", *_plain(self.overall), "anchorkit_account"])
        if path.exists():
            earlier = csv.reader(io.StringIO(read_text(path, MAX_DATASET_BYTES)))
            writer.writerows(row for row in earlier if row and row[0].isdecimal() and int(row[0]) < epoch)
        groups = {"all": {"": self.overall}, "size": self.by_size, "class": self.by_class}
        for group, table in groups.items():
            for name, count in table.items():
                numbers = (round(number, 3) for number in _plain(count).values())
                writer.writerow([epoch, group, inert(name), *numbers, _FORMAT_VERSION])
        write_atomically(path, text.getvalue().encode("utf-8-sig"))  # Spreadsheets need the BOM.

    def __str__(self) -> str:
        overall = self.overall
        if not overall.boxes:
            return "No boxes have been assigned yet."
        worst = sorted(self.by_class.items(), key=lambda item: -item[1].without_positive / item[1].boxes)
        groups = [(f"{band} px", count) for band, count in self.by_size.items()] + worst[:_CLASSES_SHOWN]
        width = min(max(len(printable(name)) for name, _ in groups), 30)
        lines = [
            f"{overall.without_positive:,} of {counted(overall.boxes, 'box')} "
            f"({percent(overall.without_positive, overall.boxes)}) got no positive anchor.",
            f"  {'':{width}}  {'boxes':>11}  no positive  positives per box",
        ]
        for name, count in groups:
            share = percent(count.without_positive, count.boxes)
            lines.append(
                f"  {printable(name):{width}}  {count.boxes:11,}  {share:>11}  "
                f"{count.positives_per_box:17.1f}"
            )
        if len(worst) > _CLASSES_SHOWN:
            lines.append(
                f"  These are the {_CLASSES_SHOWN} of {len(worst):,} classes that are unassigned most often."
            )
        return "\n".join(lines)

    __repr__ = __str__

    def _read(self) -> NDArray[np.int64]:
        return self.counts.cpu().numpy()


def _named(rows: NDArray[np.int64], names: Sequence[str]) -> dict[str, Count]:
    table: dict[str, Count] = {}
    for index in np.flatnonzero(rows[:, 0]).tolist():
        name = names[index]
        while name in table:  # two classes may share a name
            name = f"{name} ({index})"
        table[name] = Count(*rows[index].tolist())
    return table


def _plain(count: Count) -> dict[str, float]:
    return asdict(count) | {"positives_per_box": count.positives_per_box}
