"""Combines the class loss and the distance losses, with one draft for the gradients of both."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array
from anchorkit.kernels.cpu.distances import regress
from anchorkit.kernels.cpu.gradients import confirmed, drafted
from anchorkit.kernels.cpu.quality import soft_sweep
from anchorkit.kernels.cpu.views import array
from anchorkit.kernels.gradients import Draft, Written
from anchorkit.kernels.types import Maps, Targets


def yolov8_loss(
    maps: Maps, weights: list[float], total: Tensor, *arguments: Any, draft: Draft | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `reference.yolov8_loss` with Numba."""
    terms = drafted(draft, _scales(maps, weights, total), lambda by_sums: _sums(by_sums, maps, *arguments))
    classes, misses, errors = (torch.from_numpy(np.array(term)) for term in terms)
    return classes, misses, errors


def yolov8_loss_backward(
    by_classes: Tensor,
    by_misses: Tensor,
    by_errors: Tensor,
    maps: Maps,
    weights: list[float],
    total: Tensor,
    *arguments: Any,
    written: Written | None = None,
) -> Maps:
    """Return the gradients of `yolov8_loss` with respect to its maps."""
    upstream = np.array([array(by_classes), array(by_misses), array(by_errors)])
    if gradients := confirmed(written, upstream):
        return gradients
    return _sums(upstream * _scales(maps, weights, total), maps, *arguments)[1]


def _scales(maps: Maps, weights: list[float], total: Tensor) -> Array:
    return (np.array(weights) * len(maps[0]) / np.maximum(array(total), 1)).astype(np.float32)


def _sums(
    upstream: Array | None,
    maps: Maps,
    matched: Tensor,
    quality: Tensor,
    grid: GridTables,
    targets: Targets,
    *settings: Any,
) -> tuple[Array, Maps]:
    """Return the (3,) unscaled sums and, given their (3,) float32 `upstream`, the maps' gradients."""
    levels = len(maps) // 2
    by_classes = None if upstream is None else upstream[0]
    by_boxes = None if upstream is None else upstream[1:, None].repeat(len(matched), axis=1)
    # The deltas come first: the assigner has just read them, and the logits would push them out of the cache.
    boxes, by_deltas = regress(by_boxes, maps[levels:], matched, quality, grid, targets, *settings)
    classes, by_logits = soft_sweep(maps[:levels], matched, quality, targets, by_classes)
    return np.array([classes, *boxes.sum(axis=1)]), [*by_logits, *by_deltas]
