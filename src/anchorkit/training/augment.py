"""Random changes to an image and its boxes. All randomness comes from the generator that is passed in."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torchvision.transforms.v2 import functional

from anchorkit.geometry.grid import Size
from anchorkit.preprocess import GREY

_MIN_VISIBLE = 0.3  # A box that keeps less of its area in a crop is dropped.


class Sample(NamedTuple):
    """An image and its G boxes, ignore regions included."""

    pixels: Tensor  # (3, H, W) uint8
    boxes: NDArray[np.float32]  # (G, 4) xyxy pixels
    labels: NDArray[np.int64]  # (G,)
    iscrowd: NDArray[np.bool_]  # (G,)

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[2]


def flipped(sample: Sample, directions: str, random: np.random.Generator) -> Sample:
    """Mirror the sample half of the time, in each of the `directions`: "none", "horizontal" or "both"."""
    pixels = sample.pixels
    boxes = sample.boxes.copy()
    height, width = sample.size
    if directions != "none" and random.random() < 0.5:
        pixels = functional.horizontal_flip(pixels)
        boxes[:, [0, 2]] = width - boxes[:, [2, 0]]
    if directions == "both" and random.random() < 0.5:
        pixels = functional.vertical_flip(pixels)
        boxes[:, [1, 3]] = height - boxes[:, [3, 1]]
    return sample._replace(pixels=pixels, boxes=boxes)


def recoloured(sample: Sample, strength: float, random: np.random.Generator) -> Sample:
    """Scale brightness, contrast and saturation by up to 1 ± `strength`. Hue stays: it may be the class."""
    pixels = sample.pixels
    if strength:
        for adjust in (
            functional.adjust_brightness,
            functional.adjust_contrast,
            functional.adjust_saturation,
        ):
            pixels = adjust(pixels, random.uniform(1 - strength, 1 + strength))
    return sample._replace(pixels=pixels)


def rescaled(sample: Sample, jitter: float, random: np.random.Generator) -> Sample:
    """Scale the sample by a factor between 1 / (1 + `jitter`) and 1 + `jitter`, uniform in its logarithm."""
    factor = (1 + jitter) ** random.uniform(-1, 1)
    height, width = (max(round(side * factor), 1) for side in sample.size)
    scale = np.array([width / sample.size[1], height / sample.size[0]] * 2, np.float32)
    return sample._replace(
        pixels=functional.resize(sample.pixels, [height, width]), boxes=sample.boxes * scale
    )


def framed(sample: Sample, size: Size, random: np.random.Generator) -> Sample:
    """Crop or pad the sample to `size`, at a random place."""
    spare = np.subtract(size, sample.size)
    top, left = random.integers(spare.clip(max=0), spare.clip(min=0), endpoint=True).tolist()
    return collage([(sample, top, left)], size)


def mosaic(samples: Sequence[Sample], size: Size, random: np.random.Generator) -> Sample:
    """Lay four samples corner to corner around a random point, in a frame of `size`."""
    y, x = (round(side * random.uniform(0.25, 0.75)) for side in size)
    corners = (1, 1), (1, 0), (0, 1), (0, 0)
    placed = [
        (sample, y - above * sample.size[0], x - before * sample.size[1])
        for sample, (above, before) in zip(samples, corners, strict=True)
    ]
    return collage(placed, size)


def quarters(size: Size, random: np.random.Generator) -> list[tuple[int, int, Size]]:
    """Divide a frame at a random point, as `mosaic` does. Return each part's top, left and size."""
    y, x = (round(side * random.uniform(0.25, 0.75)) for side in size)
    rows = (0, y), (y, size[0] - y)
    columns = (0, x), (x, size[1] - x)
    return [(top, left, (height, width)) for top, height in rows for left, width in columns]


def collage(placed: Sequence[tuple[Sample, int, int]], size: Size) -> Sample:
    """Paste each sample with its corner at (top, left), which may lie outside the frame."""
    height, width = size
    canvas = torch.full((3, height, width), GREY, dtype=torch.uint8)
    for sample, top, left in placed:
        visible = sample.pixels[:, max(-top, 0) : height - top, max(-left, 0) : width - left]
        canvas[:, max(top, 0) :, max(left, 0) :][:, : visible.shape[1], : visible.shape[2]] = visible
    whole = np.concatenate([sample.boxes + np.array([x, y] * 2, np.float32) for sample, y, x in placed])
    boxes = whole.clip(0, np.array([width, height] * 2, np.float32))
    labels = np.concatenate([sample.labels for sample, _, _ in placed])
    iscrowd = np.concatenate([sample.iscrowd for sample, _, _ in placed])
    kept = _area(boxes) > np.where(iscrowd, 0, _MIN_VISIBLE * _area(whole))
    return Sample(canvas, boxes[kept], labels[kept], iscrowd[kept])


def _area(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
