"""The box regression loss of detectors with anchor boxes."""

from typing import cast

from torch import Tensor
from torch.nn import functional

from anchorkit.geometry.coders import DeltaCoder
from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.iou import LOSS_EPSILON, IoUKind, overlap
from anchorkit.kernels.reference.dense import anchor_boxes, flatten
from anchorkit.kernels.types import Maps, Targets


def box_loss(
    deltas: Maps,
    matched: Tensor,
    grid: GridTables,
    targets: Targets,
    weights: list[float],
    cap: float,
    kind: str,
    beta: float,
) -> Tensor:
    """Return (B,): the regression loss summed over positives, under `DeltaCoder(weights, cap)`.

    `kind` is "smooth-l1", on the four deltas with `beta` (0 for L1), or a kind of IoU, for 1 − IoU of the
    decoded box.
    """
    coder = DeltaCoder((weights[0], weights[1], weights[2], weights[3]), cap)
    images, positives = (matched >= 0).nonzero(as_tuple=True)
    predicted = flatten(deltas)[images, positives]
    anchors = anchor_boxes(grid)[positives]
    boxes = targets.boxes[targets.offsets[images] + matched[images, positives]]
    if kind == "smooth-l1":
        wanted = coder.encode(boxes, anchors)
        loss = functional.smooth_l1_loss(predicted, wanted, beta=beta, reduction="none").sum(dim=1)
    else:
        loss = 1 - overlap(coder.decode(predicted, anchors), boxes, cast(IoUKind, kind), LOSS_EPSILON)
    return loss.new_zeros(len(matched)).index_add(0, images, loss)
