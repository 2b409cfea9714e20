"""Packs a batch's targets, given as one dict for each image, into checked tensors on the model's device."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anchorkit.assign.screening import check_targets
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.boxes import extend
from anchorkit.geometry.constants import constant, is_traced, to_device
from anchorkit.geometry.grid import Size
from anchorkit.geometry.layout import as_size
from anchorkit.geometry.points import LEAST_ANGLE
from anchorkit.kernels import operators
from anchorkit.kernels.dispatch import backend_for
from anchorkit.kernels.reference.target_rows import OFF_IMAGE
from anchorkit.kernels.types import MAX_COORDINATE, Targets
from anchorkit.part import NonNegative, Part

TargetDicts = Sequence[Mapping[str, Any]]

_OFF_IMAGE_ORIENTED = -1.5, -1.5, 1.0, 1.0, 0.0
_ANGLE_SLACK = 1e-3  # radians past an end of the range that still count as that end


@dataclass(frozen=True)
class Border(Part):
    """A rule that ignores, in training, the anchors that cross the border of the unpadded image.

    Attributes:
        margin: how many pixels an anchor may stick out.
        before_matching: remove them first, so that a box promotes its best anchor among the rest, as the 2015
            Faster R-CNN and mmdetection do. Otherwise they are ignored afterwards, as in detectron2.
    """

    margin: NonNegative = 0.0
    before_matching: bool = False

    def bounds(self, image_sizes: Tensor, plus_one: bool) -> Tensor:
        """Return the (B, 4) xyxy region for anchors, given (B, 2) float32 heights and widths."""
        far = image_sizes.flip(1) + (self.margin + plus_one)
        return torch.cat([torch.full_like(far, -self.margin), far], dim=1)


def pack_targets(
    targets: TargetDicts,
    default_size: Size,
    device: torch.device,
    num_classes: int,
    *,
    class_agnostic: bool = False,
    border: Border | None = None,
    plus_one: bool = False,
    oriented: bool = False,
    owner: object = None,
) -> Targets:
    """Pack a batch's targets onto `device`, and raise an error for an invalid box or label.

    Args:
        targets: for each image, "boxes" (G, 4) xyxy pixels and "labels" (G,) integers; optionally "iscrowd"
            (G,) and "image_size", the unpadded (height, width).
        default_size: the size of an image that gives none.
        class_agnostic: labels are optional, and all become 0.
        oriented: the boxes are (G, 5) instead: cx, cy, w, h and the angle. An angle outside −π/4 to 3π/4 is
            brought there by half turns.
        owner: the model that is being trained. If the targets are on a GPU, the error comes at one of this
            model's later steps, so that the CPU never waits. With None, the CPU waits and it comes now.
    """
    if isinstance(targets, Mapping) or not len(targets) or not all(isinstance(t, Mapping) for t in targets):
        raise AnchorkitError('Targets are a list with one {"boxes": ..., "labels": ...} dict for each image.')
    boxes = [_boxes(target, image, oriented) for image, target in enumerate(targets)]
    labels = _column(targets, boxes, "labels", torch.int64, required=not class_agnostic)
    has_crowds = any(target.get("iscrowd") is not None for target in targets)
    crowds = _column(targets, boxes, "iscrowd", torch.bool, required=False) if has_crowds else None
    packed = _join(boxes, torch.float32)
    offsets = torch.tensor([0, *accumulate(image.shape[0] for image in boxes)], device="cpu")
    given = [target.get("image_size") for target in targets]
    has_sizes = any(size is not None for size in given)
    sizes = _stacked([default_size if size is None else size for size in given]) if has_sizes else None

    from_cpu = all(column is None or column.device.type == "cpu" for column in (packed, labels, crowds))
    # Screening sees only the enclosing box, so its error would not show what the user gave.
    screening_raises = device.type == "cpu" and backend_for(device) != "triton" and not oriented
    if from_cpu and not screening_raises:
        offsets = check_targets(packed, labels, crowds, offsets, num_classes, None)
    offsets, labels, packed, sizes, crowds = _move_together([offsets, labels, packed, sizes, crowds], device)
    if not from_cpu:
        offsets = check_targets(packed, labels, crowds, offsets, num_classes, owner)
    return screened(
        _within_half_turn(packed) if oriented else packed,
        labels,
        crowds,
        offsets,
        constant((default_size,) * len(targets), packed) if sizes is None else sizes,
        num_classes,
        class_agnostic=class_agnostic,
        border=border,
        plus_one=plus_one,
    )


def screened(
    boxes: Tensor,
    labels: Tensor,
    crowds: Tensor | None,
    offsets: Tensor,
    image_sizes: Tensor,
    num_classes: int,
    *,
    class_agnostic: bool = False,
    border: Border | None = None,
    plus_one: bool = False,
) -> Targets:
    """Return `Targets` for boxes that are already joined.

    The tensors are those of `screen_boxes`, but the boxes may also be (N, 5) oriented ones.
    """
    oriented_boxes = None
    if boxes.shape[1] == 5:
        oriented_boxes, boxes = operators.outline_boxes(boxes, 0.0, 0.0, 0.0, 0.0)
    boxes, labels, images, roles = operators.screen_boxes(
        boxes, labels, crowds, offsets, image_sizes, num_classes
    )
    return Targets(
        extend(boxes, plus_one),
        torch.zeros_like(labels) if class_agnostic else labels,
        images,
        roles,
        offsets,
        border.bounds(image_sizes, plus_one) if border else None,
        crowds is not None,
        oriented_boxes,
    )


def off_image_unless_valid(boxes: Tensor) -> Tensor:
    """Move the boxes that have no area or are not finite off the image.

    There they take no anchors and raise no error, and the other boxes keep their indices. They are (N, 4)
    xyxy or (N, 5) oriented.
    """
    oriented = boxes.shape[1] == 5
    # The box around an oriented one is what is screened, and it has no area if that one is invalid.
    corners = operators.outline_boxes(boxes, 0.0, 0.0, 0.0, 0.0)[1] if oriented else boxes
    near, far = corners[:, :2], corners[:, 2:]
    usable = ((far > near) & (far <= MAX_COORDINATE) & (near >= -MAX_COORDINATE)).all(dim=1)
    off_image = constant(_OFF_IMAGE_ORIENTED if oriented else OFF_IMAGE, boxes)
    return torch.where(usable[:, None], boxes, off_image)


def joined_labels(targets: TargetDicts, device: torch.device, num_classes: int) -> Tensor:
    """Return the batch's (N,) labels, clamped to the classes. Boxes with none get 0."""
    boxes = [_boxes(target, image, False) for image, target in enumerate(targets)]
    return to_device(_column(targets, boxes, "labels", torch.int64, required=False), device).clamp(
        0, num_classes - 1
    )


