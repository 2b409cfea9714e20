"""Packs targets in the form that YOLO trainers use: one row for each box, with the index of its image."""

import torch
from torch import Tensor

from anchorkit.assign.screening import check_rows
from anchorkit.assign.targets import off_image_unless_valid, screened
from anchorkit.geometry.constants import constant
from anchorkit.geometry.grid import Size
from anchorkit.kernels.types import Targets


def pack_rows(
    images: Tensor,
    labels: Tensor,
    boxes: Tensor,
    batch_size: int,
    size: Size,
    num_classes: int,
    *,
    owner: object = None,
) -> Targets:
    """Pack (N,) image indices, (N,) labels and (N, 4) xyxy or (N, 5) oriented boxes in pixels.

    A box that has no area or is not finite takes no anchors, as in those trainers, and gives a warning.

    Args:
        size: the input's (height, width).
        owner: the model that is being trained, as in `pack_targets`.
    """
    images, labels, boxes = images.long(), labels.long(), boxes.detach().float()
    check_rows(images, labels, boxes, batch_size, num_classes, owner)
    images, order = images.sort(stable=True)
    in_batch = (images >= 0) & (images < batch_size)
    boxes = off_image_unless_valid(boxes[order], in_batch)
    labels = labels[order] * (boxes[:, 2] > 0)
    numbers = torch.arange(batch_size + 1, device=boxes.device)
    offsets = torch.searchsorted(images.clamp(0, batch_size - 1), numbers)
    return screened(boxes, labels, None, offsets, constant((size,) * batch_size, boxes), num_classes)
