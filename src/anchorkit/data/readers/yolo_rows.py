"""YOLO's rows of numbers: a class, then a box or a polygon in fractions of the image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle
from operator import mul

from anchorkit.data.builder import Builder, Kind
from anchorkit.data.screen import ANY_CLASS, Reason
from anchorkit.data.shapes import around, from_centre
from anchorkit.limits import MAX_CLASSES

LARGEST_FRACTION = 2
"""A box may overhang its image, but one that is twice as large was written in pixels."""


@dataclass(frozen=True)
class RowReader:
    """Adds YOLO's rows to a builder."""

    builder: Builder
    class_count: int
    """The number of declared classes, or 0 if they are known only by number."""
    ignored_labels: frozenset[int] = frozenset()
    """The classes whose boxes are ignore regions."""
    _track_ids: set[tuple[int, float, float]] = field(default_factory=set)

    def add(
        self,
        row: Sequence[float],
        image: int,
        origin: int,
        number: int,
        kind: Kind = Kind.BOX,
        oriented: bool = False,
    ) -> None:
        """Add a row that has no keypoints, as a box or as a skipped record.

        If `oriented`, the row's points are those of an oriented box.
        """
        builder = self.builder
        label, *values = row or [math.nan]
        has_one_more = len(values) == (9 if oriented else 5)
        if has_one_more and values[-1].is_integer():  # A whole number is a track's id, and not a score.
            if not oriented:
                self._check_track_id(label, values[-1], image, origin, number)
            values.pop()
        if len(values) == 4:
            x1, y1, x2, y2 = from_centre(*values)
        elif len(values) >= 6 and len(values) % 2 == 0:
            x1, y1, x2, y2 = around(values)
        else:
            problem = f"{len(row)} values, where a box has 5 and a polygon an odd number from 7"
            if oriented:
                problem = f"{len(row)} values, where an oriented box has 9"
            reason = Reason.PREDICTION if has_one_more else Reason.MALFORMED
            builder.skip(reason, problem, origin, number, image)
            return

        if label in self.ignored_labels or (label == ANY_CLASS and kind is Kind.IGNORE_REGION):
            label = ANY_CLASS
            kind = Kind.IGNORE_REGION
        elif not (label.is_integer() and 0 <= label < (self.class_count or MAX_CLASSES)):
            builder.skip(Reason.UNKNOWN_CLASS, f"class {label:g}", origin, number, image)
            return
        if LARGEST_FRACTION < max(abs(x2 - x1), abs(y2 - y1)) < math.inf:
            builder.skip(Reason.PIXEL_VALUES, " ".join(f"{value:g}" for value in row), origin, number, image)
            return
        while label >= len(builder.class_names):
            builder.class_names.append(str(len(builder.class_names)))
        height, width = builder.images[image].size or (1, 1)
        box = x1 * width, y1 * height, x2 * width, y2 * height
        outline = list(map(mul, values, cycle((width, height)))) if oriented else ()
        builder.add_box(image, int(label), box, origin, number, kind, oriented=outline)

    def _check_track_id(self, label: float, value: float, image: int, origin: int, number: int) -> None:
        """Warn of a sixth value that two objects of one class in one image share, as no track's id is."""
        if value > 0 and (image, label, value) in self._track_ids:
            self.builder.warn(
                "A sixth value is taken for a track's id and left out, but it repeats in an image. If it is "
                "an angle, write each box as four corners",
                f"{self.builder.origins[origin]} {number}",
            )
        self._track_ids.add((image, label, value))
