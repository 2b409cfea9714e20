"""images.json: which images a run trained and validated on, and how they are recognised in any dataset."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from anchorkit.data import Dataset
from anchorkit.data.class_names import listed
from anchorkit.data.images import image_key
from anchorkit.data.layout import file_name
from anchorkit.data.splits import Mask, TrainingSplit, select_split
from anchorkit.runs.fingerprint import box_digests, digest, image_digests
from anchorkit.text import counted

_NO_BOXES = digest()
_LAYOUT_TOLERANCE = 5


class ImageRecord(msgspec.Struct, frozen=True, array_like=True):
    """What a run stores about an image.

    Attributes:
        boxes: a digest of its boxes and their classes.
        content: a digest of its file, or "" if that is unknown.
        layout: how many boxes it has, and their mean xyxy in thousandths of its sides. A resize keeps these.
    """

    name: str
    boxes: str
    content: str = ""
    layout: tuple[int, ...] = ()

    @property
    def stem(self) -> str:
        return image_key(file_name(self.name))


def image_records(dataset: Dataset) -> list[ImageRecord]:
    """Return a record of each image, for which its file is read."""
    counts = np.diff(dataset.offsets)
    sums = np.zeros((len(dataset), 4))
    np.add.at(sums, dataset.box_images, dataset.boxes)
    means = 1000 * sums / (np.tile(dataset.image_sizes[:, ::-1], 2) * counts[:, None]).clip(min=1)
    layouts = map(tuple, np.column_stack([counts, means]).round().clip(-1e9, 1e9).astype(int).tolist())
    return list(map(ImageRecord, dataset.image_names, box_digests(dataset), image_digests(dataset), layouts))


class RunImages(msgspec.Struct, kw_only=True):
    """The images of a run's dataset, by their use.

    Attributes:
        unused: the rest of the dataset, such as its test split.
        earlier: other images that the weights were trained on: in the run that this one was fine-tuned from,
            or before the data changed.
    """

    training: list[ImageRecord] = []
    validation: list[ImageRecord] = []
    unused: list[ImageRecord] = []
    earlier: list[ImageRecord] = []

    @staticmethod
    def of_split(images: Sequence[ImageRecord], split: TrainingSplit, before: "RunImages") -> "RunImages":
        """Return the record of a run on these images, whose weights had the history `before`."""
        training = [images[index] for index in split.training.tolist()]
        unused = np.setdiff1d(np.arange(len(images)), np.append(split.training, split.validation))
        recognised = [images[index] for index in np.flatnonzero(before.trained_among(images)).tolist()]
        current = {*training, *(ImageRecord(image.name, image.boxes) for image in training)}
        earlier = dict.fromkeys([*before.training, *before.earlier, *recognised])
        return RunImages(
            training=training,
            validation=[images[index] for index in split.validation.tolist()],
            unused=[images[index] for index in unused.tolist()],
            earlier=[image for image in earlier if image not in current],
        )

    def complete(self, dataset: Dataset) -> "RunImages":
        """Return this record. Only those of older formats need the dataset to fill them in."""
        return self

    def trained_on(self, dataset: Dataset, split: str = "all") -> Mask:
        """Return, for each image of the dataset's split, whether the run's weights were trained on it."""
        return self.trained_among(image_records(select_split(dataset, split)))

    def trained_among(self, images: Sequence[ImageRecord]) -> Mask:
        """Return which of these images the run's weights were trained on."""
        trained = [*self.training, *self.earlier]
        found = find_images(images, [*trained, *self.validation, *self.unused])
        return (found >= 0) & (found < len(trained))

    def held_out_among(self, images: Sequence[ImageRecord]) -> Mask:
        """Return which of these images the run validated on, and did not train on."""
        others = [*self.training, *self.unused]
        return find_images(images, [*others, *self.validation]) >= len(others)

    def changes_in(self, images: Sequence[ImageRecord]) -> str:
        """Say how these images differ from those of the run's dataset."""
        before = list(dict.fromkeys([*self.training, *self.validation, *self.unused]))
        if not before:  # Format 1 lists none.
            return "other boxes or images"
        unchanged = set(before) & set(images)
        before = [image for image in before if image not in unchanged]
        images = [image for image in images if image not in unchanged]
        found = find_images(images, before, same_dataset=True).tolist()
        pairs = [(before[at], image) for at, image in zip(found, images, strict=True) if at >= 0]
        groups = {
            "gone or unreadable": [before[at].name for at in np.setdiff1d(np.arange(len(before)), found)],
            "new": [image.name for at, image in zip(found, images, strict=True) if at < 0],
            "with other boxes": [now.name for old, now in pairs if old.boxes != now.boxes],
            "whose file has changed": [
                now.name for old, now in pairs if old.content not in ("", now.content)
            ],
        }
        parts = [
            f"{counted(len(names), 'image')} {how} ({listed(names)})"
            for how, names in groups.items()
            if names
        ]
        return "; ".join(parts) or "other angles or ignore regions, or images in another split or order"


