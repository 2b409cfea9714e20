"""The reader of Pascal VOC XML, with one file for each image."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import ParseError, fromstring

from anchorkit.data.builder import Builder, kind_of
from anchorkit.data.images import ImageFinder
from anchorkit.data.layout import split_of
from anchorkit.data.readers.source import Source
from anchorkit.data.readers.voc_shapes import shape_of
from anchorkit.data.readers.voc_splits import read_image_sets
from anchorkit.data.screen import Reason
from anchorkit.data.text import is_set
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_bytes, read_head
from anchorkit.limits import MAX_LABEL_BYTES

SUFFIXES = (".xml",)


def find(source: Source) -> list[Path]:
    """Return every XML file if any is VOC, so that a damaged one is reported."""
    files = source.files(*SUFFIXES)
    return files if any(re.search(rb"(?i)<annotation[\s>]", read_head(file)) for file in files) else []


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add each file's image and objects. Splits come from ImageSets/Main, or else from folders."""
    listings, unmatched = read_image_sets(files, source.root, builder)
    problems = []
    for path in files:
        splits = listings.get(path) or [split_of(path.parent, source.root)]
        problems.append(_read_file(path, source.finder(path.parent, splits[0]), splits, builder))
    if all(problems):
        raise AnchorkitError(f"{problems[0]}. Correct the file, or export it again as Pascal VOC.")
    for problem in filter(None, problems):
        builder.warn("These files could not be read", problem)
    if source.is_folder:
        for name in unmatched:
            builder.warn("These images are in ImageSets/Main, but have no XML file", name)
    builder.sort_classes()


def _read_file(path: Path, finder: ImageFinder, splits: list[str], builder: Builder) -> str:
    """Add one file's image and objects. Return why that failed, or ""."""
    content = read_bytes(path, MAX_LABEL_BYTES)
    builder.sources.append(path)
    origin = builder.add_origin(f"{path}, object")
    try:
        root = fromstring(content)
        if _tag(root) != "annotation":
            raise ValueError(f"it starts with <{_tag(root)}> and not <annotation>")
    except (ParseError, ValueError, LookupError) as error:
        cause = "it declares entities" if isinstance(error, DefusedXmlException) else str(error)
        for position, _ in enumerate(re.finditer(rb"(?i)<object[\s>]", content), 1):
            builder.skip(Reason.MALFORMED, cause, origin, position, None, splits[0])
        return f"{path}: {cause}"

    fields = _children(root)
    size = _texts(fields.get("size"))
    name = finder.name_for(path, _texts(root).get("filename", ""))
    image = builder.add_image(name, size.get("height"), size.get("width"), finder, splits[0])
    for split in splits[1:]:
        builder.list_again(image, split)
    holders = [root, *(child for child in root if _tag(child) == "objects")]
    objects = [child for holder in holders for child in holder if _tag(child) == "object"]
    for position, element in enumerate(objects, 1):
        parts = _children(element)
        robndbox = _texts(parts.get("robndbox"))
        try:
            box, oriented = shape_of(_texts(parts.get("bndbox")), robndbox, _rotation(parts))
        except ValueError as error:
            builder.skip(Reason.MALFORMED, str(error), origin, position, image)
        else:
            texts = _texts(element)
            if class_name := texts.get("name"):
                kind = kind_of(difficult=is_set(texts.get("difficult")))
                label = builder.label_of(class_name)
                builder.add_box(image, label, box, origin, position, kind, oriented=oriented)
                if oriented and not robndbox:
                    builder.warn("These files' boxes are turned by CVAT's rotation attribute", path)
            else:
                builder.skip(Reason.UNKNOWN_CLASS, "no <name>", origin, position, image)
    return ""


def _rotation(parts: dict[str, Element]) -> str:
    """Return the value of the attribute in which CVAT's export gives an object's rotation, or ""."""
    attributes = map(_texts, parts.get("attributes", ()))
    return next((texts.get("value", "") for texts in attributes if texts.get("name") == "rotation"), "")


def _tag(element: Element) -> str:
    return element.tag.rpartition("}")[2].lower()


def _children(element: Element | None) -> dict[str, Element]:
    return {} if element is None else {_tag(child): child for child in element}


def _texts(element: Element | None) -> dict[str, str]:
    return {tag: (child.text or "").strip() for tag, child in _children(element).items()}
