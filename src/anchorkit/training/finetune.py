"""Copies a trained model's weights into a new detector. Classes keep their weights by name."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from anchorkit.data.class_names import listed, same_classes
from anchorkit.inference.model import Run
from anchorkit.interop.weights.graph import BOX_AND_OBJECTNESS, Graph
from anchorkit.models.detector import Detector
from anchorkit.models.heads import ClassRows, LayerTraits, yolo_prior
from anchorkit.part import declared
from anchorkit.text import counted, percent


def start_heads(detector: Detector) -> None:
    """Initialise the heads of a darknet or YOLOv5 network as the trainer's own YOLO head is initialised."""
    if not isinstance(detector.network, Graph):
        return
    for head in detector.network.heads:
        convolution: Any = head[0]  # type: ignore[index]
        last: Any = head[-1]  # type: ignore[index]
        prior = torch.tensor(yolo_prior(detector.recipe))
        nn.init.normal_(convolution.weight, std=0.01)
        last.bias.detach().view(-1, len(prior)).copy_(prior)


def carry_over(source: Run, detector: Detector, class_names: Sequence[str]) -> str:
    """Copy the source's weights into the detector, and return what was carried over, in words."""
    old_classes = same_classes(class_names, source.class_names)
    if len(class_names) == 1 and detector.recipe.head.confidence == "objectness":
        old_classes[:] = -1  # YOLOv5 never trains a lone class's logit, so that has to keep its prior.
    old, new = source.detector.state_dict(), detector.state_dict()
    old_rows = dict(_class_rows(source.detector))
    new_rows = dict(_class_rows(detector))
    carried = 0
    for name, tensor in new.items():
        before = old.get(name)
        if before is None or name.startswith("recipe.") or before.shape[1:] != tensor.shape[1:]:
            continue
        if name in new_rows and new_rows[name] == old_rows.get(name):
            rows = _old_rows(
                new_rows[name], len(tensor), len(before), old_classes.tolist(), len(source.class_names)
            )
            tensor[rows >= 0] = before[rows[rows >= 0]].to(tensor)
            carried += int((rows >= 0).sum()) * math.prod(tensor.shape[1:])
        elif name not in new_rows and before.shape == tensor.shape:
            tensor.copy_(before)
            carried += tensor.numel()

    total = sum(tensor.numel() for name, tensor in new.items() if not name.startswith("recipe."))
    kept = [name for name, old_class in zip(class_names, old_classes, strict=True) if old_class >= 0]
    fresh = [name for name, old_class in zip(class_names, old_classes, strict=True) if old_class < 0]
    sentences = [f"Carried over {percent(carried, total)} of the weights."]
    if kept:
        sentences.append(f"The head keeps its weights for {counted(len(kept), 'class')}: {listed(kept)}.")
    if fresh:
        sentences.append(f"The head starts afresh for {counted(len(fresh), 'class')}: {listed(fresh)}.")
    return " ".join(sentences)


def _class_rows(detector: Detector) -> Iterator[tuple[str, ClassRows]]:
    """Yield the name and the layout of each tensor whose rows stand for classes."""
    for path, module in detector.named_modules():
        rows = declared(LayerTraits, module).class_rows
        if isinstance(module, Graph):
            path += ".heads"
            module = module.heads
            rows = ClassRows(BOX_AND_OBJECTNESS)
        if rows is not None:
            yield from (
                (f"{path}.{name}", rows) for name, tensor in module.state_dict().items() if tensor.ndim
            )


def _old_rows(layout: ClassRows, count: int, old_count: int, classes: list[int], old_classes: int) -> Tensor:
    """Return (count,) int64: the source's row for each of a layer's, or -1. Extra anchors repeat the last."""
    one_anchor = [*range(layout.before)] + [
        layout.before + layout.each * old + part if old >= 0 else -1
        for old in classes
        for part in range(layout.each)
    ]
    width = layout.before + layout.each * old_classes
    own = torch.tensor(one_anchor)
    anchors = torch.arange(count // len(own)).clamp(max=old_count // width - 1)
    return torch.where(own >= 0, anchors[:, None] * width + own, -1).flatten()