def find_images(
    images: Sequence[ImageRecord], known: Sequence[ImageRecord], *, same_dataset: bool = False
) -> NDArray[np.int64]:
    """Return the index in `known` of each image, or -1. Of equally good matches, the first wins.

    An image is recognised by its file's bytes, or else by its name and boxes, or else by boxes that no other
    image has. So it can be moved, renamed, relabelled, re-encoded or resized. Unrelated datasets share names
    such as 1.jpg, so a name alone counts only if the two are evidently the same dataset.
    """
    found = np.full(len(images), -1)

    def match(key: Callable[[ImageRecord], Hashable], *, unique: bool = False) -> None:
        unmatched = np.flatnonzero(found < 0).tolist()
        if not unmatched:
            return
        keys = list(map(key, known))
        first = {keys[at]: at for at in reversed(range(len(keys))) if keys[at]}
        if unique:
            taken = set(found.tolist())
            counts = Counter([*keys, *map(key, images)])
            first = {value: at for value, at in first.items() if counts[value] == 2 and at not in taken}
        found[unmatched] = [first.get(key(images[index]), -1) for index in unmatched]

    match(lambda image: image.content)
    match(lambda image: image.boxes != _NO_BOXES and (image.name, image.boxes))
    match(lambda image: image.boxes != _NO_BOXES and (image.stem, image.boxes))
    match(lambda image: image.boxes != _NO_BOXES and image.boxes, unique=True)
    _match_layouts(images, known, found)
    if (found < 0).any() and (same_dataset or _is_same_dataset(images, known, found)):
        match(lambda image: image.name, unique=True)
        match(lambda image: image.stem, unique=True)
    return found


def _match_layouts(
    images: Sequence[ImageRecord], known: Sequence[ImageRecord], found: NDArray[np.int64]
) -> None:
    """Fill in `found` for images that have a known name, and as many boxes in nearly the same places."""
    namesakes: dict[Hashable, list[tuple[int, ...]]] = defaultdict(list)
    for at, image in enumerate(known):
        if len(image.layout) == 5 and image.layout[0]:
            namesakes[image.stem, image.layout[:1]].append((at, *image.layout[1:]))
    tables = {key: np.array(rows) for key, rows in namesakes.items()}
    for index in np.flatnonzero(found < 0).tolist():
        image = images[index]
        if (table := tables.get((image.stem, image.layout[:1]))) is not None:
            distances = np.abs(table[:, 1:] - image.layout[1:]).max(axis=1)
            if distances.min() <= _LAYOUT_TOLERANCE:
                found[index] = table[distances.argmin(), 0]


def _is_same_dataset(
    images: Sequence[ImageRecord], known: Sequence[ImageRecord], found: NDArray[np.int64]
) -> bool:
    """Tell whether most of the labelled images that bear a known name were recognised by more than that."""
    stems = {image.stem for image in known}
    namesakes = [image.stem in stems and image.boxes != _NO_BOXES for image in images]
    return bool(2 * (found[namesakes] >= 0).sum() > sum(namesakes))
