"""The reader of Label Studio's JSON, JSON-MIN and CSV exports, whose values are per cent of the image."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import msgspec

from anchorkit.data.builder import Builder
from anchorkit.data.images import IMAGE_SUFFIXES, ImageFinder
from anchorkit.data.layout import examples, file_name
from anchorkit.data.readers.attributes import class_attribute
from anchorkit.data.readers.json_files import typed
from anchorkit.data.readers.label_studio_tasks import LabellingTask, Region, read_tasks
from anchorkit.data.readers.records import Record, UnusableRecord, add_record
from anchorkit.data.readers.source import Source
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import around, around_ellipse, around_rotated, from_xywh, rotated
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head

SUFFIXES = (".json", ".csv", ".tsv")

_JSON_KEYS = re.compile(rb'"(from_name|was_cancelled|rectanglelabels|polygonlabels|ellipselabels)"\s*:')
_CSV_KEYS = re.compile(rb'"(original_width|rectanglelabels|polygonlabels|ellipselabels)"{1,2}\s*:')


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
    """Return Label Studio's exports. Where a folder has both, the CSV is taken for a copy of the JSON."""
    files = [path for path in source.files(".json") if _JSON_KEYS.search(read_head(path))]
    folders = {path.parent for path in files}
    tables = [path for path in source.files(".csv", ".tsv") if path.parent not in folders]
    return files + [path for path in tables if _CSV_KEYS.search(read_head(path))]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add the images and regions of every annotated task."""
    source.warn_of_unread((".json",), files, builder)
    for path, split in source.with_splits(files).items():
        builder.sources.append(path)
        finder = source.finder(path.parent, split)
        tasks = read_tasks(path, split, builder)
        regions = [region for task in tasks for region in task.regions or []]
        choices = (pair for region in regions if region.label is None for pair in region.choices.items())
        choice = class_attribute(choices, path, builder)
        targets = list(dict.fromkeys(region.target for region in regions))
        for task in tasks:
            images = _images_of(task)
            if not images:
                builder.skip(
                    Reason.MALFORMED, "the task names no image", task.origin, task.number, None, split
                )
            elif task.regions is None:
                builder.warn(
                    "These tasks have no annotation, and are left out", next(iter(images.values()))[0]
                )
            else:
                _add_task(task, images, targets, choice, finder, builder)
    builder.sort_classes()


def _images_of(task: LabellingTask) -> dict[str, list[str]]:
    """Return the paths of a task's images, by their key in its data. A key may hold a list of pages."""
    images = {}
    for key, value in task.data.items():
        texts = [text for text in (value if isinstance(value, list) else [value]) if isinstance(text, str)]
        paths = [unquote(text.rpartition("?d=")[2].partition("?")[0]).strip() for text in texts]
        if paths and all(PurePosixPath(path).suffix.lower() in IMAGE_SUFFIXES for path in paths):
            images[key] = paths
    if not images and isinstance(url := task.data.get("image"), str) and url.strip():
        images["image"] = [unquote(url.rpartition("?d=")[2].partition("?")[0]).strip()]
    return images


def _add_task(
    task: LabellingTask,
    images: dict[str, list[str]],
    targets: list[str],
    choice: str | None,
    finder: ImageFinder,
    builder: Builder,
) -> None:
    keys = _image_keys(task, list(images), targets, builder)
    origin = builder.add_origin(f"{task.place}, region")
    by_image = defaultdict(list)
    for number, region in enumerate(task.regions or [], 1):
        key = keys[region.target]
        if region.page in range(len(images[key])):
            by_image[key, region.page].append((number, region))
        else:
            builder.skip(
                Reason.UNKNOWN_IMAGE, f"item_index {region.page}", origin, number, None, finder.split
            )

    for key in dict.fromkeys(keys.values()):
        for page, path in enumerate(images[key]):
            regions = by_image[key, page]
            size = next((region.size for _, region in regions if all(region.size)), (None, None))
            image = builder.add_image(_local_name(path, finder), *size, finder, finder.split)
            parse = partial(_parse, builder.images[image].size or (1, 1), choice)
            for number, region in regions:
                add_record(builder, parse, region, image, origin, number)


def _image_keys(task: LabellingTask, keys: list[str], targets: list[str], builder: Builder) -> dict[str, str]:
    """Return the key of the image that each target means.

    A project's template links the two, and the export leaves it out, so only their names can.
    """
    usual = "image" if "image" in keys else keys[0]
    if len(keys) == 1 or not targets:
        return dict.fromkeys(targets or [""], usual)
    matched = {target: key for target in targets if (key := _key_named_like(target, keys))}
    if len(matched) == len(targets):
        return matched
    if len(targets) == 1 or (task.is_flat and not matched and "image" in keys):
        builder.warn(f"These tasks have several images, and their regions are put on {usual!r}", task.place)
        return dict.fromkeys(targets, usual)
    raise AnchorkitError(
        f"{task.place}: has the images {examples(map(repr, keys))}, and nothing says which of them "
        f"the regions of {examples(map(repr, targets))} are on. Name each <Image> tag after its $value, and "
        "export as JSON."
    )


def _key_named_like(target: str, keys: list[str]) -> str | None:
    """Return the one key that has the target's name, or else a word or number that no other key has."""

    def words(name: str) -> set[str]:
        return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+", name)}

    if target in keys:
        return target
    shared = {key: len(words(key) & words(target)) for key in keys}
    best = [key for key, count in shared.items() if count == max(shared.values())]
    return best[0] if len(best) == 1 else None


def _local_name(path: str, finder: ImageFinder) -> str:
    if not path.startswith("/data/upload/"):
        return path
    name = file_name(path)
    original = re.sub(
        r"^[0-9a-f]{8}-", "", name
    )  # The server puts a hash before the name that the user knows.
    return original if not finder.find(name) and finder.find(original) else name


def _parse(image_size: tuple[int, int], choice: str | None, region: Region) -> Record:
    shape = typed(region.value, _Shape)
    y_scale, x_scale = (side / 100 for side in image_size)
    rotation = shape.rotation or 0
    oriented: Sequence[float] = ()
    polygon: Sequence[float] = ()
    if shape.points is not None:
        polygon = [value for x, y in shape.points for value in (x * x_scale, y * y_scale)]
        box = around(polygon)
    elif "keypointlabels" in region.value or not region.value.keys() & {"x", "y"}:
        raise UnusableRecord(Reason.NOT_A_BOX, "a keypoint, a brush stroke or a video's track")
    elif shape.x is None or shape.y is None:
        raise ValueError("no x or y")
    elif shape.radius_x is not None and shape.radius_y is not None:
        ellipse = shape.x * x_scale, shape.y * y_scale, shape.radius_x * x_scale, shape.radius_y * y_scale
        box = around_ellipse(*ellipse, rotation)
        oriented = rotated(around_ellipse(*ellipse), rotation)
    elif shape.width is None or shape.height is None:
        raise ValueError("no width or height")
    else:
        box = from_xywh(shape.x * x_scale, shape.y * y_scale, shape.width * x_scale, shape.height * y_scale)
        oriented = rotated(box, rotation, pivot=box[:2])
        box = around_rotated(box, rotation, pivot=box[:2])
    class_name = region.label
    if class_name is None:
        class_name = "object" if choice is None else region.choices.get(choice, "")
    return Record(class_name, box, oriented=oriented, polygon=polygon)
