"""The reader of CVAT's XML, for images and for video."""

import re
from collections import defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import ParseError, fromstring

from anchorkit.data.builder import Builder
from anchorkit.data.layout import canonical_split
from anchorkit.data.readers.records import Record, Unusable, add_record
from anchorkit.data.screen import Reason
from anchorkit.data.shapes import around, around_ellipse, around_turned, from_xywh
from anchorkit.data.source import Source
from anchorkit.data.text import is_set, marks_ignore, number
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_bytes, read_head
from anchorkit.limits import MAX_EXPORT_BYTES

SUFFIXES = (".xml",)

_ROOT = re.compile(rb"(?i)<annotations[\s>]")
_PARTS = re.compile(rb"(?i)<(meta|image|track)[\s>]")


def find(source: Source) -> list[Path]:
    heads = ((path, read_head(path)) for path in source.lone_files(*SUFFIXES))
    return [path for path, head in heads if _ROOT.search(head) and _PARTS.search(head)]


def read(files: list[Path], source: Source, builder: Builder) -> None:
    source.note_unread(SUFFIXES, files, builder)
    declared = False
    for path, split in source.with_splits(files, may_list_splits=True).items():
        builder.sources.append(path)
        root = _load(path)
        for label in root.iterfind("meta//labels/label"):
            if (name := label.findtext("name", "").strip()) and not label.findtext("parent"):
                builder.label_of(name)  # Those with a parent are the joints of a skeleton.
                declared = True
        _read_images(path, root, split, source, builder)
        _read_tracks(path, root, split, source, builder)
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


def _split_of(element: Element, otherwise: str) -> str:
    subset = canonical_split(element.get("subset", ""))
    return otherwise if subset in ("", "default") else subset


def _read_images(path: Path, root: Element, split: str, source: Source, builder: Builder) -> None:
    for index, element in enumerate(root.iterfind("image"), 1):
        finder = source.finder(path.parent, _split_of(element, split))
        name = element.get("name", "").strip() or f"image {index}"
        image = builder.add_image(name, element.get("height"), element.get("width"), finder, finder.split)
        origin = builder.add_origin(f"{path}, image number {index}, shape")
        for position, shape in enumerate(element, 1):
            if shape.tag != "tag" and not is_set(shape.get("outside")):  # A tag labels the whole image.
                add_record(builder, partial(_parse, shape.get("label", "")), shape, image, origin, position)


def _read_tracks(path: Path, root: Element, split: str, source: Source, builder: Builder) -> None:
    """Add the frames in which a track is visible. A project's export holds the videos of several tasks."""
    tasks = {task.findtext("id", "").strip(): task for task in root.iterfind("meta//task")}
    stepping = re.search(r"step=(\d{1,9})", root.findtext("meta//frame_filter", ""))
    step = int(stepping[1]) if stepping else 1
    frames = defaultdict(list)
    for index, track in enumerate(root.iterfind("track"), 1):
        origin = builder.add_origin(f"{path}, track number {index}, frame")
        video = track.get("task_id", ""), _split_of(track, split)
        timeline = []
        for shape in track:
            if not re.fullmatch(r"\s*[0-9]{1,9}\s*", frame := shape.get("frame", "")):
                if shape.tag != "attribute":
                    builder.skip(Reason.MALFORMED, f"frame {frame!r}", origin, -1, None, video[1])
                continue
            visible = not is_set(shape.get("outside"))
            timeline.append((int(frame), visible))
            if visible:
                frames[*video, int(frame)].append((track.get("label", ""), shape, origin))
        if any(visible and end - start > step for (start, visible), (end, _) in pairwise(sorted(timeline))):
            builder.note(
                "Tracks that skip frames, which are not interpolated", f"{path}, track number {index}"
            )
    sizes = {key: task.find("original_size") for key, task in tasks.items()}
    usual_size = root.find("meta//original_size")
    for (task, subset, frame_number), shapes in sorted(frames.items()):
        size = usual_size if sizes.get(task) is None else sizes[task]
        height, width = (None if size is None else size.findtext(side) for side in ("height", "width"))
        finder = source.finder(path.parent, subset)
        image = builder.add_image(f"frame_{frame_number:06}", height, width, finder, subset)
        for label, shape, origin in shapes:
            add_record(builder, partial(_parse, label), shape, image, origin, frame_number)


def _parse(class_name: str, shape: Element) -> Record:
    def values(*keys: str) -> list[float]:
        if absent := [key for key in keys if key not in shape.attrib]:
            raise ValueError(f"no {absent[0]} in a <{shape.tag}>")
        return [number(shape.attrib[key]) for key in keys]

    rotation = number(shape.get("rotation") or "0")
    if shape.tag == "box":
        x1, y1, x2, y2 = values("xtl", "ytl", "xbr", "ybr")
        box = around_turned((x1, y1, x2, y2), rotation)
    elif shape.tag == "polygon":
        box = around([number(value) for value in re.findall(r"[^\s,;]+", shape.get("points", ""))])
    elif shape.tag == "ellipse":
        box = around_ellipse(*values("cx", "cy", "rx", "ry"), degrees=rotation)  # type: ignore[misc]
    elif shape.tag == "mask":
        box = from_xywh(*values("left", "top", "width", "height"))
    else:
        raise Unusable(Reason.NOT_A_BOX, f"a <{shape.tag}>")
    attributes = {child.get("name", ""): child.text for child in shape.iterfind("attribute")}
    return Record(class_name, box, marks_ignore(attributes))
