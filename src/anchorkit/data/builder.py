"""The builder that collects a reader's images and boxes, and turns them into a dataset's columns."""

import math
import os
import re
import unicodedata
from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from anchorkit.data.images import ImageFinder, ImagePaths
from anchorkit.data.layout import LabelFile, examples, ordered_splits
from anchorkit.data.orientations import Orientations
from anchorkit.data.screen import ANY_CLASS, Reason, Skipped, geometry_faults, overhanging
from anchorkit.data.sizes import ListedImage, review_sizes
from anchorkit.data.text import number as parse_number
from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_IMAGE_SIDE
from anchorkit.text import option

# Converters that need a class for every ignore region make one up, with a name like these.
_PLACEHOLDER_CLASS = re.compile(r"(?i)_*(ignored?([\s_-]?(region|area)s?)?|don'?t[\s_-]?care|-1)_*")


class Kind(IntEnum):
    """How an annotation is used."""

    BOX = 0
    IGNORE_REGION = 1
    DIFFICULT = 2
    """A box that is trained on, but that AP ignores."""


def kind_of(ignore: bool = False, difficult: bool = False) -> Kind:
    """Return the kind of an annotation that has these flags."""
    if ignore:
        return Kind.IGNORE_REGION
    return Kind.DIFFICULT if difficult else Kind.BOX


def size_advice() -> str:
    """Return what to do about images that have no size."""
    return f"Use the {option('images')} option to find the images, or give {option('default_image_size')}."


def parse_size(height: object, width: object) -> tuple[int, int] | None:
    """Return a size in whole pixels, or None unless both values are positive numbers."""
    if type(height) is int and type(width) is int:
        return (height, width) if height > 0 and width > 0 else None
    try:
        size = round(parse_number(str(height))), round(parse_number(str(width)))
    except (ValueError, OverflowError):
        return None
    return size if min(size) > 0 else None


