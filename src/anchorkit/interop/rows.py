"""Packs targets in the form that YOLO trainers use: one row for each box, with the index of its image."""

from torch import Tensor

from anchorkit.assign.screening import check_rows
from anchorkit.geometry.grid import Size
from anchorkit.kernels import operators
from anchorkit.kernels.types import Targets


def pack_rows(
    images: Tensor,
    labels: Tensor,
    boxes: Tensor,
    batch_size: int,
    size: Size,
    num_classes: int,
    *,
    owner: object = None,
    fractions: bool = False,
) -> Targets:
    """Pack (N,) image indices, (N,) labels and (N, 4) xyxy or (N, 5) oriented boxes in pixels.

    A box that has no area or is not finite takes no anchors, as in those trainers, and gives a warning.

    Args:
        size: the input's (height, width).
        owner: the model that is being trained, as in `pack_targets`.
        fractions: the (N, 4) boxes are instead centres and sides, as fractions of the input's.
    """
    images, labels, boxes = images.float(), labels.float(), boxes.detach().float()
    check_rows(images, labels, boxes, batch_size, num_classes, owner, size if fractions else None)
    outlines = None
    # The box around an oriented one is what is screened. It has no area if that one is invalid.
    if boxes.shape[1] == 5:
        outlines, boxes = operators.outline_boxes(boxes, 0.0, 0.0, 0.0, 0.0)
    boxes, labels, images, roles, offsets, order = operators.screen_rows(
        boxes, images, labels, batch_size, *size, num_classes, fractions
    )
    return Targets(
        boxes, labels, images, roles, offsets, None, False, None if outlines is None else outlines[order]
    )
