"""`read_dataset`, which recognises a dataset's format and calls its reader."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import numpy as np

from anchorkit.data.builder import Builder, parse_size, size_advice
from anchorkit.data.dataset import Dataset
from anchorkit.data.images import IMAGE_SUFFIXES, image_key, label_stem
from anchorkit.data.layout import canonical_split, examples, file_name, is_about_dataset, suffix_of
from anchorkit.data.readers import (
    bdd100k,
    coco,
    create_ml,
    crowdhuman,
    cvat,
    dota,
    huggingface,
    kitti,
    label_studio,
    labelme,
    mot,
    ndjson,
    open_images,
    table,
    via,
    visdrone,
    voc,
    wider,
    yolo,
    yolo_obb,
)
from anchorkit.data.readers.box_format import BOX_FORMATS
from anchorkit.data.readers.source import Source
from anchorkit.data.screen import Reason
from anchorkit.errors import AnchorkitError, suggest
from anchorkit.files import StrPath
from anchorkit.limits import MAX_IMAGE_SIDE
from anchorkit.text import counted, option


class Reader(Protocol):
    """A module that reads one format."""

    @property
    def SUFFIXES(self) -> tuple[str, ...]:
        """The extensions by which a single file is recognised."""

    def find(self, source: Source) -> list[Path]:
        """Return the files of this format in a folder."""

    def read(self, files: list[Path], source: Source, builder: Builder) -> None:
        """Give the builder every image, and every annotation as a box or a skipped record."""


# The general formats are recognised by little more than an extension. The specific ones have distinctive
# content, so they look first, and a file that one of them claims is not offered to the general ones.
_GENERAL: dict[str, Reader] = {"coco": coco, "voc": voc, "yolo": yolo, "csv": table}
_SPECIFIC: dict[str, Reader] = {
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
    "via": via,
    "createml": create_ml,
    "bdd100k": bdd100k,
    "mot": mot,
    "ndjson": ndjson,
}
_ONLY_BY_NAME: dict[str, Reader] = {"yolo-obb": yolo_obb}
_READERS = _GENERAL | _SPECIFIC | _ONLY_BY_NAME
FORMATS = tuple(_READERS)
"""The names that `read_dataset` takes as its `format`."""
ANNOTATION_SUFFIXES = frozenset({".gz"}.union(*(reader.SUFFIXES for reader in _READERS.values())))
"""The last extension, in lower case, of every file that `read_dataset` recognises."""

# A few such records are slips. When they outnumber the boxes, the files are of another kind.
_MISREADS = {
    Reason.PIXEL_VALUES: "are in pixels, but fractions of the image are needed. Divide them by its size.",
    Reason.NORMALISED_VALUES: "are normalised, but pixels are needed. Multiply them by the image size.",
    Reason.PREDICTION: "have a score, as a detector's results do. Give the labels instead. If it is an "
    "angle, write each box as four corners.",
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
        path: An annotation file, a dataset's config such as data.yaml, or a folder.
        format: One of `FORMATS`. By default it is recognised.
        split: Read only this split, such as "train" or "val".
        images: The folder of the images, if they are not near the annotations.
        default_image_size: (height, width) in pixels, for images that have neither a stated size nor a file.
        box_format: "xyxy", "xywh" or "cxcywh": what a box's four values mean, in a CSV or a metadata.jsonl
            that does not show it.
    """
    folder = None if images is None else _absolute(images)
    source = Source(
        _absolute(path), canonical_split(split) if split else None, folder, _checked_box_format(box_format)
    )
    default_size = _checked_default(default_image_size)
    try:
        if not source.path.exists():
            raise AnchorkitError(f"{path}: no such file or folder. Check the path.")
        if folder and not folder.is_dir():
            raise AnchorkitError(f"{images}: no such folder. Check the {option('images')} option.")
        name, files, others = _recognise(source, format and _checked_format(format))
        if others:
            name, dataset = _read_main_format(name, files, others, source, default_size)
        else:
            dataset = _read(name, files, source, default_size)
        if source.is_folder and not format and not source.split:
            dataset = _with_unread_labels(dataset, source)
    except OSError as error:
        raise AnchorkitError(
            f"{error.filename}: cannot be read ({error.strerror}). Check the path."
        ) from None
    if source.split:
        dataset = dataset.split(source.split)
        _refuse_unread(dataset, source, name)
    return dataset


def _read(format: str, files: list[Path], source: Source, default_size: tuple[int, int] | None) -> Dataset:
    if source.box_format and format not in ("csv", "huggingface"):
        raise AnchorkitError(
            f"{source.path}: is {format}, whose box format is fixed. Omit the {option('box_format')} option."
        )
    builder = Builder(source.root, default_size)
    _READERS[format].read(files, source, builder)
    dataset = Dataset(**builder.columns())
    _refuse_misreads(dataset, builder, source, format)
    return dataset


