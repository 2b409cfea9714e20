"""The reader of COCO results: a JSON list of detections, which every framework can write.

Ultralytics writes an oriented box in place of "bbox", both as "rbox" and as the corners in "poly".
"""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, count
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from anchorkit.data.results.columns import NOT_FINITE, Collector, Results, bad_detection
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_text
from anchorkit.geometry import oriented
from anchorkit.limits import MAX_RESULTS_BYTES

_FORM = (
    'Each needs "image_id", "category_id", "score", and "bbox" as [x, y, width, height] or, for an oriented '
    'box, "rbox" as [centre x, centre y, width, height, radians] or "poly" as [x1, y1, ..., x4, y4].'
)
# Corners come first, since they depend on no convention for the angle.
_BOX_KEYS = {"poly": 8, "rbox": 5, "bbox": 4}


class _Detection(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    score: float
    bbox: tuple[float, float, float, float] | None = None
    rbox: tuple[float, float, float, float, float] | None = None
    poly: tuple[float, float, float, float, float, float, float, float] | None = None
    file_name: str | None = None
    category_name: str | int | None = None


class _Document(msgspec.Struct):
    annotations: list[_Detection]


def read_coco(source: Path | Sequence[Mapping[str, Any]], name: str) -> Results:
    """Read a file, which may be gzipped, or the list that one would hold. `name` is for messages."""
    detections = _decode(source, name)
    values = _box_values(detections, name)
    scores = np.fromiter(map(attrgetter("score"), detections), np.float64, len(detections))
    if not (np.isfinite(values).all() and np.isfinite(scores).all()):
        is_finite = np.isfinite(values).all(axis=1) & np.isfinite(scores)
        raise bad_detection(f"{name}, detection {is_finite.argmin() + 1:,}", NOT_FINITE)

    collector = Collector(name, "coco")

    def add_image(image_id: int | str, file_name: str | None) -> int:
        return collector.add_image(str(image_id), file_name or "")

    def add_category(category_id: int | str, class_name: int | str | None) -> int:
        return collector.add_category(str(category_id), "" if class_name is None else str(class_name).strip())

    images = _indices(detections, ("image_id", "file_name"), add_image)
    categories = _indices(detections, ("category_id", "category_name"), add_category)
    files = [source] if isinstance(source, Path) else []
    if values.shape[1] == 4:
        collector.extend(images, categories, values, scores)
        return collector.results(files)
    corners = oriented.corners(values) if values.shape[1] == 5 else values.reshape(-1, 4, 2)
    collector.extend(images, categories, np.hstack([corners.min(axis=1), corners.max(axis=1)]), scores)
    return collector.results(files, ["xyxy"])._replace(outlines=values)


def _decode(source: Path | Sequence[Mapping[str, Any]], name: str) -> list[_Detection]:
    try:
        if isinstance(source, Path):
            text = read_text(source, MAX_RESULTS_BYTES)
            content = msgspec.json.decode(text, type=list[_Detection] | _Document, strict=False)
        else:
            plain = msgspec.to_builtins(source, enc_hook=lambda value: value.tolist())
            content = msgspec.convert(plain, list[_Detection], strict=False)
    except msgspec.ValidationError as error:
        raise AnchorkitError(_explain(name, str(error))) from None
    except (msgspec.DecodeError, RecursionError, AttributeError) as error:
        raise AnchorkitError(
            f"{name}: is not a JSON list of detections ({error}). It may be cut short, or hold NaN. {_FORM}"
        ) from None
    return content if isinstance(content, list) else content.annotations


def _box_values(detections: list[_Detection], name: str) -> NDArray[np.float64]:
    """Return the (n, 8), (n, 5) or (n, 4) values under the first of `_BOX_KEYS` that any detection has."""
    key = next((key for key in _BOX_KEYS if any(map(attrgetter(key), detections))), "bbox")
    boxes = list(map(attrgetter(key), detections))
    if not all(boxes):
        others = ", as others have" if any(boxes) else ""
        raise AnchorkitError(f'{name}, detection {boxes.index(None) + 1:,}: has no "{key}"{others}. {_FORM}')
    width = _BOX_KEYS[key]
    values = np.fromiter(chain.from_iterable(boxes), np.float64, width * len(boxes)).reshape(-1, width)
    # A raw angle may pass a full turn now and then, but not in a tenth of the boxes.
    if key == "rbox" and 10 * np.count_nonzero(np.abs(values[:, 4]) > 2 * np.pi) > len(values):
        raise AnchorkitError(f'{name}: the angles in "rbox" look like degrees. Write radians, clockwise.')
    return values


def _indices(
    detections: list[_Detection], keys: tuple[str, str], add: Callable[..., int]
) -> NDArray[np.int64]:
    """Return the (n,) index that `add` gives each detection's two values. It is called once for each pair."""
    distinct: dict[tuple[Any, Any], int] = defaultdict(count().__next__)
    codes = np.fromiter(
        map(distinct.__getitem__, map(attrgetter(*keys), detections)), np.int64, len(detections)
    )
    return np.array([add(*pair) for pair in distinct], np.int64)[codes]


def _explain(name: str, problem: str) -> str:
    if "`score` - at `$.annotations[0]`" in problem:
        return (
            f"{name}: holds labels, not detections with scores. Give the results first, and then the labels."
        )
    place = re.search(r"\[(\d+)\]", problem)
    where = f", detection {int(place[1]) + 1:,}" if place else ""
    return f"{name}{where}: {problem}. Results are a list of detections. {_FORM}"
