"""Ultralytics' criteria, on our kernels.

The model keeps its own criterion, whose settings and schedule are read at every call. A detection criterion's
whole loss is replaced. In one that also trains masks or keypoints, or weighs classes, only the assigner is.
"""

import copy
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from ultralytics.utils.loss import v8PoseLoss, v8SegmentationLoss

from anchorkit.assign.account import Account
from anchorkit.assign.dynamic import TaskAlignedAssigner
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.boxes import corners
from anchorkit.geometry.constants import constant
from anchorkit.geometry.grid import Size
from anchorkit.interop.patching.settings import grid_sizes
from anchorkit.interop.patching.swap import outside_graphs
from anchorkit.interop.rows import pack_rows
from anchorkit.losses.criterion import Step
from anchorkit.predictions import Predictions
from anchorkit.recipes.presets import cached_preset
from anchorkit.recipes.recipe import Recipe

HEADS = "one2many", "one2one"


def criteria_of(criterion: Any) -> list[Any]:
    """Return the criterion of each head: one, or the one-to-many and then the one-to-one."""
    return [getattr(criterion, head) for head in HEADS] if hasattr(criterion, HEADS[0]) else [criterion]


def accelerated(criterion: Any, account: Account | None) -> Any:
    """Return a stand-in for one call of the criterion. The account counts the one-to-many head."""
    if not hasattr(criterion, HEADS[0]):
        return HeadLoss(criterion, account)
    both = copy.copy(criterion)
    both.one2many, both.one2one = HeadLoss(criterion.one2many, account), HeadLoss(criterion.one2one, None)
    return both


def keeps_its_terms(criterion: Any) -> bool:
    """Tell whether only the criterion's assigner can be replaced."""
    weighs_classes = getattr(criterion, "class_weights", None) is not None
    return weighs_classes or isinstance(criterion, v8SegmentationLoss | v8PoseLoss)


class HeadLoss:
    """Called as one head's criterion is, and gives what it gives."""

    def __init__(self, criterion: Any, account: Account | None) -> None:
        self._criterion, self._account = criterion, account

    def __getattr__(self, name: str) -> Any:
        return getattr(self._criterion, name)

    @outside_graphs
    def __call__(self, preds: Any, batch: dict[str, Any]) -> tuple[Tensor, Any]:
        criterion = self._criterion
        recipe, step = assigned(criterion, preds, batch)
        if self._account is not None:
            self._account.add(step.assignment, step.targets, recipe.num_classes)
        if keeps_its_terms(criterion):
            with_our_assigner = copy.copy(criterion)
            with_our_assigner.assigner = lambda *_: dense_targets(step)
            return with_our_assigner(preds, batch)

        classes, boxes, distances = recipe.criterion.compute(step).values()
        terms = torch.stack([boxes, classes, distances])
        logged = terms.detach() / step.targets.batch_size
        # Releases that name their terms log them as a dict.
        names = getattr(criterion, "loss_names", None)
        return terms, logged if names is None else dict(zip(names, logged, strict=True))

    loss = __call__


def assigned(criterion: Any, preds: Any, batch: dict[str, Any]) -> tuple[Recipe, Step]:
    recipe, (predictions, sizes) = (
        read_recipe(criterion),
        read_outputs(preds, criterion.nc, criterion.reg_max),
    )
    anchors = recipe.anchors(grid_sizes=sizes, device=predictions.device)
    images, labels, boxes = (
        batch[key].to(anchors.device, non_blocking=anchors.device.type == "cuda")
        for key in ("batch_idx", "cls", "bboxes")
    )
    boxes = corners(*(boxes.view(-1, 4) * constant(anchors.image_size[::-1] * 2, boxes)).split(2, dim=1))
    targets = pack_rows(
        images.flatten(), labels.flatten(), boxes, predictions.batch_size, anchors.image_size, criterion.nc
    )
    return recipe, recipe.step(predictions, anchors, targets)


