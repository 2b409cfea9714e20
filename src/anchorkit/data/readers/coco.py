"""The reader of COCO JSON."""

import codecs
import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from anchorkit.data.builder import Builder
from anchorkit.data.images import ImageFinder
from anchorkit.data.readers.coco_annotations import BAD_RECORD, AnnotationReader, plain_id
from anchorkit.data.readers.json_files import load_large_json
from anchorkit.data.readers.source import Source
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head

SUFFIXES = (".json",)


class _Document(msgspec.Struct):
    # Records stay undecoded slices of the file: a bad one costs only itself, and polygons are skipped.
    images: list[msgspec.Raw]
    annotations: list[msgspec.Raw] = []
    categories: list[msgspec.Raw] | None = None


class _Category(msgspec.Struct):
    id: int | str
    name: str | int | None = None


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str | None = None
    coco_url: Any = None
    height: Any = None
    width: Any = None


_decode_image = msgspec.json.Decoder(_Image, strict=False).decode


def find(source: Source) -> list[Path]:
    """Return the COCO files in a folder. Beside instances_*.json, captions and keypoints are skipped."""
    keys = re.compile(rb'"(images|annotations|licenses)"\s*:\s*\[|"supercategory"')
    files = [
        file
        for file in source.files(*SUFFIXES)
        if keys.search(head := read_head(file)) and head.lstrip(codecs.BOM_UTF8 + b" \t\r\n")[:1] == b"{"
    ]
    if any(file.name.startswith("instances_") for file in files):
        return [f for f in files if not f.name.startswith(("captions_", "person_keypoints_", "image_info_"))]
    return files


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add the images and annotations of the selected splits. Their files share classes by name."""
    splits = source.with_splits(files)
    wanted = source.splits_to_read(splits.values())
    source.warn_of_unread(SUFFIXES, files, builder)
    classes: dict[tuple[str, int], int] = {}
    for path, split in splits.items():
        if split in wanted:
            builder.sources.append(path)
            document = _load(path)
            labels = _read_categories(path, document, classes, builder)
            images = _read_images(path, document, source.finder(path.parent, split), builder)
            if not document.annotations:
                builder.warn("These files have no annotations", path)
            AnnotationReader(path, images, labels, split, builder).read(document.annotations)
            del document  # It holds the whole file, which should not stay while the next one loads.
    if len(set(builder.category_ids)) < len(builder.category_ids):
        builder.warn("Category ids clash between files, so the classes are renumbered from 1", source.path)
        builder.category_ids = list(range(1, len(classes) + 1))


def _load(path: Path) -> _Document:
    try:
        document: _Document = load_large_json(path, _Document)
    except msgspec.ValidationError as error:
        if re.match(rb'(?s)\W*?\[.*?"(image_id|relative_coordinates)"', read_head(path)[:4096]):
            raise AnchorkitError(
                f"{path}: is a results file, a list of detections. Give the annotations file instead."
            ) from None
        raise AnchorkitError(
            f"{path}: is not COCO JSON ({error}). It needs lists of images, annotations and categories."
        ) from None
    return document


def _read_categories(
    path: Path, document: _Document, classes: dict[tuple[str, int], int], builder: Builder
) -> dict[int | str, int]:
    """Return each category id's label. Classes run in order of id, and files share those of the same name."""
    names: dict[int | str, str] = {}
    for number, raw in enumerate(document.categories or [], 1):
        try:
            category = msgspec.json.decode(raw, type=_Category, strict=False)
        except BAD_RECORD as error:
            raise AnchorkitError(f"{path}, category number {number}: {error}. Correct it.") from None
        name = str(category.id if category.name in (None, "") else category.name).strip()
        if names.setdefault(plain_id(category.id), name) != name:
            raise AnchorkitError(f"{path}: category id {category.id!r} has two names. Keep one.")
    if not names and document.annotations:
        raise AnchorkitError(f'{path}: has no categories. Add a list such as [{{"id": 1, "name": "cat"}}].')
    labels: dict[int | str, int] = {}
    name_counts: Counter[str] = Counter()  # Roboflow often gives a parent category its child's name.
    for category_id in sorted(names, key=lambda key: (isinstance(key, str), key)):
        name = names[category_id]
        name_counts[name] += 1
        labels[category_id] = classes.setdefault((name, name_counts[name]), len(classes))
        if len(classes) > len(builder.class_names):
            builder.class_names.append(name)
            builder.category_ids.append(category_id if isinstance(category_id, int) else len(classes))
    return labels


def _read_images(
    path: Path, document: _Document, finder: ImageFinder, builder: Builder
) -> dict[int | str, int]:
    """Return each image id's index."""
    images: dict[int | str, int] = {}
    names = set()
    for number, raw in enumerate(document.images, 1):
        try:
            image = _decode_image(raw)
        except BAD_RECORD as error:
            builder.warn("These image records are malformed", f"{path}, image number {number} ({error})")
            continue
        name = (image.file_name or str(image.coco_url or image.id).rpartition("/")[2]).strip()
        if (key := plain_id(image.id)) in images:
            builder.warn("These image ids are given more than once, and the first record is used", image.id)
            continue
        if name in names:
            builder.warn("These file names have several image ids, and each id counts as an image", name)
        names.add(name)
        images[key] = builder.add_image(name, image.height, image.width, finder, finder.split, image.id)
    return images
