"""The reader of COCO results: a JSON list of detections, which every framework can write."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from anchorkit.data.results.columns import Collector, Results, bad_detection
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_text
from anchorkit.limits import MAX_RESULTS_BYTES

_FORM = 'Each needs "image_id", "category_id", "bbox" as [x, y, width, height], and "score".'


class _Detection(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    score: float
    file_name: str | None = None
    category_name: str | int | None = None


class _Document(msgspec.Struct):
    annotations: list[_Detection]


def read_coco(source: Path | Sequence[Mapping[str, Any]], name: str) -> Results:
    """Read a file, which may be gzipped, or the list that one would hold. `name` is for messages."""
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

    collector = Collector(name, "coco")
    for number, one in enumerate(content if isinstance(content, list) else content.annotations, 1):
        image = collector.add_image(str(one.image_id), one.file_name or "")
        class_name = "" if one.category_name is None else str(one.category_name).strip()
        try:
            collector.add(image, str(one.category_id), class_name, one.bbox, one.score)
        except ValueError as error:
            raise bad_detection(f"{name}, detection {number:,}", error) from None
    return collector.results([source] if isinstance(source, Path) else [])


def _explain(name: str, problem: str) -> str:
    if "`score` - at `$.annotations[0]`" in problem:
        return (
            f"{name}: holds labels, not detections with scores. Give the results first, and then the labels."
        )
    place = re.search(r"\[(\d+)\]", problem)
    where = f", detection {int(place[1]) + 1:,}" if place else ""
    return f"{name}{where}: {problem}. Results are a list of detections. {_FORM}"
