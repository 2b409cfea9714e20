"""The reader of YOLO labels whose polygons are all taken as oriented boxes, as Ultralytics' OBB task does."""

from pathlib import Path

from anchorkit.data.builder import Builder
from anchorkit.data.readers import yolo
from anchorkit.data.readers.source import Source

SUFFIXES = yolo.SUFFIXES
find = yolo.find


def read(files: list[Path], source: Source, builder: Builder) -> None:
    """Add every image, and the least-area rectangle around each polygon."""
    yolo.read(files, source, builder, oriented=True)
