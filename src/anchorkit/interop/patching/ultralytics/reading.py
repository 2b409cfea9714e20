"""Read Ultralytics' criteria, head outputs and batches as anchorkit's types."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from ultralytics.utils import tal

from anchorkit.assign.dynamic import TaskAlignedAssigner
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.boxes import corners
from anchorkit.geometry.constants import constant
from anchorkit.geometry.grid import AnchorGrid, Size
from anchorkit.interop.patching.settings import grid_sizes
from anchorkit.interop.rows import pack_rows
from anchorkit.kernels.types import ALIGNMENT_EPSILON, Targets
from anchorkit.predictions import Predictions
from anchorkit.recipes.presets import cached_preset
from anchorkit.recipes.recipe import Recipe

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


def read_outputs(preds: Any, num_classes: int, bins: int) -> RawOutputs:
    """Find a head's raw outputs, as training or validation gives them. Of two heads, take the one-to-many."""
    for found in _nested_values(preds):
        if isinstance(found, dict) and "scores" in found:
            return RawOutputs(Predictions(found["scores"].mT, found["boxes"].mT), grid_sizes(found["feats"]))
        if isinstance(found, list) and all(isinstance(level, Tensor) and level.ndim == 4 for level in found):
            # Before 8.4, each level's map holds the bins and then the classes.
            parts = [level.split([4 * bins, num_classes], dim=1) for level in found]
            deltas, logits = zip(*parts, strict=True)
            predictions = Predictions.from_maps(logits, deltas, box_channels=4 * bins)
            return RawOutputs(predictions, grid_sizes(found))
    raise AnchorkitError("Its head's outputs are in a form that anchorkit does not know.")


def read_targets(
    batch: dict[str, Any], anchors: AnchorGrid, batch_size: int, num_classes: int, model: object
) -> Targets:
    """Pack a batch's boxes, which are centres and sides as fractions of the image."""
    images, labels, boxes = (
        batch[key].to(anchors.device, non_blocking=anchors.device.type == "cuda")
        for key in ("batch_idx", "cls", "bboxes")
    )
    pixels = boxes.view(-1, 4) * constant(anchors.image_size[::-1] * 2, boxes)
    boxes = corners(*pixels.split(2, dim=1))
    return pack_rows(
        images.flatten(), labels.flatten(), boxes, batch_size, anchors.image_size, num_classes, owner=model
    )


def read_recipe(criterion: Any) -> Recipe:
    """Return the recipe of one head's criterion."""
    gains = criterion.hyp
    return cached_preset(
        "yolov8",
        num_classes=criterion.nc,
        strides=read_strides(criterion),
        assigner=read_assigner(criterion.assigner),
        bins=criterion.reg_max,
        box_weight=gains.box,
        class_weight=gains.cls,
        distance_weight=gains.dfl,
    )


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
    return _cached_assigner(*settings, "ciou", *_widening(assigner), kept != assigner.topk)


def read_candidate_rule(assigner: Any) -> TaskAlignedAssigner:
    """Return an assigner whose `candidates` stand for those of the user's own. None of its code is run."""
    return _cached_assigner(min_side=float(getattr(assigner, "stride_val", 0)))


def tensor_values(tensor: Tensor) -> tuple[float, ...]:
    """Return a small tensor's values. The CPU waits for the device only when the tensor is new or changed."""
    return _tensor_values(tensor, 0 if tensor.is_inference() else tensor._version)


@functools.lru_cache(32)
def _tensor_values(tensor: Tensor, version: int) -> tuple[float, ...]:
    return tuple(tensor.flatten().tolist())


def _widening(assigner: Any) -> tuple[float, float | None]:
    """Return our `min_side` and `widen_below`. Ultralytics has widened small boxes since 8.4."""
    strides = getattr(assigner, "stride", None)
    if strides is None or not _is_widened(2):
        return 0, None
    min_side = float(getattr(assigner, "stride_val", strides[min(1, len(strides) - 1)]))
    if _is_widened(12):
        return min_side, None
    # Early releases of 8.4 widen only the sides under the first stride.
    if min_side < strides[0]:
        raise AnchorkitError("Its assigner's stride_val shrinks small boxes, and ours only widens them.")
    return min_side, float(strides[0])


@functools.cache
def _is_widened(side: float) -> bool:
    """Tell whether this release widens a box of this side to 16 pixels, under the strides 8, 16 and 32."""
    assigner: Any = tal.TaskAlignedAssigner()
    if not hasattr(assigner, "stride"):
        return False
    box = side / 2 * torch.tensor([[[-1.0, -1, 1, 1]]], device="cpu")
    point = box.new_full((1, 2), 7.5)
    return bool(assigner.select_candidates_in_gts(point, box, box.new_ones(1, 1, 1)))


def _nested_values(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        for inner in value:
            yield from _nested_values(inner)
