"""A YOLO network as a list of plain layers, which a run can store. darknet's and YOLOv5's become one."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch import Tensor, nn
from torch.nn import functional

from anchorkit.errors import AnchorkitError
from anchorkit.interop.weights.activations import ActivationKind, activation_module
from anchorkit.limits import MAX_LAYERS, MAX_PARAMETERS
from anchorkit.predictions import Predictions
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import option

Step = Annotated[int, msgspec.Meta(ge=1, le=1024)]
Margin = Annotated[int, msgspec.Meta(ge=0, le=1024)]
Channels = Annotated[int, msgspec.Meta(ge=1, le=2**20)]
Activation = Literal[
    "linear", "leaky", "relu", "relu6", "silu", "mish", "sigmoid", "hardswish", "tanh", "elu"
]

IMAGE = -1  # The source that stands for the input image.
BOX_AND_OBJECTNESS = 5
_LUMA = 0.299, 0.587, 0.114
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda values: values,
    "leaky": partial(functional.leaky_relu, negative_slope=0.1),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    **{name: getattr(functional, name) for name in ("relu", "relu6", "silu", "mish", "hardswish", "elu")},
}


class Layer(msgspec.Struct, frozen=True, tag=True, tag_field="layer", omit_defaults=True, kw_only=True):
    """One layer, which reads the earlier layers numbered in `sources`. Pairs are (vertical, horizontal)."""

    sources: Annotated[tuple[int, ...], msgspec.Meta(min_length=1)]
    activation: Activation = "linear"

    def channels(self, inputs: Sequence[int]) -> int:
        """Return the number of output channels, given that of each source."""
        return inputs[0]

    def weights(self, inputs: int) -> nn.Module:
        """Return a new module that holds the layer's weights, for this many input channels."""
        return nn.Identity()

    def apply(self, weights: nn.Module, *maps: Tensor) -> Tensor:
        """Return the output before the activation, given each source's (B, C, H, W) map."""
        return weights(maps[0])


class Convolution(Layer, frozen=True, kw_only=True):
    """A convolution. If it has an `epsilon`, batch norm follows it and it has no bias."""

    filters: Channels
    size: tuple[Step, Step] = (1, 1)
    stride: tuple[Step, Step] = (1, 1)
    padding: tuple[Margin, Margin] = (0, 0)
    dilation: tuple[Step, Step] = (1, 1)
    groups: Channels = 1
    epsilon: float | None = None
    bias: bool = True

    def channels(self, inputs: Sequence[int]) -> int:
        if inputs[0] % self.groups or self.filters % self.groups:
            raise AnchorkitError(
                f"{self.groups} groups do not divide {inputs[0]} channels and {self.filters} filters"
            )
        return self.filters

    def weights(self, inputs: int) -> nn.Module:
        shape = self.size, self.stride, self.padding, self.dilation, self.groups
        convolution = nn.Conv2d(inputs, self.filters, *shape, bias=self.bias and self.epsilon is None)
        norm = [] if self.epsilon is None else [nn.BatchNorm2d(self.filters, self.epsilon)]
        return nn.Sequential(convolution, *norm)


class BatchNorm(Layer, frozen=True, kw_only=True):
    """Batch norm that follows no convolution of its own."""

    epsilon: float

    def weights(self, inputs: int) -> nn.Module:
        return nn.BatchNorm2d(inputs, self.epsilon)


class Dropout(Layer, frozen=True, kw_only=True):
    """Dropout, which acts only in training."""

    probability: Annotated[float, msgspec.Meta(ge=0, lt=1)]

    def weights(self, inputs: int) -> nn.Module:
        return nn.Dropout(self.probability)


class Pad(Layer, frozen=True, kw_only=True):
    """Pads with zeros on the left, right, top and bottom."""

    margins: tuple[Margin, Margin, Margin, Margin]

    def apply(self, weights: nn.Module, *maps: Tensor) -> Tensor:
        return functional.pad(maps[0], self.margins)


class MaxPool(Layer, frozen=True, kw_only=True):
    """Max pooling, whose `padding` is (before, after) on both axes."""

    size: Step
    stride: tuple[Step, Step]
    padding: tuple[Margin, Margin]

    def apply(self, weights: nn.Module, *maps: Tensor) -> Tensor:
        before, after = self.padding
        if before == after <= self.size // 2:
            return functional.max_pool2d(maps[0], self.size, self.stride, before)
        padded = functional.pad(maps[0], self.padding * 2, value=-math.inf)
        return functional.max_pool2d(padded, self.size, self.stride)


