"""FCOS's centre-ness loss."""

from torch import Tensor
from torch.nn import functional

from anchorkit.geometry.boxes import centres_and_sides
from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.reference.dense import anchor_boxes, flatten
from anchorkit.kernels.types import Maps, Targets


def centerness_loss(maps: Maps, matched: Tensor, grid: GridTables, targets: Targets) -> Tensor:
    """Return (B,): the BCE of the maps' one column, summed over the positives.

    Its target is √(min(l, r) / max(l, r) · min(t, b) / max(t, b)) of the distances from the anchor's centre
    to its box's edges, or 0 for a centre outside the box.
    """
    images, positives = (matched >= 0).nonzero(as_tuple=True)
    logits = flatten(maps)[images, positives, 0]
    centres = centres_and_sides(anchor_boxes(grid)[positives])[0]
    boxes = targets.boxes[targets.offsets[images] + matched[images, positives]]
    near, far = centres - boxes[:, :2], boxes[:, 2:] - centres
    wanted = (near.minimum(far).relu() / near.maximum(far)).prod(dim=1).sqrt()
    losses = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
    return logits.new_zeros(len(matched)).index_add(0, images, losses)
