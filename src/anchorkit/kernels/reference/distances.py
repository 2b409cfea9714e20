"""Decodes boxes that are given as distances from an anchor point, and computes their losses."""

from typing import cast

from torch import Tensor

from anchorkit.geometry.grid import Anchors, GridTables
from anchorkit.geometry.iou import LOSS_EPSILON, IoUKind, overlap
from anchorkit.geometry.points import DistanceCoder
from anchorkit.kernels.reference.dense import anchor_boxes, flatten
from anchorkit.kernels.types import Maps, Targets


def decode_distances(deltas: Maps, wanted: Tensor, grid: GridTables) -> Tensor:
    """Return (B, A, 4) float32: `DistanceCoder`'s boxes where `wanted`, (B, A) bool, and zeros elsewhere.

    The maps have 4 · bins columns.
    """
    outputs = flatten(deltas).detach()
    boxes = DistanceCoder(outputs.shape[2] // 4).decode(outputs, Anchors.plain(anchor_boxes(grid)))
    return boxes.masked_fill(~wanted[..., None], 0)


def distance_loss(
    deltas: Maps,
    matched: Tensor,
    weights: Tensor | None,
    grid: GridTables,
    targets: Targets,
    kind: str,
    height: int,
    width: int,
) -> tuple[Tensor, Tensor]:
    """Return two (B,) sums over positives, under a `DistanceCoder` whose maps have 4 · bins columns.

    The first is of 1 − IoU, of the given `kind`, for the decoded box, whose sides may be negative. The second
    is of the coder's `distance_loss`, for an input of `height` × `width` pixels.

    Args:
        weights: (B, A) contiguous float32, on each positive's two terms. None weighs them all by 1.
    """
    images, positives = (matched >= 0).nonzero(as_tuple=True)
    predicted = flatten(deltas)[images, positives]
    anchors = anchor_boxes(grid)[positives]
    coder = DistanceCoder(predicted.shape[1] // 4)
    # Near the origin, float32 still resolves the IoU of a tiny box at the far side of the image.
    origin = (0.5 * (anchors[:, :2] + anchors[:, 2:])).repeat(1, 2)
    boxes = targets.boxes[targets.offsets[images] + matched[images, positives]] - origin
    local = Anchors.plain(anchors - origin)

    misses = 1 - overlap(coder.decode(predicted, local), boxes, cast(IoUKind, kind), LOSS_EPSILON)
    errors = coder.distance_loss(predicted, boxes, local, (height, width))
    weight = 1 if weights is None else weights[images, positives]
    sums = predicted.new_zeros(len(matched))
    return sums.index_add(0, images, misses * weight), sums.index_add(0, images, errors * weight)
