"""Read Ultralytics' criteria, head outputs and batches as anchorkit's types."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from ultralytics.nn.modules import OBB
from ultralytics.utils import tal

from anchorkit.assign.dynamic import TaskAlignedAssigner
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.constants import constant, to_device
from anchorkit.geometry.grid import AnchorGrid, Size
from anchorkit.geometry.points import LEAST_ANGLE
from anchorkit.interop.configs.ultralytics.read import angle_coding
from anchorkit.interop.patching.settings import grid_sizes
from anchorkit.interop.rows import pack_rows
from anchorkit.kernels.types import ALIGNMENT_EPSILON, Targets
from anchorkit.predictions import Predictions
from anchorkit.recipes.presets import cached_preset
from anchorkit.recipes.recipe import Recipe

_LEAST_ORIENTED_SIDE = 2.0  # pixels. Ultralytics' loss drops thinner oriented boxes before it assigns.

_cached_assigner = functools.lru_cache(16)(TaskAlignedAssigner)


class RawOutputs(NamedTuple):
    """One head's raw outputs, and the rows and columns of each level."""

    predictions: Predictions
    grid_sizes: list[Size]


def head_criteria(criterion: Any) -> dict[str, Any]:
    """Return the criteria that have an assigner, by the attribute of `criterion` that holds each.

    A model with one head gives its own criterion under the name "". YOLO26 gives the one-to-many head's
    criterion and then the one-to-one head's.
    """
    parts = {"": criterion} if hasattr(criterion, "assigner") else getattr(criterion, "__dict__", {})
    return {
        name: part for name, part in parts.items() if hasattr(part, "assigner") and hasattr(part, "stride")
    }


def is_oriented(criterion: Any) -> bool:
    """Tell whether one head's criterion assigns oriented boxes."""
    return isinstance(criterion.assigner, tal.RotatedTaskAlignedAssigner)


def read_outputs(preds: Any, num_classes: int, bins: int, oriented: bool) -> RawOutputs:
    """Find a head's raw outputs, as training or validation gives them. Of two heads, take the one-to-many.

    Any angles are in radians, since the head has decoded them already.
    """
    for found in _nested_values(preds):
        if isinstance(found, dict) and "scores" in found:
            angles = found["angle"].squeeze(1) if oriented else None
            predictions = Predictions(found["scores"].mT, found["boxes"].mT, angles=angles)
            return RawOutputs(predictions, grid_sizes(found["feats"]))
        # Before 8.4, each level's map holds the bins and then the classes, and any angles follow the maps.
        if oriented and isinstance(found, tuple) and _are_maps(found[0]):
            maps, angles = found
            joined = torch.cat([level.flatten(2) for level in maps], dim=2).mT
            deltas, logits = joined.split([4 * bins, num_classes], dim=2)
            return RawOutputs(Predictions(logits, deltas, angles=angles.squeeze(1)), grid_sizes(maps))
        if _are_maps(found):
            parts = [level.split([4 * bins, num_classes], dim=1) for level in found]
            deltas, logits = zip(*parts, strict=True)
            predictions = Predictions.from_maps(logits, deltas, box_channels=4 * bins)
            return RawOutputs(predictions, grid_sizes(found))
    raise AnchorkitError("Its head's outputs are in a form that anchorkit does not know.")


def head_predictions(preds: Any, head: Any) -> Predictions:
    """Return the outputs of a head's last layers, which the model's own recipe decodes."""
    oriented = isinstance(head, OBB)
    predictions = read_outputs(preds, head.nc, head.reg_max, oriented).predictions
    if not oriented or angle_coding(type(head).__name__) == "radians":
        return predictions
    deltas, angles = (view.squeeze(2) for view in predictions.box_maps)
    shares = (angles.squeeze(2).float() - LEAST_ANGLE) / math.pi
    return Predictions(predictions.logits, deltas, angles=shares.logit(eps=1e-7))


def read_targets(
    batch: dict[str, Any], anchors: AnchorGrid, predictions: Predictions, oriented: bool, model: object
) -> Targets:
    """Pack a batch's boxes, which are centres and sides as fractions of the image, and then any angle."""
    images, labels, boxes = (to_device(batch[key], anchors.device) for key in ("batch_idx", "cls", "bboxes"))
    if oriented:
        if boxes.numel() != 5 * labels.numel():
            raise AnchorkitError(
                "The model is for oriented boxes, and these labels are upright. Give it YOLO OBB labels, "
                "which `anchorkit convert --to yolo-obb` writes, or train a detection model."
            )
        boxes = boxes.view(-1, 5) * constant((*anchors.image_size[::-1] * 2, 1), boxes)
    else:
        boxes = boxes.view(-1, 4)
    limits = predictions.batch_size, anchors.image_size, predictions.num_logits
    return pack_rows(images.flatten(), labels.flatten(), boxes, *limits, owner=model, fractions=not oriented)


