"""Resize rules, which say how an image becomes the network's input. Anchor sizes are in input pixels."""

from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple, Protocol, Self, runtime_checkable

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from anchorkit.geometry import oriented
from anchorkit.limits import MAX_IMAGE_SIDE
from anchorkit.part import Part, declared

Side = Annotated[int, msgspec.Meta(ge=1, le=MAX_IMAGE_SIDE)]


class Placement(NamedTuple):
    """Where N images land in the network's input. Each field is (N, 2) int64: vertical, then horizontal."""

    original: NDArray[np.int64]
    resized: NDArray[np.int64]
    padded: NDArray[np.int64]
    origin: NDArray[np.int64]  # the padding above and to the left

    def to_input(self, boxes: NDArray[np.float32], images: ArrayLike = 0) -> NDArray[np.float32]:
        """Map (G, 4) xyxy or (G, 5) oriented boxes from original to input pixels.

        `images` is each box's image, or one for all. Oriented boxes come out regularized.
        """
        scale, shift = self._transform(images)
        if boxes.shape[-1] == 5:
            return _moved(boxes, scale[..., :2], shift[..., :2])
        return boxes * scale + shift

    def to_original(self, boxes: NDArray[np.float32], images: ArrayLike = 0) -> NDArray[np.float32]:
        """Undo `to_input`."""
        scale, shift = self._transform(images)
        if boxes.shape[-1] == 5:
            return _moved(boxes, 1 / scale[..., :2], -shift[..., :2] / scale[..., :2])
        return (boxes - shift) / scale

    def _transform(self, images: ArrayLike) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        xyxy = [1, 0, 1, 0]
        rows = np.asarray(images)
        scale = self.resized.astype(np.float32) / self.original.astype(np.float32)
        return scale[:, xyxy][rows], self.origin.astype(np.float32)[:, xyxy][rows]


class ResizeTraits(NamedTuple):
    """What a resize rule may declare.

    Attributes:
        description: the rule in a few words, for reports.
        nominal_size: the size from which `at` makes this rule, where that is not its `input_size`.
        pad_multiple: padding makes the input's sides multiples of this. It is None for a fixed input.
    """

    description: str | None = None
    nominal_size: int | None = None
    pad_multiple: int | None = None


@runtime_checkable
class Resize(Protocol):
    """Decides where an image lands in the network's input. It may also declare `ResizeTraits`."""

    @property
    def input_size(self) -> tuple[int, int]:
        """The height and width of the largest landscape input, padding included."""

    def place(self, image_sizes: ArrayLike) -> Placement:
        """Apply the rule to (N, 2) heights and widths, each image as a batch of one."""

    def at(self, size: int | tuple[int, int]) -> "Resize":
        """Return the same rule for another size: one number, or (height, width)."""


@dataclass(frozen=True)
class ShortSide(Part):
    """Scale the short side to `short_side` unless the long one would pass `max_long_side`, then pad.

    Attributes:
        round_sides: "down" as in torchvision, or "nearest" as in detectron2.
        pad_multiple: padding, to the right and below, makes the sides multiples of this.
    """

    short_side: Side = 800
    max_long_side: Side = 1333
    round_sides: Literal["down", "nearest"] = "nearest"
    pad_multiple: Side = 32

    @property
    def input_size(self) -> tuple[int, int]:
        height, width = self.place([(self.short_side, self.max_long_side)]).padded[0].tolist()
        return height, width

    @property
    def nominal_size(self) -> int:
        return self.short_side

    @property
    def description(self) -> str:
        return f"short side {self.short_side}, long side at most {self.max_long_side}"

    def place(self, image_sizes: ArrayLike) -> Placement:
        sizes = _as_rows(image_sizes)
        scale = np.minimum(self.short_side / sizes.min(axis=1), self.max_long_side / sizes.max(axis=1))
        resized = _whole(sizes * scale[:, None] + (0.5 if self.round_sides == "nearest" else 0))
        return _padded(sizes, resized, self.pad_multiple)

    def at(self, size: int | tuple[int, int]) -> Self:
        if isinstance(size, int):
            size = size, round(size * self.max_long_side / self.short_side)
        return replace(self, short_side=min(size), max_long_side=max(size))


@dataclass(frozen=True)
class _FixedInput(Part):
    input_size: tuple[Side, Side]

    _verb = ""

    @property
    def description(self) -> str:
        return "{} to {} × {}".format(self._verb, *self.input_size)

    def at(self, size: int | tuple[int, int]) -> Self:
        return replace(self, input_size=(size, size) if isinstance(size, int) else size)


@dataclass(frozen=True)
class Stretch(_FixedInput):
    """Stretch every image to `input_size` (height, width)."""

    _verb = "stretched"

    def place(self, image_sizes: ArrayLike) -> Placement:
        sizes = _as_rows(image_sizes)
        padded = np.tile(self.input_size, (len(sizes), 1))
        return Placement(sizes, padded, padded, np.zeros_like(sizes))


