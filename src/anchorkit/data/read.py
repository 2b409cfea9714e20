"""Recognising a dataset's format, and reading it."""

import os
import re
from pathlib import Path
from typing import Protocol

from anchorkit.data.box_format import BOX_FORMATS
from anchorkit.data.builder import SIZE_ADVICE, Builder, parse_size
from anchorkit.data.dataset import Dataset
from anchorkit.data.layout import canonical_split, is_about_dataset, suffix_of
from anchorkit.data.readers import (
    coco,
    crowdhuman,
    cvat,
    dota,
    huggingface,
    kitti,
    label_studio,
    labelme,
    open_images,
    table,
    visdrone,
    voc,
    wider,
    yolo,
)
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


# The general formats are recognised by little more than an extension. The others have marks of their own, so
# they look first, and a file that one of them claims is not offered to the general ones.
_GENERAL: dict[str, Reader] = {"coco": coco, "voc": voc, "yolo": yolo, "csv": table}
_MARKED: dict[str, Reader] = {
    "cvat": cvat,
    "labelme": labelme,
    "labelstudio": label_studio,
    "huggingface": huggingface,
    "openimages": open_images,
    "widerface": wider,
    "visdrone": visdrone,
    "dota": dota,
    "kitti": kitti,
    "crowdhuman": crowdhuman,
}
_READERS = _GENERAL | _MARKED
FORMATS = tuple(_READERS)
ANNOTATION_SUFFIXES = frozenset({".gz"}.union(*(reader.SUFFIXES for reader in _READERS.values())))
"""The last extension, in lower case, of every file that `read_dataset` recognises."""

_MISREADS = {  # A few such records are slips. When they outnumber the boxes, the files are of another kind.
    Reason.PIXEL_VALUES: "are in pixels, but fractions of the image are needed. Divide them by its size.",
    Reason.NORMALISED_VALUES: "are normalised, but pixels are needed. Multiply them by the image size.",
    Reason.PREDICTION: "have a score, as a detector's results do. Give the labels instead.",
}


def read_dataset(
    path: StrPath,
    *,
    format: str | None = None,
    split: str | None = None,
    images: StrPath | None = None,
    default_image_size: tuple[int, int] | None = None,
    box_format: str | None = None,
) -> Dataset:
    """Read the annotations in a file or a folder. Bad records are skipped, counted and located.

    Args:
        format: one of `FORMATS`. By default it is recognised.
        split: read only this split, such as "train" or "val".
        images: the folder of the images, if they are not near the annotations.
        default_image_size: (height, width) in pixels, for images that have neither a size nor a file.
        box_format: "xyxy", "xywh" or "cxcywh": what a box's four values mean, in a CSV or a metadata.jsonl
            that does not show it.
    """
    folder = None if images is None else _absolute(images)
    source = Source(
        _absolute(path), canonical_split(split) if split else None, folder, _checked_box_format(box_format)
    )
    try:
        if not source.path.exists():
            raise AnchorkitError(f"{path}: no such file or folder. Check the path.")
        if folder and not folder.is_dir():
            raise AnchorkitError(f"{images}: no such folder. Give --images the folder that holds the images.")
        builder = Builder(source.root, _checked_default(default_image_size))
        format, files = _recognise(source, format and _checked_format(format), builder)
        if box_format and format not in ("csv", "huggingface"):
            raise AnchorkitError(
                f"{path}: is {format}, which fixes what a box means. Leave --box-format out."
            )
        _READERS[format].read(files, source, builder)
    except OSError as error:
        raise AnchorkitError(
            f"{error.filename}: cannot be read ({error.strerror}). Check the path."
        ) from None
    dataset = Dataset(**builder.columns())
    _refuse_misreads(dataset, builder, source, format)
    if source.split:
        dataset = dataset.split(source.split)
        _refuse_unread(dataset, source, format)
    return dataset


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


def _checked_box_format(box_format: str | None) -> str | None:
    if box_format is not None and box_format.lower() not in BOX_FORMATS:
        raise AnchorkitError(f"There is no --box-format {box_format!r}. {suggest(box_format, BOX_FORMATS)}")
    return box_format and box_format.lower()


