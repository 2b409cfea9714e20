"""Counts the positive anchors of each box, by class and size."""

import numpy as np
import torch
from torch import Tensor

from anchorkit.geometry.size_bands import SIZE_EDGES
from anchorkit.kernels.cpu.compiler import Array, bare_kernel
from anchorkit.kernels.cpu.views import TargetArrays, array, batch_arrays
from anchorkit.kernels.cpu.windows import box_area, box_at
from anchorkit.kernels.types import BACKGROUND, OBJECT, Targets

_RUN = 64  # anchors that are passed over together if none is positive
_NO_PAIRS, _NO_MATCHES = np.empty(0, np.int64), np.empty((0, 0), np.int32)


def tally_positives(matched: Tensor, paired: Tensor | None, targets: Targets, num_classes: int) -> Tensor:
    """Compute `reference.tally_positives` with Numba."""
    table = np.zeros((num_classes, len(SIZE_EDGES) + 1, 3), np.int64)
    sources = (array(matched), _NO_PAIRS) if paired is None else (_NO_MATCHES, array(paired))
    _tally(*sources, batch_arrays(targets), np.zeros(_RUN + len(targets.boxes), np.int32), table)
    return torch.from_numpy(table)


@bare_kernel
def _tally(matched: Array, paired: Array, batch: TargetArrays, positives: Array, table: Array) -> None:
    # Other anchors are counted in spare places at the front of `positives`, since a branch would be hard to
    # predict.
    for box in paired:
        positives[np.uint64(_RUN + box)] += 1
    for image in range(len(matched)):
        first = _RUN + batch.offsets[image]
        for start in range(0, matched.shape[1], _RUN):
            boxes = matched[image, start : start + _RUN]
            highest = np.int32(BACKGROUND)
            for place in range(len(boxes)):
                highest = max(highest, boxes[place])
            if highest >= 0:
                for place in range(len(boxes)):
                    positives[np.uint64(first + boxes[place] if boxes[place] >= 0 else place)] += 1
    for box in range(len(batch.boxes)):
        if batch.roles[box] == OBJECT:
            area = box_area(box_at(batch.boxes, box))
            band = 0
            for edge in SIZE_EDGES:
                band += area >= edge * edge
            table[batch.labels[box], band, 0] += 1
            table[batch.labels[box], band, 1] += positives[_RUN + box] == 0
            table[batch.labels[box], band, 2] += positives[_RUN + box]
