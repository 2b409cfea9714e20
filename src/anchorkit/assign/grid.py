"""mmdetection's YOLOv3 assignment: by IoU on the grid, among the cells that hold a box's centre."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from anchorkit.assign.assigner import MatchRule, in_range
from anchorkit.assign.assignment import Assignment, Pairs
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import BoxCoder
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.geometry.iou import overlap
from anchorkit.kernels import operators
from anchorkit.kernels.types import IGNORED, Targets
from anchorkit.part import Fraction, Part
from anchorkit.predictions import Predictions

_PAIRS_AT_ONCE = 2**20


@dataclass(frozen=True)
class GridAssigner(Part):
    """Assigns by IoU, among the anchors of the cells that hold a box's centre.

    Each box also claims those of them that it overlaps most, and later boxes overwrite earlier ones. On a
    GPU, this assigner makes the CPU wait.

    Attributes:
        background_iou: an anchor whose best IoU is at most this is background.
        positive_iou: one above this is positive, if its cell may be. The others are ignored.
        min_promoted_iou: a claim needs more than this IoU.
    """

    background_iou: Fraction = 0.5
    positive_iou: Fraction = 0.5
    min_promoted_iou: Fraction = 0.0

    def _check(self) -> None:
        if not self.background_iou <= self.positive_iou < 1:
            raise AnchorkitError(
                f"positive_iou ({self.positive_iou}) must be under 1, and at least background_iou."
            )

    @property
    def rule(self) -> MatchRule:
        return MatchRule(
            "iou", _above(self.positive_iou), fallback_iou=self.min_promoted_iou, centre_distance=0.5
        )

    @in_range
    def assign(
        self, anchors: AnchorGrid, targets: Targets, predictions: Predictions | None, coder: BoxCoder
    ) -> Assignment:
        shape = targets.batch_size, len(anchors)
        low = self.background_iou
        high = self.positive_iou
        matched = operators.match_iou(anchors.tables, targets, _above(low), _above(high), "none", 0.0)
        cells = operators.pair_cells(anchors.tables, targets, *anchors.image_size, "iou", -1.0, False)[..., 0]
        boxes = torch.arange(len(cells), device=cells.device).repeat_interleave(cells.shape[1])
        own = Pairs(targets.images[boxes], cells.flatten(), boxes)
        responsible = own.spread(torch.ones_like(boxes, dtype=torch.bool), False, *shape)
        matched = matched.masked_fill((matched >= 0) & ~responsible, IGNORED)

        claimed = torch.full_like(matched, -1)
        for claims in self._claims(cells, anchors, targets):
            owners = (claims.boxes - targets.offsets[claims.images]).int()
            claimed.view(-1).scatter_reduce_(0, claims.images * len(anchors) + claims.anchors, owners, "amax")
        return Assignment(torch.where(claimed >= 0, claimed, matched))

    def _claims(self, cells: Tensor, anchors: AnchorGrid, targets: Targets) -> Iterator[Pairs]:
        """Pair each box with its best among the (N, S) `cells` of its image's boxes, some boxes at a time."""
        if not len(cells):
            return
        corners = anchors.take(cells).boxes
        counts = targets.offsets.diff()[targets.images]
        step = max(_PAIRS_AT_ONCE // (int(counts.max()) * cells.shape[1]), 1)
        for chunk in torch.arange(len(cells), device=cells.device).split(step):
            sizes = counts[chunk]
            rows = torch.repeat_interleave(sizes)
            boxes = chunk[rows]
            places = torch.arange(len(rows), device=rows.device) - (sizes.cumsum(0) - sizes)[rows]
            others = targets.offsets[targets.images[boxes]] + places
            iou = overlap(targets.boxes[boxes, None], corners[others])
            iou *= (targets.usable[boxes] & targets.usable[others])[:, None]
            best = iou.new_zeros(len(chunk)).scatter_reduce_(0, rows, iou.amax(dim=1), "amax")
            pairs, shapes = ((iou == best[rows, None]) & (iou > self.min_promoted_iou)).nonzero(as_tuple=True)
            yield Pairs(targets.images[boxes[pairs]], cells[others[pairs], shapes], boxes[pairs])


def _above(iou: float) -> float:
    """Return the lowest float32 IoU that is above this one."""
    return max(float(np.nextafter(np.float32(iou), np.float32(1))), 1e-30)
