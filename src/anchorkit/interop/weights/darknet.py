"""Reading darknet's .weights, and the layers of its cfg."""

import struct
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from anchorkit.errors import AnchorkitError
from anchorkit.files import read_bytes, read_text
from anchorkit.interop.configs import load_recipe
from anchorkit.interop.configs.darknet.cfg import CfgLayer, config_beside, output_sizes, parse_cfg
from anchorkit.interop.configs.section import Section
from anchorkit.interop.weights import graph
from anchorkit.interop.weights.graph import Channels, Margin, Step
from anchorkit.interop.weights.trained import Pixels, Trained
from anchorkit.limits import MAX_WEIGHTS_BYTES
from anchorkit.recipes.recipe import Recipe

_EPSILON = 1e-5
_PIXELS = Pixels("darknet", fill=(127.5,) * 3, round_down=True)
_ACTIVATIONS: dict[str, Any] = {
    **{name: name for name in ("linear", "leaky", "relu", "relu6", "mish", "tanh", "elu")},
    "logistic": "sigmoid",
    "swish": "silu",
}
# Each of these changes what its layer computes, or the layout of its weights.
_UNSUPPORTED = (
    *("antialiasing", "binary", "xnor", "flipped", "sway", "rotate", "stretch", "stretch_sway", "coordconv"),
    *("maxpool_depth", "scale_wh", "dontload", "dontloadscales"),
)


def load(path: Path, config: Path | None, *, partial: bool = False) -> Trained:
    """Return the model of a .weights file. With `partial`, it may hold only the first layers."""
    config = config or config_beside(path)
    recipe = load_recipe(config)
    try:
        blueprint, order = _blueprint(parse_cfg(read_text(config), config), recipe)
        with torch.device("meta"):  # No memory is spent on weights until the file is known to fit them.
            outline = graph.Graph(blueprint, recipe)
    except AnchorkitError as error:
        raise AnchorkitError(f"{config}: {error}") from None
    values, count = _read_values(path, config, _convolutions(outline, order), partial)

    network = graph.Graph(blueprint, recipe)
    tensors = [tensor for block in _convolutions(network, order)[:count] for tensor in _stored(block)]
    pieces = np.split(values, np.cumsum([tensor.numel() for tensor in tensors[:-1]]))
    for tensor, piece in zip(tensors, pieces, strict=True):
        tensor.detach().copy_(torch.tensor(piece).view(tensor.shape))
    if count < len(order):
        warnings.warn(f"{path}: holds the first {count} of {len(order)} convolutions.", stacklevel=3)
    return Trained(recipe, network, _PIXELS, "darknet")


def _blueprint(sections: list[CfgLayer], recipe: Recipe) -> tuple[graph.Blueprint, list[tuple[bool, int]]]:
    """Return the network and, in the file's order, whether each convolution is a head, and its index."""
    (_, net), *rest = sections
    layers = [_translated(kind, options, number) for number, (kind, options) in enumerate(rest)]
    sizes = output_sizes(rest, recipe.resize.input_size)
    heads = []
    for number, (kind, options) in enumerate(rest):
        if kind == "shortcut" and len({sizes[source] for source in layers[number].sources}) > 1:
            raise options.refusal("from", "anchorkit adds only maps of one size.")
        if kind == "yolo":
            heads.append((-sizes[number][0], number - 1, _head(layers[number - 1], options, recipe)))
    heads.sort(key=lambda head: head[:2])

    places = {number: place for place, (_, number, _) in enumerate(heads)}
    order = [
        (number in places, places.get(number, number))
        for number, layer in enumerate(layers)
        if isinstance(layer, graph.Convolution)
    ]
    unused = {*places, *(number + 1 for number in places)}
    for number, layer in enumerate(layers):
        if number in places:
            layers[number] = graph.Join(sources=layer.sources)  # Later layers keep their numbers.
        elif number not in unused and unused.intersection(layer.sources):
            raise AnchorkitError(
                f"{rest[number].options.prefix}reads a [yolo] layer's outputs. Route past it."
            )
    image_channels: Any = net.get("channels", Literal[1, 3], 3)
    convolutions = tuple(head for _, _, head in heads)
    blueprint = graph.Blueprint(tuple(layers), convolutions, tuple(recipe.generator.strides), image_channels)
    return graph.checked(blueprint), order


def _head(layer: graph.Layer, options: Section, recipe: Recipe) -> graph.Convolution:
    anchors = len(options.get("mask", list[int], range(options.get("num", int, 1))))
    filters = anchors * (graph.BOX_AND_OBJECTNESS + recipe.num_classes)
    if not isinstance(layer, graph.Convolution) or layer.filters != filters:
        raise AnchorkitError(
            f"{options.prefix}needs a [convolutional] layer with filters={filters} before it."
        )
    # Under new_coords, the convolution applies the sigmoid that the recipe's coder does.
    decodes = options.get("new_coords", bool, False) and layer.activation == "sigmoid"
    return msgspec.structs.replace(layer, activation="linear") if decodes else layer