class GlobalPool(Layer, frozen=True, kw_only=True):
    """Averages each channel over the whole map."""

    def apply(self, weights: nn.Module, *maps: Tensor) -> Tensor:
        return maps[0].mean(dim=(2, 3), keepdim=True)


class Upsample(Layer, frozen=True, kw_only=True):
    """Enlarges a map by repeating its values."""

    factor: Annotated[int, msgspec.Meta(ge=1, le=32)]

    def apply(self, weights: nn.Module, *maps: Tensor) -> Tensor:
        return functional.interpolate(maps[0], scale_factor=self.factor)


class Focus(Layer, frozen=True, kw_only=True):
    """Turns each 2 × 2 block of pixels into channels, column by column."""

    def channels(self, inputs: Sequence[int]) -> int:
        return 4 * inputs[0]

    def apply(self, weights: nn.Module, *maps: Tensor) -> Tensor:
        return torch.cat([maps[0][:, :, top::2, left::2] for left in (0, 1) for top in (0, 1)], dim=1)


class Join(Layer, frozen=True, kw_only=True):
    """Concatenates one of the `parts` of each source's channels."""

    parts: Channels = 1
    part: Margin = 0

    def channels(self, inputs: Sequence[int]) -> int:
        if self.part >= self.parts or any(count % self.parts for count in inputs):
            raise AnchorkitError(f"{list(inputs)} channels have no part {self.part} of {self.parts}")
        return sum(inputs) // self.parts

    def apply(self, weights: nn.Module, *maps: Tensor) -> Tensor:
        chosen = [one.chunk(self.parts, dim=1)[self.part] if self.parts > 1 else one for one in maps]
        return torch.cat(chosen, dim=1) if len(chosen) > 1 else chosen[0]


class Add(Layer, frozen=True, kw_only=True):
    """Adds its sources. As in darknet, the others are cut or padded to the first one's channels."""

    def apply(self, weights: nn.Module, *maps: Tensor) -> Tensor:
        total, *others = maps
        for other in others:
            lacking = total.shape[1] - other.shape[1]
            total = total + (functional.pad(other, (0, 0, 0, 0, 0, lacking)) if lacking else other)
        return total


class Multiply(Layer, frozen=True, kw_only=True):
    """Multiplies two maps, of which one may be 1 × 1."""

    def channels(self, inputs: Sequence[int]) -> int:
        if len(inputs) != 2 or inputs[0] != inputs[1]:
            raise AnchorkitError(f"maps of {list(inputs)} channels cannot be combined element by element")
        return inputs[0]

    def apply(self, weights: nn.Module, *maps: Tensor) -> Tensor:
        return maps[0] * maps[1]


class Maximum(Multiply, frozen=True, kw_only=True):
    """Takes the greater of two maps, as FReLU does."""

    def apply(self, weights: nn.Module, *maps: Tensor) -> Tensor:
        return torch.maximum(maps[0], maps[1])


class Nonlinearity(Layer, frozen=True, kw_only=True):
    """An activation that has settings or weights, or that is too rare for `Layer.activation`."""

    kind: ActivationKind
    settings: dict[str, int | float | str] = {}

    def weights(self, inputs: int) -> nn.Module:
        return activation_module(self.kind, self.settings, inputs)


AnyLayer = (
    Convolution
    | BatchNorm
    | Dropout
    | Pad
    | MaxPool
    | GlobalPool
    | Upsample
    | Focus
    | Join
    | Add
    | Multiply
    | Maximum
    | Nonlinearity
)


class Blueprint(msgspec.Struct, frozen=True):
    """A network without its weights.

    Attributes:
        heads: the convolution that gives each level's outputs, finest first. A recipe sets their filters.
        strides: the stride of each level.
    """

    layers: Annotated[tuple[AnyLayer, ...], msgspec.Meta(max_length=MAX_LAYERS)]
    heads: tuple[Convolution, ...]
    strides: tuple[int, ...]
    image_channels: Literal[1, 3] = 3

    def channels(self) -> list[int]:
        """Return each layer's channel count and lastly the image's, so that a source indexes the list."""
        counts: list[int] = []
        for number, layer in enumerate(self.layers + self.heads):
            if not all(IMAGE <= source < min(number, len(self.layers)) for source in layer.sources):
                raise AnchorkitError(
                    f"layer {number} takes {list(layer.sources)}, which do not come before it"
                )
            inputs = [self.image_channels if source == IMAGE else counts[source] for source in layer.sources]
            counts.append(layer.channels(inputs))
        return [*counts[: len(self.layers)], self.image_channels]


