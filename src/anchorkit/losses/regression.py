"""Box losses. Each takes (P, 4) float32 deltas, the (P, 4) xyxy target boxes, and their anchors."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import BoundedCoder, BoxCoder
from anchorkit.geometry.grid import Anchors
from anchorkit.geometry.iou import LOSS_EPSILON, IoUKind, overlap
from anchorkit.part import NonNegative, Part

_YOLOX_EPSILON = 1e-16


class BoxLossTraits(NamedTuple):
    """What a box loss may declare.

    Attributes:
        kind: which IoU it is, if the loss is 1 − an IoU.
    """

    kind: str | None = None


@runtime_checkable
class BoxLoss(Protocol):
    """Scores each positive anchor's predicted box. It may also declare `BoxLossTraits`."""

    def per_pair(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, coder: BoxCoder) -> Tensor:
        """Return the (P,) float32 losses."""


@dataclass(frozen=True)
class SmoothL1Loss(Part):
    """Sums the smooth L1 loss over the deltas: x² / 2β where |x| < β, else |x| − β / 2. `beta` 0 is L1.

    Under a `CellCoder`, x is taken after the sigmoid, since a centre on its cell's edge has no finite delta.
    """

    beta: NonNegative = 0.0

    def per_pair(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, coder: BoxCoder) -> Tensor:
        if isinstance(coder, BoundedCoder):
            deltas = coder.predicted(deltas, anchors)
            wanted = coder.wanted(boxes, anchors)
        else:
            wanted = coder.encode(boxes, anchors)
        return functional.smooth_l1_loss(deltas, wanted, beta=self.beta, reduction="none").sum(dim=1)


@dataclass(frozen=True)
class IoULoss(Part):
    """Computes 1 − IoU, GIoU, DIoU or CIoU of the decoded box."""

    kind: IoUKind = "giou"

    def per_pair(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, coder: BoxCoder) -> Tensor:
        return 1 - overlap(coder.decode(deltas, anchors), boxes, self.kind, LOSS_EPSILON)


@dataclass(frozen=True)
class SquaredIoULoss(Part):
    """Computes 1 − IoU² of the decoded box, as YOLOX does."""

    def per_pair(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, coder: BoxCoder) -> Tensor:
        return 1 - overlap(coder.decode(deltas, anchors), boxes, "iou", _YOLOX_EPSILON).square()


@dataclass(frozen=True)
class DarknetBoxLoss(Part):
    """Computes YOLOv3's box loss: BCE on the centre, and half the squared error of the log sides."""

    def check_coder(self, coder: BoxCoder) -> None:
        if not isinstance(coder, BoundedCoder):
            raise AnchorkitError(
                "DarknetBoxLoss is defined on a CellCoder's outputs. Use SmoothL1Loss or IoULoss."
            )

    def per_pair(self, deltas: Tensor, boxes: Tensor, anchors: Anchors, coder: BoxCoder) -> Tensor:
        assert isinstance(coder, BoundedCoder)
        shift, log_scale = coder.wanted(boxes, anchors).split(2, dim=1)
        place = (shift / coder.reach(anchors) + 0.5).clamp(0, 1)
        centre = functional.binary_cross_entropy_with_logits(deltas[:, :2], place, reduction="none")
        sides = 0.5 * (coder.predicted(deltas, anchors)[:, 2:] - log_scale).square()
        return torch.sum(centre + sides, dim=1)
