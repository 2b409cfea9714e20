"""Packs a value and its index into one 64-bit key, which sorts by value and then by lowest index."""

from typing import Any

import numpy as np

from anchorkit.kernels.cpu.compiler import Array, inline, kernel
from anchorkit.kernels.cpu.floats import ZERO, bits_of, from_bits

LAST_INDEX = 2**32 - 1


@inline
def _flip(bits: Any) -> Any:
    """Turn a float's bits into an integer of the same order, or back."""
    return np.int64(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@inline
def sort_key(value: Any, index: int) -> Any:
    """Return the int64 key of a float32 value and its index."""
    return (_flip(bits_of(value + ZERO)) << 32) | (LAST_INDEX - index)  # adding 0 turns -0 into 0


@inline
def value_of(key: int) -> Any:
    """Return the float32 value in a key."""
    return from_bits(_flip(key >> 32))


@inline
def index_of(key: int) -> int:
    """Return the index in a key."""
    return LAST_INDEX - (key & LAST_INDEX)


@kernel
def keep_highest(keys: Array, size: int, count: int) -> int:
    """Move the highest `count` of `keys[:size]` to the front, the lowest of them last. Return how many."""
    low = 0
    high = size - 1
    while low < high and 0 < count < size:
        first, middle, last = keys[low], keys[(low + high) // 2], keys[high]
        pivot = max(min(first, middle), min(max(first, middle), last))
        # Partition without a branch on the comparison, which a processor cannot predict.
        split, pivot_place = low, low
        for place in range(low, high + 1):
            key = keys[place]
            keys[place] = keys[split]
            keys[split] = key
            pivot_place = split if key == pivot else pivot_place
            split += key >= pivot
        keys[pivot_place] = keys[split - 1]
        keys[split - 1] = pivot
        if split == count:
            break
        low, high = (split, high) if split < count else (low, split - 2)
    return min(size, count)