def size_tensor(sizes: Sequence[Any] | Tensor, like: Tensor) -> Tensor:
    """Return (B, 2) float32 heights and widths on the device of `like`. It never waits for the device."""
    return to_device(_stacked(sizes), like.device)


def _within_half_turn(boxes: Tensor) -> Tensor:
    """Return the same (N, 5) rectangles, with angles that a head can predict.

    Half a turn swaps a box's left and right, so the distances' loss would otherwise pull against ProbIoU.
    """
    from_middle = boxes[:, 4:] - (LEAST_ANGLE + math.pi / 2)
    half_turns = (from_middle / math.pi).round() * (from_middle.abs() > math.pi / 2 + _ANGLE_SLACK)
    return torch.cat([boxes[:, :4], boxes[:, 4:] - math.pi * half_turns], dim=1)


def _stacked(sizes: Sequence[Any] | Tensor) -> Tensor:
    """Return (B, 2) float32 sizes: on the device that any of them is on, or else on the CPU."""
    if not any(isinstance(size, Tensor) for size in sizes):
        return torch.tensor([as_size(size) for size in sizes], dtype=torch.float32, device="cpu")
    rows = [torch.as_tensor(size) for size in sizes]
    if any(row.shape != (2,) for row in rows):
        raise AnchorkitError("Each image size must be (height, width).")
    device = next((row.device for row in rows if row.device.type != "cpu"), rows[0].device)
    return torch.stack([to_device(row, device) for row in rows]).float()


