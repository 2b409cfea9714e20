"""YOLOv5 7.0's `ComputeLoss` and `non_max_suppression`, with the same calls and results, but faster."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from anchorkit.assign.screening import finish_target_checks
from anchorkit.detect.ranking import capped, ranked
from anchorkit.detect.selectors import ObjectnessGate
from anchorkit.detect.suppression import NMS
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.boxes import corners
from anchorkit.geometry.constants import constant, is_traced, upload
from anchorkit.geometry.generators import ShapeAnchors
from anchorkit.geometry.grid import Size
from anchorkit.interop.rows import pack_rows
from anchorkit.kernels.types import Targets
from anchorkit.losses.yolo import YoloV5Loss
from anchorkit.predictions import Predictions
from anchorkit.recipes.presets import cached_preset

__all__ = ["ComputeLoss", "non_max_suppression"]

_BALANCE_MOMENTUM = 0.9999
_MAX_CANDIDATES = 30_000
_OBJECTNESS, _FIRST_CLASS = 4, 5  # an anchor's outputs are x, y, width, height, objectness, classes
# Members of YOLOv5's class that people replace, and what does the same job here.
_UNSUPPORTED = {
    "BCEcls": 'Set hyp["cls_pw"] and hyp["fl_gamma"]',
    "BCEobj": 'Set hyp["obj_pw"] and hyp["fl_gamma"]',
    "cp": 'Set hyp["label_smoothing"]',
    "cn": 'Set hyp["label_smoothing"]',
    "build_targets": 'Set hyp["anchor_t"]',
    "ssi": "Set balance",
}


class ComputeLoss:
    """YOLOv5's loss, for a model with `hyp` whose last layer is its `Detect`.

    The attributes, and the entries of `hyp`, may be changed between calls. YOLOv5's `BCEcls`, `BCEobj`, `cp`,
    `cn`, `ssi` and `build_targets` do not exist here, and a call raises an error if one has been set.

    It follows `hyp`'s `box`, `obj`, `cls`, `cls_pw`, `obj_pw`, `fl_gamma`, `label_smoothing` and `anchor_t`,
    for two to five levels. The segmentation loss is not offered. These things differ from YOLOv5:

    - The loss is computed in float32. When boxes share an anchor the last sets its objectness, on a GPU too.
    - A box wholly outside the image takes no anchor.
    - A box with no area or a NaN matches nothing, as in YOLOv5, but gives one warning.
    - A class outside the model's is an error. On a GPU it comes a step late, or from `finish`.

    Attributes:
        anchors: the `Detect` layer's (levels, anchors per cell, 2) widths and heights, in strides.
        balance: the weight of each level's objectness, finest first.
        autobalance: move those weights towards the inverse of each level's loss, with stride 16 held at 1.
        gr: how much of a positive's objectness target is its IoU. The rest is 1.
        sort_obj_iou: when boxes share an anchor, the best IoU sets that target, rather than the last box's.
    """

    sort_obj_iou = False

    def __init__(self, model: Any, autobalance: bool = False) -> None:
        wrapped = isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel)
        network = model.module if wrapped else model
        self.hyp = getattr(model, "hyp", None) or getattr(network, "hyp", None) or {}
        needed = {"box", "obj", "cls", "cls_pw", "obj_pw", "fl_gamma", "anchor_t"}
        if missing := sorted(needed - self.hyp.keys()):
            raise AnchorkitError(f"model.hyp lacks {', '.join(missing)}. Set it as YOLOv5's train.py does.")
        detect = network.model[-1]
        self.na, self.nc, self.nl = detect.na, detect.nc, detect.nl
        self.gr = 1.0
        self.autobalance = autobalance
        self.balance = [4.0, 1.0, 0.4] if self.nl == 3 else [4.0, 1.0, 0.25, 0.06, 0.02]
        strides = tuple(round(float(stride)) for stride in detect.stride)
        if autobalance and 16 not in strides:
            raise AnchorkitError(f"autobalance needs a level of stride 16, but the strides are {strides}.")
        self.anchors = detect.anchors
        self._strides = strides
        self._read_anchors()

    def __call__(self, p: Sequence[Tensor], targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (1,) loss times the batch size, and the detached (3,) box, objectness and class terms.

        Args:
            p: each level's raw (B, anchors per cell, H, W, 5 + C) outputs.
            targets: (N, 6): image, class, and centre x, y, width, height as fractions of the input.
        """
        self._refuse_unsupported()
        if not is_traced(p[0]) and self._anchors_changed():
            self._read_anchors()
        predictions = Predictions.from_maps(list(p))
        criterion = self._criterion()
        recipe = cached_preset(
            "yolov5",
            num_classes=self.nc,
            generator=self._generator,
            max_side_ratio=self.hyp["anchor_t"],
            criterion=criterion,
        )
        anchors = recipe.anchors(grid_sizes=predictions.grid_sizes, device=predictions.device)
        packed = _pack(targets.to(anchors.device), predictions.batch_size, anchors.image_size, self)
        classes, boxes, by_level = criterion.terms(recipe.step(predictions, anchors, packed))

        balance = (upload if self.autobalance else constant)(tuple(self.balance[: self.nl]), by_level)
        objectness = (by_level * balance).sum()
        gains = constant((self.hyp["box"], self.hyp["obj"], self.hyp["cls"]), by_level)
        terms = torch.stack([boxes, objectness, classes]) * gains
        if self.autobalance:
            self._rebalance((by_level / predictions.batch_size).tolist())
        return terms.sum(dim=0, keepdim=True), terms.detach() / predictions.batch_size

    def finish(self) -> None:
        """Wait for the GPU, and raise an error if the last batches had an invalid label."""
        finish_target_checks(self)

    def _refuse_unsupported(self) -> None:
        for name, remedy in _UNSUPPORTED.items():
            if hasattr(self, name):
                raise AnchorkitError(
                    f"{type(self).__name__}.{name} has been set, and anchorkit would compute the loss "
                    f"without it. {remedy} instead, or use YOLOv5's own ComputeLoss."
                )

    def _read_anchors(self) -> None:
        self._read_tensor = self.anchors
        self._read_version = _version(self.anchors)
        self._read_values = self.anchors.detach().cpu().clone()
        shapes = self._read_values.float() * torch.tensor(self._strides)[:, None, None]
        self._generator = ShapeAnchors(shapes.tolist(), self._strides)

    def _anchors_changed(self) -> bool:
        """Tell whether the anchors were replaced or written to, as AutoAnchor does. It never waits."""
        if self.anchors.device.type == "cpu":
            return not torch.equal(self.anchors, self._read_values)
        return self.anchors is not self._read_tensor or _version(self.anchors) != self._read_version

    def _criterion(self) -> YoloV5Loss:
        return YoloV5Loss(
            level_weights=(1.0,) * self.nl,  # `balance` stands in for these
            label_smoothing=self.hyp.get("label_smoothing", 0.0),
            class_positive_weight=self.hyp["cls_pw"],
            objectness_positive_weight=self.hyp["obj_pw"],
            focal_gamma=max(self.hyp["fl_gamma"], 0.0),
            iou_share=min(self.gr, 1.0),
            contested="best" if self.sort_obj_iou else "last",
        )

    def _rebalance(self, level_losses: list[float]) -> None:
        moved = list(self.balance)
        for level, loss in enumerate(level_losses):
            moved[level] = _BALANCE_MOMENTUM * moved[level] + (1 - _BALANCE_MOMENTUM) / loss
        self.balance = [weight / moved[self._generator.strides.index(16)] for weight in moved]


