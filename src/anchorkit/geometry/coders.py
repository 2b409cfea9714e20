"""Box coders, which convert between boxes and the deltas that a head predicts for each anchor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple, Protocol, Self, runtime_checkable

import msgspec
import torch
from torch import Tensor

from anchorkit.geometry.boxes import centres_and_sides, corners
from anchorkit.geometry.constants import constant
from anchorkit.geometry.generators import check_level_count
from anchorkit.geometry.grid import Anchors, Size
from anchorkit.part import Part, Positive

# This cap applies even where the original framework has none, so that a saturated head gives finite areas.
LOOSEST_CAP = math.log(1e6)
_RCNN_CAP = math.log(1000 / 16)

CentreScale = Annotated[float, msgspec.Meta(ge=1, le=16)]


class CoderTraits(NamedTuple):
    """What a box coder may declare.

    Attributes:
        box_channels: how many deltas an anchor has.
        initial_deltas: what a new head should predict. None means zeros.
        centre_reach: how far, in strides, a decoded centre can lie from the anchor's.
        max_distance: how far, in anchor sides, a decoded edge can lie from the anchor's centre. It is None if
            the deltas are not distances, and infinite if they are distances with no limit.
        bins: how many values each distance is spread over. It is None if the deltas are not distances.
        distance_loss: the coder's own loss term, as `DistanceCoder.distance_loss`.
        oriented: its boxes are (..., 5): cx, cy, w, h and the angle.
    """

    box_channels: int = 4
    initial_deltas: Sequence[float] | None = None
    centre_reach: float = math.inf
    max_distance: float | None = None
    bins: int | None = None
    distance_loss: Callable[[Tensor, Tensor, Anchors, Size], Tensor] | None = None
    oriented: bool = False


@runtime_checkable
class BoxCoder(Protocol):
    """Converts between boxes and the deltas that a head predicts. It may also declare `CoderTraits`.

    Decoding undoes encoding, and moving a box and its anchor together leaves their deltas unchanged.
    """

    def encode(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        """Return the (..., 4) deltas that turn the anchors into the (..., 4) float32 xyxy `boxes`."""

    def decode(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        """Return the (..., 4) float32 xyxy boxes that the (..., 4) `deltas` make of the anchors."""


@runtime_checkable
class BoundedCoder(BoxCoder, Protocol):
    """A coder whose centre passes through a sigmoid, so that losses on deltas are taken after it."""

    def wanted(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        """Return (..., 4): the boxes' shift from the anchors in strides, and the log of each side's scale."""

    def predicted(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        """Return (..., 4): what the deltas predict, in the terms of `wanted`."""

    def reach(self, anchors: Anchors) -> Tensor | float:
        """Return how many cells wide the sigmoid's range is at each anchor, as a number or (..., 1)."""


@dataclass(frozen=True)
class DeltaCoder(Part):
    """Encodes a box as R-CNN does: the centre's shift in anchor sides, and the log of each side's scale.

    It needs only the anchors' corners, so a plain (..., 4) xyxy tensor will do for `anchors`.

    Attributes:
        weights: factors on the x, y, width and height deltas; the inverses of SSD's variances.
        max_log_scale: decoding caps the log scales here. None leaves only a guard against overflow.
    """

    weights: tuple[Positive, Positive, Positive, Positive] = (1.0, 1.0, 1.0, 1.0)
    max_log_scale: Positive | None = _RCNN_CAP

    @property
    def cap(self) -> float:
        return self.max_log_scale or LOOSEST_CAP

    def encode(self, boxes: Tensor, anchors: Anchors | Tensor) -> Tensor:
        anchor_centres, anchor_sides = _centres_and_sides(anchors)
        centres, sides = _centres_and_sides(boxes)
        deltas = torch.cat([(centres - anchor_centres) / anchor_sides, (sides / anchor_sides).log()], dim=-1)
        return deltas * constant(self.weights, deltas)

    def decode(self, deltas: Tensor, anchors: Anchors | Tensor) -> Tensor:
        centres, sides = _centres_and_sides(anchors)
        deltas = deltas.float() / constant(self.weights, deltas)
        return corners(deltas[..., :2] * sides + centres, deltas[..., 2:].clamp(max=self.cap).exp() * sides)


@dataclass(frozen=True)
class CellCoder(Part):
    """Encodes a box as YOLOv3 to v5 do, with its centre near the anchor's cell.

    The centre lies `scale_xy · (σ(t) − ½)` strides from the anchor's centre. A box out of that reach, or
    more than four times its anchor under "squared", encodes to the nearest box that is within it.

    Attributes:
        scale_xy: how many cells wide the centre's reach is; one number, or one for each level.
        sides: the anchor's sides are scaled by eᵗ ("exponential") or by (2σ(t))² ("squared").
    """

    scale_xy: CentreScale | tuple[CentreScale, ...] = 1.0
    sides: Literal["exponential", "squared"] = "exponential"

    @property
    def centre_reach(self) -> float:
        return (min(self.scale_xy) if isinstance(self.scale_xy, tuple) else self.scale_xy) / 2

    def check_levels(self, strides: tuple[int, ...]) -> None:
        if isinstance(self.scale_xy, tuple):
            check_level_count("scale_xy", len(self.scale_xy), strides)

    def with_finer_level(self) -> Self:
        scales = self.scale_xy
        return replace(self, scale_xy=(scales[0], *scales)) if isinstance(scales, tuple) else self

    def with_coarser_level(self) -> Self:
        scales = self.scale_xy
        return replace(self, scale_xy=(*scales, scales[-1])) if isinstance(scales, tuple) else self

    def with_levels(self, kept: slice) -> Self:
        return replace(self, scale_xy=self.scale_xy[kept]) if isinstance(self.scale_xy, tuple) else self

    def encode(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        shift, log_scale = self.wanted(boxes, anchors).split(2, dim=-1)
        if self.sides == "squared":
            log_scale = (0.5 * (0.5 * log_scale).exp()).logit(eps=1e-7)
        return torch.cat([(shift / self.reach(anchors) + 0.5).logit(eps=1e-7), log_scale], dim=-1)

    def decode(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        centres, sides = _centres_and_sides(anchors)
        deltas = deltas.float()
        if self.sides == "squared":
            scale = (2 * deltas[..., 2:].sigmoid()).square()
        else:
            scale = deltas[..., 2:].clamp(max=LOOSEST_CAP).exp()
        return corners(centres + self._shift(deltas, anchors) * anchors.strides, scale * sides)

    def wanted(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        anchor_centres, anchor_sides = _centres_and_sides(anchors)
        centres, sides = _centres_and_sides(boxes)
        return torch.cat([(centres - anchor_centres) / anchors.strides, (sides / anchor_sides).log()], dim=-1)

    def predicted(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        log_scale = deltas[..., 2:]
        if self.sides == "squared":
            log_scale = 2 * (math.log(2) + torch.nn.functional.logsigmoid(log_scale))
        return torch.cat([self._shift(deltas, anchors), log_scale], dim=-1)

    def reach(self, anchors: Anchors) -> Tensor | float:
        if isinstance(self.scale_xy, tuple):
            return constant(self.scale_xy, anchors.boxes)[anchors.levels][..., None]
        return self.scale_xy

    def _shift(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        return (deltas[..., :2].sigmoid() - 0.5) * self.reach(anchors)


def _centres_and_sides(boxes: Anchors | Tensor) -> tuple[Tensor, Tensor]:
    return centres_and_sides((boxes if isinstance(boxes, Tensor) else boxes.boxes).float())