@dataclass
class Builder:
    """Collects images and boxes in compact columns. A box refers to its image and origin by their indices."""

    root: Path | None = None
    """Locations and warnings give paths relative to this folder."""
    default_image_size: tuple[int, int] | None = None
    images: list[ListedImage] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)
    class_names: list[str] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    """The label of each name that `label_of` has seen."""
    category_ids: list[int] = field(default_factory=list)
    """Each class's id, if the annotations give ids."""
    sources: list[Path] = field(default_factory=list)
    label_files: dict[int, LabelFile] = field(default_factory=dict)
    """The YOLO label file of each image that has one."""
    oversized: str | None = None
    """A description of the first image whose size is past the limit."""
    _skipped: list[tuple[int, int, Skipped]] = field(default_factory=list)
    _warnings: dict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))
    _corners: "array[float]" = field(default_factory=lambda: array("f"))
    _attributes: "array[int]" = field(default_factory=lambda: array("q"))
    """Five integers for each box: image, label, origin, number and kind."""
    _stated_areas: list[tuple[int, NDArray[np.float64]]] = field(default_factory=list)
    """A first row, and the areas from there on."""
    _orientations: Orientations = field(default_factory=Orientations)

    def add_origin(self, prefix: str) -> int:
        """Register the start of a location, such as "a.txt, line", which a box's number completes."""
        self.origins.append(self.relative(prefix))
        return len(self.origins) - 1

    def add_image(
        self,
        name: str,
        height: object,
        width: object,
        place: Path | ImageFinder | None,
        split: str = "",
        image_id: int | str | None = None,
    ) -> int:
        """Add an image and return its index. Without a usable size it takes its file's, or the default."""
        size = self._checked_size(name, height, width)
        record = ListedImage(name, size, place, (split,) if split else (), image_id, stated=size is not None)
        if size is None:
            self._measure(record)
        if record.size is None and self.default_image_size:
            record.size = self.default_image_size
            self.warn("These images were given the default size", name)
        if record.size is None:
            options = f"{option('images')} and {option('default_image_size')}"
            self.warn(f"These images have no size, and are left out (see the {options} options)", name)
        self.images.append(record)
        return len(self.images) - 1

    def list_again(self, image: int, split: str) -> None:
        """Record that an image is listed once more, perhaps by another split."""
        record = self.images[image]
        record.splits = ordered_splits([*record.splits, split])
        self.warn("These images are listed more than once, and are counted once", record.name)

    def label_of(self, class_name: str) -> int:
        """Return the label of a class, and add the class if it is new."""
        class_name = unicodedata.normalize("NFC", class_name)
        if class_name not in self.labels:
            self.labels[class_name] = len(self.class_names)
            self.class_names.append(class_name)
        return self.labels[class_name]

    def rename_classes(self, names: list[str]) -> None:
        """Give each label a new name. The names must be distinct."""
        self.class_names = names
        self.labels = {name: label for label, name in enumerate(names)}

    def sort_classes(self) -> None:
        """Renumber the classes in order of name, so that labels do not depend on the order of the records."""
        self.class_names.sort(key=lambda name: (len(name) if name.isdecimal() else math.inf, name))
        old_labels = np.array([self.labels[name] for name in self.class_names], np.int64)
        label = np.frombuffer(self._attributes, np.int64)[1::5]
        label[:] = np.append(np.argsort(old_labels), ANY_CLASS)[label]
        spellings = defaultdict(list)
        for name in self.class_names:
            spellings[re.sub(r"[\s._-]", "", unicodedata.normalize("NFKC", name).casefold())].append(name)
        for names in spellings.values():
            if len(names) > 1:
                self.warn("These classes are spelt almost alike, but are kept apart", " / ".join(names))

    def use_numbers_as_ids(self) -> None:
        """If every class is named by a whole number, make that number its category id."""
        if all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in self.class_names):
            self.category_ids = [int(name) for name in self.class_names]

    def add_box(
        self,
        image: int,
        label: int,
        xyxy: Sequence[float],
        origin: int,
        number: int,
        kind: Kind = Kind.BOX,
        oriented: Sequence[float] = (),
        polygon: Sequence[float] = (),
    ) -> None:
        """Add a box in pixels. `number` is its line or id in `origin`.

        `oriented` is the (cx, cy, w, h, angle) or the outline that `xyxy` encloses. If any box has one, the
        dataset is oriented, and then a `polygon` gives an oriented box too.
        """
        if oriented:
            self._orientations.add(len(self._corners) // 4, oriented)
        elif polygon:
            self._orientations.add_polygon(len(self._corners) // 4, polygon)
        self._corners.extend(xyxy)
        self._attributes.extend((image, label, origin, number, kind))

    def add_boxes(
        self,
        xyxy: NDArray[np.float64],
        attributes: NDArray[np.int64],
        oriented: Iterable[tuple[int, Sequence[float]]] = (),
        areas: NDArray[np.float64] | None = None,
    ) -> None:
        """Add (G, 4) boxes.

        Args:
            attributes: (G, 5): each box's image, label, origin, number and kind.
            oriented: The row and the shape of each oriented box, as `add_box` takes it.
            areas: (G,) stated areas, with NaN for a box that has none.
        """
        first_row = len(self._corners) // 4
        for row, shape in oriented:
            self._orientations.add(first_row + row, shape)
        if areas is not None:
            self._stated_areas.append((first_row, areas))
        with np.errstate(over="ignore"):
            self._corners.frombytes(xyxy.astype(np.float32).tobytes())
        self._attributes.frombytes(attributes.tobytes())

    def skip(
        self, reason: Reason, detail: str, origin: int, number: int, image: int | None, split: str = ""
    ) -> None:
        """Record an annotation that cannot be used. `split` is needed only if the image is unknown."""
        name = "" if image is None else self.images[image].name
        location = f"{self.origins[origin]} {number}"
        record = Skipped(reason.value, location, name, detail[:200], image, (split,))
        self._skipped.append((origin, number, record))

    def warn(self, finding: str, example: object) -> None:
        """Add a warning. Equal findings become one warning, which lists their first few examples."""
        self._warnings[finding][self.relative(example)] = None

    def columns(self) -> dict[str, Any]:
        """Check the boxes, and return the fields of their `Dataset`."""
        corners = np.frombuffer(self._corners, np.float32).reshape(-1, 4)
        attributes = np.frombuffer(self._attributes, np.int64).reshape(-1, 5)
        image, label, kind = attributes[:, 0], attributes[:, 1], attributes[:, 4]
        order = np.argsort(image, kind="stable")
        if self.root:  # Arrays come with their sizes, and have no files to check them against.
            review_sizes(self.images, image, corners, self.default_image_size, self.warn)
        if len({record.splits for record in self.images}) > 1:
            self._mark_copies(corners, label, order, _offsets(image, len(self.images)))
        sizes = np.array([record.size or (0, 0) for record in self.images], np.int64).reshape(-1, 2)
        oriented = self._orientations.boxes(corners)
        usable, crowd = self._screen(corners, oriented, attributes, sizes.astype(np.float32)[image])
        self._skipped.sort(key=lambda entry: entry[:2])
        rows = order[usable[order]]
        crowd_rows = order[crowd[order]]

        names_of_classes = enumerate(self.class_names)
        as_region = [ANY_CLASS if _PLACEHOLDER_CLASS.fullmatch(name) else i for i, name in names_of_classes]
        crowd_labels = np.array([*as_region, ANY_CLASS])[label[crowd_rows]]
        if len(crowd_rows) and not self.class_names:
            self.class_names.append("object")

        kept = [i for i, record in enumerate(self.images) if record.size and not record.repeated]
        records = [self.images[i] for i in kept]
        names = tuple(record.name for record in records)
        new_index = np.full(len(self.images), -1)
        new_index[kept] = np.arange(len(kept))
        return {
            "image_names": names,
            "image_paths": ImagePaths(names, tuple(record.place for record in records)),
            "image_ids": tuple(record.id for record in records),
            "image_sizes": sizes[kept],
            "image_listings": tuple(record.splits for record in records),
            "areas": self._areas(corners)[rows],
            "boxes": corners[rows],
            "oriented_boxes": None if oriented is None else oriented[rows],
            "labels": label[rows],
            "difficult": kind[rows] == Kind.DIFFICULT,
            "offsets": _offsets(new_index[image[rows]], len(kept)),
            "box_origins": attributes[rows, 2:4],
            "origins": tuple(self.origins),
            "crowd_boxes": corners[crowd_rows],
            "crowd_labels": crowd_labels,
            "crowd_offsets": _offsets(new_index[image[crowd_rows]], len(kept)),
            "class_names": tuple(self.class_names),
            "category_ids": tuple(self.category_ids or range(len(self.class_names))),
            "has_category_ids": bool(self.category_ids),
            "skipped": tuple(self._renumbered(record, new_index) for *_, record in self._skipped),
            "warnings": tuple(f"{finding}: {examples(found)}." for finding, found in self._warnings.items()),
            "sources": tuple(dict.fromkeys(self.sources)),
            "label_files": tuple(map(self.label_files.get, kept)) if self.label_files else (),
        }

    def relative(self, text: object) -> str:
        """Return a path, or a text that starts with one, relative to the dataset's folder."""
        return str(text).removeprefix(f"{self.root}{os.sep}")

    def _areas(self, corners: NDArray[np.float32]) -> NDArray[np.float64]:
        with np.errstate(all="ignore"):
            areas = np.subtract(corners[:, 2], corners[:, 0], dtype=np.float64)
            areas *= np.subtract(corners[:, 3], corners[:, 1], dtype=np.float64)
        for first_row, stated in self._stated_areas:
            np.copyto(areas[first_row : first_row + len(stated)], stated, where=~np.isnan(stated))
        return areas

    def _checked_size(self, name: str, height: object, width: object) -> tuple[int, int] | None:
        size = parse_size(height, width)
        if size and max(size) > MAX_IMAGE_SIDE:
            self.warn(
                f"These images' sizes pass the limit of {MAX_IMAGE_SIDE:,} pixels a side, and are not used",
                name,
            )
            self.oversized = self.oversized or f"{name!r} is {size[1]:,} wide and {size[0]:,} high"
            return None
        return size

    def _measure(self, record: ListedImage) -> None:
        """Give an image the size of its file."""
        from anchorkit.data.pixels import read_image_size

        place = record.place
        searched = None
        if isinstance(place, ImageFinder):
            place = place.as_written(record.name) or (searched := place.search(record.name))
        try:
            record.size = self._checked_size(record.name, *read_image_size(place)) if place else None
        except AnchorkitError as error:
            self.warn("These images could not be read", str(error).rpartition(". ")[0])
        record.found_by_search = searched if record.size else None

    def _mark_copies(
        self,
        corners: NDArray[np.float32],
        label: NDArray[np.int64],
        order: NDArray[np.int64],
        offsets: NDArray[np.int64],
    ) -> None:
        """Mark the second copy of each image that is in the annotation files of two splits.

        Splits often number their images alike, so the name is not enough: file, size and boxes must agree.
        """

        def content(image: int) -> tuple[object, ...]:
            record = self.images[image]
            rows = order[offsets[image] : offsets[image + 1]]
            path = record.place.find(record.name) if isinstance(record.place, ImageFinder) else None
            return path, record.size, corners[rows].tobytes(), label[rows].tobytes()

        first_seen: dict[tuple[Path, str], int] = {}
        for image, record in enumerate(self.images):
            if isinstance(record.place, ImageFinder):
                first = first_seen.setdefault((record.place.base, record.name), image)
                if self.images[first].splits != record.splits and content(first) == content(image):
                    record.repeated = True
                    self.list_again(first, "".join(record.splits))

    def _screen(
        self,
        corners: NDArray[np.float32],
        oriented: NDArray[np.float32] | None,
        attributes: NDArray[np.int64],
        sizes: NDArray[np.float32],
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Skip each faulty box for its first fault, and return masks of usable boxes and ignore regions."""
        image, label, origin, number, kind = attributes.T
        faults = {
            Reason.REPEATED_IMAGE: np.array([record.repeated for record in self.images], bool)[image],
            Reason.NO_IMAGE_SIZE: sizes[:, 0] == 0,
            **geometry_faults(corners, sizes, oriented),
            Reason.CROWD: kind == Kind.IGNORE_REGION,
        }
        usable = np.ones(len(corners), bool)
        for reason, mask in faults.items():
            mask &= usable
            usable &= ~mask
            for row in np.flatnonzero(mask).tolist():
                values = corners[row] if oriented is None else oriented[row]
                box = ", ".join(f"{value:g}" for value in values.tolist())
                name = "ignore region" if label[row] == ANY_CLASS else self.class_names[label[row]]
                detail = size_advice() if reason is Reason.NO_IMAGE_SIZE else f"{name} at [{box}]"
                self.skip(reason, detail, int(origin[row]), int(number[row]), int(image[row]))
        if (count := overhanging(corners, sizes)[usable].sum()) > max(usable.sum() / 4, 10):
            self.warn(
                "Many boxes reach well past their image, so check the sizes and the order of the values",
                f"{count:,} of {usable.sum():,}",
            )
        return usable, faults[Reason.CROWD]

    def _renumbered(self, record: Skipped, new_index: NDArray[np.int64]) -> Skipped:
        if record.image_index is None:
            return record
        index = int(new_index[record.image_index])
        splits = self.images[record.image_index].splits
        return record._replace(image_index=index if index >= 0 else None, splits=splits)


def _offsets(image: NDArray[np.int64], image_count: int) -> NDArray[np.int64]:
    return np.concatenate([[0], np.cumsum(np.bincount(image, minlength=image_count))])
