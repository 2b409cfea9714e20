"""Computes BCE against a soft target: first with every logit as background, then correcting the positives.

BCE(x, t) = softplus(x) − t · x, so a positive changes one term of the loss and one of the gradient.
"""

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.kernels.cpu.compiler import Array, kernel
from anchorkit.kernels.cpu.floats import load, sigmoid, store
from anchorkit.kernels.cpu.focal import focal_loss, focal_loss_backward
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import Head, TargetArrays, array, batch_arrays, heads, row_start
from anchorkit.kernels.types import BACKGROUND, Maps, Targets

_PLAIN_BCE = -1.0, 0.0  # focal loss's alpha and gamma


def quality_loss(logits: Maps, matched: Tensor, quality: Tensor, targets: Targets) -> Tensor:
    """Compute `reference.quality_loss` with Numba."""
    background = focal_loss(logits, _without_positives(matched), targets, *_PLAIN_BCE)
    products = _correct(logits, logits, np.empty(0, float32), matched, quality, targets)
    return torch.from_numpy((background.numpy() - products).astype(float32))


def quality_loss_backward(
    upstream: Tensor, logits: Maps, matched: Tensor, quality: Tensor, targets: Targets
) -> Maps:
    """Return the gradients of `quality_loss` with respect to its maps."""
    gradients = focal_loss_backward(upstream, logits, _without_positives(matched), targets, *_PLAIN_BCE)
    _correct(logits, gradients, array(upstream), matched, quality, targets)
    return gradients


def _without_positives(matched: Tensor) -> Tensor:
    return torch.from_numpy(np.minimum(array(matched), BACKGROUND))


def _correct(
    logits: Maps, gradients: Maps, upstream: Array, matched: Tensor, quality: Tensor, targets: Targets
) -> Array:
    """Return each image's sum of t · x or, given `upstream`, write the positives' gradients."""
    images, sums = len(matched), np.zeros((len(logits), len(matched)))
    shared = upstream, array(matched), array(quality), batch_arrays(targets)
    run(
        *(
            KernelJob(
                _positives, images, 2 * images * head.cells * head.per_cell, (head, into, *shared, level)
            )
            for head, into, level in zip(heads(logits), heads(gradients), sums, strict=True)
        )
    )
    return sums.sum(axis=0)


@kernel
def _positives(
    start: int,
    stop: int,
    head: Head,
    gradient: Head,
    upstream: Array,
    matched: Array,
    quality: Array,
    batch: TargetArrays,
    sums: Array,
) -> None:
    for image in range(start, stop):
        for anchor in range(head.first, head.first + head.cells * head.per_cell):
            if matched[image, anchor] >= 0:
                label = batch.labels[batch.offsets[image] + matched[image, anchor]]
                target = quality[image, anchor]
                logit = load(head.values, row_start(head, image, anchor) + label * head.column_stride)
                sums[image] += target * logit
                if len(upstream):
                    at = row_start(gradient, image, anchor) + label * gradient.column_stride
                    store(
                        gradient.values,
                        at,
                        upstream[image] * ((sigmoid(logit) if logit == logit else logit) - target),
                    )