def _version(tensor: Tensor) -> int:
    """Return PyTorch's count of the in-place writes to a tensor. It keeps none for inference tensors."""
    return 0 if tensor.is_inference() else tensor._version


def _pack(targets: Tensor, batch_size: int, size: Size, loss: ComputeLoss) -> Targets:
    """Turn YOLOv5's (N, 6) rows into packed targets, without waiting for the device."""
    if targets.ndim != 2 or targets.shape[1] != 6:
        raise AnchorkitError(f"targets must be (N, 6): image, class, x, y, w, h; not {tuple(targets.shape)}.")
    centres, sides = (targets[:, 2:].detach().float() * constant(size[::-1] * 2, targets)).split(2, dim=1)
    # Mirroring one corner is exact, so a centre on a cell's edge stays there and picks the same neighbours.
    far = centres + sides / 2
    boxes = torch.cat([2 * centres - far, far], dim=1)
    labels = targets[:, 1] if loss.nc > 1 else torch.zeros_like(targets[:, 1])  # One class has no class loss.
    return pack_rows(targets[:, 0], labels, boxes, batch_size, size, loss.nc, owner=loss)


@torch.no_grad()
def non_max_suppression(
    prediction: Tensor | Sequence[Any],
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    classes: Sequence[int] | int | None = None,
    agnostic: bool = False,
    multi_label: bool = False,
    labels: Sequence[Tensor] = (),
    max_det: int = 300,
    nm: int = 0,
) -> list[Tensor]:
    """Return each image's (k, 6 + nm) float32 rows, best first: xyxy pixels, score, class, mask coefficients.

    Unlike YOLOv5's, this has no time limit, so it never leaves later images empty, and it does not shift
    coordinates to separate classes. On one image with a few hundred candidates it takes about 0.1 ms longer
    on a CPU.

    Args:
        prediction: (B, A, 5 + C + nm) decoded outputs: centre and sides in pixels, then probabilities. Of
            a tuple, as the model returns in validation, the first item.
        conf_thres: objectness, and objectness · class probability, must be above this.
        iou_thres: a box suppresses lower-scoring ones whose IoU with it is above this.
        classes: keep only these.
        agnostic: boxes suppress those of other classes too.
        multi_label: an anchor offers every class that passes, rather than only its best.
        labels: each image's (G, 5) known boxes, which join in with score 1: class, centre, sides in pixels.
        max_det: the most that an image keeps.
        nm: how many mask coefficients follow the classes.
    """
    outputs = prediction if isinstance(prediction, Tensor) else prediction[0]
    if outputs.ndim != 3 or outputs.shape[2] <= _FIRST_CLASS + nm:
        raise AnchorkitError(f"prediction must be (B, A, 5 + classes + {nm}), not {tuple(outputs.shape)}.")
    gate = ObjectnessGate(conf_thres, multi_label)
    suppression = NMS(iou_thres)
    num_classes = outputs.shape[2] - _FIRST_CLASS - nm
    device = outputs.device
    if device.type == "mps":  # it has no NMS kernel
        outputs = outputs.cpu()

    images, anchors = (outputs[..., _OBJECTNESS] > conf_thres).nonzero(as_tuple=True)
    rows = outputs[images, anchors]
    if any(len(known) for known in labels):
        images, rows = _with_known(images, rows, labels, num_classes)
    weighted = rows[:, _FIRST_CLASS:].mul_(rows[:, _OBJECTNESS, None])  # the coefficients too, as in YOLOv5
    sources, found, scores = gate.passing(weighted[:, :num_classes])
    if classes is not None:
        wanted = torch.isin(found, upload(classes, found, torch.int64))
        sources, found, scores = sources[wanted], found[wanted], scores[wanted]

    if not len(sources):
        return list(torch.zeros(len(outputs), 0, 6 + nm, device=device))

    # With few candidates, time goes by the number of operations, and `Postprocess` would take twice as many.
    images, scores = images.index_select(0, sources), scores.float()
    order, offsets = _best_first(images, scores, len(outputs))
    sources, found = sources.index_select(0, order), found.index_select(0, order)
    centres, sides = rows[:, :4].index_select(0, sources).split(2, dim=1)
    boxes = corners(centres, sides).float()
    groups = torch.zeros_like(found) if agnostic else found
    kept = suppression.keep(boxes.nan_to_num(), groups, offsets, max(max_det, 0), (1, 1)).nonzero()[:, 0]
    columns = [boxes, scores.index_select(0, order)[:, None], found[:, None]]
    if nm:
        columns.append(weighted[:, num_classes:].index_select(0, sources))
    table = torch.cat(columns, dim=1).index_select(0, kept).to(device)
    return list(table.tensor_split(torch.searchsorted(kept, offsets[1:-1]).tolist()))


def _best_first(images: Tensor, scores: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
    """Return the indices of the best candidates, image after image, and each image's (B + 1,) offsets."""
    order = capped(ranked(images, scores), images, _MAX_CANDIDATES)
    numbers = torch.arange(batch_size + 1, device=images.device)
    return order, torch.searchsorted(images.index_select(0, order), numbers)


def _with_known(
    images: Tensor, rows: Tensor, labels: Sequence[Tensor], num_classes: int
) -> tuple[Tensor, Tensor]:
    """Append, to the candidates' (n,) images and (n, 5 + C + nm) rows, one certain row for each known box."""
    known = torch.cat([boxes for boxes in labels if len(boxes)]).to(rows.device, torch.float32)
    owners = torch.arange(len(labels)).repeat_interleave(torch.tensor([len(boxes) for boxes in labels]))
    one_hot = functional.one_hot(known[:, 0].long(), num_classes)
    certain = torch.cat([known[:, 1:5], torch.ones_like(known[:, :1]), one_hot], dim=1)
    certain = functional.pad(certain, (0, rows.shape[1] - certain.shape[1]))
    return torch.cat([images, owners.to(images.device)]), torch.cat([rows, certain])
