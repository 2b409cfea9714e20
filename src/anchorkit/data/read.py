"""Recognising a dataset's format, and reading it."""

import os
from pathlib import Path
from typing import Protocol

from anchorkit.data import coco, table, voc, yolo
from anchorkit.data.builder import SIZE_ADVICE, Builder, parse_size
from anchorkit.data.dataset import Dataset
from anchorkit.data.layout import canonical_split, suffix_of
from anchorkit.data.screen import Reason
from anchorkit.data.source import Source
from anchorkit.errors import AnchorkitError, suggest
from anchorkit.files import StrPath
from anchorkit.limits import MAX_IMAGE_SIDE


class Reader(Protocol):
    """A module that reads one format."""

    @property
    def SUFFIXES(self) -> tuple[str, ...]:
        """The extensions by which a single file is recognised."""

    def find(self, source: Source) -> list[Path]:
        """Return the files of this format in a folder."""

    def read(self, files: list[Path], source: Source, builder: Builder) -> None:
        """Give the builder every image, and every annotation as a box or a skipped record."""


_READERS: dict[str, Reader] = {"coco": coco, "voc": voc, "yolo": yolo, "csv": table}
FORMATS = tuple(_READERS)

_MISREADS = {  # A few such records are slips. When they outnumber the boxes, the files are of another kind.
    Reason.PIXEL_VALUES: "are in pixels, but YOLO needs fractions of the image. Divide them by its size.",
    Reason.NORMALISED_VALUES: "are normalised, but pixels are needed. Multiply them by the image size.",
    Reason.PREDICTION: "have a sixth value, as a detector's results do. Give the labels instead.",
}


def read_dataset(
    path: StrPath,
    *,
    format: str | None = None,
    split: str | None = None,
    images: StrPath | None = None,
    default_image_size: tuple[int, int] | None = None,
) -> Dataset:
    """Read the annotations in a file or a folder. Bad records are skipped, counted and located.

    Args:
        format: one of `FORMATS`. By default it is recognised.
        split: read only this split, such as "train" or "val".
        images: the folder of the images, if they are not near the annotations.
        default_image_size: (height, width) in pixels, for images that have neither a size nor a file.
    """
    folder = None if images is None else _absolute(images)
    source = Source(_absolute(path), canonical_split(split) if split else None, folder)
    try:
        if not source.path.exists():
            raise AnchorkitError(f"{path}: no such file or folder. Check the path.")
        if folder and not folder.is_dir():
            raise AnchorkitError(f"{images}: no such folder. Give --images the folder that holds the images.")
        builder = Builder(source.root, _checked_default(default_image_size))
        reader, files = _recognise(source, format)
        reader.read(files, source, builder)
    except OSError as error:
        raise AnchorkitError(
            f"{error.filename}: cannot be read ({error.strerror}). Check the path."
        ) from None
    dataset = Dataset(**builder.columns())
    _refuse_misreads(dataset, builder, source)
    return dataset.split(source.split) if source.split else dataset


def _absolute(path: StrPath) -> Path:
    """Images are found later, perhaps from another working folder, so paths are made absolute now."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (resolve would follow links)


def _checked_default(size: tuple[int, int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    parsed = parse_size(*size) if isinstance(size, tuple | list) and len(size) == 2 else None
    if parsed is None or max(parsed) > MAX_IMAGE_SIDE:
        raise AnchorkitError(
            f"--default-image-size is {size}. Give a height and a width from 1 to {MAX_IMAGE_SIDE:,}."
        )
    return parsed


def _recognise(source: Source, format: str | None) -> tuple[Reader, list[Path]]:
    readers = _READERS
    if format is not None:
        if format.lower() not in _READERS:
            raise AnchorkitError(f"There is no --format {format!r}. {suggest(format, FORMATS)}")
        readers = {format: _READERS[format.lower()]}
    if source.is_folder:
        found = {name: files for name, reader in readers.items() if (files := reader.find(source))}
        if format and not found and (files := source.files(*readers[format].SUFFIXES)):
            found = {format: files}  # The reader will say what is wrong with them.
    else:
        suffix = suffix_of(source.path)
        found = {
            name: [source.path] for name, reader in readers.items() if format or suffix in reader.SUFFIXES
        }
    if len(found) > 1:
        seen = " and ".join(f"{name} ({files[0].name})" for name, files in found.items())
        raise AnchorkitError(f"{source.path}: holds annotations as {seen}. Choose with --format.")
    if not found:
        raise AnchorkitError(
            f"{source.path}: no annotations recognised. Give a COCO .json, a data.yaml, an obj.data, a .csv "
            f"or a folder of VOC or YOLO labels, or name the format with --format {'|'.join(FORMATS)}."
        )
    [(name, files)] = found.items()
    return readers[name], files


def _refuse_misreads(dataset: Dataset, builder: Builder, source: Source) -> None:
    counts = dataset.skipped_counts
    for reason, explanation in _MISREADS.items():
        if counts.get(reason, 0) > len(dataset.boxes):
            first = next(record for record in dataset.skipped if record.reason == reason)
            raise AnchorkitError(f"{source.root / first.location}: this and most other boxes {explanation}")
    if not len(dataset):
        if sizeless := next((record for record in builder.images if record.size is None), None):
            raise AnchorkitError(
                f"{source.path}: gives no image sizes, and no readable image was found, such as "
                f"{sizeless.name}. {SIZE_ADVICE}"
            )
        cause = f" ({dataset.warnings[0].rstrip('.')})" if dataset.warnings else ""
        raise AnchorkitError(f"{source.path}: holds no images{cause}. Check the path.")
