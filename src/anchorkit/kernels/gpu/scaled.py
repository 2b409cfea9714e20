"""Combines the focal loss, the box loss and their normaliser, so that PyTorch launches nothing in between."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.gpu.focal import FocalTerm, focal_gradients, focal_sums
from anchorkit.kernels.gpu.launch import Block, Pointer, block_size, blocks, dense, kernel, launch
from anchorkit.kernels.gpu.regression import box_gradients, box_sums
from anchorkit.kernels.gradients import Draft, Written
from anchorkit.kernels.types import Maps, Targets

STEP = tl.constexpr(1024)


def loss_scales(
    matched: Tensor,
    running: Tensor | None,
    rate: float,
    per_image: bool,
    class_weight: float,
    box_weight: float,
) -> tuple[Tensor, Tensor]:
    """Compute `reference.loss_scales` with Triton."""
    batch_size, anchors = matched.shape
    size = block_size(4096, anchors, 2**18)
    spans = blocks(anchors, size)
    counts = matched.new_empty((batch_size, spans), dtype=torch.float32)
    launch(_count, batch_size * spans, *dense(matched), counts, spans, anchors, ANCHORS=size)
    scales, count = counts.new_empty(2, batch_size), counts.new_empty(())
    launch(
        _scale,
        batch_size,
        *(counts, running, scales, count, spans, float(rate), float(class_weight), float(box_weight)),
        PER_IMAGE=per_image,
    )
    return scales, count


def focal_box_loss(
    maps: Maps,
    scales: Tensor,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    alpha: float,
    gamma: float,
    *regression: Any,
    draft: Draft | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute `reference.focal_box_loss` with Triton."""
    levels = len(maps) // 2
    by_class, by_box = scales.contiguous()
    classes = focal_sums(maps[:levels], FocalTerm(matched, None, targets, alpha, gamma, by_class), draft)
    boxes = box_sums(maps[levels:], by_box, matched, grid, targets, *regression)
    totals = classes.new_empty(()), classes.new_empty(())
    launch(_add_up, 1, classes, classes.numel(), boxes, boxes.numel(), *totals, num_warps=8)
    return totals


def focal_box_loss_backward(
    by_classes: Tensor,
    by_boxes: Tensor,
    maps: Maps,
    scales: Tensor,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    alpha: float,
    gamma: float,
    *regression: Any,
    written: Written | None = None,
) -> Maps:
    """Return the gradients of `focal_box_loss` with respect to its maps."""
    levels = len(maps) // 2
    by_class, by_box = scales.contiguous()
    term = FocalTerm(matched, None, targets, alpha, gamma, by_class)
    by_boxes = by_boxes.expand(len(matched))
    return [
        *focal_gradients(by_classes, maps[:levels], term, written),
        *box_gradients(by_boxes, maps[levels:], by_box, matched, grid, targets, *regression),
    ]


@kernel
def _count(matched: Pointer, counts: Pointer, spans: int, anchors: int, ANCHORS: tl.constexpr) -> None:
    image = (tl.program_id(0) // spans).to(tl.int64)
    anchor = tl.program_id(0) % spans * ANCHORS + tl.arange(0, ANCHORS)
    positive = tl.load(matched + image * anchors + anchor, anchor < anchors, -1) >= 0
    tl.store(counts + tl.program_id(0), tl.sum(positive.to(tl.float32)))


@kernel
def _scale(
    counts: Pointer,
    running: Pointer,
    scales: Pointer,
    result: Pointer,
    spans: int,
    rate: float,
    class_weight: float,
    box_weight: float,
    PER_IMAGE: tl.constexpr,
) -> None:
    image, images = tl.program_id(0), tl.num_programs(0)
    count = tl.maximum(total_of(counts, images * spans), 1.0)
    if running is not None:
        count = tl.load(running) + rate * (count - tl.load(running))
    divisor = tl.maximum(total_of(counts + image * spans, spans), 1.0) * images if PER_IMAGE else count
    tl.store(scales + image, tl.div_rn(class_weight, divisor))
    tl.store(scales + images + image, tl.div_rn(box_weight, divisor))
    tl.store(result, count, image == 0)


@kernel
def _add_up(
    classes: Pointer,
    class_tiles: int,
    boxes: Pointer,
    box_tiles: int,
    class_total: Pointer,
    box_total: Pointer,
) -> None:
    tl.store(class_total, total_of(classes, class_tiles))
    tl.store(box_total, total_of(boxes, box_tiles))


@triton.jit
def total_of(values: Pointer, count: Block) -> Block:
    """Return the sum of `count` float32 values, always added in the same order."""
    total = tl.full((STEP,), 0, tl.float32)
    for start in range(0, count, STEP):
        index = start + tl.arange(0, STEP)
        total += tl.load(values + index, index < count, 0)
    return tl.sum(total)
