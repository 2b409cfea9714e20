"""Looks up the images that a results file names, by id, path, file name or stem."""

from collections import defaultdict

from anchorkit.data import Dataset
from anchorkit.data.layout import canonical_split
from anchorkit.data.results import Results

_SPLIT_FOLDERS = 2  # A path's split is named this close to the file, as in val/images/1.jpg.


def candidate_images(results: Results, dataset: Dataset) -> list[list[list[int]]]:
    """Return, for each way to read the ids, the dataset's images that each of the results' may be."""
    names = _NameIndex(dataset)
    ids = defaultdict(list)
    for image, image_id in enumerate(dataset.image_ids):
        if image_id is not None:
            ids[str(image_id)].append(image)

    by_id, by_name = [], []
    for image_id, file_name in zip(results.image_ids, results.file_names, strict=True):
        with_id = [] if results.images_by_name else ids.get(image_id, [])
        with_name = names.find(file_name or image_id)
        if file_name:  # The id only chooses among images of that name.
            with_id = with_name = [image for image in with_name if image in with_id] or with_name
        by_id.append(with_id)
        by_name.append(with_name)
    return [by_name] if results.images_by_name or by_id == by_name else [by_id, by_name]


class _NameIndex:
    """Finds a dataset's images by a path, a file name or a stem."""

    def __init__(self, dataset: Dataset) -> None:
        self._listings = dataset.image_listings
        self._paths = [_parts(name) for name in dataset.image_names]
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_stem: dict[str, list[int]] = defaultdict(list)
        self._by_loose_stem: dict[str, list[int]] = defaultdict(list)
        for image, (*_, name) in enumerate(self._paths):
            self._by_name[name].append(image)
            self._by_stem[_stem(name)].append(image)
            self._by_loose_stem[_loose(_stem(name))].append(image)

    def find(self, path: str) -> list[int]:
        """Return the images that fit `path` best. Its folders choose among images of one name."""
        *folders, name = _parts(path)
        images = (
            self._by_name.get(name)
            or self._by_stem.get(name)
            or self._by_stem.get(_stem(name))
            or self._by_loose_stem.get(_loose(name))
            or self._by_loose_stem.get(_loose(_stem(name)), [])
        )
        if len(images) < 2 or not folders:
            return images
        splits = {canonical_split(folder) for folder in folders[-_SPLIT_FOLDERS:]}
        fits = [
            (not splits.isdisjoint(self._listings[image]), _shared_ending(folders, self._paths[image][:-1]))
            for image in images
        ]
        best = max(fits)
        return [image for image, fit in zip(images, fits, strict=True) if fit == best]


def _parts(path: str) -> list[str]:
    return path.replace("\\", "/").split("/")


def _stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def _loose(stem: str) -> str:
    """Ignore letter case and leading zeros. Ultralytics writes a numeric stem as a number."""
    return stem.lstrip("0") if stem.isdecimal() else stem.casefold()


def _shared_ending(folders: list[str], others: list[str]) -> int:
    """Count the last folders that two paths have in common."""
    count = 0
    while count < min(len(folders), len(others)) and folders[-1 - count] == others[-1 - count]:
        count += 1
    return count
