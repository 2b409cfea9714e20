"""Keeps the anchors of highest priority, by the streaming selection of `top`."""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.kernels.cpu.compiler import Array, kernel
from anchorkit.kernels.cpu.keys import LAST_INDEX, index_of, keep_highest, sort_key, value_of
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import array
from anchorkit.kernels.types import BACKGROUND, IGNORED


def subsample(matched: Tensor, priority: Tensor, quotas: Tensor) -> Tensor:
    """Compute `reference.subsample` with Numba."""
    result = np.empty(matched.shape, np.int32)
    run(
        KernelJob(
            _subsample,
            len(result),
            1.5 * result.size,
            (array(matched), array(priority), array(quotas), result),
        )
    )
    return torch.from_numpy(result)


@kernel
def _subsample(start: int, stop: int, matched: Array, priority: Array, quotas: Array, result: Array) -> None:
    for image in range(start, stop):
        boxes, values = matched[image], priority[image]
        result[image] = IGNORED
        for side, (lowest, highest) in enumerate(((0, LAST_INDEX), (BACKGROUND, BACKGROUND))):
            count = min(quotas[image, side], len(boxes))
            keys = np.empty(2 * max(count, 0) + 1, np.int64)
            size = 0
            bar = float32(-np.inf)
            if count > 0:
                for anchor in range(len(boxes)):
                    if (lowest <= boxes[anchor]) & (boxes[anchor] <= highest) & (not values[anchor] < bar):
                        keys[size] = sort_key(
                            float32(np.inf) if np.isnan(values[anchor]) else values[anchor], anchor
                        )
                        size += 1
                        if size == len(keys):
                            size = keep_highest(keys, size, count)
                            bar = value_of(keys[count - 1])
            for place in range(keep_highest(keys, size, count)):
                result[image, index_of(keys[place])] = boxes[index_of(keys[place])]