def checked(blueprint: Blueprint) -> Blueprint:
    """Return the blueprint if its values are in range. A struct's constructor does not check that."""
    try:
        return msgspec.convert(msgspec.to_builtins(blueprint), Blueprint)
    except (msgspec.ValidationError, TypeError) as error:
        raise AnchorkitError(f"its layers cannot be built: {error}.") from None


class Graph(nn.Module):
    """Runs a blueprint on (B, 3, H, W) RGB from 0 to 1. Its heads have the recipe's anchors and classes."""

    def __init__(self, blueprint: Blueprint, recipe: Recipe) -> None:
        super().__init__()
        head = recipe.head
        generator = recipe.generator
        if head.confidence != "objectness" or head.box_channels != 4 or head.softmax or head.one_to_one:
            raise AnchorkitError(
                f"These weights end in YOLO's head, which the recipe {recipe.name!r} does not train. Leave "
                f"{option('recipe')} out, or give a recipe of YOLOv3, v4 or v5."
            )
        if tuple(generator.strides) != blueprint.strides or len(blueprint.heads) != len(blueprint.strides):
            raise AnchorkitError(
                f"The network has the strides {list(blueprint.strides)}, and the recipe "
                f"{list(generator.strides)}. Leave {option('recipe')} out, or give one with the "
                "network's strides."
            )
        self.blueprint = blueprint
        self.num_classes = recipe.num_classes
        channels = blueprint.channels()
        width = BOX_AND_OBJECTNESS + recipe.num_classes
        heads = [
            msgspec.structs.replace(layer, filters=count * width)
            for layer, count in zip(blueprint.heads, generator.anchors_per_cell, strict=True)
        ]

        def built(layers: Sequence[Layer]) -> nn.ModuleList:
            return nn.ModuleList(layer.weights(channels[layer.sources[0]]) for layer in layers)

        with torch.device("meta"):
            count = sum(weight.numel() for weight in built([*blueprint.layers, *heads]).parameters())
        if count > MAX_PARAMETERS:
            raise AnchorkitError(f"The network has {count:,} weights, past the limit of {MAX_PARAMETERS:,}.")
        self.trunk = built(blueprint.layers)
        self.heads = built(heads)
        self._last_use = {
            source: number
            for number, layer in enumerate(blueprint.layers + blueprint.heads)
            for source in layer.sources
        }

    def forward(self, images: Tensor) -> Predictions:
        require_whole_cells(images, self.blueprint.strides[-1])
        if self.blueprint.image_channels == 1:
            images = to_grey(images)
        maps = {IMAGE: images}
        for number, (layer, weights) in enumerate(zip(self.blueprint.layers, self.trunk, strict=True)):
            maps[number] = _run(layer, weights, maps)
            for source in layer.sources:
                if self._last_use[source] == number:
                    maps.pop(source, None)
        levels = [_run(*head, maps) for head in zip(self.blueprint.heads, self.heads, strict=True)]
        return Predictions.from_maps(levels, num_classes=self.num_classes)


def to_grey(images: Tensor) -> Tensor:
    """Return the (B, 1, H, W) luma of (B, 3, H, W) RGB images."""
    return (images * images.new_tensor(_LUMA)[:, None, None]).sum(dim=1, keepdim=True)


def require_whole_cells(images: Tensor, stride: int) -> None:
    """Refuse sides that are not multiples of `stride`, with which a neck's upsampled maps would not fit."""
    height, width = images.shape[2:]
    if isinstance(height, int) and isinstance(width, int) and (height % stride or width % stride):
        raise AnchorkitError(
            f"This network takes multiples of {stride} pixels, not {height} × {width}. "
            f"Change {option('image_size')}."
        )


def _run(layer: Layer, weights: Any, maps: dict[int, Tensor]) -> Tensor:
    return _ACTIVATIONS[layer.activation](layer.apply(weights, *(maps[source] for source in layer.sources)))
