"""Helps the assigners in which boxes pick anchors and several may pick the same one."""

import torch
from torch import Tensor

from anchorkit.kernels.types import BACKGROUND


def top_mask(values: Tensor, count: int | Tensor) -> Tensor:
    """Return (G, A) bool: each row's `count` highest values."""
    return values.argsort(dim=1, descending=True, stable=True).argsort(dim=1) < count


def resolved(picked: Tensor, merit: Tensor) -> Tensor:
    """Return (G, A) bool: `picked`, but an anchor with several picks goes to the box of highest merit."""
    best = torch.arange(len(merit), device=merit.device)[:, None] == merit.argmax(dim=0)
    return torch.where(picked.sum(dim=0) > 1, best, picked)


def owners(kept: Tensor) -> Tensor:
    """Return (A,): the box that keeps each anchor in the (G, A) bool `kept`, or background."""
    return torch.where(kept.any(dim=0), kept.int().argmax(dim=0), BACKGROUND)
