"""The reader of the result.json that darknet's `detector test -out` writes, with a record for each image."""

import re
from pathlib import Path

import msgspec

from anchorkit.data.results.columns import Collector, Results, bad_detection
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head, read_text
from anchorkit.limits import MAX_RESULTS_BYTES

_KEYS = re.compile(rb'"relative_coordinates"|"frame_id"[^{}]{0,5000}"objects"\s*:\s*\[')
_FILE_NAME = re.compile(r'"filename"\s*:\s*"[^"]*')
_BACKSLASHES = re.compile(r"\\\\|\\/|\\(?!u[0-9a-fA-F]{4})")


class _Box(msgspec.Struct, gc=False):
    center_x: float
    center_y: float
    width: float
    height: float


class _Object(msgspec.Struct, gc=False):
    class_id: int
    relative_coordinates: _Box
    confidence: float
    name: str = ""


class _Frame(msgspec.Struct):
    objects: list[_Object]
    frame_id: int = 0
    filename: str = ""


def is_darknet(path: Path) -> bool:
    """Tell whether a file starts as darknet's results do."""
    return bool(_KEYS.search(read_head(path)))


def read_darknet(path: Path, name: str) -> Results:
    """Read the file. Its boxes are centres and sizes, in fractions of the image."""
    # On Windows darknet writes paths without escaping their backslashes, which is not valid JSON.
    text = _FILE_NAME.sub(lambda found: _BACKSLASHES.sub("/", found[0]), read_text(path, MAX_RESULTS_BYTES))
    try:
        frames = msgspec.json.decode(text, type=list[_Frame], strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise AnchorkitError(
            f"{name}: is not darknet's result.json ({error}). It may be cut short, so run darknet again."
        ) from None
    collector = Collector(name, "darknet")
    for position, frame in enumerate(frames, 1):
        file_name = frame.filename.strip()
        image = collector.add_image(file_name or str(frame.frame_id), file_name)
        for number, one in enumerate(frame.objects, 1):
            box = msgspec.structs.astuple(one.relative_coordinates)
            try:
                collector.add(image, str(one.class_id), one.name.strip(), box, one.confidence)
            except ValueError as error:
                raise bad_detection(f"{name}, image number {position:,}, object {number}", error) from None
    results = collector.results([path], ["cxcywh"])
    return results._replace(normalised=True, images_by_name=all(results.file_names), classes_by_index=True)
