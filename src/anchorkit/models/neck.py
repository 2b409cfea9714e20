"""Turns a backbone's feature maps into one map for each of a recipe's levels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from anchorkit.geometry.grid import Size
from anchorkit.geometry.layout import default_grid_sizes


def conv_block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    """Convolution, group norm and ReLU. Group norm works at any batch size, and when levels share a layer."""
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.GroupNorm(max(outputs // 8, 1), outputs),
        nn.ReLU(inplace=True),
    )


class Neck(nn.Module):
    """Gives a map of `width` channels and ⌈side / stride⌉ cells for each of `strides`.

    A level takes the backbone's map of the nearest stride. Past the backbone's last, each level is a strided
    convolution of the one before.

    Args:
        channels, source_strides: of the backbone's maps.
        top_down: add each coarser map to the next finer one, as in FPN and YOLOv3.
        bottom_up: then add each finer map to the next coarser one, as in the PAN of YOLOv4 and v5.
    """

    def __init__(
        self,
        channels: Sequence[int],
        source_strides: Sequence[int],
        strides: Sequence[int],
        width: int,
        *,
        top_down: bool,
        bottom_up: bool,
    ) -> None:
        super().__init__()
        self.strides = tuple(strides)
        self.top_down = top_down
        self._sources = [
            min(range(len(channels)), key=lambda source: abs(math.log(source_strides[source] / stride)))
            for level, stride in enumerate(strides)
            if level == 0 or stride < 1.5 * source_strides[-1]
        ]
        self._used = list(range(self._sources[0], len(channels))) if top_down else sorted(set(self._sources))
        self.laterals = nn.ModuleList(conv_block(channels[source], width, 1) for source in self._used)
        self.outputs = nn.ModuleList(conv_block(width, width) for _ in self._sources)
        self.ascents = nn.ModuleList(
            conv_block(width, width, stride=2) for _ in self._sources[1:] if bottom_up
        )
        self.extras = nn.ModuleList(conv_block(width, width, stride=2) for _ in strides[len(self._sources) :])

    def forward(self, maps: list[Tensor], image_size: Size) -> list[Tensor]:
        merged: dict[int, Tensor] = {}
        for source, lateral in zip(self._used[::-1], reversed(self.laterals), strict=True):
            merged[source] = lateral(maps[source])
            if self.top_down and source + 1 in merged:
                coarser = functional.interpolate(merged[source + 1], merged[source].shape[2:])
                merged[source] = merged[source] + coarser

        sizes = default_grid_sizes(self.strides, image_size)
        levels: list[Tensor] = []
        for source, output, size in zip(self._sources, self.outputs, sizes, strict=False):
            level = _resampled(merged[source], size)
            if levels and self.ascents:
                level = level + _resampled(self.ascents[len(levels) - 1](levels[-1]), size)
            levels.append(output(level))
        for extra, size in zip(self.extras, sizes[len(levels) :], strict=True):
            levels.append(_resampled(_halved(extra, levels[-1]), size))
        return levels


def _halved(layer: nn.Module, level: Tensor) -> Tensor:
    # On CPUs with AMX, torch 2.14's bfloat16 convolution gives NaN at stride 2 on a tall map two cells wide.
    if torch.is_autocast_enabled("cpu") and level.shape[3] <= 2:
        with torch.autocast("cpu", enabled=False):
            return layer(level.float()).to(level.dtype)
    return layer(level)


def _resampled(level: Tensor, size: Size) -> Tensor:
    return level if level.shape[2:] == size else functional.interpolate(level, size, mode="bilinear")
