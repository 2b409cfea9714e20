"""Random changes to an image and its boxes. All chance comes from the generator that is passed in."""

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


class Scene(NamedTuple):
    """An image and its G boxes, crowd regions included."""

    pixels: Tensor  # (3, H, W) uint8
    boxes: NDArray[np.float32]  # (G, 4) xyxy pixels
    labels: NDArray[np.int64]  # (G,)
    iscrowd: NDArray[np.bool_]  # (G,)

    @property
    def size(self) -> Size:
        return self.pixels.shape[1], self.pixels.shape[2]


def flipped(scene: Scene, directions: str, random: np.random.Generator) -> Scene:
    """Mirror the scene half of the time, in each of the `directions`: "none", "horizontal" or "both"."""
    pixels, boxes, (height, width) = scene.pixels, scene.boxes.copy(), scene.size
    if directions != "none" and random.random() < 0.5:
        pixels, boxes[:, [0, 2]] = functional.horizontal_flip(pixels), width - boxes[:, [2, 0]]
    if directions == "both" and random.random() < 0.5:
        pixels, boxes[:, [1, 3]] = functional.vertical_flip(pixels), height - boxes[:, [3, 1]]
    return scene._replace(pixels=pixels, boxes=boxes)


def recoloured(scene: Scene, strength: float, random: np.random.Generator) -> Scene:
    """Scale brightness, contrast and saturation by up to 1 ± `strength`. Hue stays: it may be the class."""
    pixels = scene.pixels
    if strength:
        for adjust in (
            functional.adjust_brightness,
            functional.adjust_contrast,
            functional.adjust_saturation,
        ):
            pixels = adjust(pixels, random.uniform(1 - strength, 1 + strength))
    return scene._replace(pixels=pixels)


def rescaled(scene: Scene, jitter: float, random: np.random.Generator) -> Scene:
    """Scale the scene by a factor between 1 / (1 + `jitter`) and 1 + `jitter`, uniform in its logarithm."""
    factor = (1 + jitter) ** random.uniform(-1, 1)
    height, width = (max(round(side * factor), 1) for side in scene.size)
    scale = np.array([width / scene.size[1], height / scene.size[0]] * 2, np.float32)
    return scene._replace(pixels=functional.resize(scene.pixels, [height, width]), boxes=scene.boxes * scale)


def framed(scene: Scene, size: Size, random: np.random.Generator) -> Scene:
    """Crop or pad the scene to `size`, at a random place."""
    spare = np.subtract(size, scene.size)
    top, left = random.integers(spare.clip(max=0), spare.clip(min=0), endpoint=True).tolist()
    return _collage([(scene, top, left)], size)


def mosaic(scenes: Sequence[Scene], size: Size, random: np.random.Generator) -> Scene:
    """Lay four scenes corner to corner around a random point, in a frame of `size`."""
    y, x = (round(side * random.uniform(0.25, 0.75)) for side in size)
    corners = (1, 1), (1, 0), (0, 1), (0, 0)
    placed = [
        (scene, y - above * scene.size[0], x - before * scene.size[1])
        for scene, (above, before) in zip(scenes, corners, strict=True)
    ]
    return _collage(placed, size)


def _collage(placed: Sequence[tuple[Scene, int, int]], size: Size) -> Scene:
    """Paste each scene with its corner at (top, left), which may lie outside the frame."""
    height, width = size
    canvas = torch.full((3, height, width), GREY, dtype=torch.uint8)
    for scene, top, left in placed:
        visible = scene.pixels[:, max(-top, 0) : height - top, max(-left, 0) : width - left]
        canvas[:, max(top, 0) :, max(left, 0) :][:, : visible.shape[1], : visible.shape[2]] = visible
    whole = np.concatenate([scene.boxes + np.array([x, y] * 2, np.float32) for scene, y, x in placed])
    boxes = whole.clip(0, np.array([width, height] * 2, np.float32))
    labels = np.concatenate([scene.labels for scene, _, _ in placed])
    iscrowd = np.concatenate([scene.iscrowd for scene, _, _ in placed])
    kept = _area(boxes) > _MIN_VISIBLE * _area(whole) * ~iscrowd
    return Scene(canvas, boxes[kept], labels[kept], iscrowd[kept])


def _area(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
