"""Inference of what a box's four numbers mean, in formats that leave it open."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anchorkit.data.builder import Builder, Kind
from anchorkit.data.readers.table_angles import clockwise_radians
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.oriented import enclosing, from_upright
from anchorkit.text import option

BOX_FORMATS = {
    "xyxy": "two corners",
    "xywh": "top left corner and size",
    "cxcywh": "centre and size",
}
_SLACK = 2  # Pixels by which a valid box may pass its image's edge.
_MANY = 5  # Among this many xywh boxes, it is rare for all to be valid as corners too.


@dataclass
class PendingBoxes:
    """Boxes that are held until all have been read, since together their values may show their format."""

    path: Path
    possible: tuple[str, ...]
    """The box formats that the header allows."""
    usual: str | None = None
    """The format that such files have by convention. It is used unless the values speak against it."""
    angle_heading: str = ""
    angles: "array[float]" = field(default_factory=lambda: array("d"))
    """Each box's value under `angle_heading`, if there is such a column."""
    corners: "array[float]" = field(default_factory=lambda: array("d"))
    """The eight coordinates that each box encloses, if the table gives four corners."""
    _values: "array[float]" = field(default_factory=lambda: array("d"))
    _attributes: "array[int]" = field(default_factory=lambda: array("q"))

    def add(
        self, image: int, label: int, values: Sequence[float], origin: int, number: int, kind: Kind
    ) -> None:
        """Hold a box's four values. The other arguments are those of `Builder.add_box`."""
        self._values.extend(values)
        self._attributes.extend((image, label, origin, number, kind))

    def add_to(self, builder: Builder, box_format: str | None) -> None:
        """Give the builder the boxes, read as `box_format` or else as the header and the values show."""
        if not self._values:
            return
        values = np.frombuffer(self._values).reshape(-1, 4)
        attributes = np.frombuffer(self._attributes, np.int64).reshape(-1, 5)
        with np.errstate(all="ignore"):
            box_format = box_format or self._infer_format(values, attributes[:, 0], builder)
            boxes = _as_corners(values, box_format)
            oriented = np.frombuffer(self.corners).reshape(-1, 8)
            radians = clockwise_radians(
                np.frombuffer(self.angles), self.angle_heading, box_format == "cxcywh", self.path, builder
            )
            if radians is not None:
                oriented = np.column_stack([from_upright(boxes)[:, :4], radians])
                boxes = enclosing(oriented)
        builder.add_boxes(boxes, attributes, enumerate(shape.tolist() for shape in oriented))

    def _infer_format(self, values: NDArray[np.float64], images: NDArray[np.int64], builder: Builder) -> str:
        count = len(values)
        reversed_count = int((values[:, 2:] < values[:, :2]).any(axis=1).sum())
        if self.possible == ("xyxy",) or (self.usual == "xyxy" and 2 * reversed_count <= count):
            if 10 * reversed_count > count:
                advice = f"If their last values are a size, give {option('box_format', 'xywh')}"
                builder.warn(f"Many boxes are reversed. {advice}", f"{reversed_count:,} of {count:,}")
            return "xyxy"

        sizes = np.array([record.size or (np.inf, np.inf) for record in builder.images])[images, ::-1]
        invalid = {name: _count_invalid(_as_corners(values, name), sizes) for name in self.possible}
        possible = [name for name in self.possible if name != "xyxy" or 10 * reversed_count <= count]
        # Some boxes overhang in any dataset, so a format is ruled out only if it makes far more do so.
        fewest = min(invalid[name] for name in possible)
        possible = [name for name in possible if invalid[name] <= 4 * fewest + count // 200]
        if self.usual == "xywh":
            if "xyxy" in possible and (count >= _MANY or invalid["xywh"] > invalid["xyxy"]):
                raise self._ambiguous(self.possible)
            return "xywh"
        if len(possible) > 1:
            raise self._ambiguous(possible)
        if len(self.possible) > 1:
            meaning = f"{possible[0]} ({BOX_FORMATS[possible[0]]})"
            advice = f"The {option('box_format')} option overrides this"
            builder.warn(f"Boxes are read as {meaning}, going by their values. {advice}", self.path)
        return possible[0]

    def _ambiguous(self, possible: Sequence[str]) -> AnchorkitError:
        choices = " or ".join(f"{option('box_format', name)} ({BOX_FORMATS[name]})" for name in possible)
        return AnchorkitError(f"{self.path}: does not show what a box's four values mean. Give {choices}.")


def _as_corners(values: NDArray[np.float64], box_format: str) -> NDArray[np.float64]:
    point, rest = np.hsplit(values, 2)
    if box_format == "xywh":
        return np.hstack([point, point + rest])
    return np.hstack([point - rest / 2, point + rest / 2]) if box_format == "cxcywh" else values


def _count_invalid(boxes: NDArray[np.float64], sizes: NDArray[np.float64]) -> int:
    """Count the (G, 4) xyxy boxes that are reversed, or pass an edge of their (G, 2) width and height."""
    start, end = boxes[:, :2], boxes[:, 2:]
    return int(((end < start) | (start < -_SLACK) | (end > sizes + _SLACK)).any(axis=1).sum())
