"""Packs floats into integers that sort as they do, so that one maximum finds a value and breaks its ties."""

import triton
import triton.language as tl

from anchorkit.kernels.gpu.launch import Block

LAST_INDEX = tl.constexpr(2**31 - 1)


@triton.jit
def pack(value: Block, index: Block) -> Block:
    """Return a positive int64 that is greater for a higher float32 `value` ≥ 0, then for a lower `index`."""
    return (value.to(tl.int32, bitcast=True).to(tl.int64) << 32) | (index.to(tl.int64) ^ LAST_INDEX)


@triton.jit
def pack_signed(value: Block, index: Block) -> Block:
    """Do what `pack` does, for a `value` of either sign. Only the index can be read back."""
    return (ordered(value).to(tl.int64) << 31) | (index.to(tl.int64) ^ LAST_INDEX)


@triton.jit
def value_of(key: Block) -> Block:
    """Return the float32 value in a key that `pack` made."""
    return (key >> 32).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def index_of(key: Block) -> Block:
    """Return the index in a key."""
    return ((key & LAST_INDEX) ^ LAST_INDEX).to(tl.int32)


@triton.jit
def ordered(value: Block) -> Block:
    """Return a uint32 in the order of any float32 values. Both zeros are equal, and NaN is +inf."""
    bits = tl.where(value == value, value, float("inf")).to(tl.int32, bitcast=True)
    bits = tl.where(value == 0, 0, bits)
    return (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)


@triton.jit
def count_digits(digit: Block, member: Block, BINS: tl.constexpr) -> Block:
    """Return how many members of a flat block have each digit. Triton 3.3's histogram takes no mask."""
    others = tl.sum((~member).to(tl.int32))
    return tl.histogram(tl.where(member, digit, 0), BINS) - tl.where(tl.arange(0, BINS) == 0, others, 0)
