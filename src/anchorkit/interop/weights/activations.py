"""The activations that a YOLOv5 may have in place of SiLU, and that need a layer of their own."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from anchorkit.errors import AnchorkitError

ActivationKind = Literal[
    "LeakyReLU",
    "PReLU",
    "RReLU",
    "ELU",
    "CELU",
    "SELU",
    "GELU",
    "Tanh",
    "Hardtanh",
    "Hardsigmoid",
    "LogSigmoid",
    "Softplus",
    "Softsign",
    "AconC",
    "MetaAconC",
]

SETTINGS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("SELU", "Tanh", "Hardsigmoid", "LogSigmoid", "Softsign", "AconC", "MetaAconC"), ()),
    **dict.fromkeys(("ELU", "CELU"), ("alpha",)),
    "LeakyReLU": ("negative_slope",),
    "PReLU": ("num_parameters",),
    "RReLU": ("lower", "upper"),
    "GELU": ("approximate",),
    "Hardtanh": ("min_val", "max_val"),
    "Softplus": ("beta", "threshold"),
}
"""The attributes of each kind of module that are also arguments of its constructor."""


def activation_module(kind: ActivationKind, settings: Mapping[str, Any], channels: int) -> nn.Module:
    """Return a new activation for a map of this many channels."""
    try:
        if kind in ("AconC", "MetaAconC"):
            return Acon(channels, **settings)
        module: nn.Module = getattr(nn, kind)(**settings)
    except (TypeError, ValueError, AssertionError, RuntimeError):
        raise AnchorkitError(f"{kind} cannot have the settings {dict(settings)!r:.80}") from None
    return module


class Acon(nn.Module):
    """ACON-C (Ma et al., 2021): a smooth maximum of p1 · x and p2 · x, whose sharpness is beta.

    Args:
        hidden: makes it meta-ACON, where two 1 × 1 convolutions with this many channels between them compute
            beta from the map's mean.
    """

    def __init__(self, channels: int, hidden: int | None = None) -> None:
        super().__init__()
        self.p1 = nn.Parameter(torch.ones(channels))
        self.p2 = nn.Parameter(torch.zeros(channels))
        self.beta = None if hidden else nn.Parameter(torch.ones(channels))
        if hidden:
            self.fc1 = nn.Conv2d(channels, hidden, 1)
            self.fc2 = nn.Conv2d(hidden, channels, 1)

    def forward(self, maps: Tensor) -> Tensor:
        if self.beta is None:
            sharpness = self.fc2(self.fc1(maps.mean(dim=(2, 3), keepdim=True))).sigmoid()
        else:
            sharpness = self.beta[:, None, None]
        first = self.p1[:, None, None] * maps
        second = self.p2[:, None, None] * maps
        share = (sharpness * (first - second)).sigmoid()
        return share * first + (1 - share) * second
