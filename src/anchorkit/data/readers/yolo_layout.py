"""Which images and label files make up a YOLO dataset, and which belong together."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import takewhile
from operator import eq
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from anchorkit.data.builder import Builder
from anchorkit.data.images import IMAGE_SUFFIXES, image_key
from anchorkit.data.layout import (
    SPLITS,
    canonical_split,
    fold_case,
    is_about_dataset,
    locate,
    ordered_splits,
    split_of,
    walk,
)
from anchorkit.data.readers.source import Source
from anchorkit.data.readers.yolo_config import Config
from anchorkit.data.readers.yolo_paths import locate_from_project
from anchorkit.data.sizes import doubtful_images
from anchorkit.data.text import filled_lines
from anchorkit.errors import AnchorkitError
from anchorkit.files import read_head, read_text
from anchorkit.limits import MAX_DATASET_BYTES, MAX_LABEL_BYTES
from anchorkit.text import option

_MIRRORED_NAMES = ("images", "labels", "jpegimages")
_LABEL_ROW = re.compile(rb"(?m)^(\xef\xbb\xbf)?[ \t]*\d[\d.]*+([ \t,;]++[-\d.][-+\d.eE]*+){4}")


class LabelledImage(NamedTuple):
    """An image and its label file, either of which may be absent."""

    file: Path
    """The label file, or the image if it has none."""
    image: Path | None
    label: Path | None


def has_labels(source: Source) -> bool:
    """Tell whether a folder, or the labels folder that mirrors it, has YOLO label files."""
    files = source.files(".txt")
    if not files and not source.claimed and source.images is None:
        files = [path for path in _with_mirror(source.path) if path.suffix.lower() == ".txt"]
    return any(map(has_label_rows, files))


def list_samples(config: Config, source: Source, builder: Builder) -> Iterator[tuple[LabelledImage, str]]:
    """Yield each sample of the selected splits with its split, train first."""
    listed = _configured(config, source, builder)
    if not listed:
        for sample, split in _unconfigured(config, source, builder):
            listed[split].append(sample)
    wanted = source.splits_to_read(listed)
    for split in (*ordered_splits(listed), ""):
        if split in wanted:
            yield from ((sample, split) for sample in listed[split])


def _configured(config: Config, source: Source, builder: Builder) -> dict[str, list[LabelledImage]]:
    """Return the samples of each split that the config names and that is there."""
    listed: dict[str, list[LabelledImage]] = defaultdict(list)
    if config.path is None:
        return listed
    unlabelled = []
    for (split, entry), place in zip(
        config.entries, _places(config, config.path.parent, builder), strict=True
    ):
        if place is None:
            builder.warn(f"These splits of {config.path.name} were not found", f"{split} ({entry})")
            continue
        if place.is_file():
            samples = _read_list(place, source, builder)
        else:
            samples = _pair(_with_mirror(place), source, builder, every_image=True)
        listed[split] += samples
        if not any(sample.label for sample in samples):
            unlabelled.append(f"{split} ({entry})")
    if unlabelled and not any(sample.label for samples in listed.values() for sample in samples):
        raise AnchorkitError(
            f"{config.path}: no label file was found for {unlabelled[0]}. Put them beside the images, or in "
            f"a labels folder that mirrors the images folder, or choose another {option('format')}."
        )
    for entry in unlabelled:
        builder.warn("These splits have no label file, so their labels folder may be missing", entry)
    if config.entries and not listed and not (source.is_folder and has_labels(source)):
        raise AnchorkitError(
            f"{config.path}: {config.entries[0][1]} was not found. Correct it, or give the labels' folder."
        )
    if listed and source.is_folder:
        read = {sample.label for samples in listed.values() for sample in samples}
        for path in source.files(".txt"):
            if path not in read and has_label_rows(path):
                builder.warn("These label files are in no split, and were not read", path)
    return listed


def _places(config: Config, base: Path, builder: Builder) -> list[Path | None]:
    """Find each entry of the config, or None.

    Dropping leading folders finds a path from another machine, but it also makes a folder that is simply
    missing look like another entry's. So where two paths lead to one place, only the closer fit is there.
    """
    paths = [PurePosixPath(config.prefix.replace("\\", "/"), e.replace("\\", "/")) for _, e in config.entries]
    found = {path: locate(path, base, _exists) for path in paths}
    places = {path: place for path, place in found.items() if place}
    dropped = {path: _dropped_folders(path, place, base) for path, place in places.items()}
    first_at: dict[Path, PurePosixPath] = {}
    for path in sorted(places, key=lambda path: len(dropped[path])):
        first_at.setdefault(places[path], path)
    around = {parent: path for place, path in first_at.items() for parent in place.parents}
    usual = min(dropped.values(), key=len, default=())
    for path, place in places.items():
        rival = first_at[place] if first_at[place] != path else around.get(place, path)
        if len(dropped[path]) >= len(dropped[rival]) and dropped[path] != dropped[rival]:
            found[path] = None
        elif dropped[path] != usual:
            builder.warn(
                "These folders are missing, and another was read in their place", f"{path} as {place}"
            )
    if config.prefix:
        for path, near_config in found.items():
            from_project = locate_from_project(path, config.prefix, base, _exists)
            if near_config is None:
                found[path] = from_project
            elif from_project and dropped[path] and from_project.resolve() != near_config.resolve():
                finding = "These folders near the config were read, though Ultralytics may read others"
                builder.warn(finding, f"{near_config} and not {from_project}")
    return [found[path] for path in paths]


def _exists(place: Path) -> bool:
    return place.exists() or bool(_mirrors(place))


def _dropped_folders(written: PurePosixPath, place: Path, base: Path) -> tuple[str, ...]:
    """Return the leading folders of a path that are not part of where it was found."""
    if fold_case(os.path.normpath(base / written)) == fold_case(str(place)):
        return ()
    same = map(eq, map(fold_case, reversed(written.parts)), map(fold_case, reversed(place.parts)))
    kept = len(list(takewhile(bool, same)))
    return tuple(part for part in written.parts[: len(written.parts) - kept] if part != "..")


def _unconfigured(config: Config, source: Source, builder: Builder) -> list[tuple[LabelledImage, str]]:
    """Return the samples of a folder, a list of images or one label file, with the splits of their paths."""
    path = config.path.parent if config.path else source.path
    if path.is_dir():
        samples = _pair(_with_mirror(path), source, builder)
    elif re.search(rb"(?mi)\.(jpe?g|png|bmp|webp|tiff?)\s*$", read_head(path)):
        return [(sample, split_of(path, source.root)) for sample in _read_list(path, source, builder)]
    elif not has_label_rows(path) and read_text(path, MAX_LABEL_BYTES).strip():
        raise AnchorkitError(f"{path}: has neither YOLO labels nor image paths. Give the dataset's folder.")
    else:
        images = [
            file for file in _with_mirror(path.parent, depth=0) if _key(file) == _key(path) and file != path
        ]
        samples = [
            LabelledImage(path, images[0] if images and not source.images else _search(path, source), path)
        ]
    return [(sample, split_of(sample.file.parent, source.root)) for sample in samples]


def _read_list(path: Path, source: Source, builder: Builder) -> list[LabelledImage]:
    """Return the samples of a file that lists an image on each line."""

    def is_folder(place: Path) -> bool:
        return place.is_dir() or bool(_mirrors(place))

    @cache
    def samples_in(written: PurePosixPath) -> dict[str, LabelledImage]:
        folder = locate(written, path.parent, is_folder)
        folder = folder or locate_from_project(written, str(written), path.parent, is_folder) or path.parent
        samples = _pair(_with_mirror(folder, depth=0), source, builder, every_image=True)
        return {_key(sample.file)[1]: sample for sample in samples}

    builder.sources.append(path)
    samples = []
    for line in filled_lines(read_text(path, MAX_DATASET_BYTES)):
        written = PurePosixPath(line.replace("\\", "/"))
        if sample := samples_in(written.parent).get(image_key(written.name)):
            samples.append(sample)
        elif not line.startswith("#"):
            builder.warn("These images are listed, but were not found", line)
    return samples


def _pair(
    files: Iterable[Path], source: Source, builder: Builder, every_image: bool = False
) -> list[LabelledImage]:
    """Match labels to images. One without labels counts if its folder has some, or if `every_image`."""
    images: dict[tuple[str, str], Path] = {}
    texts = []
    for path in files:
        if path in source.claimed:
            continue
        if path.suffix.lower() == ".txt":
            texts.append(path)
        elif path.suffix.lower() in IMAGE_SUFFIXES and images.setdefault(_key(path), path) != path:
            builder.warn(
                "These images are left out, because another of the same name has their label file", path
            )
    label_folders = set()
    for path in texts:
        if path.parent not in label_folders and (_key(path) in images or has_label_rows(path)):
            label_folders.add(path.parent)

    samples: dict[tuple[str, str], LabelledImage] = {}
    keys_with_text = set(map(_key, texts))
    for path in sorted(texts, key=lambda path: "labels" not in path.parts):
        key = _key(path)
        if key in samples:
            builder.warn("These label files are left out, because their image has another", path)
        elif key in images or (path.parent in label_folders and not _is_about_dataset(path)):
            found = _search(path, source) if source.images or key not in images else None
            if found and _key(found) in keys_with_text:  # It has the same name, but labels of its own.
                found = None
            samples[key] = LabelledImage(path, found or images.get(key), path)
    searched = [sample.image for key, sample in samples.items() if key not in images]
    if not source.images and 2 * searched.count(None) >= len(searched):
        for path in filter(None, searched):
            builder.warn(doubtful_images(), path)
    taken = {sample.image for sample in samples.values()}
    labelled = {folder for folder, _ in samples}
    unlabelled = {key: path for key, path in images.items() if key not in samples and path not in taken}
    samples |= {
        key: LabelledImage(path, path, None)
        for key, path in unlabelled.items()
        if every_image or key[0] in labelled
    }
    return [samples[key] for key in sorted(samples)]


def _search(label: Path, source: Source) -> Path | None:
    return source.finder(label.parent, split_of(label.parent, source.root)).find(label.stem)


def has_label_rows(path: Path) -> bool:
    """Tell whether a file starts with rows of a class number and at least four values."""
    return bool(_LABEL_ROW.search(read_head(path)[:1000]))


def _is_about_dataset(path: Path) -> bool:
    """Tell a list or a note from the labels of an image that is absent."""
    return (is_about_dataset(path) or canonical_split(path.stem) in SPLITS) and not has_label_rows(path)


def _key(path: Path) -> tuple[str, str]:
    """Return what an image and its label file have in common, whether side by side or in mirrored folders."""
    parts = list(path.parts[:-1])
    if (at := _mirrored_part(parts)) is not None:
        parts[at] = "*"
    return "/".join(parts), image_key(path.stem if path.suffix.lower() == ".txt" else path.name)


def _mirrored_part(parts: list[str]) -> int | None:
    return next((at for at in reversed(range(len(parts))) if parts[at].lower() in _MIRRORED_NAMES), None)


def _mirrors(folder: Path) -> list[Path]:
    """Return a/labels/train for a/images/train, and the reverse, if it exists."""
    parts = list(folder.parts)
    if (at := _mirrored_part(parts)) is None:
        return []
    names = ["images", "Images", "JPEGImages"] if parts[at].lower() == "labels" else ["labels", "Labels"]
    mirrors = (Path(*parts[:at], name, *parts[at + 1 :]) for name in names)
    return [mirror for mirror in mirrors if mirror.is_dir()][:1]


def _with_mirror(folder: Path, depth: int | None = None) -> list[Path]:
    return [path for place in (folder, *_mirrors(folder)) for path in walk(place, depth)]
