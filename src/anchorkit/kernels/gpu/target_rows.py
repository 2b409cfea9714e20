"""Sorts and screens rows of targets in one launch. Each image's program picks out its own rows."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.kernels import types
from anchorkit.kernels.gpu.boxes import OBJECT, load_box
from anchorkit.kernels.gpu.launch import Block, Pointer, block_size, dense, kernel, launch
from anchorkit.kernels.reference.target_rows import OFF_IMAGE

OUTSIDE, MAX_COORDINATE = tl.constexpr(types.OUTSIDE), tl.constexpr(types.MAX_COORDINATE)
OFF_NEAR, OFF_FAR = tl.constexpr(OFF_IMAGE[0]), tl.constexpr(OFF_IMAGE[2])


def screen_rows(
    boxes: Tensor,
    images: Tensor,
    labels: Tensor,
    batch_size: int,
    height: int,
    width: int,
    num_classes: int,
    fractions: bool,
) -> tuple[Tensor, ...]:
    """Compute `reference.screen_rows` with Triton."""
    count = boxes.shape[0]
    offsets = boxes.new_empty(batch_size + 1, dtype=torch.int64)
    results = (
        boxes.new_empty(count, 4),
        offsets.new_empty(count),
        offsets.new_empty(count),
        offsets.new_empty(count, dtype=torch.int8),
        offsets,
        offsets.new_empty(count),
    )
    launch(
        _screen_rows,
        batch_size,
        *dense(boxes, images, labels),
        *(*results, count, batch_size, float(height), float(width), num_classes),
        FRACTIONS=fractions,
        ROWS=block_size(1024, count, 4096),
        num_warps=8,
    )
    return results


@triton.jit
def _nearest_image(number: Block, batch_size: Block) -> Block:
    return tl.where(number >= batch_size, batch_size - 1, tl.where(number > 0, number, 0.0).to(tl.int32))


@kernel
def _screen_rows(
    boxes: Pointer,
    images: Pointer,
    labels: Pointer,
    safe_boxes: Pointer,
    safe_labels: Pointer,
    safe_images: Pointer,
    roles: Pointer,
    offsets: Pointer,
    order: Pointer,
    count: int,
    batch_size: int,
    height: float,
    width: float,
    num_classes: int,
    FRACTIONS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    image = tl.program_id(0)
    filled = tl.full((), 0, tl.int64)
    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)
        nearest = _nearest_image(tl.load(images + row, row < count, 0), batch_size)
        filled += tl.sum(((row < count) & (nearest < image)).to(tl.int32))
    tl.store(offsets + image, filled)
    tl.store(offsets + batch_size, count, image == 0)

    for start in range(0, count, ROWS):
        row = start + tl.arange(0, ROWS)
        number = tl.load(images + row, row < count, 0)
        own = (row < count) & (_nearest_image(number, batch_size) == image)
        place = filled + tl.cumsum(own.to(tl.int32), 0) - 1
        filled += tl.sum(own.to(tl.int32))
        label = tl.load(labels + row, own, 0)
        left, top, right, bottom = load_box(boxes, row, own)
        if FRACTIONS:
            x, y = left * width, top * height
            half_width, half_height = 0.5 * (right * width), 0.5 * (bottom * height)
            left, top, right, bottom = x - half_width, y - half_height, x + half_width, y + half_height

        # Every comparison with NaN is false.
        valid = (left >= -MAX_COORDINATE) & (left < right) & (right <= MAX_COORDINATE)
        valid &= (top >= -MAX_COORDINATE) & (top < bottom) & (bottom <= MAX_COORDINATE)
        valid &= (number >= 0) & (number < batch_size) & (label >= 0) & (label < num_classes)
        inside = valid & (right > 0) & (bottom > 0) & (left < width) & (top < height)

        tl.store(safe_boxes + 4 * place, tl.where(valid, left, OFF_NEAR), own)
        tl.store(safe_boxes + 4 * place + 1, tl.where(valid, top, OFF_NEAR), own)
        tl.store(safe_boxes + 4 * place + 2, tl.where(valid, right, OFF_FAR), own)
        tl.store(safe_boxes + 4 * place + 3, tl.where(valid, bottom, OFF_FAR), own)
        tl.store(safe_labels + place, tl.where(inside, label, 0.0).to(tl.int64), own)
        tl.store(safe_images + place, image, own)
        tl.store(roles + place, tl.where(inside, OBJECT, OUTSIDE), own)
        tl.store(order + place, row, own)
