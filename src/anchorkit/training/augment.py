"""Random changes to an image and its boxes. All randomness comes from the generator that is passed in.

Flips, scales and rotations only describe a pose. `collage` then draws the pixels that show, in one pass.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageStat

from anchorkit.geometry import oriented
from anchorkit.geometry.clipping import clipped
from anchorkit.geometry.grid import Size
from anchorkit.geometry.oriented import Floats
from anchorkit.preprocess import GREY

Window = tuple[int, int, int, int]
"""Left, top, right and bottom, in pixels."""

_MIN_VISIBLE = 0.3  # A box that keeps less of its area in a crop is no longer an object.
_MIN_FILLED = 0.65  # A slanting cut leaves a wedge. It must fill this much of its rectangle to be a label.
_UNCUT = 0.999
_THINNEST_PIECE = 0.01  # pixels
_MAX_PLAIN_SHRINK = 1.5  # A rotation does not antialias, so an image that shrinks more is resized first.
_LUMA = 0.299, 0.587, 0.114


class Sample(NamedTuple):
    """An RGB image, the pose that it will be drawn in, and its G boxes, ignore regions included.

    Attributes:
        size: the (height, width) that the image is scaled to.
        boxes: (G, 4) xyxy or (G, 5) oriented, in the scaled and mirrored image, before any rotation.
        mirrored: whether left and right change places, and whether top and bottom do.
        angle: radians clockwise, about the image's centre. Only oriented boxes can follow a rotation.
    """

    image: Image.Image
    size: Size
    boxes: NDArray[np.float32]
    labels: NDArray[np.int64]  # (G,)
    iscrowd: NDArray[np.bool_]  # (G,)
    mirrored: tuple[bool, bool] = (False, False)
    angle: float = 0.0


class Pasted(NamedTuple):
    """A sample's place in a frame: its corner, which may lie outside, and the window that it may draw in."""

    sample: Sample
    top: int
    left: int
    window: Window


def moved(boxes: NDArray[np.float32], scale: ArrayLike = 1, shift: ArrayLike = 0) -> NDArray[np.float32]:
    """Scale (G, 4) or (G, 5) boxes by (x, y), and then shift them. A negative scale mirrors them."""
    scales = np.full(2, scale, np.float32)
    shifts = np.full(2, shift, np.float32)
    if boxes.shape[1] == 5:
        return oriented.transformed(boxes, np.column_stack([np.diag(scales), shifts])).astype(np.float32)
    corners = boxes.reshape(-1, 2, 2) * scales + shifts
    return np.sort(corners, axis=1).reshape(-1, 4)


def flipped(sample: Sample, directions: str, random: np.random.Generator) -> Sample:
    """Mirror the sample half of the time, in each of the `directions`: "none", "horizontal" or "both"."""
    across = directions != "none" and random.random() < 0.5
    down = directions == "both" and random.random() < 0.5
    scale = np.where([across, down], -1, 1)
    shift = np.where([across, down], sample.size[::-1], 0)
    mirrored = sample.mirrored[0] != across, sample.mirrored[1] != down
    return sample._replace(boxes=moved(sample.boxes, scale, shift), mirrored=mirrored)


def rescaled(sample: Sample, jitter: float, random: np.random.Generator) -> Sample:
    """Scale the sample by a factor between 1 / (1 + `jitter`) and 1 + `jitter`, uniform in its logarithm."""
    factor = (1 + jitter) ** random.uniform(-1, 1)
    height, width = (max(round(side * factor), 1) for side in sample.size)
    scale = width / sample.size[1], height / sample.size[0]
    return sample._replace(size=(height, width), boxes=moved(sample.boxes, scale))


def rotated(sample: Sample, degrees: float | None, random: np.random.Generator) -> Sample:
    """Rotate a sample of oriented boxes by up to this many degrees, either way."""
    if not degrees:
        return sample
    return sample._replace(angle=math.radians(random.uniform(-degrees, degrees)))


def recoloured(sample: Sample, strength: float, random: np.random.Generator) -> Sample:
    """Scale brightness, contrast and saturation by up to 1 ± `strength`. Hue stays: it may be the class."""
    if not strength:
        return sample
    brightness, contrast, saturation = random.uniform(1 - strength, 1 + strength, 3)
    [mean] = ImageStat.Stat(sample.image.convert("L")).mean
    # All three are linear in a pixel's colour, so one matrix makes them in one pass.
    mixing = brightness * contrast * (saturation * np.eye(3) + (1 - saturation) * np.array(_LUMA))
    matrix = np.column_stack([mixing, np.full(3, brightness * (1 - contrast) * mean)])
    return sample._replace(image=sample.image.convert("RGB", tuple(matrix.ravel().tolist())))


def framed(sample: Sample, size: Size, random: np.random.Generator) -> Sample:
    """Crop or pad the sample to `size`, at a random place."""
    spare = np.subtract(size, sample.size)
    top, left = random.integers(spare.clip(max=0), spare.clip(min=0), endpoint=True).tolist()
    return collage([Pasted(sample, top, left, (0, 0, size[1], size[0]))], size)


def mosaic(samples: Sequence[Sample], size: Size, random: np.random.Generator) -> Sample:
    """Lay four samples corner to corner around a random point, in a frame of `size`."""
    windows = quarters(size, random)
    _, _, x, y = windows[0]
    corners = (1, 1), (1, 0), (0, 1), (0, 0)
    parts = [
        Pasted(sample, y - above * sample.size[0], x - before * sample.size[1], window)
        for sample, (above, before), window in zip(samples, corners, windows, strict=True)
    ]
    return collage(parts, size)


