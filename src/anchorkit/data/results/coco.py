"""The reader of COCO results: a JSON list of detections, which every framework can write.

Ultralytics writes an oriented box in place of "bbox", both as "rbox" and as the corners in "poly".
"""

import codecs
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, count
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from anchorkit.data.results.columns import NOT_FINITE, Collector, Results, bad_detection
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_bytes, read_text
from anchorkit.geometry import oriented
from anchorkit.limits import MAX_RESULTS_BYTES

Indices = NDArray[np.int64]

_FORM = (
    'Each needs "image_id", "category_id", "score", and "bbox" as [x, y, width, height] or, for an oriented '
    'box, "rbox" as [centre x, centre y, width, height, radians] or "poly" as [x1, y1, ..., x4, y4].'
)
# Corners come first, since they depend on no convention for the angle.
_BOX_KEYS = {"poly": 8, "rbox": 5, "bbox": 4}
_PART_BYTES = 2**20
_BETWEEN_RECORDS = re.compile(rb"\}\s*,\s*\{")


class _Detection(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    score: float
    bbox: tuple[float, float, float, float] | None = None
    rbox: tuple[float, float, float, float, float] | None = None
    poly: tuple[float, float, float, float, float, float, float, float] | None = None
    file_name: str | None = None
    category_name: str | int | None = None
    angle: float | None = None  # Only to refuse it, since tools differ on its unit and its direction.
    rotation: float | None = None


class _Document(msgspec.Struct):
    annotations: list[_Detection]


def read_coco(source: Path | Sequence[Mapping[str, Any]], name: str) -> Results:
    """Read a file, which may be gzipped, or the list that one would hold. `name` is for messages."""
    collector = Collector(name, "coco")
    outlines = []
    key = ""
    done = 0
    for part in _decode_in_parts(source, name) if isinstance(source, Path) else [_decode(source, name)]:
        key, values = _boxes(part, key, done, name)
        scores = np.array([one.score for one in part], np.float64)
        if not (np.isfinite(values).all() and np.isfinite(scores).all()):
            is_finite = np.isfinite(values).all(axis=1) & np.isfinite(scores)
            raise bad_detection(f"{name}, detection {done + is_finite.argmin() + 1:,}", NOT_FINITE)
        if key != "bbox":
            outlines.append(values)
            values = _around(values)
        collector.extend(*_images_and_categories(part, collector), values, scores)
        done += len(part)

    results = collector.results([source] if isinstance(source, Path) else [])
    if not outlines:
        return results
    joined = np.concatenate(outlines)
    # A raw angle may pass a full turn now and then, but not in a tenth of the boxes.
    if key == "rbox" and 10 * np.count_nonzero(np.abs(joined[:, 4]) > 2 * np.pi) > len(joined):
        raise AnchorkitError(f'{name}: the angles in "rbox" look like degrees. Write radians, clockwise.')
    return results._replace(outlines=joined)


def _decode_in_parts(path: Path, name: str) -> Iterator[list[_Detection]]:
    """Yield a file's detections a few thousand at a time, which takes far less memory and time than all.

    A cut that falls inside a record leaves a part that is not valid JSON. Then, as for any other fault, the
    file is decoded whole.
    """
    content = read_bytes(path, MAX_RESULTS_BYTES).removeprefix(codecs.BOM_UTF8)
    decoder = msgspec.json.Decoder(list[_Detection], strict=False)
    start = done = 0
    while True:
        cut = _BETWEEN_RECORDS.search(content, start + _PART_BYTES)
        opening, closing = b"[" if start else b"", b"]" if cut else b""
        try:
            part = decoder.decode(opening + content[start : cut.start() + 1 if cut else None] + closing)
        except (ValueError, msgspec.DecodeError, RecursionError):
            yield _decode(path, name)[done:]
            return
        yield part
        if cut is None:
            return
        start = cut.end() - 1
        done += len(part)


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


def _boxes(part: list[_Detection], earlier_key: str, done: int, name: str) -> tuple[str, NDArray[np.float64]]:
    """Return the first of `_BOX_KEYS` that any detection has, and its (n, 8), (n, 5) or (n, 4) values.

    Every detection needs that key, and so do the `done` earlier ones.
    """
    key = earlier_key or "bbox"
    if turned := [one for one in part if one.poly or one.rbox]:
        key = "poly" if key == "poly" or any(one.poly for one in turned) else "rbox"
    with_angles = [number for number, one in enumerate(part, done + 1) if one.angle or one.rotation]
    if key == "bbox" and with_angles:
        raise AnchorkitError(
            f'{name}, detection {with_angles[0]:,}: has an angle beside "bbox", and tools differ on what one '
            f"means. {_FORM}"
        )
    boxes = list(map(attrgetter(key), part))
    is_new_key = done > 0 and key != earlier_key
    if is_new_key or not all(boxes):
        number = 1 if is_new_key else done + boxes.index(None) + 1
        others = "" if key == "bbox" else ", as others have"
        raise AnchorkitError(f'{name}, detection {number:,}: has no "{key}"{others}. {_FORM}')
    width = _BOX_KEYS[key]
    return key, np.fromiter(chain.from_iterable(boxes), np.float64, width * len(boxes)).reshape(-1, width)


def _around(outlines: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the (n, 4) xywh boxes around (n, 5) oriented boxes or (n, 8) corners."""
    corners = oriented.corners(outlines) if outlines.shape[1] == 5 else outlines.reshape(-1, 4, 2)
    return np.hstack([corners.min(axis=1), np.ptp(corners, axis=1)])


def _images_and_categories(part: list[_Detection], collector: Collector) -> tuple[Indices, Indices]:
    def add_image(image_id: int | str, file_name: str | None = None) -> int:
        return collector.add_image(str(image_id), file_name or "")

    def add_category(category_id: int | str, class_name: int | str | None = None) -> int:
        return collector.add_category(str(category_id), "" if class_name is None else str(class_name).strip())

    return (
        _indices([one.image_id for one in part], [one.file_name for one in part], add_image),
        _indices([one.category_id for one in part], [one.category_name for one in part], add_category),
    )


def _indices(ids: list[Any], names: list[Any], add: Callable[..., int]) -> Indices:
    """Return the (n,) index that `add` gives each id and name. It is called once for each distinct pair."""
    has_names = names.count(None) < len(names)
    distinct: dict[Any, int] = defaultdict(count().__next__)
    keys = zip(ids, names, strict=True) if has_names else ids
    codes = np.fromiter(map(distinct.__getitem__, keys), np.int64, len(ids))
    return np.array([add(*key) if has_names else add(key) for key in distinct], np.int64)[codes]


def _explain(name: str, problem: str) -> str:
    if "`score` - at `$.annotations[0]`" in problem:
        return (
            f"{name}: holds labels, not detections with scores. Give the results first, and then the labels."
        )
    place = re.search(r"\[(\d+)\]", problem)
    where = f", detection {int(place[1]) + 1:,}" if place else ""
    return f"{name}{where}: {problem}. Results are a list of detections. {_FORM}"
