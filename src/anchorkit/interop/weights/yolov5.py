"""A YOLOv5 checkpoint's network. It is read from the pickled modules, so a pruned or fused one loads."""

from pathlib import Path
from typing import Any

from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.interop.configs import checkpoint
from anchorkit.interop.configs.pickled import Record, head_of, names_of, read_checkpoint
from anchorkit.interop.weights import graph
from anchorkit.interop.weights.trained import Trained, yolo_pixels
from anchorkit.limits import MAX_LAYERS

_ACTIVATIONS: dict[str, Any] = {
    **{name: name.lower() for name in ("SiLU", "ReLU", "ReLU6", "Mish", "Hardswish", "Sigmoid")},
    "LeakyReLU": "leaky",
    "Identity": "linear",
}
# A fork may keep a block's name and add to it. Its children show that.
_CHILDREN = {
    **dict.fromkeys(("Conv", "DWConv"), "conv bn act"),
    **dict.fromkeys(("Bottleneck", "CrossConv", "GhostConv"), "cv1 cv2"),
    **dict.fromkeys(("C3", "C3x", "C3Ghost", "C3SPP"), "cv1 cv2 cv3 m"),
    **dict.fromkeys(("SPP", "SPPF"), "cv1 cv2 m"),
    "BottleneckCSP": "cv1 cv2 cv3 cv4 bn act m",
    "GhostBottleneck": "conv shortcut",
    "Focus": "conv",
    "Concat": "",
}
_NORM_TENSORS = "weight", "bias", "running_mean", "running_var"


def load(path: Path) -> Trained:
    model, settings = read_checkpoint(path)
    with checkpoint.reading(path):
        head = head_of(model)
        if not checkpoint.has_anchor_boxes(head):
            raise AnchorkitError(
                "is Ultralytics', whose network needs its own code. --recipe reads its geometry, and in "
                "Python anchorkit.load_model(YOLO(path)) runs it"
            )
        if head.kind not in ("Detect", "Segment") or set(head.children) - {"m", "proto"}:
            raise AnchorkitError(f"its head is {head.kind}, of {list(head.children)}, and not YOLOv5's")
        recipe = checkpoint.to_recipe(model, settings, path)
        network = _Translation().network(model, head, recipe)
    return Trained(recipe, network, yolo_pixels(recipe), "yolov5", names_of(model))


