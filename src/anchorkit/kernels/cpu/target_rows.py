"""Sorts and screens rows of targets. They are few, so NumPy is quick enough, and nothing has to compile."""

import numpy as np
import torch
from torch import Tensor

from anchorkit.kernels.cpu.views import array
from anchorkit.kernels.reference.target_rows import OFF_IMAGE
from anchorkit.kernels.types import MAX_COORDINATE, OBJECT, OUTSIDE


def screen_rows(
    boxes: Tensor,
    images: Tensor,
    labels: Tensor,
    batch_size: int,
    height: int,
    width: int,
    num_classes: int,
    fractions: bool,
) -> tuple[Tensor, ...]:
    """Compute `reference.screen_rows` with NumPy."""
    numbers, classes = array(images), array(labels)
    extent = np.array([[width], [height]], np.float32)
    columns = np.ascontiguousarray(array(boxes).T)  # NumPy is slow along an axis of four.
    if fractions:
        with np.errstate(all="ignore"):
            centres, halves = columns[:2] * extent, 0.5 * (columns[2:] * extent)
            columns = np.concatenate([centres - halves, centres + halves])
    valid = (np.abs(columns) <= MAX_COORDINATE).all(axis=0) & (columns[2:] > columns[:2]).all(axis=0)
    valid &= (numbers >= 0) & (numbers < batch_size) & (classes >= 0) & (classes < num_classes)
    columns = np.where(valid, columns, np.array(OFF_IMAGE, np.float32)[:, None])
    inside = ((columns[2:] > 0) & (columns[:2] < extent)).all(axis=0)

    nearest = np.minimum(np.fmax(numbers, 0), batch_size - 1).astype(np.int64)
    order = np.argsort(nearest, kind="stable")
    results = (
        np.ascontiguousarray(columns[:, order].T),
        np.where(inside, classes, 0).astype(np.int64)[order],
        nearest[order],
        np.where(inside, OBJECT, OUTSIDE).astype(np.int8)[order],
        np.searchsorted(nearest[order], np.arange(batch_size + 1)),
        order,
    )
    return tuple(map(torch.from_numpy, results))
