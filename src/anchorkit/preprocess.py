"""The one path from an image file, a Pillow image or an array to a network's input.

Training, prediction, evaluation and the audit all use it, so a model sees the same pixels in each.
"""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from anchorkit.data import Dataset
from anchorkit.data.pixels import open_image, to_eight_bits, upright_rgb
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.geometry import clipping, oriented
from anchorkit.geometry.grid import Size
from anchorkit.geometry.resize import Letterbox, Placement, Resize
from anchorkit.interop.weights.trained import GREY, Interpolation, Pixels
from anchorkit.text import option

__all__ = [
    "GREY",
    "NetworkInput",
    "SourceImage",
    "as_tensor",
    "dataset_image",
    "input_batch",
    "open_dataset_image",
    "padded_batch",
    "place",
    "prepare",
    "resized_pixels",
    "to_rgb",
]

_ASPECT_TOLERANCE = 0.02
_FLOAT_TOLERANCE = 1e-3  # Resizing or colour conversion can carry a value slightly past 0 or 1.
_OPENCV_WEIGHT_BITS = 11


class SourceImage(NamedTuple):
    """An RGB image to detect in, and the coordinates in which its boxes are measured.

    Attributes:
        stated_size: the (height, width) that a dataset's labels state, if the file may have been resized
            since. Boxes, the window and the resize rule then all go by this size.
        window: the (left, top, right, bottom) part that the network sees. By default the whole image.
    """

    image: Image.Image
    stated_size: Size | None = None
    window: tuple[int, int, int, int] | None = None

    @property
    def bounds(self) -> tuple[int, int, int, int]:
        """The (left, top, right, bottom) of what the network sees."""
        height, width = self.stated_size or self.image.size[::-1]
        return self.window or (0, 0, width, height)

    @property
    def size(self) -> Size:
        """The (height, width) of what the network sees, before any resize."""
        left, top, right, bottom = self.bounds
        return bottom - top, right - left

    def visible(self) -> Image.Image:
        """Return the pixels inside the window, at the file's own resolution."""
        if self.window is None:
            return self.image
        height, width = self.stated_size or self.image.size[::-1]
        scale = [self.image.width / width, self.image.height / height] * 2
        left, top, right, bottom = np.multiply(self.window, scale).round().astype(int).tolist()
        return self.image.crop((left, top, max(right, left + 1), max(bottom, top + 1)))

    def restore(self, found: dict[str, Tensor], placement: Placement) -> dict[str, Tensor]:
        """Map detections from the input that `placement` describes to this image, on the CPU.

        Boxes that lie wholly outside the window are dropped. Upright ones are clipped to it. Oriented ones
        stay whole, as their labels do, since what an edge leaves of them is no rectangle.
        """
        left, top, _, _ = self.bounds
        height, width = self.size
        boxes = torch.from_numpy(placement.to_original(found["boxes"].cpu().numpy()))
        if boxes.shape[1] == 5:
            _, shares = clipping.clipped(boxes.numpy(), (0, 0, width, height))
            has_area = torch.from_numpy(shares > 0) & (boxes[:, 2:4] > 0).all(dim=1)
            shift = [left, top, 0, 0, 0]
        else:
            boxes = boxes.clamp(min=0).minimum(boxes.new_tensor([width, height] * 2))
            has_area = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
            shift = [left, top] * 2
        moved = found | {"boxes": boxes + boxes.new_tensor(shift)}
        return {name: values.cpu()[has_area] for name, values in moved.items()}

    def rescale(self, found: dict[str, Tensor], size: Sequence[int]) -> dict[str, Tensor]:
        """Map detections from `visible()`, of this (height, width), to this image. Nothing is clipped."""
        left, top, _, _ = self.bounds
        boxes = found["boxes"]
        across = self.size[1] / size[1]
        down = self.size[0] / size[0]
        if boxes.shape[1] == 5:
            moved = oriented.transformed(boxes.numpy(), [[across, 0, left], [0, down, top]])
            return found | {"boxes": torch.from_numpy(moved).float()}
        scale = boxes.new_tensor([across, down] * 2)
        return found | {"boxes": boxes * scale + boxes.new_tensor([left, top] * 2)}


