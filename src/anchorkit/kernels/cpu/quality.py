"""Computes BCE against a soft target: first with every logit as background, then correcting the positives.

BCE(x, t) = softplus(x) − t · x, so a positive changes one term of the loss and one of the gradient.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from anchorkit.kernels.cpu.compiler import Array, bare_kernel
from anchorkit.kernels.cpu.floats import load, sigmoid, store
from anchorkit.kernels.cpu.focal import NO_GRADIENT, sweep
from anchorkit.kernels.cpu.gradients import confirmed, drafted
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
    return torch.from_numpy(
        drafted(draft, array(scale), partial(soft_sweep, logits, matched, quality, targets))
    )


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
    factor = array(upstream) * array(scale)
    return confirmed(written, array(upstream)) or soft_sweep(logits, matched, quality, targets, factor)[1]


def soft_sweep(
    logits: Maps, matched: Tensor, quality: Tensor, targets: Targets, upstream: Array | None
) -> tuple[Array, Maps]:
    """Return the batch's () float64 loss and, given its () float32 `upstream`, the maps' gradients."""
    boxes = array(matched)
    factors = None if upstream is None else np.full(len(boxes), upstream)
    sums, gradients = sweep(logits, np.minimum(boxes, BACKGROUND), targets, *_PLAIN_BCE, factors)
    shared = np.flatnonzero(boxes >= 0), boxes, array(quality), array(targets.labels), array(targets.offsets)
    levels = heads(logits)
    products = [
        _correct(head, gradient, NO_GRADIENT if factors is None else factors, *shared)
        for head, gradient in zip(levels, heads(gradients) or levels, strict=True)
    ]
    return sums.sum() - sum(products), gradients


@bare_kernel
def _correct(
    head: Head,
    gradient: Head,
    factors: Array,
    positives: Array,
    matched: Array,
    quality: Array,
    labels: Array,
    offsets: Array,
) -> float:
    """Return the sum of t · x over this map's `positives` and, given `factors`, write their gradients."""
    total = 0.0
    for index in range(len(positives)):
        image, anchor = divmod(positives[index], matched.shape[1])
        if head.first <= anchor < head.first + head.cells * head.per_cell:
            label, target = labels[offsets[image] + matched[image, anchor]], quality[image, anchor]
            logit = load(head.values, row_start(head, image, anchor) + label * head.column_stride)
            total += target * logit
            if len(factors):
                slope = (sigmoid(logit) if logit == logit else logit) - target
                at = row_start(gradient, image, anchor) + label * gradient.column_stride
                store(gradient.values, at, factors[image] * slope)
    return total
