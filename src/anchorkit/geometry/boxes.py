"""Converts between box formats. Public boxes are xyxy: left, top, right and bottom, in input pixels."""

from typing import Literal, get_args

import torch
from torch import Tensor

from anchorkit.errors import AnchorkitError, suggest

BoxFormat = Literal["xyxy", "xywh", "cxcywh"]


def centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the (..., 2) x, y centres and the (..., 2) widths and heights of (..., 4) xyxy boxes."""
    sides = boxes[..., 2:] - boxes[..., :2]
    return boxes[..., :2] + 0.5 * sides, sides


def corners(centres: Tensor, sides: Tensor) -> Tensor:
    """Return (..., 4) xyxy boxes. The inverse of `centres_and_sides`."""
    half = 0.5 * sides
    return torch.cat([centres - half, centres + half], dim=-1)


def area(boxes: Tensor) -> Tensor:
    """Return the (...) areas of (..., 4) xyxy boxes, in square pixels."""
    return (boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])


def extend(boxes: Tensor, pixels: float) -> Tensor:
    """Move the right and bottom edges of (..., 4) xyxy boxes outwards.

    Use +1 to turn corners that name the last pixel inside the box into ordinary ones, and -1 to go back.
    """
    return torch.cat([boxes[..., :2], boxes[..., 2:] + pixels], dim=-1) if pixels else boxes


def convert_boxes(boxes: Tensor, source: BoxFormat, target: BoxFormat) -> Tensor:
    """Convert (..., 4) boxes between "xyxy", "xywh" (corner and sides) and "cxcywh" (centre and sides)."""
    for name in (source, target):
        if name not in get_args(BoxFormat):
            raise AnchorkitError(f"Unknown box format {name!r}. {suggest(name, get_args(BoxFormat))}")
    if boxes.shape[-1:] != (4,):
        hint = " Oriented boxes have one format: cx, cy, w, h, angle." if boxes.shape[-1:] == (5,) else ""
        raise AnchorkitError(f"Boxes must have shape (..., 4), not {tuple(boxes.shape)}.{hint}")
    if source == target:
        return boxes
    first, second = boxes[..., :2], boxes[..., 2:]
    if source == "xywh":
        boxes = torch.cat([first, first + second], dim=-1)
    elif source == "cxcywh":
        boxes = corners(first, second)
    if target == "xyxy":
        return boxes
    centres, sides = centres_and_sides(boxes)
    return torch.cat([boxes[..., :2] if target == "xywh" else centres, sides], dim=-1)
