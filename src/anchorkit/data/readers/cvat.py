"""The reader of CVAT's XML, for images and for video."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import ParseError, fromstring

from anchorkit.data.builder import Builder
from anchorkit.data.readers.cvat_video import add_frames, read_videos, subset_of
from anchorkit.data.readers.records import Record, UnusableRecord, add_record
from anchorkit.data.readers.source import Source
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import around, around_ellipse, around_rotated, from_xywh, rotated
from anchorkit.data.text import is_set, marks_ignore, number
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_bytes, read_head
from anchorkit.limits import MAX_EXPORT_BYTES

SUFFIXES = (".xml",)

_ROOT = re.compile(rb"(?i)<annotations[\s>]")
_PARTS = re.compile(rb"(?i)<(meta|image|track)[\s>]")


def find(source: Source) -> list[Path]:
    """Return the XML files that start as CVAT's do."""
    heads = ((path, read_head(path)) for path in source.lone_files(*SUFFIXES))
    return [path for path, head in heads if _ROOT.search(head) and _PARTS.search(head)]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add every image, and every frame of each video that has tracks."""
    source.warn_of_unread(SUFFIXES, files, builder)
    declared = False
    videos = []
    for path, split in source.with_splits(files, may_list_splits=True).items():
        builder.sources.append(path)
        root = _load(path)
        for label in root.iterfind("meta//labels/label"):
            if (name := label.findtext("name", "").strip()) and not label.findtext("parent"):
                builder.label_of(name)  # Those with a parent are the joints of a skeleton.
                declared = True
        _read_images(path, root, split, source, builder)
        videos += read_videos(path, root, split, builder)
    for image, frame, shape in add_frames(videos, source, builder):
        add_record(builder, partial(_parse, shape.class_name), shape.element, image, shape.origin, frame)
    if not declared:
        builder.sort_classes()


def _load(path: Path) -> Element:
    content = read_bytes(path, MAX_EXPORT_BYTES)
    try:
        root = fromstring(content.lstrip())
    except (ParseError, ValueError, LookupError) as error:
        cause = "it declares entities" if isinstance(error, DefusedXmlException) else error
        raise AnchorkitError(f"{path}: {cause}. Correct the file, or export it again from CVAT.") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    return root


def _read_images(path: Path, root: Element, split: str, source: Source, builder: Builder) -> None:
    for index, element in enumerate(root.iterfind("image"), 1):
        finder = source.finder(path.parent, subset_of(element, split))
        name = element.get("name", "").strip() or f"image {index}"
        image = builder.add_image(name, element.get("height"), element.get("width"), finder, finder.split)
        origin = builder.add_origin(f"{path}, image number {index}, shape")
        for position, shape in enumerate(element, 1):
            if shape.tag != "tag" and not is_set(shape.get("outside")):  # A tag labels the whole image.
                add_record(builder, partial(_parse, shape.get("label", "")), shape, image, origin, position)


def _parse(class_name: str, shape: Element) -> Record:
    def values(*keys: str) -> list[float]:
        if absent := [key for key in keys if key not in shape.attrib]:
            raise ValueError(f"no {absent[0]} in a <{shape.tag}>")
        return [number(shape.attrib[key]) for key in keys]

    rotation = number(shape.get("rotation") or "0")
    oriented: Sequence[float] = ()
    polygon: Sequence[float] = ()
    if shape.tag == "box":
        x1, y1, x2, y2 = values("xtl", "ytl", "xbr", "ybr")
        box = around_rotated((x1, y1, x2, y2), rotation)
        oriented = rotated((x1, y1, x2, y2), rotation)
    elif shape.tag == "polygon":
        polygon = [number(value) for value in re.findall(r"[^\s,;]+", shape.get("points", ""))]
        box = around(polygon)
    elif shape.tag == "ellipse":
        x, y, radius_x, radius_y = values("cx", "cy", "rx", "ry")
        box = around_ellipse(x, y, radius_x, radius_y, rotation)
        oriented = rotated(around_ellipse(x, y, radius_x, radius_y), rotation)
    elif shape.tag == "mask":
        box = from_xywh(*values("left", "top", "width", "height"))
    else:
        raise UnusableRecord(Reason.NOT_A_BOX, f"a <{shape.tag}>")
    attributes = {child.get("name", ""): child.text for child in shape.iterfind("attribute")}
    return Record(class_name, box, marks_ignore(attributes), oriented=oriented, polygon=polygon)
