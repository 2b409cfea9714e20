"""Keeps the memory of gradients from one step for the next.

The system takes a large block back when it is freed, and mapping and clearing a new one costs more than
writing the gradient does. A block is reused only after every tensor that uses it is gone.
"""

import weakref

import numpy as np
import torch

from anchorkit.kernels.cpu.compiler import Array
from anchorkit.kernels.cpu.threads import KernelJob, run

SMALLEST_KEPT = 2**22  # bytes. The allocator keeps smaller blocks by itself.

# Each access is one atomic call, as a block may come back on any thread, even in the middle of `borrow`.
_spare: dict[int, Array] = {}


def borrow(size: int, zeroed: bool = False) -> Array:
    """Return `size` bytes, unset unless `zeroed`. Whatever uses them must keep the returned array alive."""
    if size < SMALLEST_KEPT:
        return np.zeros(size, np.uint8) if zeroed else np.empty(size, np.uint8)
    fitting = [block for block in _spare.copy().values() if size <= len(block) <= 2 * size]
    block = _spare.pop(id(min(fitting, key=len)), None) if fitting else None
    if block is None:
        release()  # So what is kept never exceeds what was in use at one time.
        block = np.empty(size, np.uint8)
    loan = block[:size]
    weakref.finalize(loan, _spare.__setitem__, id(block), block).atexit = False
    if zeroed:
        _clear(loan)
    return loan


def _clear(memory: Array) -> None:
    """Zero one long piece on each thread. The C library writes those past the cache, over twice as fast."""
    pieces = np.array_split(memory, torch.get_num_threads())

    def fill(start: int, stop: int) -> None:
        for piece in pieces[start:stop]:
            piece.fill(0)

    run(KernelJob(fill, len(pieces), 0.04 * len(memory), ()))


def release() -> None:
    """Give the spare blocks back to the system."""
    _spare.clear()
