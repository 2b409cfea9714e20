"""Sorts and screens the targets of YOLO's trainers, which give one row for each box."""

import torch
from torch import Tensor

from anchorkit.geometry.boxes import corners
from anchorkit.kernels.types import MAX_COORDINATE, OBJECT, OUTSIDE

OFF_IMAGE = -2.0, -2.0, -1.0, -1.0


def screen_rows(
    boxes: Tensor,
    images: Tensor,
    labels: Tensor,
    batch_size: int,
    height: int,
    width: int,
    num_classes: int,
    fractions: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return the first five fields of `Targets`, and (N,) int64: the row that each box came from.

    An image's boxes keep their order. A row whose box, image or label is invalid raises nothing: it becomes
    `OFF_IMAGE`, in the nearest image, and `assign.screening` reports it. All but objects get label 0.

    Args:
        boxes: (N, 4) float32 xyxy pixels or, if `fractions`, centres and sides as fractions of the input's.
        images, labels: (N,) float32 whole numbers.
        height, width: the input's, in pixels.
    """
    if fractions:
        boxes = corners(*(boxes * boxes.new_tensor([width, height] * 2)).split(2, dim=1))
    valid = (boxes.abs() <= MAX_COORDINATE).all(dim=1) & (boxes[:, 2:] > boxes[:, :2]).all(dim=1)
    valid &= (images >= 0) & (images < batch_size) & (labels >= 0) & (labels < num_classes)
    boxes = torch.where(valid[:, None], boxes, boxes.new_tensor(OFF_IMAGE))
    inside = ((boxes[:, 2:] > 0) & (boxes[:, :2] < boxes.new_tensor([width, height]))).all(dim=1)
    roles = torch.where(inside, OBJECT, OUTSIDE).to(torch.int8)

    images, order = images.nan_to_num(0).clamp(0, batch_size - 1).long().sort(stable=True)
    offsets = torch.searchsorted(images, torch.arange(batch_size + 1, device=images.device))
    return boxes[order], torch.where(inside, labels, 0).long()[order], images, roles[order], offsets, order
