"""Checks of images' sizes against their boxes, which show when a size is transposed or another image's."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from anchorkit.data.images import ImageFinder
from anchorkit.errors import AnchorkitError
from anchorkit.text import option

_SLACK = 2  # Pixels by which rounding, or counting from 1, may carry a box past the edge.

Warn = Callable[[str, object], None]


@dataclass(slots=True)
class ListedImage:
    """An image, as a reader describes it to the builder."""

    name: str
    size: tuple[int, int] | None
    """Height and width. An image that has none is left out of the dataset."""
    place: Path | ImageFinder | None
    splits: tuple[str, ...]
    id: int | str | None
    stated: bool = False
    """Whether the size is from the annotations."""
    found_by_search: Path | None = None
    """The file that gave the size, if it was not where the name says and had to be searched for."""
    repeated: bool = False
    """Whether it is a second copy of an image of another split."""


def doubtful_images() -> str:
    """Return the warning for files that have an image's name, and may be other images."""
    return f"These images were found by name alone, and may be wrong as most are missing {_see_images()}"


def _see_images() -> str:
    return f"(see the {option('images')} option)"


def review_sizes(
    images: list[ListedImage],
    owners: NDArray[np.int64],
    boxes: NDArray[np.float32],
    default: tuple[int, int] | None,
    warn: Warn,
) -> None:
    """Correct the sizes that (G, 4) xyxy boxes disprove, or warn. `owners` (G,) gives each box's image."""
    finite = np.isfinite(boxes).all(axis=1)
    owners, boxes = owners[finite], boxes[finite]
    sizes = np.array([record.size or (0, 0) for record in images]).reshape(-1, 2)
    reach = np.zeros((len(images), 2), np.float32)  # The height and width that each image's boxes need.
    np.maximum.at(reach[:, 0], owners, boxes[:, 3])  # One axis at a time is many times as quick.
    np.maximum.at(reach[:, 1], owners, boxes[:, 2])
    reach -= _SLACK
    outside = (boxes[:, [1, 0]] >= sizes[owners]).any(axis=1)
    lost = np.bincount(owners[outside], minlength=len(images))
    _undo_transposes(images, sizes, reach, lost > 0, warn)
    _review_searched_files(images, reach, lost, np.bincount(owners, minlength=len(images)), default, warn)


def _undo_transposes(
    images: list[ListedImage],
    sizes: NDArray[np.int64],
    reach: NDArray[np.float32],
    loses_boxes: NDArray[np.bool_],
    warn: Warn,
) -> None:
    """Swap the height and width of images whose boxes and files show that they are transposed.

    Tools often state a photograph's stored size, though its boxes were drawn on the upright image.
    """
    may_turn = (reach <= sizes[:, ::-1]).all(axis=1) & (sizes[:, 0] != sizes[:, 1])
    may_turn &= np.array([record.stated for record in images], bool)
    must_turn = may_turn & (reach > sizes).any(axis=1)

    def turn(index: int) -> bool:
        record = images[index]
        height, width = sizes[index].tolist()
        upright = _upright_size(record)
        if upright == (width, height):
            record.size = upright
            warn(
                "These images' stated sizes are transposed, as by EXIF rotation, so the file's size is used",
                record.name,
            )
        elif upright is None and loses_boxes[index]:
            warn(f"These images' boxes fit only if their size is transposed {_see_images()}", record.name)
        return record.size != (height, width)

    if sum(map(turn, np.flatnonzero(must_turn).tolist())):
        # The same tool wrote the other sizes, so their files are now worth opening too.
        for index in np.flatnonzero(may_turn & ~must_turn).tolist():
            turn(index)


def _upright_size(record: ListedImage) -> tuple[int, int] | None:
    from anchorkit.data.pixels import read_image_size

    path = record.place.find(record.name) if isinstance(record.place, ImageFinder) else record.place
    try:
        return read_image_size(path) if path else None
    except AnchorkitError:
        return None


def _review_searched_files(
    images: list[ListedImage],
    reach: NDArray[np.float32],
    lost: NDArray[np.int64],
    counts: NDArray[np.int64],
    default: tuple[int, int] | None,
    warn: Warn,
) -> None:
    """Warn of files found by a search that seem to be other images, or use the default size instead."""
    searched = [index for index, record in enumerate(images) if record.found_by_search]
    absent = sum(
        not (record.stated or record.found_by_search) and record.size in (None, default) for record in images
    )
    for index in searched:
        record = images[index]
        assert record.size
        file = f"{record.found_by_search} ({record.size[0]}x{record.size[1]})"
        if default and 0 < lost[index] == counts[index] and (reach[index] <= default).all():
            record.size = default
            record.place = None
            warn(
                "These files are too small for their image's boxes, so the default size is used",
                file,
            )
        elif lost[index] or (reach[index] > 1.5 * np.array(record.size)).any():
            warn(
                f"These images were found by name alone, and their size puts boxes outside {_see_images()}",
                file,
            )
        elif absent >= len(searched) and record.size != default:
            warn(doubtful_images(), file)
