"""The layer lists of YOLOv5's, YOLOv7's and Ultralytics' model YAMLs, and the strides that they give."""

from typing import Any, NamedTuple

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import Strides
from anchorkit.interop.configs.section import Section
from anchorkit.part import Count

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
    *(f"{block}csp{kind}" for block in ("bottleneck", "res", "resx", "repres", "ghost") for kind in "abc"),
)
_RESAMPLING = "cbfuse", "imagepoolingattn"  # These take maps of any strides, and keep the last one's.
_FIXED = {
    **dict.fromkeys((*_SAME_SIZE, *_RESAMPLING), 1),
    "reorg": 2,
    "adown": 2,
    "aconv": 2,
    "stem": 4,
    "ghoststem": 4,
    "hgstem": 4,
}


class Layer(NamedTuple):
    sources: list[int]
    repeats: int
    module: str
    arguments: list[Any]

    @property
    def kind(self) -> str:
        return self.module.lower().removeprefix("torch.")


def in_lower_case(config: Section) -> Section:
    folded = {str(key).lower(): value for key, value in config.values.items()}
    if len(folded) < len(config.values):
        raise AnchorkitError("has two keys that differ only in letter case. Remove one.")
    return Section(folded, notes=config.notes)


def read_layers(config: Section) -> list[Layer]:
    rows = config.get("backbone", list[_Row], []) + config.get("head", list[_Row], [])
    return [Layer(sources if isinstance(sources, list) else [sources], *rest) for sources, *rest in rows]


def head_strides(config: Section, layers: list[Layer]) -> list[int]:
    """Return the stride of each input of the last layer. `strides` is our own key, which others pass over."""
    stated = list(config.get("strides", Strides, []))
    for index, layer in enumerate(layers[:-1]):
        if not any(layer.kind in known for known in (_FIXED, _DOWNSAMPLING, _UPSAMPLING)):
            if len(stated) == len(layers[-1].sources):
                return stated
            raise AnchorkitError(
                f"layer {index} is {layer.module!r:.60}, of unknown stride. Add a line like 'strides: "
                f"[8, 16, 32]', with one for each of the head's {len(layers[-1].sources)} inputs."
            )
    found = _walk(layers)
    if stated and stated != found:
        raise config.refusal("strides", f"The layers give {found}. Correct one or the other.")
    return found


def check_levels(config: Section, strides: list[int], *, has_size: bool = False) -> None:
    """Refuse two levels of one stride, and say where a model was probably made for a larger input."""
    if len(set(strides)) < len(strides):
        raise AnchorkitError(f"the strides are {strides}. Give each level its own stride.")
    if max(strides) > 32 and not has_size:
        config.notes.append(
            "The file holds no input size, so the recipe takes the trainer's default of 640. The released P6 "
            "models use 1280; give the image size if yours does."
        )


def _walk(layers: list[Layer]) -> list[int]:
    strides: list[float] = []
    for index, layer in enumerate(layers):
        earlier, sources = strides or [1.0], layer.sources
        if not sources or not all(-len(earlier) <= source < len(earlier) for source in sources):
            raise AnchorkitError(
                f"layer {index} takes {sources}, which are not all earlier layers. Correct it."
            )
        inputs = [earlier[source] for source in sources]
        if index < len(layers) - 1:
            step, mixed = _step(layer), len(set(inputs)) > 1 and layer.kind not in _RESAMPLING
            if step is None or mixed or (layer.repeats > 1 and step != 1):
                raise AnchorkitError(
                    f"layer {index} ({layer.module}) has no single stride. Check its sources and arguments."
                )
            strides.append(inputs[-1] * step)
    if not all(stride >= 1 and stride.is_integer() for stride in inputs):
        raise AnchorkitError(f"the layers give the strides {inputs}, which are not whole pixels. Check them.")
    return [int(stride) for stride in inputs]


def _step(layer: Layer) -> float | None:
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