class _Translation:
    """Collects plain layers and their tensors. A method returns the number of its last layer."""

    def __init__(self) -> None:
        self.layers: list[graph.AnyLayer] = []
        self.tensors: dict[str, Tensor] = {}

    def network(self, model: Record, head: Record, recipe: Any) -> graph.Graph:
        outputs: list[int] = []

        def sources(block: Record) -> list[int]:
            listed = block["f"] if isinstance(block["f"], list) else [block["f"]]
            return [outputs[source] if outputs else graph.IMAGE for source in listed]

        for number, block in enumerate(list(model["model"].children.values())[:-1]):
            try:
                outputs.append(self.block(block, *sources(block)))
            except AnchorkitError as error:
                raise AnchorkitError(f"layer {number}: {error}") from None

        levels = zip(head["stride"].tolist(), sources(head), head["m"].children.values(), strict=True)
        heads, width = [], graph.BOX_AND_OBJECTNESS + recipe.num_classes
        for place, (_, source, convolution) in enumerate(sorted(levels, key=lambda level: level[0])):
            heads.append(_convolution(convolution, source))
            for name in ("weight", "bias"):  # A segmenting head has mask coefficients after the classes.
                rows = convolution[name].unflatten(0, (head["na"], -1))[:, :width]
                self.tensors[f"heads.{place}.0.{name}"] = rows.flatten(0, 1)
        first = next(tensor for name, tensor in self.tensors.items() if name.endswith(".0.weight"))
        channels: Any = first.shape[1] // (4 if isinstance(self.layers[0], graph.Focus) else 1)
        blueprint = graph.Blueprint(
            tuple(self.layers), tuple(heads), tuple(recipe.generator.strides), channels
        )
        network = graph.Graph(graph.checked(blueprint), recipe)
        network.load_state_dict(self.tensors)
        return network

    def add(self, layer: graph.AnyLayer, **parts: Record) -> int:
        if len(self.layers) == MAX_LAYERS:
            raise AnchorkitError(f"the network is past the limit of {MAX_LAYERS:,} layers")
        for prefix, part in parts.items():
            for name in _NORM_TENSORS:
                if (tensor := part.get(name)) is not None:
                    self.tensors[f"trunk.{len(self.layers)}.{_PLACES[prefix]}{name}"] = tensor
        self.layers.append(layer)
        return len(self.layers) - 1

    def block(self, block: Record, source: int, *others: int) -> int:
        kind = block.kind
        if extra := set(block.children) - set(_CHILDREN.get(kind, " ".join(block.children)).split()):
            raise AnchorkitError(f"its {kind} has {sorted(extra)}, which YOLOv5's has not")

        def child(name: str, source: int) -> int:
            return self.block(block[name], source)

        def joined(*sources: int) -> int:
            return self.add(graph.Join(sources=sources))

        match kind:
            case "Conv" | "DWConv":
                norm, convolution = block.get("bn"), block["conv"]
                layer = _convolution(convolution, source, norm, _activation(block["act"]))
                return self.add(layer, convolution=convolution, **({"after": norm} if norm else {}))
            case "Conv2d":
                return self.add(_convolution(block, source), convolution=block)
            case "BatchNorm2d":
                return self.add(graph.BatchNorm(sources=(source,), epsilon=block["eps"]), alone=block)
            case "Sequential":
                for name in block.children:
                    source = child(name, source)
                return source
            case "Bottleneck" | "CrossConv":
                result = child("cv2", child("cv1", source))
                return self.add(graph.Add(sources=(source, result))) if block.get("add") else result
            case "C3" | "C3x" | "C3Ghost" | "C3SPP":
                return child("cv3", joined(child("m", child("cv1", source)), child("cv2", source)))
            case "BottleneckCSP":
                both = joined(child("cv3", child("m", child("cv1", source))), child("cv2", source))
                return child("cv4", child("act", child("bn", both)))
            case "SPP":
                narrow = child("cv1", source)
                pooled = [self.block(pool, narrow) for pool in block["m"].children.values()]
                return child("cv2", joined(narrow, *pooled))
            case "SPPF":
                pooled = [child("cv1", source)]
                for _ in range(3):
                    pooled.append(child("m", pooled[-1]))
                return child("cv2", joined(*pooled))
            case "GhostConv":
                half = child("cv1", source)
                return joined(half, child("cv2", half))
            case "GhostBottleneck":
                return self.add(graph.Add(sources=(child("conv", source), child("shortcut", source))))
            case "Focus":
                return child("conv", self.add(graph.Focus(sources=(source,))))
            case "Concat" if block["d"] == 1:
                return joined(source, *others)
            case "Upsample" if block["mode"] == "nearest" and block["scale_factor"] % 1 == 0:
                return self.add(graph.Upsample(sources=(source,), factor=int(block["scale_factor"])))
            case "MaxPool2d" if not block.get("ceil_mode"):
                size, stride, padding = block["kernel_size"], (block["stride"],) * 2, (block["padding"],) * 2
                return self.add(graph.MaxPool(sources=(source,), size=size, stride=stride, padding=padding))
            case "ZeroPad2d":
                return self.add(graph.Pad(sources=(source,), margins=tuple(block["padding"])))
        return self.add(graph.Join(sources=(source,), activation=_activation(block)))


_PLACES = {"convolution": "0.", "after": "1.", "alone": ""}


def _convolution(
    convolution: Record, source: int, norm: Record | None = None, activation: Any = "linear"
) -> graph.Convolution:
    return graph.Convolution(
        sources=(source,),
        filters=len(convolution["weight"]),
        size=tuple(convolution["weight"].shape[2:]),
        **{name: convolution[name] for name in ("stride", "padding", "dilation", "groups")},
        epsilon=norm["eps"] if norm else None,
        bias=norm is None and convolution.get("bias") is not None,
        activation=activation,
    )


def _activation(block: Record) -> Any:
    if block.kind not in _ACTIVATIONS or block.get("negative_slope", 0.1) != 0.1:
        raise AnchorkitError(f"anchorkit cannot run its {block.kind}")
    return _ACTIVATIONS[block.kind]