def _checked_format(format: str) -> str:
    if (name := re.sub(r"[\s_-]", "", format.lower())) not in _READERS:
        raise AnchorkitError(f"There is no --format {format!r}. {suggest(format, FORMATS)}")
    return name


def _recognise(source: Source, format: str | None, builder: Builder) -> tuple[str, list[Path]]:
    if format and not source.is_folder:
        return format, [source.path]
    marked = {name: files for name, reader in _MARKED.items() if (files := reader.find(source))}
    if format in marked:
        return format, marked[format]
    source.claimed.update(*marked.values())
    if format:
        if not (files := _READERS[format].find(source)):
            source.claimed.clear()
            files = _READERS[format].find(source) or _possible_files(source, format)
        found = {format: files} if files else {}
    elif source.is_folder:
        found = {name: files for name, reader in _GENERAL.items() if (files := reader.find(source))}
        if (
            len(found) == 1
        ):  # A set is often converted where it lies, and the conversion is what is trained on.
            for name, files in marked.items():
                finding = f"Read as {next(iter(found))}. The folder also holds what --format {name} reads"
                builder.note(finding, files[0])
    else:
        names = [name for name, reader in _READERS.items() if suffix_of(source.path) in reader.SUFFIXES]
        found = {} if marked else {name: [source.path] for name in names[:1]}
    if not found and not format:
        source.claimed.clear()
        found = marked
    if len(found) > 1:
        seen = " and ".join(f"{name} ({files[0].name})" for name, files in found.items())
        raise AnchorkitError(f"{source.path}: holds annotations as {seen}. Choose with --format.")
    if not found:
        raise AnchorkitError(
            f"{source.path}: no annotations recognised. Give a COCO .json, a data.yaml, an obj.data, a .csv "
            f"or a folder of labels, or name the format with --format {'|'.join(FORMATS)}."
        )
    return next(iter(found.items()))


def _possible_files(source: Source, format: str) -> list[Path]:
    """Return the files that a format did not recognise, so that it can say what is wrong with them."""
    return [path for path in source.files(*_READERS[format].SUFFIXES) if not is_about_dataset(path)]


def _refuse_misreads(dataset: Dataset, builder: Builder, source: Source, format: str) -> None:
    counts = dataset.skipped_counts
    for reason, explanation in _MISREADS.items():
        if counts.get(reason, 0) > len(dataset.boxes):
            first = next(record for record in dataset.skipped if record.reason == reason)
            raise AnchorkitError(f"{source.root / first.location}: this and most other boxes {explanation}")
    if not len(dataset) and builder.oversized:
        raise AnchorkitError(
            f"{source.path}: {builder.oversized}, past the limit of {MAX_IMAGE_SIDE:,} pixels a side. "
            "Correct the size, or cut the image into tiles."
        )
    if not len(dataset) and (sizeless := next((one for one in builder.images if one.size is None), None)):
        raise AnchorkitError(
            f"{source.path}: gives no image sizes, and no readable image was found, such as "
            f"{sizeless.name!r}. {SIZE_ADVICE}"
        )
    _refuse_unread(dataset, source, format)
    if not len(dataset):
        cause = f" ({_one_line(dataset.warnings[0])})" if dataset.warnings else ""
        raise AnchorkitError(f"{source.path}: holds no images{cause}. Check the path.")


def _refuse_unread(dataset: Dataset, source: Source, format: str) -> None:
    """Refuse a dataset that has records, none of which is a box or an ignore region."""
    if len(dataset.boxes) or len(dataset.crowd_boxes) or not dataset.skipped:
        return
    reason = next(iter(dataset.skipped_counts))
    first = next(record for record in dataset.skipped if record.reason == reason)
    warned = "".join(f" {_one_line(warning)}." for warning in dataset.warnings[:2])
    raise AnchorkitError(
        f"{source.path}: none of its {len(dataset.skipped):,} records could be read as {format}. "
        f"{first.location} is skipped as {reason} ({_one_line(first.detail)}).{warned} "
        "Correct them, or name another --format."
    )


def _one_line(text: str) -> str:
    return " ".join(text.split()).rstrip(".")
