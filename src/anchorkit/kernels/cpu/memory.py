"""Keeps the memory of gradients from one step for the next.

The system takes a large block back when it is freed, and mapping and clearing a new one costs more than
writing the gradient does. A block is reused only after every tensor that uses it is gone.
"""

import weakref

import numpy as np

from anchorkit.kernels.cpu.compiler import Array

SMALLEST_KEPT = 2**22  # bytes. The allocator keeps smaller blocks by itself.

# Each access is one atomic call, as a block may come back on any thread, even in the middle of `borrow`.
_spare: dict[int, Array] = {}


def borrow(size: int) -> Array:
    """Return `size` uninitialised bytes. Whatever uses the memory must keep the returned array alive."""
    if size < SMALLEST_KEPT:
        return np.empty(size, np.uint8)
    fitting = [block for block in _spare.copy().values() if size <= len(block) <= 2 * size]
    block = _spare.pop(id(min(fitting, key=len)), None) if fitting else None
    if block is None:
        release()  # So what is kept never exceeds what was in use at one time.
        block = np.empty(size, np.uint8)
    loan = block[:size]
    weakref.finalize(loan, _spare.__setitem__, id(block), block).atexit = False
    return loan


def release() -> None:
    """Give the spare blocks back to the system."""
    _spare.clear()
