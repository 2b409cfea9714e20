"""Reads the layers of a YOLOv5, YOLOv7 or Ultralytics model YAML, and works out each layer's stride."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import Strides
from anchorkit.interop.configs.section import Section
from anchorkit.interop.configs.torchvision.backbones import backbone_maps
from anchorkit.part import Count

IMAGE = -1
"""The number that stands for the input image among a layer's inputs."""

_Row = tuple[int | list[int], Count, str, list[Any]]

# Where a module's stride stands among its arguments, and its default.
_DOWNSAMPLING: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("conv", "dwconv", "ghostconv", "crossconv", "mixconv2d", "convplus", "repconv"), (2, 1)),
    **dict.fromkeys(("nn.conv2d", "focus", "scdown", "cblinear", "ghostbottleneck", "resnetlayer"), (2, 1)),
    "nn.maxpool2d": (1, None),
    "nn.avgpool2d": (1, None),  # By default, the kernel's size.
    "contract": (0, 2),
    "mp": (0, 2),
    "sp": (1, 1),
    "downc": (1, 2),
}
_UPSAMPLING: dict[str, tuple[int, int | None]] = {
    "nn.upsample": (1, None),
    "expand": (0, 2),
    "nn.convtranspose2d": (2, 1),
    "dwconvtranspose2d": (2, 1),
    "convtranspose": (2, 2),
}
_SAME_SIZE = (
    *("concat", "sum", "shortcut", "silence", "nn.identity", "nn.batchnorm2d", "nn.zeropad2d"),
    *("spp", "sppf", "sppcsp", "sppcspc", "ghostsppcspc", "sppelan", "psa", "aifi", "hgblock"),
    *("bottleneck", "bottleneckcsp", "bottleneckcsp2", "bottleneckcspf", "repncspelan4", "elan1"),
    *("c1", "c2", "c2f", "c2fattn", "c2fcib", "c2fpsa", "c2psa", "a2c2f"),
    *("c3", "c3x", "c3tr", "c3spp", "c3ghost", "c3k2", "repc3"),
    *("cbam", "channelattention", "spatialattention", "attention", "psablock", "aattn", "ablock"),
    *("c3k", "c3f", "cib", "repvggdw", "repcsp", "repbottleneck", "transformerblock"),
    *("nn.dropout", "nn.dropout2d", "nn.relu", "nn.silu", "torchvision.ops.squeezeexcitation"),
    *(f"{block}csp{kind}" for block in ("bottleneck", "res", "resx", "repres", "ghost") for kind in "abc"),
)
_RESAMPLING = "cbfuse", "imagepoolingattn"  # These take maps of any strides, and keep the last one's.
_TORCHVISION = "torchvision", "index"
_FIXED = {
    **dict.fromkeys((*_SAME_SIZE, *_RESAMPLING), 1),
    "reorg": 2,
    "adown": 2,
    "aconv": 2,
    "stem": 4,
    "ghoststem": 4,
    "hgstem": 4,
}


class YamlLayer(NamedTuple):
    """Holds one row of a model YAML. A negative source counts back from this layer."""

    sources: list[int]
    repeats: int
    module: str
    arguments: list[Any]

    @property
    def kind(self) -> str:
        """Return the module's name in lower case."""
        return self.module.lower().removeprefix("torch.")

    @property
    def is_known(self) -> bool:
        """Return whether the module's name and arguments are enough to tell its stride."""
        return is_known_module(self.kind)


def is_known_module(name: str) -> bool:
    """Return whether this names a module whose effect on the stride we know."""
    return any(name.lower() in kinds for kinds in (_FIXED, _DOWNSAMPLING, _UPSAMPLING, _TORCHVISION))


def in_lower_case(config: Section) -> Section:
    """Return the config with its top-level keys in lower case."""
    folded = {str(key).lower(): value for key, value in config.values.items()}
    if len(folded) < len(config.values):
        raise AnchorkitError("has two keys that differ only in letter case. Remove one.")
    return Section(folded, notes=config.notes)


def read_layers(config: Section) -> list[YamlLayer]:
    """Return the rows of `backbone` and then those of `head`."""
    rows = config.get("backbone", list[_Row], []) + config.get("head", list[_Row], [])
    return [YamlLayer(sources if isinstance(sources, list) else [sources], *rest) for sources, *rest in rows]


