"""The reader of COCO results: a list of detections, as every framework can write it."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath, read_text
from anchorkit.limits import MAX_RESULTS_BYTES

_FORM = 'Each needs "image_id", "category_id", "bbox" as [x, y, width, height], and "score".'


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
    """One of "coco", "darknet", "table" and "text"."""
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


class _Detection(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    score: float
    file_name: str | None = None
    category_name: str | int | None = None


class _Wrapped(msgspec.Struct):
    annotations: list[_Detection]


def is_results(path: object) -> bool:
    """Tell whether something is a list, a file or a folder of detections, rather than a model."""
    if not isinstance(path, str | os.PathLike):
        return isinstance(path, list | tuple)
    return Path(path).is_file() and Path(path).name.lower().endswith((".json", ".json.gz"))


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
    pairs, categories = _numbered([(str(one.category_id), str(one.category_name or "")) for one in found])
    category_ids, category_names = [pair[0] for pair in pairs], [pair[1].strip() for pair in pairs]
    names = {str(one.image_id): one.file_name for one in found if one.file_name}
    boxes = np.array([one.bbox for one in found], np.float64).reshape(-1, 4)
    scores = np.array([one.score for one in found], np.float64)
    for place in np.flatnonzero(~np.isfinite(boxes).all(axis=1) | ~np.isfinite(scores))[:1]:
        raise AnchorkitError(f"{name}, detection {place + 1:,}: its bbox or score is not finite. Remove it.")
    file_names = [names.get(own, "") for own in image_ids]
    files = (Path(name),) if records is None else ()
    return Results(
        name,
        image_ids,
        file_names,
        category_ids,
        category_names,
        images,
        categories,
        boxes,
        scores,
        files=files,
    )


def _numbered(keys: list[Any]) -> tuple[list[Any], NDArray[np.int64]]:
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
