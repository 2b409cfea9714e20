"""Computes the focal loss in one pass over the logits, and its gradient in another.

Both stream the logits in memory order, beside a small buffer of *signs*: +1 where the target is 0, -1 where
it is 1, and 0 where the anchor is ignored. A logit times its sign is the logit of the error, 1 − pₜ.

Nearly every logit is an easy negative, whose loss and slope are short polynomials in its exponential. A chunk
that holds nothing else takes those, with no division or logarithm.
"""

from typing import Any

import numpy as np
import torch
from numpy import float32, uint32
from torch import Tensor

from anchorkit.kernels.cpu.compiler import (
    Array,
    inline,
    loose_inline,
    loose_kernel,
    prefetch_span,
    uncounted_kernel,
)
from anchorkit.kernels.cpu.floats import ONE, ZERO, bits_of, exp, falling_exp, fit, load, log1p, store
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import (
    Head,
    TargetArrays,
    array,
    batch_arrays,
    dense,
    gradients_like,
    heads,
    is_rows,
)
from anchorkit.kernels.types import BACKGROUND, IGNORED, Maps, Targets

_BLOCK = 4096  # logits beside one buffer of signs, which stays in the first-level cache
_CHUNK = 512  # logits that are tested together for being easy. Prefetches run two chunks ahead
# e^−|logit| stops falling here, at 2e-9 or 4e-18, before the powers taken of it turn subnormal and slow.
_SATURATED, _SATURATED_BCE = float32(20), float32(40)
_EASY = float32(-1)  # a negative's logit is below this
_NO_UPSTREAM = np.empty(0, float32)

# An easy negative's loss and slope, over e^(γ + 1) for e = exp(logit). Relative errors are under 6e-7.
_EASY_RANGE = 7, 0, float(np.exp(_EASY))
_FOCAL_LOSS = fit(lambda e: np.log1p(e) / e / (1 + e) ** 2, *_EASY_RANGE)
_FOCAL_SLOPE = fit(lambda e: (2 * np.log1p(e) / e + 1) / (1 + e) ** 3, *_EASY_RANGE)
_PLAIN_LOSS = fit(lambda e: np.log1p(e) / e, *_EASY_RANGE)
_PLAIN_SLOPE = fit(lambda e: 1 / (1 + e), *_EASY_RANGE)

Weights = tuple[Any, Any, Any]  # float32: on target 1, on target 0, and γ


def focal_loss(logits: Maps, matched: Tensor, targets: Targets, alpha: float, gamma: float) -> Tensor:
    """Compute `reference.focal_loss` with Numba."""
    logits = dense(logits)
    return torch.from_numpy(
        _sweep(logits, logits, _NO_UPSTREAM, matched, targets, alpha, gamma).astype(float32)
    )


def focal_loss_backward(
    upstream: Tensor, logits: Maps, matched: Tensor, targets: Targets, alpha: float, gamma: float
) -> Maps:
    """Return the gradients of `focal_loss` with respect to its maps."""
    swept = dense(logits)
    gradients = gradients_like(swept, zeroed=False)
    _sweep(swept, gradients, array(upstream), matched, targets, alpha, gamma)
    return [
        gradient if view is original else torch.empty_like(original).copy_(gradient)
        for gradient, view, original in zip(gradients, swept, logits, strict=True)
    ]


