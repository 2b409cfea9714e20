"""Reads predictions for task-aligned assignment and SimOTA."""

import triton
import triton.language as tl

from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer
from anchorkit.kernels.gpu.tiles import locate


@triton.jit
def load_logits(
    logits: Pointer, table: Blocks, sizes: Blocks, image: Block, anchor: Block, label: Block, mask: Block
) -> Block:
    """Read one class's logit of anchors in any of the maps."""
    rows, stride = locate(logits, table, sizes, image, anchor)
    return tl.load(rows + label * stride, mask, 0).to(tl.float32)


@triton.jit
def sigmoid(logit: Block) -> Block:
    """Return σ(x) with PyTorch's rounding of the division, so that confident scores tie as they do there."""
    return tl.div_rn(1.0, 1 + tl.exp(-logit))


@triton.jit
def usable_part(value: Block) -> Block:
    """Return a score or an IoU, or 0 if it is negative, infinite or NaN."""
    return tl.where((value > 0) & (value < float("inf")), value, 0.0)
