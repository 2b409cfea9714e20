"""Sorts candidates by image, and within each image by descending score."""

import torch
from torch import Tensor


def ranked(images: Tensor, scores: Tensor) -> Tensor:
    """Return the order of (n,) int64 images and (n,) float32 scores. It takes one integer sort."""
    bits = (scores + 0.0).view(torch.int32)  # adding 0 turns -0 into 0
    ascending = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    return ((images << 32) - ascending).argsort(stable=True)


def capped(order: Tensor, images: Tensor, count: int | None) -> Tensor:
    """Return `order`, which is ranked, with no more than `count` from each image."""
    if count is None or len(order) <= count:
        return order
    images = images.index_select(0, order)
    return order[torch.arange(len(order), device=order.device) - torch.searchsorted(images, images) < count]
