"""What four numbers mean, where a format leaves it open: two corners, or a corner or centre and a size."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anchorkit.data.builder import Builder
from anchorkit.errors import AnchorkitError

BOX_FORMATS = {
    "xyxy": "two corners",
    "xywh": "top left corner and size",
    "cxcywh": "centre and size",
}
_SLACK = 2  # Pixels by which a sound box may pass its image's edge.


@dataclass
class LooseBoxes:
    """Boxes that wait until all have been seen, since together their values may say what they mean."""

    path: Path
    possible: tuple[str, ...]
    """The box formats that the header allows."""
    usual: str | None = None
    """What such files hold by convention. Only most of the values can overrule it."""
    _values: "array[float]" = field(default_factory=lambda: array("d"))
    _facts: "array[int]" = field(default_factory=lambda: array("q"))

    def add(
        self, image: int, label: int, values: Sequence[float], origin: int, number: int, crowd: bool = False
    ) -> None:
        self._values.extend(values)
        self._facts.extend((image, label, origin, number, crowd))

    def pour(self, builder: Builder, box_format: str | None) -> None:
        """Give the builder the boxes, as `box_format` or else as the header and the values say."""
        if not self._values:
            return
        values = np.frombuffer(self._values).reshape(-1, 4)
        facts = np.frombuffer(self._facts, np.int64).reshape(-1, 5)
        with np.errstate(all="ignore"):
            box_format = box_format or self._settle(values, facts[:, 0], builder)
            builder.add_boxes(_as_corners(values, box_format).astype(np.float32), facts)

    def _settle(self, values: NDArray[np.float64], owners: NDArray[np.int64], builder: Builder) -> str:
        sizes = np.array([record.size or (np.inf, np.inf) for record in builder.images])[owners, ::-1]
        misfits = {name: _misfits(_as_corners(values, name), sizes) for name in self.possible}
        count, backward = len(values), int((values[:, 2:] < values[:, :2]).any(axis=1).sum())
        if self.possible == ("xyxy",) or (self.usual == "xyxy" and 2 * backward <= count):
            if 10 * backward > count:
                finding = "Many boxes are reversed. If their last values are a size, give --box-format"
                builder.note(finding, f"{backward:,} of {count:,}")
            return "xyxy"
        if self.usual == "xywh":
            if misfits["xywh"] and not misfits["xyxy"]:
                if 2 * misfits["xywh"] > count:
                    raise self._undecided(self.possible)
                builder.note("Boxes read as xywh, though they fit better as --box-format xyxy", self.path)
            return "xywh"

        possible = [name for name in self.possible if name != "xyxy" or 10 * backward <= count]
        # Some boxes overhang in any dataset, so a reading is ruled out only if it makes far more do so.
        fewest = min(misfits[name] for name in possible)
        possible = [name for name in possible if misfits[name] <= 4 * fewest + count // 200]
        if len(possible) > 1:
            raise self._undecided(possible)
        if len(self.possible) > 1:
            meaning = f"{possible[0]} ({BOX_FORMATS[possible[0]]})"
            builder.note(
                f"Boxes read as {meaning}, going by their values. --box-format overrides it", self.path
            )
        return possible[0]

    def _undecided(self, possible: Sequence[str]) -> AnchorkitError:
        choices = " or ".join(f"{name} ({BOX_FORMATS[name]})" for name in possible)
        return AnchorkitError(
            f"{self.path}: does not show what a box's four values mean. Give --box-format (box_format in "
            f"Python) as {choices}."
        )


def _as_corners(values: NDArray[np.float64], box_format: str) -> NDArray[np.float64]:
    point, rest = values[:, :2], values[:, 2:]
    if box_format == "xywh":
        return np.hstack([point, point + rest])
    return np.hstack([point - rest / 2, point + rest / 2]) if box_format == "cxcywh" else values


def _misfits(boxes: NDArray[np.float64], sizes: NDArray[np.float64]) -> int:
    """Count the (G, 4) xyxy boxes that are reversed, or pass an edge of their (G, 2) width and height."""
    start, end = boxes[:, :2], boxes[:, 2:]
    return int(((end < start) | (start < -_SLACK) | (end > sizes + _SLACK)).any(axis=1).sum())
