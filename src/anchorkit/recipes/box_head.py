"""Faster R-CNN's second stage: assignment, loss and inference, with proposals in place of anchors."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.assign.samplers import BalancedSampler
from anchorkit.assign.targets import TargetDicts, pack_targets
from anchorkit.detect.postprocess import Candidates, DetectionDicts, Postprocess
from anchorkit.detect.selectors import UNLIMITED
from anchorkit.detect.suppression import NMS
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.boxes import area, extend
from anchorkit.geometry.coders import DeltaCoder
from anchorkit.geometry.constants import constant, upload
from anchorkit.geometry.grid import Anchors
from anchorkit.geometry.iou import intersection
from anchorkit.kernels import operators
from anchorkit.kernels.types import BACKGROUND, CROWD, IGNORED, MAX_COORDINATE, Targets
from anchorkit.limits import MAX_IMAGE_SIDE
from anchorkit.losses.regression import IoULoss, SmoothL1Loss, SquaredIoULoss
from anchorkit.part import Fraction, Part, Threshold

Proposals = Sequence[Tensor] | DetectionDicts


class Regions(NamedTuple):
    """The regions that a step trains on: R in all, image after image."""

    boxes: list[Tensor]  # for each image, (r, 4) float32 xyxy pixels, ready for RoIAlign
    matched: Tensor  # (R,) int64: the box's index within its image, or -1 for background
    labels: Tensor  # (R,) int64: its class from 0, or -1 for background
    target_boxes: Tensor  # (R, 4) float32 xyxy pixels; for background, the region itself


@dataclass(frozen=True)
class BoxHead(Part):
    """Samples regions, computes the box head's loss on them, and turns its outputs into detections.

    The head gives (R, C + 1) logits with background in column 0. Its deltas are (R, 4 · C), or (R, 4 · (C +
    1)) with an unused first four, or (R, 4) for all classes alike.

    Attributes:
        positive_iou: a region with this IoU or more is positive. Low-quality matches are not added.
        background_iou: one whose IoU is at least the first and below the second is background.
        score_threshold: a detection's softmax probability must be above this.
        plus_one: widths are x2 − x1 + 1, as in the 2015 code.
    """

    positive_iou: Threshold = 0.5
    background_iou: tuple[Fraction, Fraction] = (0.0, 0.5)
    sampler: BalancedSampler = field(default_factory=lambda: BalancedSampler(512, 0.25))
    coder: DeltaCoder = field(default_factory=lambda: DeltaCoder((10.0, 10.0, 5.0, 5.0)))
    box_loss: SmoothL1Loss | IoULoss | SquaredIoULoss = field(default_factory=SmoothL1Loss)
    score_threshold: Fraction = 0.05
    postprocess: Postprocess = field(default_factory=Postprocess)
    nms: NMS = field(default_factory=NMS)
    plus_one: bool = False

    def sample(
        self, proposals: Proposals, targets: TargetDicts, *, generator: torch.Generator | None = None
    ) -> Regions:
        """Add each image's boxes to its (r, 4) proposals, match them all, and draw a balanced sample."""
        proposed = _boxes_of(proposals, len(targets))
        size = MAX_IMAGE_SIDE, MAX_IMAGE_SIDE
        packed = pack_targets(targets, size, proposed[0].device, UNLIMITED, plus_one=self.plus_one)
        regions, present = _padded_regions(extend(torch.cat(proposed), self.plus_one), proposed, packed)

        iou, boxes = operators.best_boxes(regions, packed)
        background = (iou >= self.background_iou[0]) & (iou < self.background_iou[1])
        if packed.has_crowds:
            background &= ~_in_crowds(regions, packed)
        matched = torch.where(iou >= self.positive_iou, boxes, torch.where(background, BACKGROUND, IGNORED))
        matched = self.sampler.sample(matched.masked_fill(~present, IGNORED).int(), generator)

        drawn = matched != IGNORED
        images, places = drawn.nonzero(as_tuple=True)
        regions = regions[images, places]
        matched = matched[images, places].long()
        rows = torch.where(matched >= 0, packed.offsets[images] + matched, -1)
        labels = functional.pad(packed.labels, (0, 1), value=BACKGROUND)[rows]
        wanted = torch.where(rows[:, None] >= 0, functional.pad(packed.boxes, (0, 0, 0, 1))[rows], regions)
        per_image = extend(regions, -self.plus_one).split(drawn.sum(dim=1).tolist())
        return Regions(list(per_image), matched, labels, extend(wanted, -self.plus_one))

    def loss(self, logits: Tensor, deltas: Tensor, regions: Regions) -> dict[str, Tensor]:
        """Return the float32 "cls" and "box" terms, each divided by the count of regions."""
        count = len(regions.labels)
        classes = logits.shape[-1] - 1
        deltas = _by_class(logits, deltas, count)
        if count and logits.device.type == "cpu" and int(regions.labels.max()) >= classes:
            raise AnchorkitError(
                f"A region has label {int(regions.labels.max())}, but the head has {classes} classes."
            )
        # On a GPU that check would stall, so such regions are left out instead.
        known = regions.labels < classes
        positive = known & (regions.labels >= 0)
        columns = torch.where(known, regions.labels + 1, -100)
        class_sum = functional.cross_entropy(logits.float(), columns, ignore_index=-100, reduction="sum")

        # Background regions may have no area, so they learn a unit box from itself, at no weight.
        unit = constant((0, 0, 1, 1), logits)
        proposed, wanted = (
            torch.where(positive[:, None], extend(boxes, self.plus_one), unit)
            for boxes in (torch.cat(regions.boxes), regions.target_boxes)
        )
        own = _of_class(deltas, torch.arange(count, device=logits.device), regions.labels * positive)
        anchors = Anchors.plain(proposed)
        pairs = self.box_loss.per_pair(own * positive[:, None], wanted, anchors, self.coder)
        return {"cls": class_sum / max(count, 1), "box": (pairs * positive).sum() / max(count, 1)}

    @torch.no_grad()
    def detect(
        self, logits: Tensor, deltas: Tensor, proposals: Proposals, image_sizes: Sequence[Any]
    ) -> DetectionDicts:
        """Return each image's "boxes", "scores" and "labels", from its proposals and unpadded size."""
        proposed = _boxes_of(proposals, len(image_sizes))
        regions = extend(torch.cat(proposed), self.plus_one)
        deltas = _by_class(logits, deltas, len(regions))
        scores = logits.softmax(dim=1, dtype=torch.float32)[:, 1:]
        rows, labels = (scores > self.score_threshold).nonzero(as_tuple=True)
        boxes = self.coder.decode(_of_class(deltas, rows, labels), regions[rows])
        images = torch.bucketize(rows.contiguous(), _offsets(proposed)[1:], right=True)
        candidates = Candidates(images, boxes, scores[rows, labels], labels, torch.zeros_like(labels))
        return self.postprocess.apply(candidates, self.nms, image_sizes, (1, 1), self.plus_one)


