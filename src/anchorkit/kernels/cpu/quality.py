"""Computes BCE against a soft target: first with every logit as background, then correcting the positives.

BCE(x, t) = softplus(x) − t · x, so a positive changes one term of the loss and one of the gradient.
"""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.kernels.cpu.compiler import Array, kernel
from anchorkit.kernels.cpu.floats import load, sigmoid, store
from anchorkit.kernels.cpu.focal import NO_GRADIENT, confirmed, copied_guess, sweep
from anchorkit.kernels.cpu.views import Head, array, heads, row_start
from anchorkit.kernels.gradients import Draft, Written
from anchorkit.kernels.types import BACKGROUND, Maps, Targets

_PLAIN_BCE = -1.0, 0.0  # focal loss's alpha and gamma


def quality_loss(
    logits: Maps,
    matched: Tensor,
    quality: Tensor,
    targets: Targets,
    scale: Tensor,
    draft: Draft | None = None,
) -> Tensor:
    """Compute `reference.quality_loss` with Numba."""
    if draft is None:
        total, _ = _sweep(logits, NO_GRADIENT, matched, quality, targets)
    else:
        guess = copied_guess(draft)
        factors = np.full(len(matched), guess * array(scale))
        total, gradients = _sweep(logits, factors, matched, quality, targets)
        draft.written = Written(gradients, torch.from_numpy(guess))
    return torch.from_numpy(np.array(total * array(scale), float32))


def quality_loss_backward(
    upstream: Tensor,
    logits: Maps,
    matched: Tensor,
    quality: Tensor,
    targets: Targets,
    scale: Tensor,
    written: Written | None = None,
) -> Maps:
    """Return the gradients of `quality_loss` with respect to its maps."""
    if gradients := confirmed(written, upstream):
        return gradients
    factors = np.full(len(matched), array(upstream) * array(scale))
    return _sweep(logits, factors, matched, quality, targets)[1]


def _sweep(
    logits: Maps, factors: Array, matched: Tensor, quality: Tensor, targets: Targets
) -> tuple[float, Maps]:
    """Return the batch's loss, and the maps' gradients times the images' `factors`."""
    boxes = array(matched)
    sums, gradients = sweep(logits, factors, np.minimum(boxes, BACKGROUND), targets, *_PLAIN_BCE)
    shared = factors, boxes, array(quality), array(targets.labels), array(targets.offsets)
    levels = heads(logits)
    products = [
        _correct(head, gradient, *shared)
        for head, gradient in zip(levels, heads(gradients) or levels, strict=True)
    ]
    return sums.sum() - sum(products), gradients


@kernel
def _correct(
    head: Head, gradient: Head, factors: Array, matched: Array, quality: Array, labels: Array, offsets: Array
) -> float:
    """Return the positives' sum of t · x and, given `factors`, write their gradients."""
    total = 0.0
    for image in range(len(matched)):
        boxes = matched[image, head.first : head.first + head.cells * head.per_cell]
        for place in range(len(boxes)):
            if boxes[place] >= 0:
                anchor, label = head.first + place, labels[offsets[image] + boxes[place]]
                target = quality[image, anchor]
                logit = load(head.values, row_start(head, image, anchor) + label * head.column_stride)
                total += target * logit
                if len(factors):
                    slope = (sigmoid(logit) if logit == logit else logit) - target
                    at = row_start(gradient, image, anchor) + label * gradient.column_stride
                    store(gradient.values, at, factors[image] * slope)
    return total
