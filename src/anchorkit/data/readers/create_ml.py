"""The reader of Create ML's JSON, as one file for a split or, from labelImg, one for each image."""

import re
from pathlib import Path
from typing import Any

import msgspec

from anchorkit.data.builder import Builder
from anchorkit.data.layout import split_of
from anchorkit.data.readers.json_files import load_large_json, typed
from anchorkit.data.readers.records import BAD_VALUE, Record, add_record
from anchorkit.data.readers.source import Source, UniqueImages
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import from_centre
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head

SUFFIXES = (".json",)

_START = re.compile(rb"\W*\[\s*\{")
_IMAGE = re.compile(rb'(?i)"image(filename)?"\s*:\s*"')
_BOX = re.compile(rb'"coordinates"\s*:\s*\{')
_NO_BOXES = re.compile(rb'"annotations?"\s*:\s*\[\s*\]')


class _Image(msgspec.Struct):
    # Apple's documentation has the second name of each pair, and most tools write the first.
    image: str = ""
    imagefilename: str = ""
    annotations: list[Any] | None = None
    annotation: list[Any] | None = None


class _Coordinates(msgspec.Struct):
    x: float
    y: float
    width: float
    height: float


class _Annotation(msgspec.Struct):
    coordinates: _Coordinates
    label: str | int = ""


def find(source: Source) -> list[Path]:
    """Return the JSON files that list images with Create ML's annotations."""

    def is_create_ml(head: bytes) -> bool:
        # A task of Label Studio's has an image and a list of annotations too, and also "data".
        is_empty = _NO_BOXES.search(head) and b'"data"' not in head
        return bool(_START.match(head) and _IMAGE.search(head) and (_BOX.search(head) or is_empty))

    return [path for path in source.files(*SUFFIXES) if is_create_ml(read_head(path))]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add every image and box. x and y are a box's centre, in pixels."""
    source.warn_of_unread(SUFFIXES, files, builder)
    unique = UniqueImages()
    for path in files:
        builder.sources.append(path)
        try:
            entries = load_large_json(path, list[msgspec.Raw])
        except msgspec.ValidationError as error:
            raise AnchorkitError(
                f"{path}: is not Create ML's JSON ({error}). It needs a list of images."
            ) from None
        # A file of one image is named after the image, which says nothing of its split.
        is_for_one_image = len(entries) == 1 and source.finder(path.parent, "").find(path.stem)
        split = split_of(path.parent if is_for_one_image else path, source.root)
        finder = source.finder(path.parent, split)
        file_origin = builder.add_origin(f"{path}, image number")
        images: dict[str, int] = {}
        for position, raw in enumerate(entries, 1):
            try:
                entry = typed(raw, _Image)
                if not (name := (entry.image or entry.imagefilename).strip()):
                    raise ValueError("no image is named")
            except BAD_VALUE as error:
                builder.skip(Reason.MALFORMED, str(error), file_origin, position, None, split)
                continue
            if is_for_one_image:
                name = finder.name_for(path, name)
            if name not in images:
                unique.add(path, split, name)
                images[name] = builder.add_image(name, None, None, finder, split)
            origin = builder.add_origin(f"{path}, image number {position}, annotation")
            for number, annotation in enumerate(entry.annotations or entry.annotation or [], 1):
                add_record(builder, _parse, annotation, images[name], origin, number)
    builder.sort_classes()


def _parse(raw: object) -> Record:
    annotation = typed(raw, _Annotation)
    box = annotation.coordinates
    return Record(str(annotation.label), from_centre(box.x, box.y, box.width, box.height))
