"""Measures the feature maps that Ultralytics' `TorchVision` layer takes from a torchvision classifier."""

import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch import nn

_SIDE = 256


class FeatureMap(NamedTuple):
    """Describes one stage's output."""

    stride: float
    channels: int


def backbone_maps(arguments: list[Any]) -> tuple[FeatureMap, ...]:
    """Return the layer's input and then each stage's output, as `Index` counts them; or none, if unknown.

    Args:
        arguments: the layer's row: its width, the classifier's name, its weights, whether to unwrap it into
            stages, and how many of the last stages to cut off.
    """
    _, name, _, unwrap, cut = [*arguments, *[0, "", "DEFAULT", True, 2][len(arguments) :]][:5]
    if not isinstance(name, str) or unwrap is not True or not isinstance(cut, int):
        return ()
    return _measure(name.lower(), cut)


@functools.lru_cache(16)
def _measure(name: str, cut: int) -> tuple[FeatureMap, ...]:
    from torchvision import models

    if name not in models.list_models(models):
        return ()
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        first, *rest = models.get_model(name, weights=None).eval().children()
    stages = [*(first.children() if isinstance(first, nn.Sequential) else [first]), *rest]
    outputs = [torch.zeros(1, 3, _SIDE, _SIDE)]
    try:
        with torch.no_grad():
            for stage in stages[: -cut or None]:
                outputs.append(stage(outputs[-1]))
        return tuple(FeatureMap(float(round(_SIDE / one.shape[2])), one.shape[1]) for one in outputs)
    except (RuntimeError, AssertionError, IndexError):  # Its stages do not form a chain of feature maps.
        return ()
