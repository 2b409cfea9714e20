"""Non-maximum suppression."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.constants import constant, upload
from anchorkit.geometry.grid import Size
from anchorkit.kernels import operators
from anchorkit.part import Fraction, Part, Positive


@dataclass(frozen=True)
class NMS(Part):
    """Runs greedy NMS, in which a box suppresses lower-scoring ones whose IoU is above `iou_threshold`.

    Attributes:
        distance_exponent: makes it DIoU-NMS, which first subtracts DIoU's penalty to this power from the IoU.
            As in darknet, the penalty is measured in fractions of the input's width and height. It is for
            upright boxes only.
    """

    iou_threshold: Fraction = 0.5
    distance_exponent: Positive | None = None

    def keep(self, boxes: Tensor, groups: Tensor, offsets: Tensor, limit: int, input_size: Size) -> Tensor:
        """Return (n,) bool. The arguments are those of `kernels.reference.nms`, or of `oriented_nms`."""
        oriented = boxes.shape[1] == 5
        if self.distance_exponent and oriented:
            raise AnchorkitError("DIoU-NMS is for upright boxes. For oriented ones, unset distance_exponent.")
        if self.distance_exponent:
            boxes = boxes / constant(input_size[::-1] * 2, boxes)
        # torchvision compares a float32 IoU with a float64 threshold, which is the same as rounding it down.
        threshold = np.float32(self.iou_threshold)
        if float(threshold) > self.iou_threshold:
            threshold = np.nextafter(threshold, np.float32(0))
        if oriented:
            return operators.oriented_nms(boxes, groups, offsets, float(threshold), limit)
        return operators.nms(boxes, groups, offsets, float(threshold), self.distance_exponent or 0.0, limit)


def nms(
    boxes: Tensor,
    scores: Tensor,
    iou_threshold: float,
    *,
    groups: Tensor | None = None,
    limit: int | None = None,
) -> Tensor:
    """Return the (k,) int64 indices that greedy NMS keeps, by descending score and then by index.

    Args:
        boxes: (n, 4) xyxy, or (n, 5) oriented: cx, cy, w, h and radians clockwise, which go by their exact
            IoU. Those that are not finite, or whose score is NaN, are dropped.
        scores: (n,).
        iou_threshold: a box suppresses lower-scoring ones whose IoU with it is above this.
        groups: (n,) integers, such as classes. Boxes suppress only within their group.
        limit: stop after keeping this many.
    """
    columns = [scores] if groups is None else [scores, groups]
    is_table = boxes.ndim == 2 and boxes.shape[1] in (4, 5)
    if not is_table or any(column.shape != boxes.shape[:1] for column in columns):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (boxes, *columns))
        raise AnchorkitError(
            f"nms needs boxes (n, 4) or oriented boxes (n, 5), scores (n,) and any groups (n,), not {shapes}."
        )
    if any(column.device != boxes.device for column in columns):
        raise AnchorkitError("nms needs its boxes, scores and groups on one device.")
    # Oriented boxes are compared in float64, so map coordinates that come in it keep their precision.
    keeps_dtype = boxes.shape[1] == 5 and boxes.dtype == torch.float64
    boxes = boxes.detach() if keeps_dtype else boxes.detach().float()
    order = scores.argsort(descending=True, stable=True)
    order = order[(boxes.isfinite().all(dim=1) & ~scores.isnan())[order]]
    groups = torch.zeros_like(order) if groups is None else groups[order].unique(return_inverse=True)[1]
    offsets = upload([0, len(order)], boxes, torch.int64)
    limit = len(order) if limit is None else max(limit, 0)
    return order[NMS(iou_threshold).keep(boxes[order], groups, offsets, limit, (1, 1))]
