"""The file or folder that the user gave, with what every reader needs to know about it."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from anchorkit.data.builder import Builder
from anchorkit.data.images import ImageFinder, ImageFolder
from anchorkit.data.layout import (
    examples,
    lists_split,
    no_such_split,
    ordered_splits,
    split_of,
    suffix_of,
    walk,
)
from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_VIDEO_FRAMES

_ANNOTATION_FOLDERS = re.compile(r"(?i)annotations?|labels|images|labeltxt.*|label_2|wider_face_split")
_LONE_FILES = 20
_IMAGE_SEARCH_DEPTH = 3  # Reaches data/train/images, without searching a whole home folder.


@dataclass(frozen=True)
class Source:
    """A file or a folder, and the options that say how to read it."""

    path: Path
    split: str | None
    images: Path | None
    box_format: str | None = None
    claimed: set[Path] = field(default_factory=set)
    """The files that are known to be of another format, which `files` leaves out."""

    @cached_property
    def is_folder(self) -> bool:
        """Whether a folder was given."""
        return self.path.is_dir()

    @cached_property
    def root(self) -> Path:
        """The dataset's folder: the one given, or the one around "annotations" if that was given."""
        folder = self.path if self.is_folder else self.path.parent
        return folder.parent if _ANNOTATION_FOLDERS.fullmatch(folder.name) else folder

    @cached_property
    def _files(self) -> dict[str, list[Path]]:
        by_suffix = defaultdict(list)
        for path in walk(self.path) if self.is_folder else [self.path]:
            by_suffix[suffix_of(path)].append(path)
        return by_suffix

    def files(self, *suffixes: str) -> list[Path]:
        """Return the files given that have one of these extensions."""
        return [path for suffix in suffixes for path in self._files[suffix] if path not in self.claimed]

    def lone_files(self, *suffixes: str) -> list[Path]:
        """Return the files with these extensions that may hold a whole split.

        They are those in a folder with few of their kind, and those named for a split or for annotations.
        Opening every image's label file to find out would be slow.
        """
        files = self.files(*suffixes)
        folders = [str(path)[: -len(path.name)] for path in files]
        counts = Counter(folders)
        return [
            path
            for path, folder in zip(files, folders, strict=True)
            if counts[folder] <= _LONE_FILES
            or re.search(r"(?i)annotations|_gt\b|^(train|val|test)\D", path.name)
        ]

    @cached_property
    def image_folder(self) -> ImageFolder:
        """The folder in which images are searched for."""
        return ImageFolder(self.images) if self.images else ImageFolder(self.root, _IMAGE_SEARCH_DEPTH)

    def finder(self, folder: Path, split: str) -> ImageFinder:
        """Return the finder of the images that annotations in `folder` name."""
        return ImageFinder(self.images or folder, self.image_folder, split)

    def split_in(self, name: str) -> str:
        """Return the split that the folders in an image's name give it, or ""."""
        return split_of(PurePosixPath(name.replace("\\", "/")).parent, PurePosixPath())

    def warn_of_unread(self, suffixes: tuple[str, ...], recognised: list[Path], builder: Builder) -> None:
        """Warn of the other files with these extensions, since one may be a damaged part of the dataset."""
        for path in sorted(set(self.files(*suffixes)) - set(recognised)):
            builder.warn("These files were not read as annotations", path)

    def splits_to_read(self, available: Iterable[str]) -> set[str]:
        """Return those of `available` that the split option selects."""
        splits = set(available)
        if self.split is None:
            return splits
        if not lists_split(splits, self.split):
            raise AnchorkitError(f"{self.path}: {no_such_split(self.split, ordered_splits(splits))}")
        return {split for split in splits if lists_split([split], self.split)}

    def selected_files(self, files: list[Path]) -> dict[Path, str]:
        """Return the split of each file that the split option selects."""
        splits = self.with_splits(files)
        wanted = self.splits_to_read(splits.values())
        return {file: split for file, split in splits.items() if split in wanted}

    def with_splits(self, files: list[Path], may_list_splits: bool = False) -> dict[Path, str]:
        """Return the split of each file that holds many images' annotations, train first.

        Two files of one split in one folder are more often two versions than two halves, so that is refused.
        With `may_list_splits`, the split that was asked for may be named inside a file.
        """
        splits = {file: split_of(file, self.root) for file in files}
        wanted = set(splits.values()) if may_list_splits else self.splits_to_read(splits.values())
        rivals = defaultdict(list)
        for file, split in splits.items():
            rivals[file.parent, split].append(file.name)
        for (folder, split), names in rivals.items():
            if len(names) > 1 and split in wanted:
                raise AnchorkitError(
                    f"{folder}: {examples(names)} could each be the annotations. Give one of the files."
                )
        order = [*ordered_splits(splits.values()), ""]
        return dict(sorted(splits.items(), key=lambda item: order.index(item[1])))


class UniqueImages:
    """Refuses two files of one folder and split that describe the same image, as two versions would."""

    def __init__(self) -> None:
        self._files: dict[tuple[Path, str, str], Path] = {}

    def add(self, path: Path, split: str, image_name: str) -> None:
        """Record that the file `path` describes an image."""
        first = self._files.setdefault((path.parent, split, image_name), path)
        if first != path:
            raise AnchorkitError(
                f"{first} and {path.name} both describe {image_name!r}. Give one of the files."
            )


def check_frame_count(path: Path, count: int) -> None:
    """Refuse videos that declare too many frames, since each frame becomes an image even if it has no box."""
    if count > MAX_VIDEO_FRAMES:
        raise AnchorkitError(
            f"{path}: the videos have {count:,} frames, past the limit of {MAX_VIDEO_FRAMES:,}. "
            "Correct the count, or give fewer videos."
        )
