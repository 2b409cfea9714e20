"""Lets a loss write its gradient in the forward pass, while the logits are at hand.

The gradient depends on the upstream one: a loss scale, a head's share, or the number of processes. That comes
only with the backward pass, but is nearly always what it was a step ago. So the forward kernel writes a
*draft* for that guess, and the backward kernel computes the gradient again only if the guess was wrong.
Nothing is rescaled. So float16 does not underflow, and no result depends on the guess.
"""

import collections
from typing import NamedTuple, Self

import torch
from torch import Tensor

from anchorkit.geometry.constants import is_capturing
from anchorkit.kernels.types import Maps

# Each draft holds a gradient's memory, so later losses get none until there is a backward pass.
MOST_WAITING = 4

# A step may have several losses, as YOLO26's has. They are told apart by their turns in it.
_turns: collections.Counter[torch.device] = collections.Counter()
_last_upstream: dict[tuple[torch.device, int], Tensor] = {}


class Written(NamedTuple):
    """What a forward kernel leaves for the backward one."""

    gradients: Maps
    upstream: Tensor  # () float32: the kernel's own copy of the guess, which its owner may change


class Draft:
    """Goes to one call of a forward kernel, and keeps what that wrote for the backward pass.

    Attributes:
        guess: float32, on the device. Its first value is the upstream gradient to write for.
        written: None until the forward kernel fills it, which it need not do.
    """

    def __init__(self, device: torch.device, turn: int) -> None:
        self._place = device, turn
        # A CUDA graph would go on reading the last step's tensor after it is freed.
        last = None if is_capturing(device) else _last_upstream.get(self._place)
        self.guess = torch.ones((), dtype=torch.float32, device=device) if last is None else last
        self.written: Written | None = None

    @classmethod
    def begin(cls, device: torch.device) -> Self | None:
        """Return a draft for a loss that is being recorded for a backward pass, unless too many wait."""
        turn = _turns[device]
        _turns[device] += 1
        return cls(device, turn) if turn < MOST_WAITING else None

    def take(self, upstream: Tensor) -> Written | None:
        """Note the true `upstream` for the next step, and hand over what was written.

        It is handed over once. Its new owner may change it, so a retained graph computes its own afterwards.
        """
        if upstream.numel() and torch._C._has_storage(upstream):  # Under `vmap`, no kernel could read it.
            _last_upstream[self._place] = upstream
        written, self.written = self.written, None
        return written


def end_step(device: torch.device) -> None:
    """Note a backward pass, with or without a draft. The next loss takes the first turn."""
    _turns[device] = 0
