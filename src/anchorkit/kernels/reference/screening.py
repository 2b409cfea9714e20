"""Checks each box and gives it a role."""

import torch
from torch import Tensor

from anchorkit.kernels.types import CROWD, INVALID, MAX_COORDINATE, OBJECT, OUTSIDE, refuse_invalid


def screen_boxes(
    boxes: Tensor,
    labels: Tensor,
    crowds: Tensor | None,
    offsets: Tensor,
    image_sizes: Tensor,
    num_classes: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Give each box a role, and return the `boxes`, `labels`, `images` and `roles` of `Targets`.

    On the CPU an invalid box raises an error. On a GPU that would mean waiting, so the box gets the role
    INVALID and the corners (0, 0, 1, 1), and `assign.screening` reports it. A crowd region's label is not
    checked. All but objects get label 0.

    Args:
        boxes: (N, 4) float32 xyxy pixels, contiguous.
        labels: (N,) int64.
        crowds: (N,) bool, or None for no crowd regions.
        offsets: (B + 1,) int64.
        image_sizes: (B, 2) float32 unpadded heights and widths.
    """
    images = torch.bucketize(torch.arange(len(boxes), device=boxes.device), offsets[1:], right=True)
    crowds = torch.zeros_like(labels, dtype=torch.bool) if crowds is None else crowds
    low, high = boxes[:, :2], boxes[:, 2:]
    valid = (boxes.abs() <= MAX_COORDINATE).all(dim=1) & (high > low).all(dim=1)
    valid &= crowds | ((labels >= 0) & (labels < num_classes))
    outside = ((high <= 0) | (low >= image_sizes[images].flip(1))).any(dim=1)
    roles = torch.where(crowds, CROWD, OBJECT).masked_fill(outside, OUTSIDE).masked_fill(~valid, INVALID)
    if boxes.device.type == "cpu":
        refuse_invalid(boxes, labels, images, roles, num_classes)
    boxes = torch.where(valid[:, None], boxes, boxes.new_tensor([0, 0, 1, 1]))
    return boxes, labels * (roles == OBJECT), images, roles.to(torch.int8)
