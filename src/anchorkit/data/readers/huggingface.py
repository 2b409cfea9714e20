"""The reader of Hugging Face's image folders: a metadata.jsonl with a line for each image."""

from itertools import zip_longest
from pathlib import Path
from typing import Any

import msgspec

from anchorkit.data.builder import Builder, kind_of
from anchorkit.data.readers.box_format import PendingBoxes
from anchorkit.data.readers.json_files import json_lines, typed
from anchorkit.data.readers.records import BAD_VALUE
from anchorkit.data.readers.source import Source
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import Box
from anchorkit.data.text import is_set
from anchorkit.files import read_head

SUFFIXES = (".jsonl",)

_BOX_KEYS = ("bbox", "bboxes", "boxes")
_CLASS_KEYS = ("category", "categories", "label", "labels", "category_id", "class", "classes")


class _Image(msgspec.Struct):
    file_name: str
    objects: dict[str, Any] | list[dict[str, Any]] | None
    height: Any = None
    width: Any = None


class _Object(msgspec.Struct):
    bbox: Box
    category: int | str


def find(source: Source) -> list[Path]:
    """Return the JSON Lines files that have `file_name` and `objects`."""
    heads = ((path, read_head(path)) for path in source.files(*SUFFIXES))
    return [path for path, head in heads if b'"file_name"' in head and b'"objects"' in head]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add every image and box. Category numbers become the classes' ids."""
    boxes = PendingBoxes(files[0], ("xyxy", "xywh"), usual="xywh")
    for path, split in source.with_splits(files, may_list_splits=True).items():
        finder = source.finder(path.parent, split)
        for line, record in json_lines(path, _Image, split, builder):
            name = record.file_name.strip()
            image = builder.add_image(
                name, record.height, record.width, finder, split or source.split_in(name)
            )
            origin = builder.add_origin(f"{path}, line {line}, box")
            for position, (box, category, crowd) in enumerate(_objects(record.objects or []), 1):
                try:
                    entry = typed({"bbox": box, "category": category}, _Object)
                except BAD_VALUE as error:
                    builder.skip(Reason.MALFORMED, str(error), origin, position, image)
                else:
                    label = builder.label_of(str(entry.category).strip())
                    boxes.add(image, label, entry.bbox, origin, position, kind_of(ignore=is_set(crowd)))
    boxes.add_to(builder, source.box_format)
    builder.sort_classes()
    builder.use_numbers_as_ids()


def _objects(objects: dict[str, Any] | list[dict[str, Any]]) -> list[tuple[Any, ...]]:
    """Return each object's box, class and crowd flag, from a list of objects or from a list for each key."""

    def fields(holder: dict[str, Any], unnamed: object) -> list[Any]:
        box = next((holder[key] for key in _BOX_KEYS if key in holder), None)
        category = next((holder[key] for key in _CLASS_KEYS if key in holder), unnamed)
        return [box, category, holder.get("iscrowd")]

    if isinstance(objects, list):
        return [tuple(fields(entry, "object")) for entry in objects]
    boxes, classes, crowds = fields(objects, None)
    if not isinstance(boxes, list):
        return [(boxes, classes, crowds)]
    if not isinstance(classes, list):
        classes = ["object" if classes is None else classes] * len(boxes)
    elif len(classes) != len(boxes):  # Nothing shows which box has lost its class.
        classes = [None] * len(classes)
    return list(zip_longest(boxes, classes, crowds[: len(boxes)] if isinstance(crowds, list) else []))
