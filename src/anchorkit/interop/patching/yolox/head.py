"""YOLOX's head. Its forward pass stays the host's, which hands the loss its boxes already decoded."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from yolox.models import yolo_head

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.boxes import convert_boxes
from anchorkit.geometry.grid import Anchors
from anchorkit.geometry.points import CornerCoder
from anchorkit.interop.patching import verify as trial
from anchorkit.interop.patching.stock import require_stock
from anchorkit.interop.patching.swap import (
    Network,
    Patch,
    Portable,
    account_for,
    leave_to_host,
    outside_graphs,
)
from anchorkit.interop.rows import pack_rows
from anchorkit.losses.regression import SmoothL1Loss
from anchorkit.predictions import Predictions
from anchorkit.recipes.presets import cached_preset
from anchorkit.recipes.recipe import Recipe

# The original's name, or that of its maintained fork.
Head: Any = getattr(yolo_head, "YOLOXHead", None) or yolo_head.YoloxHead
_TERMS = "total loss", "IoU loss", "objectness loss", "class loss", "L1 loss", "count of positives per box"
_L1, _RAW_CODER = SmoothL1Loss(beta=0), CornerCoder()


@dataclass(frozen=True)
class _Decoded:
    """The coder of boxes that are already centres and sides in pixels."""

    def encode(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        return convert_boxes(boxes, "xyxy", "cxcywh")

    def decode(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        return convert_boxes(deltas.float(), "cxcywh", "xyxy")


class HeadPatch(Portable, Patch, Head):
    host = Head
    replaces = "SimOTA, and the IoU, objectness, class and L1 losses"

    @staticmethod
    def check(module: Any) -> None:
        with trial.stock_copy(module) as head:
            _compare(head)
        assigning = "get_assignments", "get_geometry_constraint", "simota_matching", "get_l1_target"
        require_stock(module, Head, "get_losses", *(name for name in assigning if hasattr(Head, name)))

    @staticmethod
    def describe(module: Any, owner: Any) -> Recipe:
        return _read(module).replace(coder=_RAW_CODER, l1_weight=float(module.use_l1))

    @staticmethod
    def network(module: Any, owner: Any) -> Network | None:
        def run(images: Tensor) -> Predictions:
            decodes, module.decode_in_inference = module.decode_in_inference, False
            try:
                outputs = owner(255 * images.flip(1)).float()  # It takes BGR, as OpenCV reads it.
            finally:
                module.decode_in_inference = decodes
            return Predictions(outputs[..., 5:].logit(), outputs[..., :4], outputs[..., 4].logit())

        return None if owner is None else run

    def get_losses(self, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        labels, outputs, raw_boxes = arguments[4:7]
        if leave_to_host(outputs.device):
            return super().get_losses(*arguments, **keywords)
        return _losses(self, labels, outputs, raw_boxes, counts=True)


def _read(head: Any) -> Recipe:
    return cached_preset("yolox", num_classes=head.num_classes, strides=tuple(head.strides), coder=_Decoded())


@outside_graphs
def _losses(
    head: Any, labels: Tensor, outputs: Tensor, raw_boxes: list[Tensor], counts: bool
) -> tuple[Any, ...]:
    """Return what `get_losses` does, but its last number as a tensor, since reading it would stall a GPU.

    Args:
        labels: (B, M, 5): class, centre and sides in pixels. Rows of zeros are padding.
        outputs: (B, A, 5 + C): centre and sides in pixels, and then logits.
        raw_boxes: each level's (B, cells, 4) outputs before decoding, if the head has an L1 term.
    """
    recipe, sizes = _read(head), [tuple(grid.shape[2:4]) for grid in head.grids]
    anchors = recipe.anchors(grid_sizes=sizes, device=outputs.device)
    levels = outputs.split([len(level) for level in anchors.levels], dim=1)
    predictions = Predictions.from_maps(
        [level.unflatten(1, (1, *size)) for level, size in zip(levels, sizes, strict=True)]
    )
    rows = labels.flatten(0, 1).float()
    images = torch.arange(len(labels), device=rows.device).repeat_interleave(labels.shape[1])
    boxes = convert_boxes(rows[:, 1:], "cxcywh", "xyxy")
    step = recipe.step(
        predictions,
        anchors,
        pack_rows(images, rows[:, 0], boxes, len(labels), anchors.image_size, head.num_classes),
    )
    if counts:
        account_for(head).add(step.assignment, step.targets, head.num_classes)

    terms, positives = recipe.criterion.compute(step), step.positives()
    count = positives.used.sum().clamp(min=1)
    l1: Any = 0.0
    if head.use_l1:
        raw = torch.cat(raw_boxes, dim=1)[positives.pairs.images, positives.pairs.anchors].float()
        l1 = (
            _L1.per_pair(raw, positives.boxes, positives.anchors, _RAW_CODER) * positives.used
        ).sum() / count
    total = terms["box"] + terms["obj"] + terms["cls"] + l1
    return total, terms["box"], terms["obj"], terms["cls"], l1, count / step.targets.usable.sum().clamp(min=1)


def _compare(head: Any) -> None:
    """Run a copy of the head on random maps, with its own loss and with ours."""
    if not hasattr(head, "stems"):
        raise AnchorkitError("Its layers are not those of YOLOX's head.")
    scene, (height, width) = trial.scene(head.num_classes), trial.SIZE
    rows = torch.cat([scene.labels[:, None], convert_boxes(scene.boxes, "xyxy", "cxcywh")], dim=1)
    by_image = [rows[scene.images == image] for image in range(scene.batch_size)]
    labels = torch.nn.utils.rnn.pad_sequence(by_image, batch_first=True)
    maps = [
        torch.randn(
            scene.batch_size,
            next(stem.parameters()).shape[1],
            height // stride,
            width // stride,
            requires_grad=True,
        )
        for stem, stride in zip(head.stems, head.strides, strict=True)
    ]
    head.use_l1, head.grids = True, [torch.zeros(1)] * len(maps)
    for layer in head.reg_preds:  # boxes of a few strides, so that k is above 1
        torch.nn.init.normal_(layer.weight, std=0.5 / layer.in_channels**0.5)
        layer.bias.data = torch.tensor(_RAW_CODER.initial_deltas)

    expected = trial.theirs(lambda: head(maps, labels, None))
    head.get_losses = lambda *arguments, **_: _losses(head, *arguments[4:7], counts=False)
    results = [
        {name: torch.as_tensor(term) for name, term in reversed([*zip(_TERMS, terms, strict=True)])}
        | {"gradient": trial.gradient(terms[0], maps)}
        for terms in (head(maps, labels, None), expected)
    ]
    trial.require_same(*results)
