"""The reader of COCO results: a list of detections, as every framework can write it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath, read_text
from anchorkit.limits import MAX_RESULTS_BYTES

_FORM = 'Each needs "image_id", "category_id", "bbox" as [x, y, width, height], and "score".'


class Results(NamedTuple):
    """n detections under the file's own ids, as text, so that 7 and "7" are one."""

    source: str
    image_ids: list[str]  # each only once
    file_names: list[str]  # for each of those, or ""
    category_ids: list[str]  # each only once
    images: NDArray[np.int64]  # (n,) places in `image_ids`
    categories: NDArray[np.int64]  # (n,) places in `category_ids`
    boxes: NDArray[np.float64]  # (n, 4) as stated, which should be x, y, width and height in pixels
    scores: NDArray[np.float64]  # (n,)


class _Detection(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    score: float
    file_name: str | None = None


class _Wrapped(msgspec.Struct):
    annotations: list[_Detection]


def read_results(source: StrPath | Sequence[Mapping[str, Any]]) -> Results:
    """Read a file, which may be gzipped, or the list that one would hold."""
    name, records = ("The results", source) if isinstance(source, list | tuple) else (str(source), None)
    try:
        if records is None:
            text = read_text(name, MAX_RESULTS_BYTES)
            read = msgspec.json.decode(text, type=list[_Detection] | _Wrapped, strict=False)
        else:
            plain = msgspec.to_builtins(records, enc_hook=lambda value: value.tolist())
            read = msgspec.convert(plain, list[_Detection], strict=False)
    except msgspec.ValidationError as error:
        raise AnchorkitError(_misfit(name, str(error))) from None
    except (msgspec.DecodeError, RecursionError, AttributeError) as error:
        raise AnchorkitError(
            f"{name}: is not a JSON list of detections ({error}). It may be cut short, or hold NaN. {_FORM}"
        ) from None
    found = read if isinstance(read, list) else read.annotations

    image_ids, images = _numbered([str(one.image_id) for one in found])
    category_ids, categories = _numbered([str(one.category_id) for one in found])
    names = {str(one.image_id): one.file_name for one in found if one.file_name}
    boxes = np.array([one.bbox for one in found], np.float64).reshape(-1, 4)
    scores = np.array([one.score for one in found], np.float64)
    for place in np.flatnonzero(~np.isfinite(boxes).all(axis=1) | ~np.isfinite(scores))[:1]:
        raise AnchorkitError(f"{name}, detection {place + 1:,}: its bbox or score is not finite. Remove it.")
    file_names = [names.get(own, "") for own in image_ids]
    return Results(name, image_ids, file_names, category_ids, images, categories, boxes, scores)


def _numbered(keys: list[str]) -> tuple[list[str], NDArray[np.int64]]:
    places = {key: place for place, key in enumerate(dict.fromkeys(keys))}
    return list(places), np.array([places[key] for key in keys], np.int64)


def _misfit(name: str, problem: str) -> str:
    if "`score` - at `$.annotations[0]`" in problem:
        return (
            f"{name}: holds labels, not detections with scores. Give the results first, and then the labels."
        )
    place = re.search(r"\[(\d+)\]", problem)
    where = f", detection {int(place[1]) + 1:,}" if place else ""
    return f"{name}{where}: {problem}. Results are a list of detections. {_FORM}"