class NetworkInput(NamedTuple):
    """One resized image, not yet padded."""

    source: SourceImage
    pixels: Tensor  # (3, h, w) RGB from 0 to 255, uint8 or float32
    placement: Placement

    @property
    def padded_size(self) -> Size:
        """The input's (height, width)."""
        height, width = self.placement.padded[0].tolist()
        return height, width

    @property
    def far_corner(self) -> Size:
        """The (bottom, right) edges of the image in the input, to which detections are clipped."""
        bottom, right = (self.placement.origin + self.placement.resized)[0].tolist()
        return bottom, right


def to_rgb(source: StrPath | Image.Image | NDArray[Any] | Tensor) -> Image.Image:
    """Return an image file, a Pillow image, an (H, W, 3) array or a (3, H, W) tensor as upright 8-bit RGB.

    Unsigned integers are scaled by their type's maximum. Arrays and tensors may also be floating point from
    0 to 1. Anything else is refused, since no one scale is right for it.
    """
    if isinstance(source, str | os.PathLike):
        return open_image(source)
    if isinstance(source, Image.Image):
        return upright_rgb(source)
    return Image.fromarray(np.ascontiguousarray(_as_uint8(_channels_last(source)))).convert("RGB")


def open_dataset_image(dataset: Dataset, index: int) -> Image.Image:
    """Return one of a dataset's images as RGB, or raise an error that names it."""
    path = dataset.image_paths[index]
    if path is None:
        raise AnchorkitError(
            f"{dataset.image_names[index]}: not found. Give its folder with {option('images')}."
        )
    image = open_image(path)
    height, width = dataset.image_sizes[index].tolist()
    # A smaller copy still fits its boxes once both are resized. A rotated or cropped one does not.
    if abs(image.width * height / (image.height * width) - 1) > _ASPECT_TOLERANCE:
        raise AnchorkitError(
            f"{path}: is {image.height} × {image.width}, but its boxes are for {height} × {width}. "
            "Correct the annotation or the image."
        )
    return image


def dataset_image(dataset: Dataset, index: int) -> SourceImage:
    """Return one of a dataset's images, in the coordinates of its labels."""
    height, width = dataset.image_sizes[index].tolist()
    return SourceImage(open_dataset_image(dataset, index), (height, width))


