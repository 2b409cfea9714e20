"""The columnar `Results` that every reader of detections returns, and the collector that builds them."""

import math
import unicodedata
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from anchorkit.data.readers.yolo_rows import LARGEST_FRACTION
from anchorkit.errors import AnchorkitError
from anchorkit.geometry import oriented
from anchorkit.limits import MAX_RESULTS_BYTES

NOT_FINITE = "its box or score is not finite"


class Results(NamedTuple):
    """n detections, with the images and classes as the file identifies them. Ids are text: 7 is "7"."""

    source: str
    """The path as it was given, for messages."""
    image_ids: list[str]
    """Each image's id, file name or stem, once. It may list images that have no detection."""
    file_names: list[str]
    """The file name of each of `image_ids`, or ""."""
    category_ids: list[str]
    """Each category's id or name. An id is repeated if the file gives it several names."""
    category_names: list[str]
    """The name that the file gives each of `category_ids`, or ""."""
    images: NDArray[np.int64]
    """(n,): indices into `image_ids`."""
    categories: NDArray[np.int64]
    """(n,): indices into `category_ids`."""
    boxes: NDArray[np.float64]
    """(n, 4): x, y, width and height, in pixels unless `normalised`."""
    scores: NDArray[np.float64]
    """(n,)"""
    format: str = "coco"
    """One of "coco", "darknet", "dota", "table" and "text"."""
    normalised: bool = False
    """Whether the boxes are fractions of their image's width and height."""
    alternative_boxes: tuple[NDArray[np.float64], ...] = ()
    """Other readings of `boxes`, also as xywh, where the file does not say what its four values mean."""
    images_by_name: bool = False
    """Whether `image_ids` are file names or stems, which must not be matched with COCO ids."""
    classes_by_index: bool = False
    """Whether `category_ids` count the model's classes from 0, as YOLO's and darknet's do."""
    files: tuple[Path, ...] = ()
    """The files that were read."""
    outlines: NDArray[np.float64] | None = None
    """Oriented detections as the file has them: (n, 5) boxes, or (n, 8) x and y of the corners."""

    def oriented_boxes(self, image_sizes: NDArray[np.int64]) -> NDArray[np.float64] | None:
        """Return any (n, 5) oriented boxes in pixels, given each one's image's (n, 2) height and width."""
        if self.outlines is None or self.outlines.shape[1] == 5:
            return self.outlines
        corners = self.outlines.reshape(-1, 4, 2)
        return oriented.from_corners(corners * image_sizes[:, None, ::-1] if self.normalised else corners)


@dataclass
class Collector:
    """Collects detections in compact columns."""

    source: str
    format: str
    _images: dict[str, int] = field(default_factory=dict)
    _file_names: dict[str, str] = field(default_factory=dict)
    _categories: dict[tuple[str, str], int] = field(default_factory=dict)
    _indices: "array[int]" = field(default_factory=lambda: array("q"))
    _values: "array[float]" = field(default_factory=lambda: array("d"))
    _corners: "array[float]" = field(default_factory=lambda: array("d"))

    def add_image(self, image_id: str, file_name: str = "") -> int:
        """Return an image's index, and add the image if it is new."""
        if file_name:
            self._file_names[image_id] = file_name
        return self._images.setdefault(image_id, len(self._images))

    def add_category(self, category_id: str, name: str) -> int:
        """Return a category's index, and add the category if it is new."""
        key = unicodedata.normalize("NFC", category_id), unicodedata.normalize("NFC", name)
        return self._categories.setdefault(key, len(self._categories))

    def add(
        self,
        image: int,
        category_id: str,
        category_name: str,
        box: Sequence[float],
        score: float,
        corners: Sequence[float] = (),
    ) -> None:
        """Add a detection, whose box is four values in any format. A ValueError says what is wrong.

        Args:
            corners: the eight coordinates of an oriented box. Either every detection has them, or none.
        """
        if not all(map(math.isfinite, (*box, score, *corners))):
            raise ValueError(NOT_FINITE)
        self._indices.extend((image, self.add_category(category_id, category_name)))
        self._values.extend((*box, score))
        self._corners.extend(corners)

    def extend(
        self,
        images: NDArray[np.int64],
        categories: NDArray[np.int64],
        boxes: NDArray[np.float64],
        scores: NDArray[np.float64],
    ) -> None:
        """Add n finite detections at once, by the indices of their images and categories."""
        self._indices.frombytes(np.column_stack([images, categories]).tobytes())
        self._values.frombytes(np.column_stack([boxes, scores]).tobytes())

    def results(self, files: Sequence[Path], box_formats: Sequence[str] = ("xywh",)) -> Results:
        """Return the detections. `box_formats` are what their values may mean, the likeliest first."""
        images, categories = np.asarray(self._indices, np.int64).reshape(-1, 2).T.copy()
        values = np.asarray(self._values).reshape(-1, 5)
        readings = [_as_xywh(values[:, :4], name) for name in box_formats]
        # Values that are not corners give negative sides when they are read as corners.
        plausible = [
            boxes
            for boxes in readings
            if 10 * np.count_nonzero((boxes[:, 2] < 0) | (boxes[:, 3] < 0)) <= len(boxes)
        ]
        boxes, *alternatives = plausible or readings[:1]
        return Results(
            self.source,
            list(self._images),
            [self._file_names.get(image_id, "") for image_id in self._images],
            [category_id for category_id, _ in self._categories],
            [name for _, name in self._categories],
            images,
            categories,
            boxes,
            values[:, 4].copy(),
            self.format,
            alternative_boxes=tuple(alternatives),
            files=tuple(files),
            outlines=np.array(self._corners).reshape(-1, 8) if self._corners else None,
        )


def are_fractions(results: Results) -> bool:
    """Tell whether boxes of unstated units are fractions of their image, since none could be in pixels."""
    return bool(len(results.boxes) and np.abs(results.boxes).max() <= LARGEST_FRACTION)


def bad_detection(place: str, problem: object) -> AnchorkitError:
    """Return the error for one detection. None is skipped, since that would change AP."""
    return AnchorkitError(f"{place}: {problem}. Correct or remove it.")


def too_many_results(name: str) -> AnchorkitError:
    """Return the error for a folder whose files together pass the limit."""
    return AnchorkitError(
        f"{name}: holds more than the limit of {MAX_RESULTS_BYTES / 2**20:g} MiB. Raise the detector's "
        "confidence threshold."
    )


def _as_xywh(values: NDArray[np.float64], box_format: str) -> NDArray[np.float64]:
    if box_format == "xywh":
        return values.copy()
    point, rest = np.hsplit(values, 2)
    if box_format == "xyxy":
        return np.hstack([point, rest - point])
    return np.hstack([point - rest / 2, rest])