def _translated(kind: str, options: Section, number: int) -> graph.AnyLayer:
    previous = (number - 1,)
    for key in _UNSUPPORTED:
        options.require(key, 0)
    for key in ("share_index", "weights_type"):
        if options.values.get(key, "none") != "none":
            raise options.refusal(key, "anchorkit has no such layer.")

    def sources(key: str) -> tuple[int, ...]:
        listed = options.get(key, list[int])
        if not all(-number <= source < number for source in listed):
            raise options.refusal(key, f"There are only {number} layers before it. Correct it.")
        return tuple(source % number for source in listed)

    def activation(default: str) -> Any:
        return _ACTIVATIONS[options.choice("activation", _ACTIVATIONS, default)]

    def strides() -> tuple[int, int]:
        stride = options.get("stride", Step, 1)
        return options.get("stride_y", Step, stride), options.get("stride_x", Step, stride)

    match kind:
        case "convolutional" | "conv":
            size = options.get("size", Step, 1)
            dilation = options.get("dilation", Step, 1) if size > 1 else 1
            padding = size // 2 if options.get("pad", int, 0) else options.get("padding", Margin, 0)
            return graph.Convolution(
                sources=previous,
                filters=options.get("filters", Channels, 1),
                size=(size, size),
                stride=strides(),
                padding=(padding * dilation,) * 2,
                dilation=(dilation, dilation),
                groups=options.get("groups", Channels, 1),
                epsilon=_EPSILON if options.get("batch_normalize", int, 0) else None,
                activation=activation("logistic"),
            )
        case "maxpool" | "max":
            size = options.get("size", Step, options.get("stride", Step, 1))
            padding = options.get("padding", Margin, size - 1)
            sides = padding // 2, padding - padding // 2
            return graph.MaxPool(sources=previous, size=size, stride=strides(), padding=sides)
        case "route":
            parts = options.get("groups", Channels, 1)
            part = options.get("group_id", Margin, 0)
            return graph.Join(sources=sources("layers"), parts=parts, part=part)
        case "shortcut":
            for key in ("alpha", "beta"):
                options.require(key, 1)
            return graph.Add(sources=previous + sources("from"), activation=activation("linear"))
        case "sam" | "scale_channels":
            return graph.Multiply(sources=previous + sources("from"), activation=activation("linear"))
        case "upsample":
            options.require("scale", 1)
            return graph.Upsample(sources=previous, factor=options.get("stride", Step, 2))
        case "avgpool" | "avg":
            return graph.GlobalPool(sources=previous)
        case "dropout":
            return graph.Dropout(sources=previous, probability=options.get("probability", float, 0.2))
        case "yolo":
            return graph.Join(sources=previous)
    raise AnchorkitError(f"{options.prefix}anchorkit cannot run this kind of layer.")


def _convolutions(network: graph.Graph, order: list[tuple[bool, int]]) -> list[nn.Module]:
    """Return the network's convolutions in the file's order."""
    return [network.heads[index] if is_head else network.trunk[index] for is_head, index in order]


def _read_values(
    path: Path, config: Path, blocks: list[nn.Module], partial: bool
) -> tuple[NDArray[np.float32], int]:
    """Return the file's weights, and how many of `blocks` they fill."""
    content = read_bytes(path, MAX_WEIGHTS_BYTES)
    major, minor = struct.unpack("<2i", content[:8].ljust(8))
    if not (0 <= major < 1000 and 0 <= minor < 1000):
        raise AnchorkitError(f"{path}: does not start as darknet's weights do. Download or copy it again.")
    start = 20 if 10 * major + minor >= 2 else 16  # The count of images seen grew to 64 bits.
    sizes = [4 * sum(tensor.numel() for tensor in _stored(block)) for block in blocks]
    ends = (start + np.cumsum(sizes)).tolist()
    if len(content) != ends[-1] and not (partial and len(content) in ends):
        fault = "is cut short, or belongs" if len(content) < ends[-1] else "belongs"
        raise AnchorkitError(
            f"{path}: has {len(content):,} bytes where {config.name} needs {ends[-1]:,}, so it {fault} to "
            "another cfg. Check the download, and the cfg's classes and filters."
        )
    values = np.frombuffer(content, "<f4", offset=start)
    if not np.isfinite(values).all():
        raise AnchorkitError(f"{path}: holds values that are not finite. Take an earlier checkpoint.")
    return values, ends.index(len(content)) + 1


def _stored(block: Any) -> Iterator[Tensor]:
    """Yield a convolution's tensors in the file's order."""
    convolution, *norms = block
    if norms:
        yield from (norms[0].bias, norms[0].weight, norms[0].running_mean, norms[0].running_var)
    else:
        yield convolution.bias
    yield convolution.weight