def head_strides(config: Section, layers: list[YamlLayer]) -> list[int]:
    """Return the stride of each input of the last layer. `strides` is our own key, which others ignore."""
    stated = list(config.get("strides", Strides, []))
    *body, head = layers
    unknown = [
        number for number, layer in enumerate(body) if not layer.is_known or layer.kind in _TORCHVISION
    ]
    if unknown and len(stated) == len(head.sources):
        return stated
    strides = layer_strides(layers)
    sources = inputs_of(layers, len(body))
    if any(source not in strides for source in sources):
        culprit = min((number for number in unknown if number not in strides), default=unknown[0])
        raise AnchorkitError(
            f"layer {culprit} is {body[culprit].module!r:.60}, of unknown stride. Add a line like 'strides: "
            f"[8, 16, 32]', with one for each of the head's {len(sources)} inputs."
        )
    found = [strides[source] for source in sources]
    if not all(stride >= 1 and stride.is_integer() for stride in found):
        raise AnchorkitError(f"the layers give the strides {found}, which are not whole pixels. Check them.")
    whole = [int(stride) for stride in found]
    if stated and stated != whole:
        raise config.refusal("strides", f"The layers give {whole}. Correct one or the other.")
    return whole


def check_levels(config: Section, strides: list[int], *, has_size: bool = False) -> None:
    """Refuse two levels of one stride, and warn if the model was probably made for a larger input."""
    if len(set(strides)) < len(strides):
        raise AnchorkitError(f"the strides are {strides}. Give each level its own stride.")
    if max(strides) > 32 and not has_size:
        config.notes.append(
            "The file holds no input size, so the recipe takes the trainer's default of 640. The released P6 "
            "models use 1280; give the image size if yours does."
        )


def inputs_of(layers: list[YamlLayer], number: int) -> list[int]:
    """Return the numbers of the layers that one layer reads, counted from the first."""
    sources = layers[number].sources
    earlier = max(number, 1)
    if not sources or not all(-earlier <= source < earlier for source in sources):
        raise AnchorkitError(f"layer {number} takes {sources}, which are not all earlier layers. Correct it.")
    return [source % number if number else IMAGE for source in sources]


def layer_strides(layers: list[YamlLayer], of_head: Sequence[int] = ()) -> dict[int, float]:
    """Return the strides of the layers before the head, by number, wherever they can be deduced.

    A known layer ties its stride to those of its inputs, and that works in both directions. So a module of
    unknown stride is often settled by a later `Concat`, or by `of_head`, the strides of the head's inputs.
    """
    ties = defaultdict(list)
    for number in range(len(layers) - 1):
        for source, step in _steps(layers, number):
            ties[source].append((number, step))
            ties[number].append((source, 1 / step))

    strides = {IMAGE: 1.0} | dict(zip(inputs_of(layers, len(layers) - 1), map(float, of_head), strict=False))
    waiting = sorted(strides)
    while waiting:
        number = heapq.heappop(waiting)
        for other, step in ties[number]:
            if other not in strides:
                strides[other] = strides[number] * step
                heapq.heappush(waiting, other)
            elif not math.isclose(strides[other], strides[number] * step):
                raise _no_single_stride(layers, max(number, other))
    return strides


def _steps(layers: list[YamlLayer], number: int) -> list[tuple[int, float]]:
    """Return the layers whose strides fix this one's, each with the factor between the two."""
    layer = layers[number]
    sources = inputs_of(layers, number)
    if layer.kind in _TORCHVISION:
        return _torchvision_steps(layers, number, sources[0])
    if not layer.is_known:
        return []
    step = _step(layer)
    if step is None or (layer.repeats > 1 and step != 1):
        raise _no_single_stride(layers, number)
    return [(source, step) for source in (sources[-1:] if layer.kind in _RESAMPLING else sources)]


def _torchvision_steps(layers: list[YamlLayer], number: int, source: int) -> list[tuple[int, float]]:
    """Do the same for a torchvision backbone, or for an `Index` that picks one of its feature maps."""
    arguments = layers[number].arguments
    if layers[number].kind == "torchvision":
        backbone = number
        place = -1
    elif source != IMAGE and layers[source].kind == "torchvision":
        backbone = source
        place = arguments[1] if len(arguments) > 1 else 0
    else:
        return []
    maps = backbone_maps(layers[backbone].arguments)
    if not isinstance(place, int) or not -len(maps) <= place < len(maps):
        return []
    return [(inputs_of(layers, backbone)[0], maps[place].stride)]


def _no_single_stride(layers: list[YamlLayer], number: int) -> AnchorkitError:
    return AnchorkitError(
        f"layer {number} ({layers[number].module:.60}) has no single stride. Check its sources and arguments."
    )


def _step(layer: YamlLayer) -> float | None:
    """Return the factor by which a layer multiplies the stride, or None if its arguments do not say."""
    kind, arguments = layer.kind, layer.arguments
    if kind in _FIXED:
        return _FIXED[kind]
    if kind == "resnetlayer" and arguments[3:4] == [True]:  # the stem
        return 4
    place, default = (_DOWNSAMPLING | _UPSAMPLING)[kind]
    if kind.endswith("pool2d") and arguments:
        default = arguments[0]
    step = arguments[place] if place < len(arguments) else default
    if not isinstance(step, int | float) or not 1 / 1024 <= step <= 1024:
        return None
    return 1 / step if kind in _UPSAMPLING else step * (2 if kind == "focus" else 1)
