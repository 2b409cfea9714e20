"""The columnar `Dataset` that every reader returns."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anchorkit.data.arrays import read_arrays
from anchorkit.data.images import ImagePaths
from anchorkit.data.layout import LabelFile, canonical_split, lists_split, no_such_split, ordered_splits
from anchorkit.data.screen import Skipped
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath

T = TypeVar("T")


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """N images and their G usable boxes. Image `i` owns rows `offsets[i]:offsets[i + 1]`, in file order.

    Every box annotation of the input is either a row of `boxes` or a record in `skipped`.
    """

    image_names: tuple[str, ...]
    image_paths: ImagePaths
    """Each image's file, or None if it is not found. A file is looked up only when it is indexed."""
    image_ids: tuple[int | str | None, ...]
    """Each image's COCO id, or None. The files of two splits may use the same ids."""
    image_sizes: NDArray[np.int64]
    """(N, 2): height and width in pixels."""
    image_listings: tuple[tuple[str, ...], ...]
    """All the splits that list each image."""

    boxes: NDArray[np.float32]
    """(G, 4): xyxy in the image's pixels, finite and of positive size. They enclose any oriented labels."""
    labels: NDArray[np.int64]
    """(G,): indices into `class_names`."""
    offsets: NDArray[np.int64]
    """(N + 1,): where each image's rows start, and then G."""
    box_origins: NDArray[np.int64]
    """(G, 2): an index into `origins`, and the line or id. `box_location` returns them as text."""
    origins: tuple[str, ...]
    """The starts of locations, such as "labels/a.txt, line"."""

    crowd_boxes: NDArray[np.float32]
    """(R, 4): crowd and ignore regions, laid out as `boxes` are. Each is also in `skipped`."""
    crowd_labels: NDArray[np.int64]
    """(R,): indices into `class_names`, or `ANY_CLASS` (-1) for a region that applies to every class."""
    crowd_offsets: NDArray[np.int64]
    """(N + 1,): where each image's regions start, and then R."""

    class_names: tuple[str, ...]
    """The name of each label."""
    category_ids: tuple[int, ...]
    """The id that the annotations give each class, as COCO and Hugging Face do, or else its label."""
    skipped: tuple[Skipped, ...]
    """The annotations that are not among `boxes`, each with its reason and location."""
    warnings: tuple[str, ...]
    """Sentences about doubtful images and files."""
    sources: tuple[Path, ...]
    """The annotation files that were read."""
    label_files: tuple[LabelFile | None, ...] = ()
    """Each image's label file. It is empty unless the labels are YOLO's."""
    has_category_ids: bool = False
    """Whether `category_ids` come from the annotations."""
    areas: NDArray[np.float64] = field(default_factory=lambda: np.zeros(0), kw_only=True)
    """(G,): the area in square pixels by which AP sizes each box: COCO's `area`, or else the box's own."""
    difficult: NDArray[np.bool_] = field(default_factory=lambda: np.zeros(0, bool), kw_only=True)
    """(G,): the boxes that VOC or DOTA marks as difficult. They are trained on, but AP ignores them."""
    oriented_boxes: NDArray[np.float32] | None = field(default=None, kw_only=True)
    """(G, 5): cx, cy, w, h in pixels and an angle in clockwise radians, or None if labels have no angles."""

    def __post_init__(self) -> None:
        if self.oriented_boxes is not None and len(self.oriented_boxes) != len(self.boxes):
            raise AnchorkitError(
                f"oriented_boxes has {len(self.oriented_boxes)} rows for {len(self.boxes)} boxes. Give one "
                "for each, or None."
            )
        if len(self.areas) != len(self.boxes):
            sides = self.boxes[:, 2:].astype(np.float64) - self.boxes[:, :2]
            object.__setattr__(self, "areas", sides.prod(axis=1))
        if len(self.difficult) != len(self.boxes):
            object.__setattr__(self, "difficult", np.zeros(len(self.boxes), bool))

    @staticmethod
    def from_arrays(
        boxes: Sequence[ArrayLike],
        image_sizes: ArrayLike,
        labels: Sequence[ArrayLike] | None = None,
        *,
        class_names: Sequence[str] | None = None,
        iscrowd: Sequence[ArrayLike] | None = None,
        image_names: Sequence[str] | None = None,
        image_paths: Sequence[StrPath | None] | None = None,
        image_splits: Sequence[str] | None = None,
    ) -> "Dataset":
        """Build a dataset from one array of boxes for each image. Bad boxes are skipped, as in a file.

        Args:
            boxes: For each image, (n, 4) xyxy in pixels, or (n, 5) oriented boxes.
            image_sizes: (N, 2) heights and widths in pixels, or one pair for all images.
            labels: For each image, (n,) classes counted from 0. By default every box is of class 0.
            class_names: The name of each label. By default it is the label's number.
            iscrowd: For each image, (n,) flags that are true for crowd regions.
            image_names: Each image's name. By default it is its file's name, or "image 0" and so on.
            image_paths: Each image's file, which is needed to train or draw.
            image_splits: Each image's split, such as "train" or "val".
        """
        columns = labels, class_names, iscrowd, image_names, image_paths, image_splits
        return Dataset(**read_arrays(boxes, image_sizes, *columns).columns())

    def __len__(self) -> int:
        return len(self.image_names)

    def __repr__(self) -> str:
        kind = "boxes" if self.oriented_boxes is None else "oriented boxes"
        counts = f"{len(self)} images, {len(self.boxes)} {kind}, {len(self.class_names)} classes"
        return f"Dataset({counts}, {len(self.skipped)} skipped)"

    @cached_property
    def image_splits(self) -> tuple[str, ...]:
        """Each image's split: "train", "val", "test", another name, or "". If it has several, the first."""
        return tuple(listing[0] if listing else "" for listing in self.image_listings)

    @cached_property
    def splits(self) -> tuple[str, ...]:
        """The names of all splits: train, val and test, then the others by name."""
        return ordered_splits(name for listing in set(self.image_listings) for name in listing)

    @cached_property
    def box_images(self) -> NDArray[np.int64]:
        """(G,): the index of each box's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.offsets))

    @property
    def skipped_counts(self) -> dict[str, int]:
        """The number of skipped records for each reason, commonest first."""
        return dict(Counter(record.reason for record in self.skipped).most_common())

    def box_location(self, box: int) -> str:
        """Return where row `box` was read, such as "labels/a.txt, line 3" or "a.json, annotation id 17"."""
        origin, number = self.box_origins[box]
        return f"{self.origins[origin]} {number}"

    def split(self, name: str) -> "Dataset":
        """Return the images that a split lists, with that split's skipped records."""
        wanted = canonical_split(name)
        if not lists_split(self.splits, wanted):
            raise AnchorkitError(no_such_split(name, self.splits))
        part = self.subset([lists_split(listing, wanted) for listing in self.image_listings])
        imageless = [r for r in self.skipped if r.image_index is None and lists_split(r.splits, wanted)]
        return replace(part, image_listings=((wanted,),) * len(part), skipped=(*part.skipped, *imageless))

    def subset(self, image_indices: ArrayLike) -> "Dataset":
        """Return the images that indices or a mask select, with their boxes and skipped records."""
        chosen = np.asarray(image_indices)
        chosen = np.arange(len(self))[chosen if chosen.size else []]
        rows, offsets = _gather(self.offsets, chosen)
        crowd_rows, crowd_offsets = _gather(self.crowd_offsets, chosen)
        indices = chosen.tolist()
        new_index: dict[Any, int] = {old: new for new, old in enumerate(indices)}

        def pick(column: tuple[T, ...]) -> tuple[T, ...]:
            return tuple(column[i] for i in indices)

        return replace(
            self,
            image_names=pick(self.image_names),
            image_paths=ImagePaths(pick(self.image_paths.names), pick(self.image_paths.places)),
            image_ids=pick(self.image_ids),
            image_sizes=self.image_sizes[chosen],
            image_listings=pick(self.image_listings),
            boxes=self.boxes[rows],
            oriented_boxes=None if self.oriented_boxes is None else self.oriented_boxes[rows],
            labels=self.labels[rows],
            areas=self.areas[rows],
            difficult=self.difficult[rows],
            offsets=offsets,
            box_origins=self.box_origins[rows],
            crowd_boxes=self.crowd_boxes[crowd_rows],
            crowd_labels=self.crowd_labels[crowd_rows],
            crowd_offsets=crowd_offsets,
            label_files=self.label_files and pick(self.label_files),
            skipped=tuple(
                record._replace(image_index=new_index[record.image_index])
                for record in self.skipped
                if record.image_index in new_index
            ),
        )

    def with_boxes(self, keep: NDArray[np.bool_]) -> "Dataset":
        """Return the same images and ignore regions, with only the boxes of a (G,) mask."""
        return replace(
            self,
            boxes=self.boxes[keep],
            oriented_boxes=None if self.oriented_boxes is None else self.oriented_boxes[keep],
            labels=self.labels[keep],
            areas=self.areas[keep],
            difficult=self.difficult[keep],
            offsets=np.concatenate([[0], np.cumsum(keep)])[self.offsets],
            box_origins=self.box_origins[keep],
        )


def _gather(
    offsets: NDArray[np.int64], images: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the rows that `images` own, and the offsets into those rows."""
    counts = np.diff(offsets)[images]
    new_offsets = np.concatenate([[0], np.cumsum(counts)])
    return np.arange(new_offsets[-1]) + np.repeat(offsets[images] - new_offsets[:-1], counts), new_offsets
