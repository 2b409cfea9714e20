"""The reader of COCO JSON."""

import codecs
import math
import re
from collections import Counter
from pathlib import Path
from typing import Any

import msgspec

from anchorkit.data.builder import Builder, kind_of
from anchorkit.data.images import ImageFinder
from anchorkit.data.readers.json_files import load_large_json
from anchorkit.data.readers.source import Source
from anchorkit.data.screen import ANY_CLASS, Reason
from anchorkit.data.shapes import around_rotated, from_xywh, rotated
from anchorkit.data.text import is_number, is_set
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head

SUFFIXES = (".json",)

_LARGEST_AREA = 1e10  # The top of COCO's range for large objects.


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


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, float, float, float]
    id: Any = None
    iscrowd: float | bool | None = None
    ignore: Any = None
    attributes: Any = None
    area: Any = None
    # COCO has neither of these two. `convert` writes them, so that a dataset keeps its meaning.
    difficult: Any = None
    all_classes: Any = None


_decode_image = msgspec.json.Decoder(_Image, strict=False).decode
_decode_annotation = msgspec.json.Decoder(_Annotation, strict=False).decode
_BAD_RECORD = (msgspec.DecodeError, UnicodeDecodeError)

_HAS_OUTLINE = re.compile(rb'"segmentation"\s*:[\s\[]*[-\d{]')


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
            _read_annotations(path, document, images, labels, split, builder)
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
        except _BAD_RECORD as error:
            raise AnchorkitError(f"{path}, category number {number}: {error}. Correct it.") from None
        name = str(category.id if category.name in (None, "") else category.name).strip()
        if names.setdefault(_plain_id(category.id), name) != name:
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
        except _BAD_RECORD as error:
            builder.warn("These image records are malformed", f"{path}, image number {number} ({error})")
            continue
        name = (image.file_name or str(image.coco_url or image.id).rpartition("/")[2]).strip()
        if (key := _plain_id(image.id)) in images:
            builder.warn("These image ids are given more than once, and the first record is used", image.id)
            continue
        if name in names:
            builder.warn("These file names have several image ids, and each id counts as an image", name)
        names.add(name)
        images[key] = builder.add_image(name, image.height, image.width, finder, finder.split, image.id)
    return images


def _read_annotations(
    path: Path,
    document: _Document,
    images: dict[int | str, int],
    labels: dict[int | str, int],
    split: str,
    builder: Builder,
) -> None:
    if not document.annotations:
        builder.warn("These files have no annotations", path)
    by_id = builder.add_origin(f"{path}, annotation id")
    by_position = builder.add_origin(f"{path}, annotation number")
    regions_for_all_classes = set()
    for position, raw in enumerate(document.annotations, 1):
        problem = ""
        try:
            record = _decode_annotation(raw)
        except _BAD_RECORD as error:
            record, problem = _recover(raw, str(error))
        has_id = type(record.id) is int and abs(record.id) < 2**63
        origin, number = (by_id, record.id) if has_id else (by_position, position)
        image_id, category = record.image_id, record.category_id
        if type(image_id) is str or type(category) is str:
            image_id, category = _plain_id(image_id), _plain_id(category)
        image = images.get(image_id)
        label = labels.get(category)
        ignore = bool(record.iscrowd) or (record.ignore is not None and is_set(record.ignore))
        if ignore and is_set(record.all_classes):  # It is repeated for each class, for pycocotools' sake.
            if (image, record.bbox) in regions_for_all_classes:
                continue
            regions_for_all_classes.add((image, record.bbox))
            label = ANY_CLASS
        elif ignore and label is None and category in (-1, 0):
            label = ANY_CLASS

        if problem:
            builder.skip(Reason.MALFORMED, problem, origin, number, image, split)
        elif image is None:
            builder.skip(Reason.UNKNOWN_IMAGE, f"image_id {record.image_id!r}", origin, number, None, split)
        elif label is None:
            builder.skip(Reason.UNKNOWN_CLASS, f"category_id {record.category_id!r}", origin, number, image)
        else:
            kind = kind_of(ignore, record.difficult is not None and is_set(record.difficult))
            box = from_xywh(*record.bbox)
            degrees = _rotation_of(record, raw)
            enclosing = around_rotated(box, degrees)
            builder.add_box(
                image, label, enclosing, origin, number, kind, _area_of(record), rotated(box, degrees)
            )


def _area_of(record: _Annotation) -> float | None:
    """Return the stated area. Converters that do not know it write 0, -1 or null, which count as none."""
    if record.area is None:
        return None
    try:
        area = float(record.area)
    except (TypeError, ValueError, OverflowError):
        return None
    return area if 0 < area <= _LARGEST_AREA else None


def _rotation_of(record: _Annotation, raw: msgspec.Raw) -> float:
    """Return the degrees by which to turn the bbox. CVAT writes a rectangle's as it was before it turned."""
    rotation = record.attributes.get("rotation") if isinstance(record.attributes, dict) else None
    if rotation and is_number(str(rotation)) and not _HAS_OUTLINE.search(raw):
        return float(str(rotation).replace(",", "."))
    return 0


def _recover(raw: msgspec.Raw, problem: str) -> tuple[_Annotation, str]:
    """Return a record that lacks only its bbox with its polygons' box, or else its ids and the problem."""
    fields: dict[str, Any] = {}
    try:
        fields = msgspec.json.decode(raw, type=dict)
        if not fields.get("bbox"):
            polygons = msgspec.convert(fields["segmentation"], list[list[float]], strict=False)
            xs, ys = ([value for polygon in polygons for value in polygon[axis::2]] for axis in (0, 1))
            box = [min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys)]
            fields["bbox"] = box if math.isfinite(sum(xs) + sum(ys)) else [math.nan] * 4
            return msgspec.convert(fields, _Annotation, strict=False), ""
    except (*_BAD_RECORD, KeyError, ValueError):
        pass
    return _Annotation(str(fields.get("image_id")), "", (0, 0, 0, 0), fields.get("id")), problem


def _plain_id(value: int | str) -> int | str:
    """Return 7 for "7", since exporters mix the two. "007" stays, as it may be a name."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"0|-?[1-9][0-9]{0,30}", value) else value
