"""Reads chosen anchors' outputs from a head's maps."""

from torch import Tensor

from anchorkit.kernels.reference.dense import flatten
from anchorkit.kernels.types import Maps


def gather_rows(maps: Maps, images: Tensor, anchors: Tensor, column: int) -> tuple[Tensor, Tensor]:
    """Read some anchors' outputs, and one output of every anchor, so that both share one gradient tensor.

    Args:
        images, anchors: (P,) int64, contiguous. They may repeat. Anchor -1 reads zeros.
        column: which of the K outputs to read for every anchor, or -1 for none.

    Returns:
        (P, K) float32, and (B, A) float32 or (B, 0).
    """
    outputs = flatten(maps)
    rows = outputs[images, anchors].masked_fill(anchors[:, None] < 0, 0)
    return rows, outputs[..., column] if column >= 0 else outputs[:, :0, 0]