def dense_targets(step: Step) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Return what its assigner does: each anchor's label, box, class targets, positivity and box index."""
    matched, quality, targets = step.assignment.matched, step.assignment.quality, step.targets
    assert quality is not None
    indices = matched.clamp(min=0).long()
    packed = indices + targets.offsets[:-1, None]  # In an image with no boxes, this is the padding below.
    labels = torch.nn.functional.pad(targets.labels, (0, 1))[packed]
    boxes = torch.nn.functional.pad(targets.boxes, (0, 0, 0, 1))[packed]
    scores = quality.new_zeros(*quality.shape, step.predictions.num_logits)
    return labels, boxes, scores.scatter_(2, labels[..., None], quality[..., None]), matched >= 0, indices


class Outputs(NamedTuple):
    predictions: Predictions
    grid_sizes: list[Size]


def read_outputs(preds: Any, num_classes: int, bins: int) -> Outputs:
    """Find a head's raw outputs, in training's form or validation's. Of two heads, the one-to-many's."""
    for found in _within(preds):
        if isinstance(found, dict) and "scores" in found:
            return Outputs(Predictions(found["scores"].mT, found["boxes"].mT), grid_sizes(found["feats"]))
        if isinstance(found, list) and all(isinstance(level, Tensor) and level.ndim == 4 for level in found):
            # Before 8.4, each level's map holds the bins and then the classes.
            deltas, logits = zip(
                *(level.split([4 * bins, num_classes], dim=1) for level in found), strict=True
            )
            return Outputs(Predictions.from_maps(logits, deltas, box_channels=4 * bins), grid_sizes(found))
    raise AnchorkitError("Its head's outputs are in a form that anchorkit does not know.")


def _within(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | tuple | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _within(inner)


def read_recipe(criterion: Any) -> Recipe:
    """Return the recipe of one head's criterion."""
    gains, assigner = criterion.hyp, criterion.assigner
    # The criterion's strides lie on the device. From 8.4 the assigner has them as numbers.
    strides = tuple(map(int, getattr(assigner, "stride", None) or _strides(criterion.stride)))
    kept = getattr(assigner, "topk2", assigner.topk)
    if kept not in (1, assigner.topk):
        raise AnchorkitError(
            f"Its assigner keeps {kept} of its top {assigner.topk}; anchorkit keeps one or all."
        )
    kind: Any = type(assigner)
    widening = _widening(kind, strides, getattr(assigner, "stride_val", None))
    return cached_preset(
        "yolov8",
        num_classes=criterion.nc,
        strides=strides,
        assigner=_assigner(
            assigner.topk, assigner.alpha, assigner.beta, "ciou", *widening, kept != assigner.topk
        ),
        bins=criterion.reg_max,
        box_weight=gains.box,
        class_weight=gains.cls,
        distance_weight=gains.dfl,
    )


_assigner = functools.lru_cache(16)(TaskAlignedAssigner)


@functools.lru_cache(8)
def _strides(on_device: Tensor) -> list[float]:
    return on_device.tolist()


@functools.lru_cache(16)
def _widening(assigner: Any, strides: tuple[int, ...], floor: float | None) -> tuple[float, float | None]:
    """Return our `min_side` and `widen_below`, which vary by release, by asking about two boxes."""
    if not hasattr(assigner(), "stride"):
        return 0, None
    made = assigner(stride=list(strides))
    made.stride_val = floor = floor or strides[min(1, len(strides) - 1)]
    # Each box is centred on the origin, and misses the point unless it is widened.
    halves = torch.tensor([0.25 * strides[0], 0.48 * floor])[None, :, None]
    boxes, point = halves * torch.tensor([-1.0, -1, 1, 1]), torch.full((1, 2), 0.49 * floor)
    narrowest, narrow = made.select_candidates_in_gts(point, boxes, torch.ones(1, 2, 1)).flatten().tolist()
    return (floor, None if narrow else strides[0]) if narrowest else (0, None)
