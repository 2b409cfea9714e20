"""The focal loss and the box loss together with their normaliser, which saves a GPU launches."""

import torch
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.reference.focal import focal_loss
from anchorkit.kernels.reference.regression import box_loss
from anchorkit.kernels.types import Maps, Targets


def loss_scales(
    matched: Tensor,
    running: Tensor | None,
    rate: float,
    per_image: bool,
    class_weight: float,
    box_weight: float,
) -> tuple[Tensor, Tensor]:
    """Return the (2, B) factors on each image's class sum and box sum, and the () count behind them.

    The count is of the batch's positives, and at least 1. Given the () `running` count, it is that one, moved
    towards the batch's by the share `rate`. Each weight is divided by it or, if `per_image`, by B times the
    image's own positives, which also count as at least 1.
    """
    positives = (matched >= 0).sum(dim=1)
    count = positives.sum().clamp(min=1).float()
    count = count if running is None else running.lerp(count, rate)
    divisors = positives.clamp(min=1).float() * len(matched) if per_image else count.expand(len(matched))
    return torch.stack([class_weight / divisors, box_weight / divisors]), count


def focal_box_loss(
    maps: Maps,
    scales: Tensor,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    alpha: float,
    gamma: float,
    weights: list[float],
    cap: float,
    kind: str,
    beta: float,
) -> tuple[Tensor, Tensor]:
    """Return two () sums over the images: of `focal_loss` and of `box_loss`, times their (2, B) `scales`.

    `maps` are the logits' and then the deltas'.
    """
    levels = len(maps) // 2
    classes = focal_loss(maps[:levels], matched, targets, alpha, gamma, scales[0])
    boxes = box_loss(maps[levels:], matched, grid, targets, weights, cap, kind, beta)
    return classes.sum(), (boxes * scales[1]).sum()
