"""Reading a YOLOv5 checkpoint's network from its pickled modules, so that a pruned or fused one loads."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.interop.configs import checkpoint
from anchorkit.interop.configs.pickled import PickledObject, head_of, names_of, read_checkpoint
from anchorkit.interop.weights import graph
from anchorkit.interop.weights.activations import SETTINGS
from anchorkit.interop.weights.trained import Trained, yolo_pixels
from anchorkit.limits import MAX_LAYERS
from anchorkit.recipes.recipe import Recipe

_ACTIVATIONS: dict[str, Any] = {
    **{name: name.lower() for name in ("SiLU", "ReLU", "ReLU6", "Mish", "Hardswish", "Sigmoid")},
    "MemoryEfficientMish": "mish",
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
    "FReLU": "conv bn",
    "MetaAconC": "fc1 fc2",
}
_TENSORS = "weight", "bias", "running_mean", "running_var"
_ACON_TENSORS = "p1", "p2", "beta"


def load(path: Path) -> Trained:
    """Return the model of a YOLOv5 .pt. None of the file's code is run."""
    model, settings = read_checkpoint(path)
    with checkpoint.reading(path):
        head = head_of(model)
        is_stock = head.kind in ("Detect", "Segment") and set(head.children) <= {"m", "proto"}
        if not (is_stock and checkpoint.has_anchor_boxes(head)):
            raise AnchorkitError(f"its head is {head.kind}, of {list(head.children)}, and not YOLOv5's")
        recipe = checkpoint.to_recipe(model, settings, path)
        network = _Translation().network(model, head, recipe)
    return Trained(recipe, network, yolo_pixels(recipe), "yolov5", names_of(model))


class _Translation:
    """Collects plain layers and their tensors. `add` and `block` return the number of their last layer."""

    def __init__(self) -> None:
        self.layers: list[graph.AnyLayer] = []
        self.tensors: dict[str, Tensor] = {}

    def network(self, model: PickledObject, head: PickledObject, recipe: Recipe) -> graph.Graph:
        """Return the whole network, with the checkpoint's weights."""
        outputs: list[int] = []

        def sources(block: PickledObject) -> list[int]:
            listed = block["f"] if isinstance(block["f"], list) else [block["f"]]
            return [outputs[source] if outputs else graph.IMAGE for source in listed]

        for number, block in enumerate(list(model["model"].children.values())[:-1]):
            try:
                outputs.append(self.block(block, *sources(block)))
            except AnchorkitError as error:
                raise AnchorkitError(f"layer {number}: {error}") from None

        levels = zip(head["stride"].tolist(), sources(head), head["m"].children.values(), strict=True)
        heads = []
        width = graph.BOX_AND_OBJECTNESS + recipe.num_classes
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
        with torch.device(
            "meta"
        ):  # Tensors that do not fit their layers are refused before any is allocated.
            network = graph.Graph(graph.checked(blueprint), recipe)
        tensors = {
            name: tensor.detach().to(torch.float32, copy=True) for name, tensor in self.tensors.items()
        }
        network.load_state_dict(tensors, assign=True)
        return network

    def add(self, layer: graph.AnyLayer, parts: dict[str, PickledObject] | None = None) -> int:
        """Append a layer, with the tensors of each pickled module under that module's prefix."""
        if len(self.layers) == MAX_LAYERS:
            raise AnchorkitError(f"the network is past the limit of {MAX_LAYERS:,} layers")
        for prefix, part in (parts or {}).items():
            for name in (*_TENSORS, *_ACON_TENSORS):
                if isinstance(tensor := part.get(name), Tensor):
                    key = f"trunk.{len(self.layers)}.{prefix}{name}"
                    self.tensors[key] = tensor.flatten() if name in _ACON_TENSORS else tensor
        self.layers.append(layer)
        return len(self.layers) - 1

    def convolution(self, block: PickledObject, source: int, activation: Any = "linear") -> int:
        """Append a block's "conv" with its "bn", which fusing may have removed."""
        norm = block.get("bn")
        parts = {"0.": block["conv"], "1.": norm} if norm else {"0.": block["conv"]}
        return self.add(_convolution(block["conv"], source, norm, activation), parts)

    def block(self, block: PickledObject, source: int, *others: int) -> int:
        """Append the layers of one pickled module."""
        kind = block.kind
        if extra := set(block.children) - set(_CHILDREN.get(kind, " ".join(block.children)).split()):
            raise AnchorkitError(f"its {kind} has {sorted(extra)}, which YOLOv5's has not")

        def child(name: str, source: int) -> int:
            return self.block(block[name], source)

        def joined(*sources: int) -> int:
            return self.add(graph.Join(sources=sources))

        match kind:
            case "Conv" | "DWConv":
                if activation := _plain_activation(block["act"]):
                    return self.convolution(block, source, activation)
                return child("act", self.convolution(block, source))
            case "Conv2d":
                return self.add(_convolution(block, source), {"0.": block})
            case "BatchNorm2d":
                return self.add(graph.BatchNorm(sources=(source,), epsilon=block["eps"]), {"": block})
            case "FReLU":
                return self.add(graph.Maximum(sources=(source, self.convolution(block, source))))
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
                size = block["kernel_size"]
                stride = (block["stride"],) * 2
                padding = (block["padding"],) * 2
                return self.add(graph.MaxPool(sources=(source,), size=size, stride=stride, padding=padding))
            case "ZeroPad2d":
                return self.add(graph.Pad(sources=(source,), margins=tuple(block["padding"])))
        if activation := _plain_activation(block):
            return self.add(graph.Join(sources=(source,), activation=activation))
        if kind not in SETTINGS:
            raise AnchorkitError(f"anchorkit cannot run its {kind}")
        settings = {name: block.get(name) for name in SETTINGS[kind] if block.get(name) is not None}
        if kind == "MetaAconC":
            settings["hidden"] = len(block["fc1"]["weight"])
        parts = {"": block} | {f"{name}.": part for name, part in block.children.items()}
        return self.add(graph.Nonlinearity(sources=(source,), kind=kind, settings=settings), parts)  # type: ignore[arg-type]


def _convolution(
    convolution: PickledObject, source: int, norm: PickledObject | None = None, activation: Any = "linear"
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


def _plain_activation(block: PickledObject) -> Any:
    """Return the module's name as a `Layer.activation`, or None if it needs a layer of its own."""
    if block.kind == "LeakyReLU" and block.get("negative_slope") == 0.1:
        return "leaky"
    return _ACTIVATIONS.get(block.kind)