def _boxes_of(proposals: Proposals, batch_size: int) -> list[Tensor]:
    boxes = [(image if isinstance(image, Tensor) else image["boxes"]).detach().float() for image in proposals]
    if len(boxes) != batch_size or not boxes or any(image.shape[1:] != (4,) for image in boxes):
        shapes = [tuple(image.shape) for image in boxes]
        raise AnchorkitError(
            f"Proposals must be one (r, 4) tensor for each of the {batch_size} images, not {shapes}."
        )
    return boxes


def _offsets(proposed: list[Tensor]) -> Tensor:
    return upload([0, *accumulate(map(len, proposed))], proposed[0], torch.int64)


def _padded_regions(boxes: Tensor, proposed: list[Tensor], targets: Targets) -> tuple[Tensor, Tensor]:
    """Return (B, R, 4): each image's proposals and then its boxes; and (B, R) bool: the rows in use."""
    offsets = _offsets(proposed)
    own = torch.arange(len(boxes), device=boxes.device)
    own_images = torch.bucketize(own, offsets[1:], right=True)
    added = torch.arange(len(targets.boxes), device=boxes.device) - targets.offsets[targets.images]
    images = torch.cat([own_images, targets.images])
    places = torch.cat([own - offsets[own_images], added + offsets.diff()[targets.images]])

    regions = boxes.new_zeros(len(proposed), int((offsets.diff() + targets.offsets.diff()).max()), 4)
    present = torch.zeros_like(regions[..., 0], dtype=torch.bool)
    regions[images, places] = torch.cat([boxes, targets.boxes])
    present[images, places] = torch.cat([(boxes.abs() <= MAX_COORDINATE).all(dim=1), targets.usable])
    return regions, present


def _in_crowds(regions: Tensor, targets: Targets) -> Tensor:
    """Return (B, R) bool: the regions that lie more than half inside one crowd region."""
    crowds = (targets.roles == CROWD).nonzero()[:, 0]
    beside = regions[targets.images[crowds]]
    inside = intersection(targets.boxes[crowds, None], beside) > 0.5 * area(beside)
    return regions.new_zeros(regions.shape[:2]).index_add(0, targets.images[crowds], inside.float()) > 0


def _by_class(logits: Tensor, deltas: Tensor, count: int) -> Tensor:
    """Check the head's outputs for `count` regions, and return the deltas as (R, C or 1, 4)."""
    classes = logits.shape[-1] - 1
    widths = 4 * classes, 4 * (classes + 1), 4
    if logits.shape != (count, classes + 1) or deltas.shape not in [(count, width) for width in widths]:
        raise AnchorkitError(
            f"For {count} regions the head must give logits (R, C + 1) and deltas (R, 4C), (R, 4C + 4) or "
            f"(R, 4), not {tuple(logits.shape)} and {tuple(deltas.shape)}."
        )
    return deltas.unflatten(1, (deltas.shape[1] // 4, 4))[:, -classes:]


def _of_class(deltas: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    return deltas[rows, labels.clamp(max=deltas.shape[1] - 1)].float()
