"""The NMS of Ultralytics' validator, on our kernels and with no time limit."""

import functools
import inspect
import math
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from ultralytics.models.yolo.detect import val as stock_validation

from anchorkit.detect.ranking import capped, ranked
from anchorkit.detect.suppression import NMS
from anchorkit.geometry.boxes import corners
from anchorkit.interop.patching import verify
from anchorkit.interop.patching.stock import replaced_global, written_in
from anchorkit.interop.patching.swap import leave_to_framework, shadowed
from anchorkit.interop.patching.ultralytics.fast_nms import fast_nms
from anchorkit.kernels import operators
from anchorkit.kernels.types import MAX_COORDINATE

_END_TO_END_COLUMNS = 6
_SCENE_ANCHORS = 64

_shadowing = threading.RLock()  # Otherwise two threads could restore the module in the wrong order.


class Suppression(NamedTuple):
    """Those arguments of Ultralytics' `non_max_suppression` that we follow, under their own names."""

    conf_thres: float
    iou_thres: float
    agnostic: bool
    max_det: int
    nc: int  # the number of classes, or 0 if they take all the channels after the box
    max_nms: int
    max_wh: int  # how many pixels apart it moves the classes
    rotated: bool


def with_our_nms(validator: Any) -> Any:
    """Make a validator's NMS run on our kernels wherever that gives the same detections, and return it.

    Ultralytics' function is stood in for only while this validator calls it, so no other one is affected.
    """
    if not hasattr(stock_validation, "nms"):  # early releases of 8.3
        return validator
    postprocess = validator.postprocess
    agrees = functools.cache(_agrees)

    def postprocess_with_our_nms(*arguments: Any, **keywords: Any) -> Any:
        with _shadowing:
            theirs = vars(stock_validation.nms)
            function = functools.partial(_stand_in, theirs["non_max_suppression"], agrees)
            with shadowed(
                stock_validation, "nms", SimpleNamespace(**theirs | {"non_max_suppression": function})
            ):
                return postprocess(*arguments, **keywords)

    validator.postprocess = postprocess_with_our_nms
    return validator


def suppress(outputs: Tensor, settings: Suppression) -> list[Tensor]:
    """Return each image's (k, 6 + E) float32 rows, best first: box, confidence, class and extra channels.

    Args:
        outputs: (B, 4 + C + E, A) centres and sides in pixels, probabilities, and extra channels. The boxes
            become xyxy, unless the last channel is their angle.
    """
    batch_size, channels, _ = outputs.shape
    num_classes = settings.nc or channels - 4
    probabilities = outputs[:, 4 : 4 + num_classes].mT[:, :, None]
    threshold = torch.tensor(settings.conf_thres, dtype=outputs.dtype, device="cpu").item()
    images, places, scores = operators.select_top([probabilities], threshold, settings.max_nms)
    if not len(images):
        return list(scores.new_zeros(batch_size, 0, channels - num_classes + 2))

    order = ranked(images, scores)  # The images are in order already.
    places = places.index_select(0, order)
    anchors = places // num_classes
    labels = places - anchors * num_classes
    boxes = outputs[images, :4, anchors]
    groups = torch.zeros_like(labels) if settings.agnostic else labels
    # Groups keep the classes apart. They are also moved as Ultralytics moves them, to be rounded the same.
    shifts = groups[:, None] * float(settings.max_wh)
    numbers = torch.arange(batch_size + 1, device=images.device)
    if settings.rotated:
        angles = outputs[images, -1:, anchors]
        moved = _finite(torch.cat([boxes[:, :2] + shifts, boxes[:, 2:], angles], dim=1))
        keep = fast_nms(moved, images * num_classes + groups, settings.iou_thres)
        kept = capped(keep.nonzero()[:, 0], images, settings.max_det)
    else:
        boxes = corners(boxes[:, :2], boxes[:, 2:])
        offsets = torch.searchsorted(images, numbers)
        rule = NMS(settings.iou_thres)
        kept = rule.keep(_finite(boxes + shifts), groups, offsets, settings.max_det, (1, 1)).nonzero()[:, 0]

    images = images[kept]
    extras = outputs[images, 4 + num_classes :, anchors[kept]]
    table = torch.cat([boxes[kept], scores[order[kept], None], labels[kept, None], extras], dim=1)
    return list(table.split(torch.searchsorted(images, numbers).diff().tolist()))


def _stand_in(
    stock: Callable[..., Any], agrees: Callable[..., bool], *arguments: Any, **keywords: Any
) -> Any:
    """Answer a call of `non_max_suppression`: with our kernels, or else with `stock` and no time limit."""
    if written_in(stock, "non_max_suppression") != "ultralytics":
        return stock(*arguments, **keywords)
    call = _signature(stock).bind(*arguments, **keywords)
    call.apply_defaults()
    given = call.arguments
    outputs = given["prediction"]
    if isinstance(outputs, list | tuple):
        outputs = outputs[0]
    if _is_followed(given, outputs) and not replaced_global(stock):
        settings = Suppression(*(given[name] for name in Suppression._fields))
        if agrees(stock, settings, outputs.shape[1]):
            return suppress(outputs, settings)
    if "max_time_img" in given:
        given["max_time_img"] = math.inf
    return stock(*call.args, **call.kwargs)


@functools.lru_cache(4)
def _signature(function: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(function)


def _is_followed(given: dict[str, Any], outputs: Tensor) -> bool:
    """Tell whether `suppress` can take a call with these arguments."""
    has_its_own_selection = given.get("end2end") or outputs.shape[-1] == _END_TO_END_COLUMNS
    asks_for_more = given.get("classes") is not None or given.get("labels") or given.get("return_idxs")
    return (
        given.keys() >= set(Suppression._fields)
        and bool(given.get("multi_label"))
        and not (has_its_own_selection or asks_for_more)
        and outputs.dtype in (torch.float32, torch.float16, torch.bfloat16)
        and not leave_to_framework(outputs.device)
    )


def _agrees(stock: Callable[..., Any], settings: Suppression, channels: int) -> bool:
    """Tell whether both give the same detections in a small crowd, as they do not after an edit to theirs."""
    with verify.isolated():
        outputs = torch.rand(1, channels, _SCENE_ANCHORS)
        outputs[:, :4] = 100 + 40 * outputs[:, :4]
        outputs[:, 2:4] -= 70
        outputs[:, 7 : 4 + (settings.nc or channels)] = 0  # Three classes are enough.
        [expected] = stock(outputs.clone(), multi_label=True, **settings._asdict())
        [found] = suppress(outputs, settings)
    return found.shape == expected.shape and torch.allclose(found, expected)


def _finite(boxes: Tensor) -> Tensor:
    """Return float32 boxes, with 0 for what is not finite or is too large to square."""
    return torch.where(boxes.abs() <= MAX_COORDINATE, boxes.float(), 0)