def quarters(size: Size, random: np.random.Generator) -> list[Window]:
    """Divide a frame at a random point. Return the four parts, in reading order."""
    y, x = (round(side * random.uniform(0.25, 0.75)) for side in size)
    rows = (0, y), (y, size[0])
    columns = (0, x), (x, size[1])
    return [(left, top, right, bottom) for top, bottom in rows for left, right in columns]


def collage(parts: Sequence[Pasted], size: Size) -> Sample:
    """Draw samples in a grey frame of `size`, and cut their boxes to what shows."""
    canvas = Image.new("RGB", size[::-1], (GREY,) * 3)
    columns = []
    for part in parts:
        left, top, right, bottom = window = _covered(part)
        if left < right and top < bottom:
            draw = _rotated_pixels if part.sample.angle else _upright_pixels
            canvas.paste(draw(part, window), (left, top))
        cut = _oriented_labels if part.sample.boxes.shape[1] == 5 else _upright_labels
        boxes, iscrowd, kept = cut(part, window)
        columns.append((boxes[kept], part.sample.labels[kept], iscrowd[kept]))
    boxes, labels, iscrowd = map(np.concatenate, zip(*columns, strict=True))
    return Sample(canvas, size, boxes, labels, iscrowd)


class Pieces(NamedTuple):
    """What a window leaves of G boxes."""

    boxes: NDArray[np.float32]
    ignored: NDArray[np.bool_]  # ignore regions, and pieces that would be wrong as labels
    visible: NDArray[np.bool_]


def oriented_pieces(boxes: ArrayLike, window: ArrayLike, in_image: Floats, min_visible: float) -> Pieces:
    """Cut (G, 5) boxes with an xyxy window. One that only its own image's edge cuts stays as it is labelled.

    Args:
        in_image: the (G,) share of each box that lies in its image.
        min_visible: a piece with less than this share of what the image shows of the box is ignored.
    """
    whole = np.asarray(boxes, np.float64)
    pieces, shares = clipped(whole, window)
    is_cut = shares < _UNCUT * in_image
    is_wedge = shares * whole[:, 2] * whole[:, 3] < _MIN_FILLED * pieces[:, 2] * pieces[:, 3]
    return Pieces(
        np.where(is_cut[:, None], pieces, whole).astype(np.float32),
        ignored=is_cut & (is_wedge | (shares < min_visible * in_image)),
        visible=np.where(is_cut, pieces[:, 2:4].min(axis=1) > _THINNEST_PIECE, in_image > 0),
    )


def _oriented_labels(part: Pasted, window: Window) -> Pieces:
    sample = part.sample
    _, in_image = clipped(sample.boxes, (0, 0, *sample.size[::-1]))
    pieces = oriented_pieces(oriented.transformed(sample.boxes, _pose(part)), window, in_image, _MIN_VISIBLE)
    return pieces._replace(ignored=pieces.ignored | sample.iscrowd)


def _upright_labels(part: Pasted, window: Window) -> Pieces:
    sample = part.sample
    whole = moved(sample.boxes, shift=(part.left, part.top))
    low, high = np.tile(np.reshape(window, (2, 2)), 2).astype(np.float32)
    boxes = whole.clip(low, high)
    visible = _area(boxes) > np.where(sample.iscrowd, 0, _MIN_VISIBLE * _area(whole))
    return Pieces(boxes, sample.iscrowd, visible)


def _area(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def _pose(part: Pasted) -> Floats:
    """Return the 2 × 3 map from the scaled and mirrored image into the frame."""
    cos = math.cos(part.sample.angle)
    sin = math.sin(part.sample.angle)
    rotation = np.array([[cos, -sin], [sin, cos]])
    centre = np.array(part.sample.size[::-1]) / 2
    return np.column_stack([rotation, centre - rotation @ centre + (part.left, part.top)])


def _covered(part: Pasted) -> Window:
    """Return the part of its window that the sample reaches."""
    height, width = part.sample.size
    reach = oriented.enclosing(
        [part.left + width / 2, part.top + height / 2, width, height, part.sample.angle]
    )
    low, high = np.tile(np.reshape(part.window, (2, 2)), 2)
    left, top, right, bottom = reach.round().clip(low, high).astype(int).tolist()
    return left, top, right, bottom


def _upright_pixels(part: Pasted, window: Window) -> Image.Image:
    sample = part.sample
    extent = np.array(sample.size[::-1])
    corners = np.reshape(window, (2, 2)) - (part.left, part.top)
    corners = np.where(sample.mirrored, extent - corners[::-1], corners)
    width, height = (corners[1] - corners[0]).tolist()
    in_file = corners * sample.image.size / extent
    pixels = sample.image.resize((width, height), Image.Resampling.BILINEAR, tuple(in_file.ravel().tolist()))
    if sample.mirrored[0]:
        pixels = pixels.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    if sample.mirrored[1]:
        pixels = pixels.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return pixels


def _rotated_pixels(part: Pasted, window: Window) -> Image.Image:
    sample = part.sample
    image = sample.image
    extent = np.array(sample.size[::-1])
    if (image.size / extent).max() > _MAX_PLAIN_SHRINK:
        image = image.resize(sample.size[::-1], Image.Resampling.BILINEAR)
    left, top, right, bottom = window
    from_file = np.eye(3)
    from_file[:2, :2] = np.diag(np.where(sample.mirrored, -extent, extent) / image.size)
    from_file[:2, 2] = np.where(sample.mirrored, extent, 0)
    to_window = np.eye(3)
    to_window[:2] = _pose(part)
    to_window[:2, 2] -= left, top
    return image.transform(
        (right - left, bottom - top),
        Image.Transform.AFFINE,
        np.linalg.inv(to_window @ from_file)[:2].ravel().tolist(),
        Image.Resampling.BILINEAR,
        fillcolor=(GREY,) * 3,
    )
