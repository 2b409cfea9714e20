"""Targets as the YOLO trainers give them: one row for each box, with its image's number."""

import torch
from torch import Tensor

from anchorkit.assign.targets import off_image_unless_valid, screened
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import constant
from anchorkit.geometry.grid import Size
from anchorkit.kernels.types import Targets


def pack_rows(
    images: Tensor, labels: Tensor, boxes: Tensor, batch_size: int, size: Size, num_classes: int
) -> Targets:
    """Pack (N,) images, (N,) labels and (N, 4) xyxy pixels, without waiting for the device.

    Cropping and padding leave boxes with no area. They match nothing and are no error, like a box off the
    image.
    """
    images, order = images.long().sort(stable=True)
    in_batch = (images >= 0) & (images < batch_size)
    if images.device.type == "cpu" and not in_batch.all():
        raise AnchorkitError(f"A target is for image {int(images[~in_batch][0])} of a batch of {batch_size}.")
    boxes = off_image_unless_valid(boxes.detach().float()[order], in_batch)
    labels = labels.long()[order] * (boxes[:, 2] > 0)
    numbers = torch.arange(batch_size + 1, device=boxes.device)
    offsets = torch.searchsorted(images.clamp(0, batch_size - 1), numbers)
    return screened(boxes, labels, None, offsets, constant((size,) * batch_size, boxes), num_classes)
