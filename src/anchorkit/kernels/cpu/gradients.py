"""Writes and confirms drafts on the CPU, where a guess can be read without waiting."""

from collections.abc import Callable

import numpy as np
import torch

from anchorkit.kernels.cpu.compiler import Array
from anchorkit.kernels.cpu.views import array
from anchorkit.kernels.gradients import Draft, Written
from anchorkit.kernels.types import Maps


def drafted(
    draft: Draft | None, scales: Array, compute: Callable[[Array | None], tuple[Array, Maps]]
) -> Array:
    """Return a loss's sums times their float32 `scales`, and write the draft if there is one.

    Args:
        compute: returns the sums and, unless its argument is None, the maps' gradients for that upstream one.
    """
    if draft is None:
        sums, _ = compute(None)
    else:
        guess = np.array(array(draft.guess).flat[0])
        sums, gradients = compute(guess * scales)
        draft.written = Written(gradients, torch.from_numpy(guess))
    return np.array(sums * scales, np.float32)


def confirmed(written: Written | None, upstream: Array) -> Maps:
    """Return a draft's gradients if its guess was right. Otherwise free them, and return no maps."""
    if written is None:
        return []
    if (upstream != written.upstream.numpy()).any():
        written.gradients.clear()
    return written.gradients