def _sweep(
    logits: Maps,
    gradients: Maps,
    upstream: Array,
    matched: Tensor,
    targets: Targets,
    alpha: float,
    gamma: float,
) -> Array:
    """Return each image's loss or, given `upstream`, fill the gradients."""
    weights = tuple(map(float32, (alpha, 1 - alpha, gamma) if alpha >= 0 else (1, 1, gamma)))
    shared = upstream, array(matched), batch_arrays(targets), weights
    images = len(matched)
    jobs, sums = [], []
    for view, head, gradient in zip(logits, heads(logits), heads(gradients), strict=True):
        if is_rows(view):
            sweep = _sweep_rows
            parts = -(-head.cells * head.per_cell // _anchors_in_block(head.width))
        else:
            sweep = _sweep_planes
            parts = head.per_cell
        sums.append(np.zeros((images, parts)))
        jobs.append(
            KernelJob(sweep, images * parts, 0.4 * images * head.size, (head, gradient, *shared, sums[-1]))
        )
    run(*jobs)
    return np.concatenate(sums, axis=1).sum(axis=1)


@inline
def _anchors_in_block(width: int) -> int:
    return max(_BLOCK // width, 1)


@loose_kernel
def _sweep_rows(
    start: int,
    stop: int,
    head: Head,
    gradient: Head,
    upstream: Array,
    matched: Array,
    batch: TargetArrays,
    weights: Weights,
    sums: Array,
) -> None:
    """Process maps that lie anchor after anchor. A unit is a block of one image's anchors."""
    width = head.width
    block = _anchors_in_block(head.width)
    signs, smalls = np.ones(block * width, float32), np.empty(_CHUNK, float32)
    for unit in range(start, stop):
        image, part = divmod(unit, sums.shape[1])
        boxes = matched[image, head.first : head.first + head.cells * head.per_cell][
            part * block : (part + 1) * block
        ]
        marked = _mark(signs, width, boxes, batch.labels[batch.offsets[image] :])
        offset = part * block * width
        sums[image, part] = _span(
            head, gradient, image, offset, signs[: len(boxes) * width], smalls, upstream, weights
        )
        if marked:
            signs[:] = 1


@inline
def _mark(signs: Array, width: int, boxes: Array, labels: Array) -> bool:
    """Change the signs, all +1 so far, of the rows that are not background. Return whether there were any."""
    lowest, highest = np.int32(BACKGROUND), np.int32(BACKGROUND)
    for row in range(len(boxes)):
        lowest, highest = min(lowest, boxes[row]), max(highest, boxes[row])
    if lowest == IGNORED and width == 1:  # the RPN ignores nearly every anchor, and this loop vectorises
        for row in range(len(boxes)):
            signs[row] = boxes[row] != IGNORED
    elif lowest == IGNORED:
        for row in range(len(boxes)):
            if boxes[row] == IGNORED:
                for column in range(width):
                    signs[row * width + column] = 0
    if highest >= 0:
        for row in range(len(boxes)):
            if boxes[row] >= 0:
                signs[row * width + labels[boxes[row]]] = -1
    return bool(lowest != highest or lowest != BACKGROUND)


@loose_kernel
def _sweep_planes(
    start: int,
    stop: int,
    head: Head,
    gradient: Head,
    upstream: Array,
    matched: Array,
    batch: TargetArrays,
    weights: Weights,
    sums: Array,
) -> None:
    """Process maps that lie channel after channel. A unit is all the classes of one shape in one image."""
    signs = np.empty(head.cells, float32)
    positives = np.empty(head.cells, np.int64)
    labels = np.empty(head.cells, np.int64)
    smalls = np.empty(_CHUNK, float32)
    for unit in range(start, stop):
        image, slot = divmod(unit, head.per_cell)
        count = 0
        for cell in range(head.cells):
            box = matched[image, head.first + cell * head.per_cell + slot]
            signs[cell] = box != IGNORED
            if box >= 0:
                positives[count] = cell
                labels[count] = batch.labels[batch.offsets[image] + box]
                count += 1
        for column in range(head.width):
            for place in range(count):
                signs[positives[place]] = -1 if labels[place] == column else 1
            for cell in range(0, head.cells, _BLOCK):
                offset = (slot * head.width + column) * head.cells + cell
                sums[image, slot] += _span(
                    head, gradient, image, offset, signs[cell : cell + _BLOCK], smalls, upstream, weights
                )


@uncounted_kernel
def _span(
    head: Head,
    gradient: Head,
    image: int,
    offset: int,
    signs: Array,
    smalls: Array,
    upstream: Array,
    weights: Weights,
) -> Any:
    positive, negative, gamma = weights
    total = ZERO
    for first in range(0, len(signs), _CHUNK):
        logits = head.values[image * head.image_stride + offset + first :]
        chunk = signs[first : first + _CHUNK]
        prefetch_span(logits, 2 * _CHUNK, 0 if len(upstream) else len(chunk))  # It would slow the writes.
        easy = _exponentiate(logits, chunk, _SATURATED if gamma else _SATURATED_BCE, smalls)
        # A constant γ lets the compiler drop the power from the usual cases.
        if len(upstream) == 0:
            if easy and gamma == 2:
                total += negative * _sum_easy(smalls, len(chunk), _FOCAL_LOSS, True)
            elif easy and gamma == 0:
                total += negative * _sum_easy(smalls, len(chunk), _PLAIN_LOSS, False)
            elif gamma == 2:
                total += _sum_losses(logits, chunk, smalls, positive, negative, float32(2))
            elif gamma == 0:
                total += _sum_losses(logits, chunk, smalls, positive, negative, ZERO)
            else:
                total += _sum_losses(logits, chunk, smalls, positive, negative, gamma)
            continue
        result = gradient.values[image * gradient.image_stride + offset + first :]
        on_one, on_zero = -upstream[image] * positive, upstream[image] * negative
        if easy and gamma == 2:
            _write_easy(smalls, len(chunk), _FOCAL_SLOPE, True, on_zero, result)
        elif easy and gamma == 0:
            _write_easy(smalls, len(chunk), _PLAIN_SLOPE, False, on_zero, result)
        elif gamma == 2:
            _write_gradients(logits, chunk, smalls, on_one, on_zero, float32(2), result)
        elif gamma == 0:
            _write_gradients(logits, chunk, smalls, on_one, on_zero, ZERO, result)
        else:
            _write_gradients(logits, chunk, smalls, on_one, on_zero, gamma, result)
    return total


@loose_inline
def _exponentiate(logits: Array, signs: Array, limit: Any, smalls: Array) -> bool:
    """Fill `smalls` with e^−|logit|, and return whether all are easy negatives.

    This is a loop of its own because two short chains of arithmetic overlap better than one long one.
    """
    # Read as unsigned integers, the floats below −1 lie between it and the NaNs that follow −∞.
    lowest, highest, least_sign = uint32(0xFFFFFFFF), uint32(0), bits_of(ONE)
    for index in range(len(signs)):
        logit = load(logits, index)
        smalls[index], bits = falling_exp(logit, limit), uint32(bits_of(logit))
        lowest, highest = min(lowest, bits), max(highest, bits)
        least_sign = min(least_sign, bits_of(signs[index]))
    return bool(least_sign > 0 and lowest > uint32(bits_of(_EASY)) and highest <= uint32(bits_of(-np.inf)))


@loose_inline
def _sum_easy(smalls: Array, count: int, series: Any, cubed: bool) -> Any:
    total = ZERO
    for index in range(count):
        total += _easy_term(smalls[index], series, cubed)
    return total


@loose_inline
def _write_easy(smalls: Array, count: int, series: Any, cubed: bool, weight: Any, result: Array) -> None:
    for index in range(count):
        store(result, index, weight * _easy_term(smalls[index], series, cubed))


@loose_inline
def _easy_term(e: Any, c: Any, cubed: bool) -> Any:
    high = (((c[0] * e + c[1]) * e + c[2]) * e + c[3]) * e + c[4]
    return (((high * e + c[5]) * e + c[6]) * e + c[7]) * (e * e * e if cubed else e)


@loose_inline
def _sum_losses(logits: Array, signs: Array, smalls: Array, positive: Any, negative: Any, gamma: Any) -> Any:
    total = ZERO
    for index in range(len(signs)):
        _, _, entropy, focus = _terms(load(logits, index), signs[index], smalls[index], gamma)
        total += (positive if signs[index] < 0 else negative) * focus * entropy
    return total


@loose_inline
def _write_gradients(
    logits: Array, signs: Array, smalls: Array, positive: Any, negative: Any, gamma: Any, result: Array
) -> None:
    for index in range(len(signs)):
        wrong, right, entropy, focus = _terms(load(logits, index), signs[index], smalls[index], gamma)
        plain = wrong if entropy == entropy else entropy  # A gradient scaler must see a NaN.
        slope = focus * (gamma * right * entropy + wrong) if gamma else plain
        store(result, index, (positive if signs[index] < 0 else negative) * slope)


@loose_inline
def _terms(logit: Any, sign: Any, small: Any, gamma: Any) -> tuple[Any, Any, Any, Any]:
    """Return 1 − pₜ, pₜ, −ln pₜ and (1 − pₜ)^γ."""
    error = logit * sign if sign != 0 else -_SATURATED
    small = small if abs(error) < _SATURATED else ZERO
    large_share = ONE / (ONE + small)
    tail = log1p(small)
    wrong = small * large_share if error < 0 else large_share
    right = large_share if error < 0 else small * large_share
    entropy = tail + (ZERO if error < 0 else error)
    if gamma == 2 or gamma == 0:
        return wrong, right, entropy, wrong * wrong if gamma else ONE
    power = gamma * (error - tail if error < 0 else -tail)
    return wrong, right, entropy, exp(power if power > -40 else float32(-40))