def _boxes(target: Mapping[str, Any], image: int, oriented: bool) -> Tensor:
    columns = 5 if oriented else 4
    if "boxes" not in target:
        raise AnchorkitError(
            f'Image {image} has no "boxes". For an image with no objects, give a (0, {columns}) tensor.'
        )
    boxes = torch.as_tensor(target["boxes"])
    if boxes.ndim == 2 and boxes.shape[1] == columns:
        return boxes
    if boxes.shape in ((0,), (0, 4), (0, 5)):
        return boxes.reshape(0, columns)
    raise AnchorkitError(f"Image {image}: {_shape_problem(tuple(boxes.shape), oriented)}")


def _shape_problem(shape: tuple[int, ...], oriented: bool) -> str:
    wanted = "(G, 5) oriented: cx, cy, w, h and radians" if oriented else "(G, 4) xyxy"
    problem = f"boxes must be {wanted}, not {shape}."
    if shape[1:] == (4,):
        return f"{problem} Four columns are upright boxes, and this recipe is for oriented ones."
    if shape[1:] == (5,):
        return f"{problem} Five columns are oriented boxes, which need a recipe such as 'yolov8-obb'."
    return problem


def _column(
    targets: TargetDicts, boxes: list[Tensor], key: str, dtype: torch.dtype, required: bool
) -> Tensor:
    columns = []
    for image, (target, image_boxes) in enumerate(zip(targets, boxes, strict=True)):
        count = image_boxes.shape[0]
        if target.get(key) is None:
            if required and count:
                raise AnchorkitError(f'Image {image} has boxes but no "{key}".')
            columns.append(image_boxes.new_zeros(count, dtype=dtype))
            continue
        column = torch.as_tensor(target[key])
        if column.shape != (count,):
            raise AnchorkitError(f"Image {image} has {count} boxes but {key} of shape {tuple(column.shape)}.")
        if dtype == torch.int64 and column.is_floating_point() and count:
            raise AnchorkitError(f"Image {image}: {key} must be integers, not {column.dtype}. Use .long().")
        columns.append(column)
    return _join(columns, dtype)


def _join(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    parts = [part for part in parts if part.shape[0]] or parts[:1]  # An empty list becomes a CPU tensor.
    if any(part.device != parts[0].device for part in parts):
        raise AnchorkitError("The images' targets are on different devices. Put them all on one.")
    # This also drops torchvision's tensor subclasses, and the autograd graph of pseudo-labels.
    alike = all(part.dtype == parts[0].dtype for part in parts)
    return torch.cat(parts if alike else [part.to(dtype) for part in parts]).detach().to(dtype)


def _move_together(columns: list[Tensor | None], device: torch.device) -> list[Any]:
    """Move tensors to `device`, with one upload for all those on the CPU. The widest dtype comes first."""
    on_cpu = {
        place: column
        for place, column in enumerate(columns)
        if column is not None and column.device.type == "cpu"
    }
    moved = {}
    if len(on_cpu) > 1 and device.type != "cpu" and not is_traced(next(iter(on_cpu.values()))):
        raw = np.concatenate([column.numpy().ravel().view(np.uint8) for column in on_cpu.values()])
        parts = to_device(torch.from_numpy(raw), device).split([column.nbytes for column in on_cpu.values()])
        for (place, column), part in zip(on_cpu.items(), parts, strict=True):
            moved[place] = part.view(column.dtype).view(column.shape)
    return [
        None if column is None else to_device(moved.get(place, column), device)
        for place, column in enumerate(columns)
    ]
