"""Parses darknet's cfg, and works out the size of each layer's output."""

import re
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from anchorkit.errors import AnchorkitError, suggest
from anchorkit.geometry.grid import Size
from anchorkit.interop.configs.section import Section
from anchorkit.text import option

_Step = Annotated[int, msgspec.Meta(ge=1, le=1024)]
_Padding = Annotated[int, msgspec.Meta(ge=0, le=1024)]

_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)(e[-+]?[0-9]+)?")
_LISTS = "anchors", "mask", "layers", "from"
_CONVOLUTIONS = "convolutional", "conv"
_POOLS = "maxpool", "max", "local_avgpool"
_RESHAPING = "upsample", "reorg", "reorg3d", "reorg_old", "route", "scale_channels", "avgpool", "avg"
_SAME_SIZE = (
    "yolo",
    "shortcut",
    "sam",
    "dropout",
    "batchnorm",
    "activation",
    "logistic",
    "l2norm",
    "conv_lstm",
)


class CfgLayer(NamedTuple):
    """Holds one section of a cfg."""

    kind: str  # the name between the brackets, in lower case
    options: Section


def parse_cfg(text: str, path: Path) -> list[CfgLayer]:
    """Return the file's sections, [net] included. Values become numbers or lists where they can."""
    layers: list[CfgLayer] = []
    options: dict[str, Any] = {}
    for number, raw in enumerate(text.lower().splitlines(), 1):
        line = raw.partition("#")[0].strip()
        if not line or line.startswith(";"):
            continue
        key, equals, value = (piece.strip() for piece in line.partition("="))
        if header := re.fullmatch(r"\[\s*(\w{1,40})\s*\]", line):
            options = {}
            layers.append(CfgLayer(header[1], Section(options, f"[{header[1]}] at line {number}: ")))
        elif equals and key and layers:
            parsed = [*map(_scalar, value.removesuffix(",").split(","))] if key in _LISTS else _scalar(value)
            # darknet takes the first of two values and most ports the last, so neither can be trusted.
            if options.setdefault(key, parsed) != parsed:
                options[key] = "given twice"
        else:
            raise AnchorkitError(
                f"{path}, line {number}: {raw.strip()[:40]!r} is neither a [section] nor a key=value "
                "inside one. Correct it, or start the line with #."
            )
    return layers


def is_weights(path: Path) -> bool:
    """Return whether a file is named as darknet's weights are: .weights, or .conv.29 for a backbone alone."""
    return bool(re.search(r"\.(weights|backup|conv\.\d+)$", path.name.lower()))


def config_beside(weights: Path) -> Path:
    """Return the cfg that the weights are named after, as yolo_best.weights is; or else the only one."""
    configs = [path for path in weights.parent.iterdir() if path.suffix.lower() == ".cfg"]
    stem = re.sub(r"(_(\d+|best|last|final|ema))?\.(weights|backup|conv\.\d+)$", "", weights.name.lower())
    for name in (weights.stem.lower(), stem):
        if named := [path for path in configs if path.stem.lower() == name]:
            return named[0]
    if len(configs) != 1:
        found = "there are several cfg files" if configs else "there is no cfg"
        raise AnchorkitError(
            f"{weights}: needs its cfg, and {found} beside it. Name the right one with {option('config')}."
        )
    return configs[0]


def _scalar(text: str) -> int | float | str:
    text = text.strip()
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def output_sizes(layers: list[CfgLayer], input_size: Size) -> list[Size]:
    """Return each layer's rows and columns. `layers` does not include [net]."""
    sizes: list[Size] = []
    for layer in layers:
        size = _output_size(layer, sizes[-1] if sizes else input_size, sizes)
        if not all(1 <= side <= 4 * limit for side, limit in zip(size, input_size, strict=True)):
            raise AnchorkitError(
                f"{layer.options.prefix}the output would be {size}. Check the strides up to here."
            )
        sizes.append(size)
    return sizes


def _output_size(layer: CfgLayer, size: Size, earlier: list[Size]) -> Size:
    kind, options = layer
    if kind in _SAME_SIZE or options.get("maxpool_depth", bool, False):
        return size
    if kind in _CONVOLUTIONS or kind in _POOLS:
        stride = options.get("stride", _Step, 1)
        window = options.get("size", _Step, stride if kind in _POOLS else 1)
        if kind in _POOLS:
            padding = options.get("padding", _Padding, window - 1)
        else:
            padding = 2 * (window // 2 if options.get("pad", int, 0) else options.get("padding", _Padding, 0))
        rows, columns = (
            (side + padding - window) // options.get(key, _Step, stride) + 1
            for side, key in zip(size, ("stride_y", "stride_x"), strict=True)
        )
        return rows, columns
    if kind in ("route", "scale_channels"):
        key = "layers" if kind == "route" else "from"
        sources = options.get(key, list[int])
        if not all(-len(earlier) <= source < len(earlier) for source in sources):
            raise options.refusal(key, f"There are only {len(earlier)} layers before it. Correct it.")
        if len(joined := {earlier[source] for source in sources}) > 1:
            raise options.refusal(
                key, f"Those have the sizes {sorted(joined)}. Check them, and the input's size."
            )
        return joined.pop()
    if kind in ("avgpool", "avg"):
        return 1, 1
    if kind in _RESHAPING:
        stride = options.get("stride", _Step, 2 if kind == "upsample" else 1)
        grows = kind == "upsample" or options.get("reverse", bool, False)
        return (size[0] * stride, size[1] * stride) if grows else (size[0] // stride, size[1] // stride)
    known = *_CONVOLUTIONS, *_POOLS, *_RESHAPING, *_SAME_SIZE
    raise AnchorkitError(
        f"{options.prefix}this layer's effect on the stride is unknown. {suggest(kind, known)}"
    )
