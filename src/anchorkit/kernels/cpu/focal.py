"""Computes the focal loss and its gradient in one pass over the logits.

The logits stream in memory order, beside a small buffer of *signs*: +1 where the target is 0, -1 where it is
1, and 0 where the anchor is ignored. A logit times its sign is the logit of the error, 1 − pₜ.

Nearly every logit is an easy negative. So a chunk of negatives first tries a shorter formula.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32, int8, uint32
from torch import Tensor

from anchorkit.kernels.cpu.compiler import Array, inline, loose_inline, loose_kernel, uncounted_kernel
from anchorkit.kernels.cpu.floats import ONE, ZERO, bits_of, exp, falling_exp, fit, load, log1p, store
from anchorkit.kernels.cpu.gradients import confirmed, drafted
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import Head, array, dense, gradients_like, heads, is_rows
from anchorkit.kernels.gradients import Draft, Written
from anchorkit.kernels.types import BACKGROUND, IGNORED, Maps, Targets

_BLOCK = 8192  # logits beside one buffer of signs, which stays in the first-level cache
_CHUNK = 512  # logits that are tested together for being easy
# e^−|logit| stops falling here, at 2e-9 or 4e-18, before the powers taken of it turn subnormal and slow.
_SATURATED, _SATURATED_BCE = float32(20), float32(40)
_EASY = float32(-1)  # a negative's logit is below this
_EASY_LOG1P_OVER_X = fit(lambda x: np.log1p(x) / x, 5, 0, float(np.exp(_EASY)))  # within 1e-7, relatively
_TWO = float32(2)
NO_GRADIENT = np.empty(0, float32)  # as the factors on the gradients


class _Batch(NamedTuple):
    """What every unit of a sweep reads, besides the logits."""

    matched: Array
    labels: Array
    offsets: Array
    factors: Array  # (B,) float32 on each image's gradient, or `NO_GRADIENT`
    on_one: Any  # float32: the weight of a target of 1
    on_zero: Any


def focal_loss(
    logits: Maps,
    matched: Tensor,
    targets: Targets,
    alpha: float,
    gamma: float,
    scales: Tensor | None,
    draft: Draft | None = None,
) -> Tensor:
    """Compute `reference.focal_loss` with Numba."""
    compute = partial(sweep, logits, array(matched), targets, alpha, gamma)
    if scales is None:  # The normaliser then comes with the upstream gradient, which no guess would match.
        return torch.from_numpy(compute(None)[0].astype(float32))
    return torch.from_numpy(drafted(draft, array(scales), compute))


def focal_loss_backward(
    upstream: Tensor,
    logits: Maps,
    matched: Tensor,
    targets: Targets,
    alpha: float,
    gamma: float,
    scales: Tensor | None,
    written: Written | None = None,
) -> Maps:
    """Return the gradients of `focal_loss` with respect to its maps."""
    factors = array(upstream) if scales is None else array(upstream) * array(scales)
    return (
        confirmed(written, array(upstream))
        or sweep(logits, array(matched), targets, alpha, gamma, factors)[1]
    )


def sweep(
    logits: Maps, matched: Array, targets: Targets, alpha: float, gamma: float, upstream: Array | None
) -> tuple[Array, Maps]:
    """Return the (B,) float64 losses and, given their (B,) float32 `upstream`, the maps' gradients."""
    factors = NO_GRADIENT if upstream is None else upstream
    swept = dense(logits)
    levels = heads(swept)
    gradients = gradients_like(swept, zeroed=False) if len(factors) else []
    weights = map(float32, (alpha, 1 - alpha) if alpha >= 0 else (1, 1))
    batch = _Batch(matched, array(targets.labels), array(targets.offsets), factors, *weights)
    # Numba compiles no branch that None rules out, so plain BCE does not wait for the focal loss's code.
    power = float32(gamma) if gamma else None
    images = len(matched)
    jobs, sums = [], []
    for view, head, gradient in zip(swept, levels, heads(gradients) or levels, strict=True):
        if is_rows(view):
            # With a multiple of 32 anchors, a block ends with no part of a vector left over.
            block = 32 * max(_BLOCK // 32 // head.width, 1)
            function, parts, rest = _sweep_rows, -(-head.cells * head.per_cell // block), [block]
        else:
            function, parts, rest = _sweep_planes, head.per_cell, []
        sums.append(np.zeros((images, parts)))
        arguments = head, gradient, batch, power, sums[-1], *rest
        jobs.append(KernelJob(function, images * parts, 0.5 * images * head.size, arguments))
    run(*jobs)
    return np.concatenate(sums, axis=1).sum(axis=1), [
        gradient if view is original else torch.empty_like(original).copy_(gradient)
        for gradient, view, original in zip(gradients, swept, logits, strict=False)
    ]


@loose_kernel
def _sweep_rows(
    start: int, stop: int, head: Head, gradient: Head, batch: _Batch, gamma: Any, sums: Array, block: int
) -> None:
    """Process maps that lie anchor after anchor. A unit is a `block` of one image's anchors."""
    width = head.width
    signs = np.empty(block * width, int8)
    marked = True
    for unit in range(start, stop):
        image, part = divmod(unit, sums.shape[1])
        if marked:
            for index in range(len(signs)):
                signs[index] = 1
        first = part * block
        count = min(block, head.cells * head.per_cell - first)
        boxes = batch.matched[image, head.first + first : head.first + first + count]
        marked = _mark(signs, width, boxes, batch.labels[batch.offsets[image] :])
        sums[image, part] = _span(head, gradient, batch, gamma, image, first * width, signs[: count * width])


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
    start: int, stop: int, head: Head, gradient: Head, batch: _Batch, gamma: Any, sums: Array
) -> None:
    """Process maps that lie channel after channel. A unit is all the classes of one shape in one image."""
    signs = np.empty(head.cells, int8)
    positives, labels = np.empty(head.cells, np.int64), np.empty(head.cells, np.int64)
    for unit in range(start, stop):
        image, slot = divmod(unit, head.per_cell)
        count = 0
        for cell in range(head.cells):
            box = batch.matched[image, head.first + cell * head.per_cell + slot]
            signs[cell] = box != IGNORED
            if box >= 0:
                positives[count] = cell
                labels[count] = batch.labels[batch.offsets[image] + box]
                count += 1
        for column in range(head.width):
            for place in range(count):
                signs[positives[place]] = -1 if labels[place] == column else 1
            offset = (slot * head.width + column) * head.cells
            sums[image, slot] += _span(head, gradient, batch, gamma, image, offset, signs)


@uncounted_kernel
def _span(
    head: Head, gradient: Head, batch: _Batch, gamma: Any, image: int, offset: int, signs: Array
) -> float:
    """Return the loss of an image's logits from `offset` on, one for each sign, and write any gradient."""
    writes = len(batch.factors) > 0
    weights = batch.on_one, batch.on_zero, batch.factors[image] if writes else ZERO
    total = np.float64(0)
    for first in range(0, len(signs), _CHUNK):
        logits = head.values[image * head.image_stride + offset + first :]
        result = gradient.values[image * gradient.image_stride + offset + first :]
        chunk = signs[first : first + _CHUNK]
        loss, is_done = ZERO, False
        if (gamma is None or gamma == 2) and _are_negatives(chunk):
            loss, is_done = _easy_terms(logits, len(chunk), gamma is not None, weights, writes, result)
        if is_done:
            total += loss
        elif gamma is None:
            total += _terms(logits, chunk, ZERO, weights, writes, result)
        elif gamma == 2:  # A constant γ lets the compiler drop the power.
            total += _terms(logits, chunk, _TWO, weights, writes, result)
        else:
            total += _terms(logits, chunk, gamma, weights, writes, result)
    return total


@inline
def _are_negatives(signs: Array) -> bool:
    lowest = int8(1)
    for index in range(len(signs)):
        lowest = min(lowest, signs[index])
    return bool(lowest > 0)


@loose_inline
def _easy_terms(
    logits: Array, count: int, squared: bool, weights: Any, writes: bool, result: Array
) -> tuple[Any, bool]:
    """Do what `_terms` does for negatives, with a γ of 2 if `squared` and otherwise 0.

    Return the loss, and whether all were easy. If not, the loss and the gradients are wrong.
    """
    _, on_zero, factor = weights
    c = _EASY_LOG1P_OVER_X
    scale = factor * on_zero
    total = ZERO
    lowest, highest = uint32(0xFFFFFFFF), uint32(0)
    for index in range(count):
        logit = load(logits, index)
        bits = uint32(bits_of(logit))
        lowest, highest = min(lowest, bits), max(highest, bits)
        small = falling_exp(logit, _SATURATED if squared else _SATURATED_BCE)
        series = ((((c[0] * small + c[1]) * small + c[2]) * small + c[3]) * small + c[4]) * small + c[5]
        entropy = series * small
        right = ONE / (ONE + small)
        wrong = small * right
        focus = wrong * wrong if squared else ONE
        total += focus * entropy
        if writes:
            store(result, index, scale * (focus * (_TWO * right * entropy + wrong) if squared else wrong))
    # Read as unsigned integers, the floats below −1 lie between it and the NaNs that follow −∞.
    return on_zero * total, bool(lowest > uint32(bits_of(_EASY)) and highest <= uint32(bits_of(-np.inf)))


@loose_inline
def _terms(logits: Array, signs: Array, gamma: Any, weights: Any, writes: bool, result: Array) -> Any:
    """Return a chunk's loss and, if it `writes`, store its gradient in `result`."""
    on_one, on_zero, factor = weights
    total = ZERO
    for index in range(len(signs)):
        sign = float32(signs[index])
        error = load(logits, index) * sign if sign != 0 else -_SATURATED
        small = falling_exp(error, _SATURATED) if abs(error) < _SATURATED else ZERO
        large_share = ONE / (ONE + small)
        tail = log1p(small)
        wrong = small * large_share if error < 0 else large_share  # 1 − pₜ
        right = large_share if error < 0 else small * large_share
        entropy = tail + (ZERO if error < 0 else error)
        if gamma == 0:
            focus, slope = ONE, wrong if entropy == entropy else entropy  # A gradient scaler must see a NaN.
        else:
            power = gamma * (error - tail if error < 0 else -tail)
            focus = wrong * wrong if gamma == 2 else exp(power if power > -40 else float32(-40))
            slope = focus * (gamma * right * entropy + wrong)
        total += (on_one if sign < 0 else on_zero) * focus * entropy
        if writes:
            store(result, index, (-on_one * factor if sign < 0 else on_zero * factor) * slope)
    return total