def read_gains(criterion: Any) -> dict[str, Any]:
    """Return the numbers that weigh one head's loss terms, under our names for them."""
    gains = criterion.hyp
    settings = {
        "box_weight": getattr(gains, "box", None),
        "class_weight": getattr(gains, "cls", None),
        "distance_weight": getattr(gains, "dfl", None),
    }
    if is_oriented(criterion):  # Earlier releases have neither.
        settings["angle_weight"] = getattr(gains, "angle", 0.0)
        settings["added_variance"] = getattr(criterion.bbox_loss, "floor", 0.0)
    return settings


def read_recipe(criterion: Any) -> Recipe:
    """Return the recipe of one head's criterion, for the outputs as `read_outputs` gives them."""
    assigner = read_assigner(criterion.assigner)
    settings = {"num_classes": criterion.nc, "strides": read_strides(criterion), "bins": criterion.reg_max}
    settings |= read_gains(criterion)
    if not assigner.oriented:
        return cached_preset("yolov8", assigner=assigner, **settings)
    return cached_preset("yolov8-obb", assigner=_dropping_thin_boxes(assigner), angle="radians", **settings)


def read_strides(criterion: Any) -> tuple[int, ...]:
    """Return the strides of one head's criterion."""
    return tuple(map(int, tensor_values(torch.as_tensor(criterion.stride))))


def read_assigner(assigner: Any) -> TaskAlignedAssigner:
    """Return our assigner with the settings of Ultralytics', or raise an error if ours cannot take them."""
    settings = assigner.topk, assigner.alpha, assigner.beta
    if not all(isinstance(setting, int | float) for setting in settings):
        raise AnchorkitError("Its assigner's topk, alpha and beta are not all plain numbers.")
    kept = getattr(assigner, "topk2", assigner.topk)
    if kept not in (1, assigner.topk):
        raise AnchorkitError(f"Its assigner keeps {kept} of its top {assigner.topk}, and ours one or all.")
    if assigner.eps != ALIGNMENT_EPSILON:
        raise AnchorkitError(f"Its assigner's eps is {assigner.eps}, and ours is {ALIGNMENT_EPSILON}.")
    oriented = isinstance(assigner, tal.RotatedTaskAlignedAssigner)
    overlap = "probiou" if oriented else "ciou"
    return _cached_assigner(*settings, overlap, *_widening(assigner, oriented), kept != assigner.topk)


def read_candidate_rule(assigner: Any, oriented: bool) -> TaskAlignedAssigner:
    """Return an assigner whose `candidates` stand for those of the user's own. None of its code is run."""
    min_side = float(getattr(assigner, "stride_val", 0))
    return _cached_assigner(iou_kind="probiou" if oriented else "ciou", min_side=min_side)


def tensor_values(tensor: Tensor) -> tuple[float, ...]:
    """Return a small tensor's values. The CPU waits for the device only when the tensor is new or changed."""
    return _tensor_values(tensor, 0 if tensor.is_inference() else tensor._version)


@functools.lru_cache(32)
def _tensor_values(tensor: Tensor, version: int) -> tuple[float, ...]:
    return tuple(tensor.flatten().tolist())


@functools.lru_cache(16)
def _dropping_thin_boxes(assigner: TaskAlignedAssigner) -> TaskAlignedAssigner:
    return replace(assigner, drop_below=_LEAST_ORIENTED_SIDE)


def _widening(assigner: Any, oriented: bool) -> tuple[float, float | None]:
    """Return our `min_side` and `widen_below`. Ultralytics has widened small boxes since 8.4."""
    strides = getattr(assigner, "stride", None)
    if strides is None or not _is_widened(2, oriented):
        return 0, None
    min_side = float(getattr(assigner, "stride_val", strides[min(1, len(strides) - 1)]))
    if _is_widened(12, oriented):
        return min_side, None
    # Early releases of 8.4 widen only the sides under the first stride.
    if min_side < strides[0]:
        raise AnchorkitError("Its assigner's stride_val shrinks small boxes, and ours only widens them.")
    return min_side, float(strides[0])


@functools.cache
def _is_widened(side: float, oriented: bool) -> bool:
    """Tell whether this release widens a box of this side to 16 pixels, under the strides 8, 16 and 32."""
    assigner: Any = tal.RotatedTaskAlignedAssigner() if oriented else tal.TaskAlignedAssigner()
    if not hasattr(assigner, "stride"):
        return False
    box = side * torch.tensor([[[0.0, 0, 1, 1, 0] if oriented else [-0.5, -0.5, 0.5, 0.5]]], device="cpu")
    point = box.new_full((1, 2), 7.5)
    return bool(assigner.select_candidates_in_gts(point, box, box.new_ones(1, 1, 1)))


def _are_maps(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(level, Tensor) and level.ndim == 4 for level in value)


def _nested_values(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        for inner in value:
            yield from _nested_values(inner)
