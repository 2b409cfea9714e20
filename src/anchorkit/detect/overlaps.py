"""`box_iou`, for upright and oriented boxes."""

from typing import Literal, get_args

import torch
from torch import Tensor
from torch.autograd import forward_ad

from anchorkit.errors import AnchorkitError, suggest
from anchorkit.geometry import rotated
from anchorkit.geometry.iou import overlap
from anchorkit.kernels import operators

OverlapKind = Literal["iou", "giou", "diou", "ciou", "probiou"]

_LAYOUTS = {4: "upright boxes (4 columns: xyxy)", 5: "oriented boxes (5 columns: cx, cy, w, h, angle)"}


def box_iou(first: Tensor, second: Tensor, kind: OverlapKind = "iou", *, aligned: bool = False) -> Tensor:
    """Return IoU, GIoU, DIoU, CIoU or ProbIoU, in float32 unless the boxes are float64. It is differentiable.

    GIoU subtracts the share of the enclosing box that lies outside the union. DIoU subtracts the centres'
    squared distance over the enclosing box's squared diagonal. CIoU also subtracts v² / (1 − IoU + v), where
    v = 4 / π² · (atan(w₁ / h₁) − atan(w₂ / h₂))². ProbIoU is Ultralytics' likeness of two boxes as Gaussians.

    Args:
        first: (..., N, 4) xyxy boxes, or (..., N, 5) oriented ones: cx, cy, w, h and radians clockwise.
        second: (..., M, 4 or 5) boxes of the same kind, in the same unit.
        kind: "iou", which is exact for either; "giou", "diou" or "ciou" for upright boxes; or "probiou" for
            oriented ones.
        aligned: compare box i with box i and return (..., N), rather than all (..., N, M) pairs.
    """
    _check(first, second, kind, aligned)
    # Half types overflow on the area of a 256 × 256 box.
    first, second = (boxes.to(torch.promote_types(boxes.dtype, torch.float32)) for boxes in (first, second))
    if kind == "probiou" or first.shape[-1] == 5:
        return _oriented_iou(first, second, kind == "probiou", aligned)
    if aligned:
        return overlap(first, second, kind)
    return overlap(first[..., :, None, :], second[..., None, :, :], kind)


def _check(first: Tensor, second: Tensor, kind: str, aligned: bool) -> None:
    if kind not in get_args(OverlapKind):
        raise AnchorkitError(f"Unknown kind of IoU {kind!r}. {suggest(kind, get_args(OverlapKind))}")
    for name, boxes in (("first", first), ("second", second)):
        if boxes.ndim < (1 if aligned else 2) or boxes.shape[-1] not in _LAYOUTS:
            raise AnchorkitError(
                f"box_iou needs boxes (..., N, 4) or oriented boxes (..., N, 5), but {name} has shape "
                f"{tuple(boxes.shape)}."
            )
    columns = first.shape[-1]
    if columns != second.shape[-1]:
        raise AnchorkitError(
            f"box_iou cannot mix kinds of boxes: first holds {_LAYOUTS[columns]}, and second holds "
            f'{_LAYOUTS[second.shape[-1]]}. Convert the upright ones to "cxcywh" and add an angle of 0.'
        )
    if columns == 4 and kind == "probiou":
        raise AnchorkitError(f'"probiou" is for {_LAYOUTS[5]}, and these are {_LAYOUTS[4]}.')
    if columns == 5 and kind not in ("iou", "probiou"):
        raise AnchorkitError(f'"{kind}" is for upright boxes. For {_LAYOUTS[5]}, use "iou" or "probiou".')
    if columns == 5 and first.device != second.device:
        raise AnchorkitError(
            f"box_iou needs its boxes on one device, not {first.device} and {second.device}."
        )


def _oriented_iou(first: Tensor, second: Tensor, probabilistic: bool, aligned: bool) -> Tensor:
    if aligned:  # Each pair is a table of one by one.
        first, second = first[..., None, :], second[..., None, :]
    tangents = any(forward_ad.unpack_dual(boxes).tangent is not None for boxes in (first, second))
    gradients = torch.is_grad_enabled() and (first.requires_grad or second.requires_grad)
    if not tangents and not gradients:
        table = _table(first, second, probabilistic)
    elif probabilistic:
        table = rotated.probiou(first[..., :, None, :], second[..., None, :, :])
    elif aligned:
        table = rotated.exact_iou(first[..., :, None, :], second[..., None, :, :])
    else:
        # Autograd keeps a kilobyte for each pair, so it gets only those that overlap. The rest have no slope.
        table = _table(first.detach(), second.detach(), probabilistic=False)
        pairs = table.nonzero(as_tuple=True)
        ones, others = torch.broadcast_tensors(first[..., :, None, :], second[..., None, :, :])
        table = table.index_put(pairs, rotated.exact_iou(ones[pairs], others[pairs]))
    return table[..., 0, 0] if aligned else table


def _table(first: Tensor, second: Tensor, probabilistic: bool) -> Tensor:
    """Run the kernel on (..., N, 5) and (..., M, 5) boxes whose leading dimensions broadcast."""
    # `torch.broadcast_shapes` would spend half a second importing SymPy.
    batch = torch.broadcast_tensors(first[..., :0, :], second[..., :0, :])[0].shape[:-2]
    dtype = torch.promote_types(first.dtype, second.dtype)
    flat = [boxes.to(dtype).expand(*batch, -1, 5)[None].flatten(0, -3) for boxes in (first, second)]
    return operators.oriented_iou(flat[0], flat[1], probabilistic).view(
        *batch, first.shape[-2], second.shape[-2]
    )
