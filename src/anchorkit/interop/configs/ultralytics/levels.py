"""Adds and drops levels in a model's own YAML, and leaves the rest of its network as it is.

A new level is a side branch that only the head reads, so no existing layer gets another input. Its last block
is as wide as the neighbouring level's, because the hidden widths of the head follow its first input.
"""

import copy
from collections.abc import Collection
from typing import Any, NamedTuple

from anchorkit.errors import AnchorkitError
from anchorkit.interop.configs.layers import IMAGE, YamlLayer, inputs_of, layer_strides
from anchorkit.interop.configs.torchvision.backbones import backbone_maps
from anchorkit.interop.configs.ultralytics.network import ModelYaml

# Blocks that keep the stride, take any input width and have their own width as their first argument.
_BLOCKS = (
    *("c1", "c2", "c2f", "c2fcib", "a2c2f", "c3", "c3x", "c3ghost", "c3k2"),
    *("repc3", "bottleneckcsp", "repncspelan4", "elan1"),
)
# Other layers whose first argument is their width.
_SETS_WIDTH = (
    *("conv", "dwconv", "ghostconv", "convtranspose", "nn.convtranspose2d", "dwconvtranspose2d", "focus"),
    *("spp", "sppf", "sppelan", "psa", "c2psa", "c2fpsa", "c3tr", "scdown", "adown", "aconv"),
    *("bottleneck", "ghostbottleneck"),
)
_ALWAYS_PADDED_TO = 32  # Ultralytics pads images to a multiple of this or of the head's largest stride.
_COARSEST = 256  # It measures strides on an image of this side.


class Rewiring(NamedTuple):
    """Holds a network with other levels.

    Attributes:
        origins: for each layer before the head, its number in the original network, or None if it is new.
    """

    network: ModelYaml
    origins: list[int | None]


def rewire(network: ModelYaml, strides: Collection[int]) -> Rewiring:
    """Return the network that detects at `strides`, without the layers that only a dropped level needed."""
    old_strides = network.strides
    old_count = len(network.layers) - 1
    if set(strides) == set(old_strides):
        return Rewiring(network, list(range(old_count)))
    if not strides or max(strides) > _COARSEST:
        raise AnchorkitError(f"a model needs at least one level, and none with a stride over {_COARSEST}.")

    graph = _Graph(network)
    while min(graph.levels) > min(strides):
        graph.add_finer_level()
    while max(graph.levels) < max(strides):
        graph.add_coarser_level()
    if missing := set(strides) - set(graph.levels):
        raise AnchorkitError(
            f"its strides are {sorted(old_strides)}, and a new level has half the finest or twice the "
            f"coarsest. So it cannot have stride {min(missing)}."
        )
    levels = {stride: layer for stride, layer in graph.levels.items() if stride in strides}
    kept = graph.needed_by(levels.values())
    deepest = max(graph.strides.get(layer, 0) for layer in kept)
    if max(levels) < max(old_strides) and deepest > max(_ALWAYS_PADDED_TO, *levels):
        raise AnchorkitError(
            f"its neck would still need images padded to a multiple of {deepest:g}, and Ultralytics does "
            f"that only for a model with a level of that stride. Keep stride {deepest:g}."
        )

    numbers = {IMAGE: IMAGE} | {layer: number for number, layer in enumerate(kept)}
    rows = [graph.row(layer, numbers) for layer in kept]
    head = network.layers[-1]
    rows.append([[numbers[layer] for layer in levels.values()], head.repeats, head.module, head.arguments])
    in_backbone = sum(layer < len(network.values.get("backbone") or ()) for layer in kept)
    values = network.values | {"backbone": rows[:in_backbone], "head": rows[in_backbone:]}
    if "strides" in values or not all(layer.is_known for layer in graph.layers):
        values["strides"] = list(levels)
    origins = [layer if layer < old_count else None for layer in kept]
    return Rewiring(ModelYaml(copy.deepcopy(values), tuple(levels)), origins)