def _read_main_format(
    general: str,
    files: list[Path],
    specific: dict[str, list[Path]],
    source: Source,
    default_size: tuple[int, int] | None,
) -> tuple[str, Dataset]:
    """Read a folder that has files of a general format and of specific ones, and warn of those not read.

    A dataset is often converted where it lies, and the conversion is what people train on. So the general
    format is read, unless its files are strays: one for each image, and for at most half as many images.
    """
    may_be_strays = general == "voc" or files == [source.path]
    if may_be_strays:  # The choice must not depend on which split is asked for.
        source = replace(source, split=None)
    chosen = general
    try:
        dataset = _read(general, files, source, default_size)
    except AnchorkitError as error:
        name, paths = next(iter(specific.items()))
        raise AnchorkitError(
            f"{error} The folder also has {paths[0].name}, which {option('format', name)} reads."
        ) from None
    needed = max(2 * _labelled_images(dataset), 1)
    image_files = len(source.files(*IMAGE_SUFFIXES))
    if may_be_strays and not 0 < image_files < needed:
        for name, paths in specific.items():
            with suppress(AnchorkitError):
                other = _read(name, paths, source, default_size)
                if _labelled_images(other) >= needed:
                    chosen = name
                    dataset = other
                    needed = _labelled_images(other) + 1
    unread = [
        f"The folder is read as {chosen}, with boxes in {counted(_labelled_images(dataset), 'image')}. "
        f"It also holds files that {option('format', name)} reads: {examples(path.name for path in paths)}."
        for name, paths in {general: files, **specific}.items()
        if name != chosen
    ]
    return chosen, replace(dataset, warnings=(*unread, *dataset.warnings))


def _labelled_images(dataset: Dataset) -> int:
    return int(np.count_nonzero(np.diff(dataset.offsets)))


def _with_unread_labels(dataset: Dataset, source: Source) -> Dataset:
    """Warn of JSON and XML files of an unknown format that are named after images which have no box."""
    unread = set(source.files(".json", ".xml")) - set(dataset.sources)
    if not unread:
        return dataset
    counts = np.diff(dataset.offsets).tolist()
    labelled = {
        image_key(file_name(name)) for name, count in zip(dataset.image_names, counts, strict=True) if count
    }
    unlabelled = {image_key(path.name) for path in source.files(*IMAGE_SUFFIXES)} - labelled
    names = sorted(path.name for path in unread if image_key(label_stem(path)) in unlabelled)
    if not names or any(names[0] in warning for warning in dataset.warnings):
        return dataset
    warning = f"These files were not read, and their images have no boxes: {examples(names)}."
    return replace(dataset, warnings=(warning, *dataset.warnings))


def _absolute(path: StrPath) -> Path:
    """Make a path absolute, since images are looked up later, perhaps from another working folder."""
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (resolve would follow links)


def _checked_default(size: tuple[int, int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    parsed = parse_size(*size) if isinstance(size, tuple | list) and len(size) == 2 else None
    if parsed is None or max(parsed) > MAX_IMAGE_SIDE:
        raise AnchorkitError(
            f"{option('default_image_size')} is {size}. Give a height and width from 1 to {MAX_IMAGE_SIDE:,}."
        )
    return parsed


def _checked_box_format(box_format: str | None) -> str | None:
    if box_format is not None and box_format.lower() not in BOX_FORMATS:
        raise AnchorkitError(
            f"There is no {option('box_format')} {box_format!r}. {suggest(box_format, BOX_FORMATS)}"
        )
    return box_format and box_format.lower()


def _checked_format(format: str) -> str:
    names = {name.replace("-", ""): name for name in FORMATS}
    if (name := names.get(re.sub(r"[\s_-]", "", format.lower()))) is None:
        raise AnchorkitError(f"There is no {option('format')} {format!r}. {suggest(format, FORMATS)}")
    return name


def _recognise(source: Source, format: str | None) -> tuple[str, list[Path], dict[str, list[Path]]]:
    """Return the format and its files, and the files of any specific formats beside a general one."""
    if format and not source.is_folder:
        return format, (dota.find(source) if format == "dota" else []) or [source.path], {}
    specific = {name: files for name, reader in _SPECIFIC.items() if (files := reader.find(source))}
    if format in specific:
        return format, specific[format], {}
    source.claimed.update(*specific.values())
    if format:
        if not (files := _READERS[format].find(source)):
            source.claimed.clear()
            files = _READERS[format].find(source) or _possible_files(source, format)
        found = {format: files} if files else {}
    elif source.is_folder:
        found = {name: files for name, reader in _GENERAL.items() if (files := reader.find(source))}
    else:
        names = [name for name, reader in _READERS.items() if suffix_of(source.path) in reader.SUFFIXES]
        found = {} if specific else {name: [source.path] for name in names[:1]}
    others = specific if found and not format else {}
    if not found and not format:
        source.claimed.clear()
        found = specific
    if len(found) > 1:
        seen = " and ".join(f"{name} ({files[0].name})" for name, files in found.items())
        raise AnchorkitError(
            f"{source.path}: holds annotations as {seen}. Choose with the {option('format')} option."
        )
    if not found:
        raise AnchorkitError(
            f"{source.path}: no annotations recognised. Give a COCO .json, a data.yaml, an obj.data, a .csv "
            f"or a folder of labels, or give the {option('format')} option as one of {', '.join(FORMATS)}."
        )
    [(name, files)] = found.items()
    return name, files, others


def _possible_files(source: Source, format: str) -> list[Path]:
    """Return the files that a format did not recognise, so that it can say what is wrong with them."""
    return [path for path in source.files(*_READERS[format].SUFFIXES) if not is_about_dataset(path)]


def _refuse_misreads(dataset: Dataset, builder: Builder, source: Source, format: str) -> None:
    """Refuse a dataset that has no images, or whose skipped records show that it was misread."""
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
            f"{sizeless.name!r}. {size_advice()}"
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
        f"Correct them, or choose another {option('format')}."
    )


def _one_line(text: str) -> str:
    return " ".join(text.split()).rstrip(".")
