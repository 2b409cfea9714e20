"""Turns decoded candidates into each image's detections."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from anchorkit.assign.targets import size_tensor
from anchorkit.detect.ranking import capped, ranked
from anchorkit.detect.selectors import UNLIMITED
from anchorkit.detect.suppression import NMS
from anchorkit.geometry import rotated
from anchorkit.geometry.boxes import extend
from anchorkit.geometry.grid import Size
from anchorkit.part import Count, NonNegative, Part

DetectionDicts = list[dict[str, Tensor]]


class Candidates(NamedTuple):
    """n decoded boxes, in any order."""

    images: Tensor  # (n,) int64
    boxes: Tensor  # (n, 4) float32 xyxy pixels, or (n, 5) oriented boxes
    scores: Tensor  # (n,) float32
    labels: Tensor  # (n,) int64
    levels: Tensor  # (n,) int64


@dataclass(frozen=True)
class Postprocess(Part):
    """Clips, filters and limits the boxes before and after NMS. Boxes that are not finite are always dropped.

    Attributes:
        clip: when boxes are clipped to the unpadded image. An oriented box would not stay a rectangle, so it
            is kept whole, or dropped if its enclosing box lies outside the image.
        min_side: once clipped, boxes with a side below this many pixels, or with no area, are dropped. None
            keeps even those.
        max_candidates: the maximum number of boxes per image that go into NMS.
        suppress_within: boxes suppress only those of the same "class", the same "level", or the whole
            "image".
        max_detections: the maximum number of detections per image.
    """

    clip: Literal["before-nms", "after-nms", "never"] = "before-nms"
    min_side: NonNegative | None = None
    max_candidates: Count | None = None
    suppress_within: Literal["class", "level", "image"] = "class"
    max_detections: Count | None = 100

    def apply(
        self,
        candidates: Candidates,
        nms: NMS | None,
        image_sizes: Sequence[Any] | Tensor,
        input_size: Size,
        plus_one: bool = False,
    ) -> DetectionDicts:
        """Return each image's "boxes" (k, 4 or 5), "scores" (k,) and "labels" (k,), by descending score.

        Args:
            image_sizes: each image's unpadded (height, width).
            input_size: the padded input's.
            plus_one: the candidates' right and bottom edges include a +1, which the detections' do not.
        """
        images, boxes, scores, labels, levels = candidates
        oriented = boxes.shape[1] == 5
        plus_one = plus_one and not oriented  # An oriented box has no right or bottom edge.
        far_corners = size_tensor(image_sizes, boxes).flip(1).repeat(1, 2) - float(plus_one)
        image_numbers = torch.arange(len(image_sizes) + 1, device=images.device)

        usable = (boxes * 0).sum(dim=1) == 0  # finite
        if self.clip == "before-nms" and oriented:
            usable &= _reaches_image(boxes, far_corners[images])
        elif self.clip == "before-nms":
            boxes = _clipped(boxes, far_corners[images], plus_one)
        if self.clip != "after-nms" and self.min_side is not None:
            usable &= _large_enough(boxes, self.min_side)
        order = ranked(images, scores)
        order = capped(order[usable[order]], images, self.max_candidates)
        if nms is None:
            order = capped(order, images, self.max_detections)
        else:
            groups = {"class": labels, "level": levels}.get(self.suppress_within)
            groups = torch.zeros_like(order) if groups is None else groups[order]
            offsets = torch.searchsorted(images[order], image_numbers)
            limit = self.max_detections or UNLIMITED
            order = order[nms.keep(boxes.index_select(0, order), groups, offsets, limit, input_size)]
        boxes = boxes[order]
        if self.clip == "after-nms":
            if oriented:
                visible = _reaches_image(boxes, far_corners[images[order]])
                boxes, order = boxes[visible], order[visible]
            else:
                boxes = _clipped(boxes, far_corners[images[order]], plus_one)
            if self.min_side is not None:
                large = _large_enough(boxes, self.min_side)
                boxes, order = boxes[large], order[large]

        counts = torch.searchsorted(images[order], image_numbers).diff().tolist()
        columns = (
            column.split(counts) for column in (extend(boxes, -plus_one), scores[order], labels[order])
        )
        return [{"boxes": b, "scores": s, "labels": c} for b, s, c in zip(*columns, strict=True)]


def _clipped(boxes: Tensor, far_corners: Tensor, plus_one: bool) -> Tensor:
    return extend(torch.minimum(extend(boxes, -plus_one).clamp(min=0), far_corners), plus_one)


def _reaches_image(boxes: Tensor, far_corners: Tensor) -> Tensor:
    return _large_enough(_clipped(rotated.enclosing(boxes), far_corners, plus_one=False), 0)


def _large_enough(boxes: Tensor, min_side: float) -> Tensor:
    if boxes.shape[1] == 5:
        shorter = torch.minimum(boxes[:, 2], boxes[:, 3])
    else:
        shorter = torch.minimum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1])
    return shorter >= min_side if min_side else shorter > 0
