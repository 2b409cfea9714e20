"""The reader of Label Studio's JSON and JSON-MIN exports, whose values are per cent of the image."""

import re
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import msgspec

from anchorkit.data.builder import Builder
from anchorkit.data.images import IMAGE_SUFFIXES, ImageFinder
from anchorkit.data.layout import file_name
from anchorkit.data.readers.records import BAD_VALUE, Record, Unusable, add_record, load_json, typed
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import around, around_ellipse, around_turned, from_xywh
from anchorkit.data.source import Source
from anchorkit.files import read_head
from anchorkit.limits import MAX_EXPORT_BYTES

SUFFIXES = (".json",)

_KEYS = re.compile(rb'"(from_name|was_cancelled|rectanglelabels|polygonlabels|ellipselabels)"\s*:')
_GEOMETRY = {"x", "y", "points", "rle", "sequence", "vertices"}

_Fields = dict[str, Any]


class _Result(msgspec.Struct):
    value: _Fields = {}
    id: str | int | None = None
    original_height: Any = None
    original_width: Any = None


class _Annotation(msgspec.Struct):
    result: list[_Result] = []
    was_cancelled: bool | None = None
    ground_truth: bool | None = None


class _Task(msgspec.Struct):
    data: _Fields
    annotations: list[_Annotation] = []
    completions: list[_Annotation] = []  # Their name before version 1.


class _Shape(msgspec.Struct, rename="camel"):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radius_x: float | None = None
    radius_y: float | None = None
    rotation: float | None = None
    points: list[tuple[float, float]] | None = None


def find(source: Source) -> list[Path]:
    return [path for path in source.files(*SUFFIXES) if _KEYS.search(read_head(path))]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    source.note_unread(SUFFIXES, files, builder)
    for path, split in source.with_splits(files).items():
        builder.sources.append(path)
        finder, origin = source.finder(path.parent, split), builder.add_origin(f"{path}, task number")
        content, seen = load_json(path, MAX_EXPORT_BYTES), set()
        for position, raw in enumerate(content if isinstance(content, list) else [content], 1):
            place = f"{path}, task number {position}"
            try:
                data, regions = _read_task(typed(raw, dict), place, builder)
                name = _image_name(data, finder)
            except BAD_VALUE as error:
                builder.skip(Reason.MALFORMED, str(error), origin, position, None, split)
                continue
            if regions is None:
                builder.note("Tasks left out, as they have no annotation", name)
            elif (key := (name, str(raw.get("id", position)))) in seen:  # JSON-MIN repeats the task.
                builder.note("Tasks with several annotations, of which one is read", place)
            else:
                seen.add(key)
                _add_image(name, regions, finder, place, builder)
    builder.sort_classes()


def _read_task(raw: _Fields, place: str, builder: Builder) -> tuple[_Fields, list[_Fields] | None]:
    """Return a task's data and regions, or None for those if nobody has annotated it."""
    if not isinstance(raw.get("data"), dict):  # JSON-MIN has both at the top.
        entries = [entry for value in raw.values() if isinstance(value, list) for entry in value]
        shapes = [entry for entry in entries if isinstance(entry, dict) and _GEOMETRY & entry.keys()]
        return raw, [shape for shape in shapes if _class_of(shape)] or shapes
    task = typed(raw, _Task)
    annotations = [one for one in task.annotations or task.completions if not one.was_cancelled]
    if not annotations:
        return task.data, None
    if len(annotations) > 1:
        builder.note("Tasks with several annotations, of which one is read", place)
    chosen = next((one for one in annotations if one.ground_truth), annotations[-1])
    regions: dict[object, _Fields] = {}
    for position, result in enumerate(chosen.result):
        if _GEOMETRY & result.value.keys():  # A region's shape, label and text may be results of one id.
            size = {"original_height": result.original_height, "original_width": result.original_width}
            key = (result.id or position, str(result.value.get("x")), str(result.value.get("y")))
            regions.setdefault(key, size).update(result.value)
    return task.data, list(regions.values())


def _image_name(data: _Fields, finder: ImageFinder) -> str:
    texts = (value for value in (data.get("image"), *data.values()) if isinstance(value, str))
    paths = [unquote(text.rpartition("?d=")[2].partition("?")[0]).strip() for text in texts]
    name = next((path for path in paths if path[path.rfind(".") :].lower() in IMAGE_SUFFIXES), None)
    if name is None and not isinstance(data.get("image"), str):
        raise ValueError("the task names no image")
    name = name or paths[0]
    if name.startswith("/data/upload/"):  # The server puts a hash before the name that the user knows.
        name = file_name(name)
        original = re.sub(r"^[0-9a-f]{8}-", "", name)
        return original if not finder.find(name) and finder.find(original) else name
    return name


def _add_image(name: str, regions: list[_Fields], finder: ImageFinder, place: str, builder: Builder) -> None:
    sized = next((region for region in regions if region.get("original_width")), {})
    size = sized.get("original_height"), sized.get("original_width")
    image = builder.add_image(name, *size, finder, finder.split)
    origin = builder.add_origin(f"{place}, region")
    parse = partial(_parse, *builder.images[image].size or (1, 1))
    for position, region in enumerate(regions, 1):
        add_record(builder, parse, region, image, origin, position)


def _class_of(region: _Fields) -> str | None:
    names = next((value for key, value in region.items() if key.endswith("labels")), None)
    return None if names is None else str(names[0]) if isinstance(names, list) and names else str(names or "")


def _parse(image_height: int, image_width: int, region: _Fields) -> Record:
    shape, class_name = typed(region, _Shape), _class_of(region)
    across, down = image_width / 100, image_height / 100
    if shape.points is not None:
        box = around([value for x, y in shape.points for value in (x * across, y * down)])
    elif "keypointlabels" in region or not region.keys() & {"x", "y"}:
        raise Unusable(Reason.NOT_A_BOX, "a keypoint, a brush stroke or a video's track")
    elif shape.x is None or shape.y is None:
        raise ValueError("no x or y")
    elif shape.radius_x is not None and shape.radius_y is not None:
        radii = shape.radius_x * across, shape.radius_y * down
        box = around_ellipse(shape.x * across, shape.y * down, *radii, shape.rotation or 0)
    elif shape.width is None or shape.height is None:
        raise ValueError("no width or height")
    else:
        box = from_xywh(shape.x * across, shape.y * down, shape.width * across, shape.height * down)
        box = around_turned(box, shape.rotation or 0, pivot=box[:2])
    return Record("object" if class_name is None else class_name, box)
