"""Sums verdicts and match quality over groups of boxes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anchorkit.analysis.audit.batches import Ints
from anchorkit.analysis.audit.outcomes import VERDICTS, Outcomes


@dataclass(frozen=True)
class Tally:
    """The verdicts of a group of boxes, where `missed` counts the unassigned. With no boxes, means are 0."""

    boxes: int
    covered: int
    fallback: int
    missed: int
    mean_best_iou: float
    positives_per_box: float

    def share(self, verdict: str) -> float:
        """Return the fraction of the boxes that have this verdict."""
        return int(getattr(self, verdict)) / max(self.boxes, 1)


def tally(outcomes: Outcomes) -> Tally:
    """Sum over all the boxes."""
    return _tallies(outcomes, np.zeros(len(outcomes.verdicts), np.int64), 1)[0]


def tally_by(outcomes: Outcomes, groups: Ints, names: Sequence[str]) -> dict[str, Tally]:
    """Sum by group, given each box's (G,) index into `names`. Groups without boxes are left out."""
    table: dict[str, Tally] = {}
    for index, (name, row) in enumerate(zip(names, _tallies(outcomes, groups, len(names)), strict=True)):
        if row.boxes:
            while name in table:  # two classes may share a name
                name = f"{name} ({index})"
            table[name] = row
    return table


def _tallies(outcomes: Outcomes, groups: Ints, count: int) -> list[Tally]:
    kinds = len(VERDICTS)
    verdicts = np.bincount(groups * kinds + outcomes.verdicts, minlength=count * kinds).reshape(count, kinds)
    boxes = verdicts.sum(axis=1)
    means = [
        np.bincount(groups, values, count) / boxes.clip(min=1)
        for values in (outcomes.best_iou, outcomes.positives)
    ]
    return [
        Tally(*row) for row in zip(*(column.tolist() for column in (boxes, *verdicts.T, *means)), strict=True)
    ]