@dataclass(frozen=True)
class Letterbox(_FixedInput):
    """Fit every image inside `input_size` (height, width), keep its aspect, and pad evenly."""

    _verb = "letterboxed"

    def place(self, image_sizes: ArrayLike) -> Placement:
        sizes = _as_rows(image_sizes)
        padded = np.tile(self.input_size, (len(sizes), 1))
        resized = _whole(np.round(sizes * (padded / sizes).min(axis=1, keepdims=True)))
        return Placement(sizes, resized, padded, (padded - resized) // 2)


@dataclass(frozen=True)
class CornerLetterbox(_FixedInput):
    """Fit every image inside `input_size` (height, width), and pad right and below, as YOLOX does."""

    _verb = "letterboxed"

    def place(self, image_sizes: ArrayLike) -> Placement:
        sizes = _as_rows(image_sizes)
        padded = np.tile(self.input_size, (len(sizes), 1))
        resized = _whole(sizes * (padded / sizes).min(axis=1, keepdims=True))
        return Placement(sizes, resized, padded, np.zeros_like(sizes))


@dataclass(frozen=True)
class PaddedStretch(Part):
    """Stretch every image to `size` (height, width), then pad right and below to multiples of a number."""

    size: tuple[Side, Side]
    pad_multiple: Side = 32

    @property
    def input_size(self) -> tuple[int, int]:
        height, width = self.place([self.size]).padded[0].tolist()
        return height, width

    @property
    def description(self) -> str:
        return "stretched to {} × {}, and padded to {} × {}".format(*self.size, *self.input_size)

    def place(self, image_sizes: ArrayLike) -> Placement:
        sizes = _as_rows(image_sizes)
        return _padded(sizes, np.tile(self.size, (len(sizes), 1)), self.pad_multiple)

    def at(self, size: int | tuple[int, int]) -> Self:
        return replace(self, size=(size, size) if isinstance(size, int) else size)


@dataclass(frozen=True)
class Rescale(Part):
    """Scale every image by `factor`, whatever its size, then pad. A factor of 1 is no resize at all.

    It has no largest input, so `input_size` is that of an 800 × 1333 image. Given a size, it is `ShortSide`.
    """

    factor: Annotated[float, msgspec.Meta(gt=0, le=16)] = 1.0
    pad_multiple: Side = 32

    @property
    def input_size(self) -> tuple[int, int]:
        height, width = self.place([(800, 1333)]).padded[0].tolist()
        return height, width

    @property
    def nominal_size(self) -> int:
        return self.input_size[0]

    @property
    def description(self) -> str:
        return "not resized" if self.factor == 1 else f"scaled by {self.factor:g}"

    def place(self, image_sizes: ArrayLike) -> Placement:
        sizes = _as_rows(image_sizes)
        return _padded(sizes, _whole(sizes * self.factor + 0.5), self.pad_multiple)

    def at(self, size: int | tuple[int, int]) -> ShortSide:
        return ShortSide(pad_multiple=self.pad_multiple).at(size)


def nominal_size(resize: Resize) -> int | tuple[int, int]:
    """Return the size that a user would give as `image_size` to get this rule."""
    return declared(ResizeTraits, resize).nominal_size or resize.input_size


def describe_resize(resize: Resize) -> str:
    """Return the rule in a few words."""
    return declared(ResizeTraits, resize).description or "input {} × {}".format(*resize.input_size)


def stretch(size: tuple[int, int], pad_multiple: int = 1) -> Stretch | PaddedStretch:
    """Return the simplest rule that stretches to `size` (height, width), and pads to multiples."""
    return PaddedStretch(size, pad_multiple) if any(side % pad_multiple for side in size) else Stretch(size)


def _moved(
    boxes: NDArray[np.float32], scale: NDArray[np.floating], shift: NDArray[np.floating]
) -> NDArray[np.float32]:
    """Return (G, 5) oriented boxes after a (..., 2) scale and then a shift, each in x and y."""
    matrix = np.concatenate([scale[..., None] * np.eye(2), shift[..., None]], axis=-1)
    return oriented.transformed(boxes, matrix).astype(np.float32)


def _padded(sizes: NDArray[np.int64], resized: NDArray[np.int64], multiple: int) -> Placement:
    return Placement(sizes, resized, -(-resized // multiple) * multiple, np.zeros_like(sizes))


def _as_rows(image_sizes: ArrayLike) -> NDArray[np.int64]:
    return np.asarray(image_sizes, np.int64).reshape(-1, 2)


def _whole(sides: NDArray[np.floating]) -> NDArray[np.int64]:
    return sides.astype(np.int64).clip(min=1)
