"""Computes the softmax cross-entropy: on every anchor for mining, and with its gradient on the kept ones."""

import math
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.kernels.cpu.compiler import Array, loose_inline, loose_kernel, prefetch_span
from anchorkit.kernels.cpu.floats import ONE, ZERO, exp, load
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import (
    Head,
    TargetArrays,
    add_to_row,
    array,
    batch_arrays,
    dense,
    gradients_like,
    heads,
    is_rows,
    read_row,
    row_start,
)
from anchorkit.kernels.types import IGNORED, Maps, Targets

_EXP_LIMIT = float32(80)
_BLOCK_ANCHORS = 8
_NO_UPSTREAM = np.empty(0, float32)


def background_loss(logits: Maps) -> Tensor:
    """Compute `reference.background_loss` with Numba."""
    logits, images = dense(logits), logits[0].shape[0]
    losses = np.empty((images, sum(view.shape[1] * view.shape[2] for view in logits)), float32)
    levels = zip(logits, heads(logits), strict=True)
    run(
        *(
            KernelJob(_background, images, 0.3 * view.numel(), (head, is_rows(view), losses))
            for view, head in levels
        )
    )
    return torch.from_numpy(losses)


def softmax_loss(logits: Maps, matched: Tensor, targets: Targets) -> Tensor:
    """Compute `reference.softmax_loss` with Numba."""
    return torch.from_numpy(_kept(logits, logits, _NO_UPSTREAM, matched, targets).astype(float32))


def softmax_loss_backward(upstream: Tensor, logits: Maps, matched: Tensor, targets: Targets) -> Maps:
    """Return the gradients of `softmax_loss` with respect to its maps."""
    gradients = gradients_like(logits, zeroed=True)
    _kept(logits, gradients, array(upstream), matched, targets)
    return gradients


def _kept(logits: Maps, gradients: Maps, upstream: Array, matched: Tensor, targets: Targets) -> Array:
    images = len(matched)
    sums = np.zeros((len(logits), images))
    shared = upstream, array(matched), batch_arrays(targets)
    levels = zip(heads(logits), heads(gradients), sums, strict=True)
    run(
        *(
            KernelJob(_cross_entropy, images, 0.1 * images * head.size, (head, into, *shared, level))
            for head, into, level in levels
        )
    )
    return sums.sum(axis=0)


@loose_kernel
def _background(start: int, stop: int, head: Head, rows: bool, losses: Array) -> None:
    """Compute ln(1 + Σ exp(logit − background's)) in memory order. A sum past float32's range is redone.

    Mining ranks these, so they must be precise, and ln Σ exp(logit) − background's would cancel. The sum is
    in float64, so that equal rows tie in any layout.
    """
    count = head.cells * head.per_cell
    width = head.width
    powers, sums = np.empty(_BLOCK_ANCHORS * width, float32), np.empty(head.cells)
    for image in range(start, stop):
        logits = head.values[image * head.image_stride :]
        result = losses[image, head.first : head.first + count]
        if rows:
            for first in range(0, count, _BLOCK_ANCHORS):
                block = logits[first * width :]
                anchors = min(_BLOCK_ANCHORS, count - first)
                prefetch_span(block, 2 * len(powers), len(powers))
                for anchor in range(anchors):
                    row, margins = block[anchor * width :], powers[anchor * width :]
                    background = load(row, 0)
                    for column in range(width):
                        margins[column] = load(row, column) - background
                for index in range(anchors * width):
                    powers[index] = _bounded_exp(powers[index])
                for anchor in range(anchors):
                    total = 0.0
                    others = powers[anchor * width + 1 :]
                    for column in range(width - 1):
                        total += others[column]
                    result[first + anchor] = _from_sum(total, load(block, anchor * width))
        else:
            for slot in range(head.per_cell):
                backgrounds = logits[slot * width * head.cells :]
                sums[:] = 0
                for column in range(1, width):
                    plane = backgrounds[column * head.cells :]
                    prefetch_span(plane, head.cells, head.cells)
                    for cell in range(head.cells):
                        sums[cell] += _bounded_exp(load(plane, cell) - load(backgrounds, cell))
                for cell in range(head.cells):
                    result[cell * head.per_cell + slot] = _from_sum(sums[cell], load(backgrounds, cell))
        for anchor in range(count):
            if np.isnan(result[anchor]):
                result[anchor] = anchor_softmax(head, image, head.first + anchor, 0, powers[:width])


@loose_inline
def _bounded_exp(x: Any) -> Any:
    return exp(max(x, -_EXP_LIMIT) if x < _EXP_LIMIT else _EXP_LIMIT)


@loose_inline
def _from_sum(total: Any, background: Any) -> Any:
    return math.log1p(float32(total)) if total < 1e30 and background < np.inf else float32(np.nan)


@loose_kernel
def anchor_softmax(head: Head, image: int, anchor: int, target: int, probabilities: Array) -> Any:
    """Fill one anchor's probabilities, and return its cross-entropy."""
    first = row_start(head, image, anchor)
    top = float32(-np.inf)
    total = ZERO
    read_row(head, first, probabilities)
    for column in range(head.width):
        top = max(top, probabilities[column])
    margin = top - probabilities[target]
    for column in range(head.width):
        shifted = probabilities[column] - top
        # A logit far below the top gives 0, which keeps subnormals out of the gradient; NaN stays NaN.
        power = exp(shifted if shifted > -40 else ZERO)
        probabilities[column] = power if shifted > -40 else (ZERO if shifted <= -40 else shifted)
        total += probabilities[column]
    for column in range(head.width):
        probabilities[column] /= total
    return math.log(total) + margin


@loose_kernel
def _cross_entropy(
    start: int,
    stop: int,
    head: Head,
    gradient: Head,
    upstream: Array,
    matched: Array,
    batch: TargetArrays,
    sums: Array,
) -> None:
    probabilities = np.empty(head.width, float32)
    for image in range(start, stop):
        for anchor in range(head.first, head.first + head.cells * head.per_cell):
            box = matched[image, anchor]
            if box == IGNORED:
                continue
            target = batch.labels[batch.offsets[image] + box] + 1 if box >= 0 else 0
            sums[image] += anchor_softmax(head, image, anchor, target, probabilities)
            if len(upstream):
                probabilities[target] -= ONE
                first = row_start(gradient, image, anchor)
                add_to_row(gradient, first, probabilities, upstream[image])