class _Graph:
    """Holds the layers before the head, with their sources as absolute numbers, and appends to them."""

    def __init__(self, network: ModelYaml) -> None:
        layers = network.layers
        rows = [*(network.values.get("backbone") or ()), *(network.values.get("head") or ())]
        *self.layers, head = (
            layer._replace(sources=inputs_of(layers, number)) for number, layer in enumerate(layers)
        )
        self.strides = layer_strides(layers, network.strides)
        self.levels = dict(zip(network.strides, head.sources, strict=True))  # in the head's order
        self._takes_a_list = [isinstance(row[0], list | tuple) for row in rows[:-1]]
        self._network = network

    def add_finer_level(self) -> None:
        """Upsample the finest level, join it with the last feature map of that size, and apply one block."""
        finest = min(self.levels)
        stride = finest // 2
        block = self._block_like(self.levels[finest])
        lateral = self._feature_map(finest / 2)
        larger = self._add(stride, YamlLayer([self.levels[finest]], 1, "nn.Upsample", ["None", 2, "nearest"]))
        joined = self._add(stride, YamlLayer([larger, lateral], 1, "Concat", [1]))
        self.levels = {stride: self._add(stride, block._replace(sources=[joined]))} | self.levels

    def add_coarser_level(self) -> None:
        """Downsample the coarsest level with a convolution, and apply one block."""
        coarsest = max(self.levels)
        stride = 2 * coarsest
        block = self._block_like(self.levels[coarsest])
        smaller = self._add(stride, YamlLayer([self.levels[coarsest]], 1, "Conv", [block.arguments[0], 3, 2]))
        self.levels[stride] = self._add(stride, block._replace(sources=[smaller]))

    def needed_by(self, outputs: Collection[int]) -> list[int]:
        """Return, in order, the layers that these ones depend on, themselves included."""
        needed = set(outputs)
        for number in reversed(range(len(self.layers))):
            if number in needed:
                needed.update(self.layers[number].sources)
        return sorted(needed - {IMAGE})

    def row(self, number: int, numbers: dict[int, int]) -> list[Any]:
        """Return a layer as a row of the YAML, in which `numbers` gives each layer's new number."""
        layer = self.layers[number]
        previous = numbers[number] - 1
        sources = [-1 if numbers[source] == previous else numbers[source] for source in layer.sources]
        listed = sources if self._takes_a_list[number] else sources[0]
        return [listed, layer.repeats, layer.module, list(layer.arguments)]

    def _add(self, stride: int, layer: YamlLayer) -> int:
        self.strides[len(self.layers)] = stride
        self.layers.append(layer)
        self._takes_a_list.append(len(layer.sources) > 1)
        return len(self.layers) - 1

    def _feature_map(self, stride: float) -> int:
        """Return the last layer of this stride. A torchvision backbone's map is picked out if need be."""
        for number in reversed(range(len(self.layers))):
            layer = self.layers[number]
            if layer.kind == "torchvision" and layer.arguments[5:6] == [True]:
                for place, found in reversed(list(enumerate(backbone_maps(layer.arguments)))):
                    if found.stride * self.strides.get(layer.sources[0], 0) == stride:
                        return self._add(
                            int(stride), YamlLayer([number], 1, "Index", [found.channels, place])
                        )
            elif self.strides.get(number) == stride and layer.kind != "cblinear":  # That one gives a list.
                return number
        raise AnchorkitError(
            f"none of its layers is known to have stride {stride:g}, which a new level needs."
        )

    def _block_like(self, number: int) -> YamlLayer:
        """Return a block of the model's own kind whose output is as wide as this layer's."""
        start = number
        while number != IMAGE:
            layer = self.layers[number]
            source = layer.sources[0]
            width = layer.arguments[0] if layer.arguments else None
            merges = source != IMAGE and self.layers[source].kind == "concat"
            if isinstance(width, int):
                if layer.kind in _BLOCKS or (merges and not layer.is_known):
                    return layer
                if layer.kind in _SETS_WIDTH:
                    return self._usual_block(width)
                if layer.kind in (
                    "index",
                    "torchvision",
                ):  # Ultralytics does not scale their widths.
                    return self._usual_block(int(width / self._network.width_multiple))
            if len(layer.sources) > 1:
                break
            number = source  # An attention module, or another layer that keeps its input's width.
        raise AnchorkitError(f"the width of layer {start} is unknown, so no level can be added beside it.")

    def _usual_block(self, width: int) -> YamlLayer:
        # A first C3k2 would make Ultralytics build another kind of head.
        module = "C3k2" if any(layer.kind == "c3k2" for layer in self.layers) else "C2f"
        return YamlLayer([], 1, module, [width, False])
