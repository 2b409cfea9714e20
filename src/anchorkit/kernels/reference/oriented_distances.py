"""Decodes `OrientedCoder`'s boxes, and computes their losses.

The `maps` hold the distances and the angles in either layout of `box_parts`. With `sigmoid`, an angle passes
through the coder's sigmoid.
"""

import torch
from torch import Tensor

from anchorkit.geometry.angle_losses import angle_loss, probiou_loss
from anchorkit.geometry.grid import Anchors, GridTables
from anchorkit.geometry.points import OrientedCoder
from anchorkit.kernels.reference.dense import anchor_boxes, flatten
from anchorkit.kernels.types import Maps, Targets, box_parts


def decode_oriented(maps: Maps, wanted: Tensor, grid: GridTables, sigmoid: bool) -> Tensor:
    """Return (B, A, 5) float32: the oriented boxes where `wanted`, (B, A) bool, and zeros elsewhere."""
    outputs, coder = _outputs_and_coder(maps, sigmoid)
    boxes = coder.decode(outputs.detach(), Anchors.plain(anchor_boxes(grid)))
    return boxes.masked_fill(~wanted[..., None], 0)


def oriented_loss(
    maps: Maps,
    matched: Tensor,
    weights: Tensor,
    grid: GridTables,
    targets: Targets,
    sigmoid: bool,
    added_variance: float,
    height: int,
    width: int,
) -> Tensor:
    """Return (3, B) sums over positives: of `probiou_loss`, the coder's `distance_loss` and `angle_loss`.

    Args:
        weights: (B, A) contiguous float32, on each positive's three terms.
        height, width: the input's, in pixels.
    """
    assert targets.oriented_boxes is not None
    outputs, coder = _outputs_and_coder(maps, sigmoid)
    images, positives = (matched >= 0).nonzero(as_tuple=True)
    deltas = outputs[images, positives]
    anchors = anchor_boxes(grid)[positives]
    boxes = targets.oriented_boxes[targets.offsets[images] + matched[images, positives]]
    # Near the origin, float32 still resolves a tiny box at the far side of the image.
    origin = 0.5 * (anchors[:, :2] + anchors[:, 2:])
    boxes = torch.cat([boxes[:, :2] - origin, boxes[:, 2:]], dim=1)
    local = Anchors.plain(anchors - origin.repeat(1, 2))

    predicted = coder.decode(deltas, local)
    terms = [
        probiou_loss(predicted, boxes, local, added_variance),
        coder.distance_loss(deltas, boxes, local, (height, width)),
        angle_loss(predicted, boxes),
    ]
    return deltas.new_zeros(3, len(matched)).index_add(
        1, images, torch.stack(terms) * weights[images, positives]
    )


def _outputs_and_coder(maps: Maps, sigmoid: bool) -> tuple[Tensor, OrientedCoder]:
    distances, angles = box_parts(maps)
    outputs = torch.cat([flatten(distances), flatten(angles)], dim=2)
    return outputs, OrientedCoder(outputs.shape[2] // 4, "sigmoid" if sigmoid else "radians")