def place(resize: Resize, size: Size, pixels: Pixels) -> Placement:
    """Return where an image of this (height, width) lands in the input when a framework predicts."""
    placement = resize.place([size])
    if not isinstance(resize, Letterbox):
        return placement
    original, resized, padded, _ = placement
    if pixels.round_down:
        tightest = (padded / original).argmin()
        resized = (original * padded[0, tightest] // original[0, tightest]).clip(min=1)
    if pixels.trim_to:
        padded = resized + (padded - resized) % pixels.trim_to
    return Placement(original, resized, padded, (padded - resized) // 2)


def prepare(source: SourceImage, placement: Placement, pixels: Pixels) -> NetworkInput:
    """Resize an image, or a window of it, to the size that `placement` gives."""
    resized = resized_pixels(source.visible(), placement.resized[0].tolist(), pixels.interpolation)
    return NetworkInput(source, resized, placement)


def input_batch(inputs: Sequence[NetworkInput], pixels: Pixels, device: torch.device | None = None) -> Tensor:
    """Pad inputs of one padded size into (B, 3, H, W) float32 RGB from 0 to 1, by default on the CPU."""
    origins = [one.placement.origin[0].tolist() for one in inputs]
    images = [one.pixels for one in inputs]
    if any(value % 1 for value in pixels.fill):  # darknet's grey is 127.5.
        images = [image.float() for image in images]
    batch = padded_batch(images, origins, inputs[0].padded_size, pixels.fill)
    if device is not None and device.type == "cuda":  # Bytes are a quarter of the upload that floats are.
        return batch.pin_memory().to(device, non_blocking=True) / 255
    return batch.to(device) / 255


def resized_pixels(
    image: Image.Image, size: Sequence[int], interpolation: Interpolation = "pillow"
) -> Tensor:
    """Resize an RGB image to (3, height, width), from 0 to 255.

    The result is uint8 for "pillow" and "opencv", and float32 for "torch" and "darknet".
    """
    height, width = map(int, size)
    if interpolation == "pillow":
        return as_tensor(image.resize((width, height), Image.Resampling.BILINEAR))
    if interpolation == "opencv":
        return as_tensor(_resize_as_opencv(np.asarray(image), height, width))
    return torch.nn.functional.interpolate(
        as_tensor(image)[None].float(),
        (height, width),
        mode="bilinear",
        align_corners=interpolation == "darknet",
    )[0]


def padded_batch(
    images: Sequence[Tensor], origins: Sequence[Size], size: Size, fill: Sequence[float] = (GREY,) * 3
) -> Tensor:
    """Pad (3, h, w) images into (B, 3, *size), with each top left corner at its (top, left) origin."""
    batch = torch.empty(len(images), 3, *size, dtype=images[0].dtype, memory_format=torch.channels_last)
    # Filling whole rows is several times faster than broadcasting one pixel.
    batch.permute(0, 2, 3, 1).view(-1, 3 * size[1])[:] = batch.new_tensor(fill).repeat(size[1])
    for canvas, image, (top, left) in zip(batch, images, origins, strict=True):
        canvas[:, top : top + image.shape[1], left : left + image.shape[2]] = image
    return batch


def as_tensor(image: Image.Image | NDArray[np.uint8]) -> Tensor:
    """Return a copy of an RGB image or an (H, W, 3) array as (3, H, W) uint8."""
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def _channels_last(source: NDArray[Any] | Tensor) -> NDArray[Any]:
    """Return (H, W) or (H, W, 3). A tensor's channels are first and an array's last, if the shape allows."""
    if isinstance(source, Tensor):
        array = (source.float() if source.is_floating_point() else source).numpy(force=True)
        likely_axes = (0, -1)
    else:
        array = source
        likely_axes = (-1, 0)
    if not array.size:
        raise AnchorkitError(f"An image of shape {array.shape} has no pixels.")
    if array.ndim == 2:
        return array
    for axis in likely_axes:
        if array.ndim == 3 and array.shape[axis] in (1, 3, 4):
            moved = np.moveaxis(array, axis, -1)
            return moved[..., 0] if array.shape[axis] == 1 else moved[..., :3]
    raise AnchorkitError(f"An image must be an (H, W, 3) RGB array or a (3, H, W) tensor, not {array.shape}.")


def _as_uint8(array: NDArray[Any]) -> NDArray[np.uint8]:
    # 64 bits are what arithmetic produces, and never what a sensor does.
    if array.dtype.kind == "u" and array.itemsize <= 4:
        return to_eight_bits(array, 8 * array.itemsize)
    if array.dtype.kind == "f" and -_FLOAT_TOLERANCE <= array.min() <= array.max() <= 1 + _FLOAT_TOLERANCE:
        return (255 * array.clip(0, 1)).round().astype(np.uint8)
    values = f" from {array.min():g} to {array.max():g}" if array.dtype.kind in "iuf" else ""
    raise AnchorkitError(
        f"An image must be uint8, uint16, or floating point from 0 to 1. This one is {array.dtype}{values}. "
        "Give it as it was before any normalisation, or scale it to uint8."
    )


def _resize_as_opencv(image: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    """Resize (H, W, 3) as `cv2.resize` does with `INTER_LINEAR`, whose arithmetic is fixed-point."""
    if image.shape[:2] == (height, width):
        return image
    columns, column_weights = _opencv_neighbours(image.shape[1], width, clamps=True)
    rows, row_weights = _opencv_neighbours(image.shape[0], height, clamps=False)
    # Rows of W · 3 values keep NumPy's inner loops long.
    flat = image.reshape(len(image), -1)
    left, right = (3 * columns[:, :, None] + np.arange(3)).reshape(2, -1)
    left_weight, right_weight = column_weights.repeat(3, axis=1)
    total = np.zeros((height, 3 * width), np.int32)
    for row, row_weight in zip(rows, row_weights, strict=True):
        lines = flat[row]
        blended = lines.take(left, axis=1) * left_weight + lines.take(right, axis=1) * right_weight
        total += (row_weight[:, None] * (blended >> 4)) >> 16
    return ((total + 2) >> 2).astype(np.uint8).reshape(height, width, 3)


def _opencv_neighbours(
    length: int, resized: int, *, clamps: bool
) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """Return the (2, resized) input pixels between which each output pixel lies, and their weights.

    Past the border, OpenCV clamps a column's position but only a row's index, which rounds differently.
    """
    positions = ((np.arange(resized) + 0.5) * (1 / (resized / length)) - 0.5).astype(np.float32)
    if clamps:
        positions = positions.clip(0, length - 1)
    before = np.floor(positions)
    fractions = np.stack([1 - (positions - before), positions - before])
    neighbours = np.stack([before, before + 1]).astype(np.int64).clip(0, length - 1)
    return neighbours, np.rint(fractions * 2**_OPENCV_WEIGHT_BITS).astype(np.int32)
