"""Patches the loss of YOLOX's head. Its forward pass stays YOLOX's, and gives the loss decoded boxes."""

from typing import Any

import torch
from torch import Tensor, nn
from yolox.models import losses, yolo_head

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.boxes import convert_boxes
from anchorkit.geometry.points import CornerCoder
from anchorkit.interop.patching import verify
from anchorkit.interop.patching.stock import has_hooks, require_stock, require_stock_class
from anchorkit.interop.patching.swap import (
    Network,
    Patch,
    Portable,
    account_for,
    leave_to_framework,
    outside_graphs,
)
from anchorkit.interop.rows import pack_rows
from anchorkit.kernels.yolo import PixelCoder
from anchorkit.losses.regression import IoULoss, SmoothL1Loss
from anchorkit.predictions import Predictions
from anchorkit.recipes.presets import cached_preset
from anchorkit.recipes.recipe import Recipe

# The original package and its maintained fork name these classes differently.
Head: Any = getattr(yolo_head, "YOLOXHead", None) or yolo_head.YoloxHead
_IouLoss: Any = getattr(losses, "IOUloss", None) or losses.IouLoss
_ASSIGNMENT_METHODS = [
    name
    for name in ("get_assignments", "get_geometry_constraint", "simota_matching", "get_l1_target")
    if hasattr(Head, name)
]
_TERMS = "total loss", "IoU loss", "objectness loss", "class loss", "L1 loss", "count of positives per box"
_L1 = SmoothL1Loss(beta=0)
_RAW_CODER = CornerCoder()


class HeadPatch(Portable, Patch, Head):
    """Runs SimOTA and YOLOX's four loss terms on anchorkit's kernels."""

    stock_class = Head
    replaces = "SimOTA, and the IoU, objectness, class and L1 losses"

    @staticmethod
    def check(module: Any) -> None:
        require_stock(module, Head, "get_losses")
        _read(module)
        with verify.stock_copy(module) as head:
            _compare(head)  # People edit YOLOX's own source files, which only this can notice.

    @staticmethod
    def describe(module: Any, owner: Any) -> Recipe:
        return _read(module).replace(coder=_RAW_CODER, l1_weight=float(module.use_l1))

    @staticmethod
    def network(module: Any, owner: Any) -> Network | None:
        def run(images: Tensor) -> Predictions:
            decodes = module.decode_in_inference
            module.decode_in_inference = False
            try:
                outputs = owner(255 * images.flip(1)).float()  # It takes BGR, as OpenCV reads it.
            finally:
                module.decode_in_inference = decodes
            return Predictions(outputs[..., 5:].logit(), outputs[..., :4], outputs[..., 4].logit())

        return None if owner is None else run

    def get_losses(self, *arguments: Any, **keywords: Any) -> tuple[Any, ...]:
        labels, outputs, raw_boxes = arguments[4:7]
        loss_modules = self.iou_loss, self.bcewithlog_loss, self.l1_loss
        hooked = any(isinstance(loss, nn.Module) and has_hooks(loss) for loss in loss_modules)
        if hooked or leave_to_framework(outputs.device):
            return super().get_losses(*arguments, **keywords)
        return _losses(self, labels, outputs, raw_boxes, counts=True)


def _read(head: Any) -> Recipe:
    """Return the recipe of the head as it is now, or raise an error if anchorkit cannot reproduce it."""
    require_stock_class(head, Head, "get_losses")
    require_stock(head, Head, *_ASSIGNMENT_METHODS)
    for name, base in (
        ("iou_loss", _IouLoss),
        ("bcewithlog_loss", nn.BCEWithLogitsLoss),
        ("l1_loss", nn.L1Loss),
    ):
        loss = getattr(head, name)
        require_stock(loss, base, "forward")
        if loss.reduction != "none":
            raise AnchorkitError(f"Its {name} has the reduction {loss.reduction!r}, and not 'none'.")
    if head.bcewithlog_loss.pos_weight is not None or head.bcewithlog_loss.weight is not None:
        raise AnchorkitError("Its bcewithlog_loss has a weight or a pos_weight, which anchorkit lacks.")
    if head.iou_loss.loss_type not in ("iou", "giou"):
        raise AnchorkitError(f"Its iou_loss has the loss_type {head.iou_loss.loss_type!r}, not iou or giou.")
    changes = {"box_loss": IoULoss("giou")} if head.iou_loss.loss_type == "giou" else {}
    return cached_preset(
        "yolox", num_classes=head.num_classes, strides=tuple(head.strides), coder=PixelCoder(), **changes
    )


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
    recipe = _read(head)
    sizes = [tuple(grid.shape[2:4]) for grid in head.grids]
    anchors = recipe.anchors(grid_sizes=sizes, device=outputs.device)
    levels = outputs.split([len(level) for level in anchors.levels], dim=1)
    predictions = Predictions.from_maps(
        [level.unflatten(1, (1, *size)) for level, size in zip(levels, sizes, strict=True)]
    )
    rows = labels.flatten(0, 1).float()
    images = torch.arange(len(labels), device=rows.device).repeat_interleave(labels.shape[1])
    boxes = convert_boxes(rows[:, 1:], "cxcywh", "xyxy")
    targets = pack_rows(
        images, rows[:, 0], boxes, len(labels), anchors.image_size, head.num_classes, owner=head
    )
    step = recipe.step(predictions, anchors, targets)
    if counts:
        account_for(head).add(step.assignment, step.targets, head.num_classes)

    terms = recipe.criterion.compute(step)
    count = (step.assignment.matched >= 0).count_nonzero().clamp(min=1)
    l1: Any = 0.0
    if head.use_l1:
        positives = step.positives()
        raw = torch.cat(raw_boxes, dim=1)[positives.pairs.images, positives.pairs.anchors].float()
        errors = _L1.per_pair(raw, positives.boxes, positives.anchors, _RAW_CODER)
        l1 = (errors * positives.used).sum() / count
    total = terms["box"] + terms["obj"] + terms["cls"] + l1
    return total, terms["box"], terms["obj"], terms["cls"], l1, count / step.targets.usable.sum().clamp(min=1)


def _compare(head: Any) -> None:
    """Run a copy of the head on random maps, with its own loss and with ours."""
    if not hasattr(head, "stems"):
        raise AnchorkitError("Its layers are not those of YOLOX's head.")
    scene = verify.scene(head.num_classes)
    height, width = verify.SIZE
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
    head.use_l1 = True
    head.grids = [torch.zeros(1)] * len(maps)
    for layer in head.reg_preds:  # boxes of a few strides, so that k is above 1
        torch.nn.init.normal_(layer.weight, std=0.5 / layer.in_channels**0.5)
        layer.bias.data = torch.tensor(_RAW_CODER.initial_deltas)

    expected = verify.theirs(lambda: head(maps, labels, None))
    head.get_losses = lambda *arguments, **_: _losses(head, *arguments[4:7], counts=False)
    results = [
        {name: torch.as_tensor(term) for name, term in reversed([*zip(_TERMS, terms, strict=True)])}
        | {"gradient": verify.gradient(terms[0], maps)}
        for terms in (head(maps, labels, None), expected)
    ]
    verify.require_same(*results)
