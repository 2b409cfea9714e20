"""Gives each box its role. An invalid box is only marked, since raising would make the CPU wait."""

import torch
import triton.language as tl
from torch import Tensor

from anchorkit.kernels import types
from anchorkit.kernels.gpu.boxes import CROWD, OBJECT, load_box
from anchorkit.kernels.gpu.launch import Pointer, block_size, dense, kernel, launch

OUTSIDE, INVALID = tl.constexpr(types.OUTSIDE), tl.constexpr(types.INVALID)
MAX_COORDINATE = tl.constexpr(types.MAX_COORDINATE)


def screen_boxes(
    boxes: Tensor,
    labels: Tensor,
    crowds: Tensor | None,
    offsets: Tensor,
    image_sizes: Tensor,
    num_classes: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Compute `reference.screen_boxes` with Triton."""
    count = boxes.shape[0]
    safe_boxes = boxes.new_empty(count, 4)
    safe_labels = labels.new_empty(count)
    images = labels.new_empty(count)
    roles = labels.new_empty(count, dtype=torch.int8)
    launch(
        _screen,
        offsets.shape[0] - 1 if count else 0,
        *dense(boxes, labels, crowds, offsets, image_sizes),
        *(safe_boxes, safe_labels, images, roles, num_classes),
        BOXES=block_size(256, count, 4096),
        num_warps=8,
    )
    return safe_boxes, safe_labels, images, roles


@kernel
def _screen(
    boxes: Pointer,
    labels: Pointer,
    crowds: Pointer,
    offsets: Pointer,
    image_sizes: Pointer,
    safe_boxes: Pointer,
    safe_labels: Pointer,
    images: Pointer,
    roles: Pointer,
    num_classes: int,
    BOXES: tl.constexpr,
) -> None:
    image = tl.program_id(0)
    height = tl.load(image_sizes + 2 * image)
    width = tl.load(image_sizes + 2 * image + 1)
    stop = tl.load(offsets + image + 1)
    for start in range(tl.load(offsets + image), stop, BOXES):
        index = start + tl.arange(0, BOXES).to(tl.int64)
        present = index < stop
        left, top, right, bottom = load_box(boxes, index, present)
        label = tl.load(labels + index, present, 0)
        crowd = tl.full((BOXES,), 0, tl.int1) if crowds is None else tl.load(crowds + index, present, 0) != 0

        # Every comparison with NaN is false.
        valid = (left >= -MAX_COORDINATE) & (left < right) & (right <= MAX_COORDINATE)
        valid &= (top >= -MAX_COORDINATE) & (top < bottom) & (bottom <= MAX_COORDINATE)
        valid &= crowd | ((label >= 0) & (label < num_classes))
        outside = (right <= 0) | (bottom <= 0) | (left >= width) | (top >= height)
        role = tl.where(valid, tl.where(outside, OUTSIDE, tl.where(crowd, CROWD, OBJECT)), INVALID)

        tl.store(safe_boxes + 4 * index, tl.where(valid, left, 0.0), present)
        tl.store(safe_boxes + 4 * index + 1, tl.where(valid, top, 0.0), present)
        tl.store(safe_boxes + 4 * index + 2, tl.where(valid, right, 1.0), present)
        tl.store(safe_boxes + 4 * index + 3, tl.where(valid, bottom, 1.0), present)
        tl.store(safe_labels + index, tl.where(role == OBJECT, label, 0), present)
        tl.store(images + index, image, present)
        tl.store(roles + index, role, present)
