"""Predictions as the assigners read them."""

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
    """With the division rounded as PyTorch's, so that confident scores tie where its do."""
    return tl.div_rn(1.0, 1 + tl.exp(-logit))


@triton.jit
def usable_part(value: Block) -> Block:
    """Return a score or an IoU, or 0 if it is negative, infinite or NaN."""
    return tl.where((value > 0) & (value < float("inf")), value, 0.0)
