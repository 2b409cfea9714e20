"""From images to the network's input, by a recipe's resize rule."""

from collections.abc import Sequence

import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional

from anchorkit.data import Dataset, open_image
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import Size

GREY = 114  # what padding is filled with
_ASPECT_TOLERANCE = 0.02


def open_dataset_image(dataset: Dataset, index: int) -> Image.Image:
    """Return one of a dataset's images, or raise an error that names it."""
    path = dataset.image_paths[index]
    if path is None:
        raise AnchorkitError(f"{dataset.image_names[index]}: not found. Give its folder with --images.")
    image = open_image(path)
    height, width = dataset.image_sizes[index].tolist()
    # A smaller copy still fits its boxes once both are resized. A turned or cropped one does not.
    if abs(image.width * height / (image.height * width) - 1) > _ASPECT_TOLERANCE:
        raise AnchorkitError(
            f"{path}: is {image.height} × {image.width}, but its boxes are for {height} × {width}. "
            "Correct the annotation or the image."
        )
    return image


def resized_pixels(image: Image.Image, size: Sequence[int]) -> Tensor:
    """Return the RGB image as (3, height, width) uint8."""
    return functional.pil_to_tensor(image.resize((int(size[1]), int(size[0])), Image.Resampling.BILINEAR))


def padded_batch(
    images: Sequence[Tensor], origins: Sequence[Size], size: Size, fill: Sequence[float] = (GREY,) * 3
) -> Tensor:
    """Return (B, 3, *size), with each (3, h, w) image's top left corner at its (top, left) origin."""
    batch = torch.empty(len(images), 3, *size, dtype=images[0].dtype, memory_format=torch.channels_last)
    batch[:] = batch.new_tensor(fill)[:, None, None]
    for canvas, image, (top, left) in zip(batch, images, origins, strict=True):
        canvas[:, top : top + image.shape[1], left : left + image.shape[2]] = image
    return batch
