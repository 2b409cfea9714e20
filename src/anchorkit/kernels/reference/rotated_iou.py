"""Tables of overlaps between oriented boxes."""

import torch
from torch import Tensor

from anchorkit.geometry import rotated

_PAIRS = 2**16  # compared at a time, since the formulas hold dozens of temporaries


def oriented_iou(first: Tensor, second: Tensor, probabilistic: bool) -> Tensor:
    """Return the (B, N, M) exact IoU, or ProbIoU, computed in float64 and rounded to the boxes' dtype.

    Args:
        first: (B, N, 5) float32 or float64 cx, cy, w, h and angle.
        second: (B, M, 5), of the same dtype.
        probabilistic: return ProbIoU.
    """
    measure = rotated.probiou if probabilistic else rotated.exact_iou
    others = rotated.widened(second)[:, None]
    rows = max(_PAIRS // max(second.shape[0] * second.shape[1], 1), 1)
    tables = [measure(some[:, :, None], others).to(first.dtype) for some in first.split(rows, dim=1)]
    return torch.cat(tables, dim=1)
