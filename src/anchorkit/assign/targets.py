"""From one dict an image to packed, screened targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.boxes import extend
from anchorkit.geometry.coders import constant
from anchorkit.geometry.grid import Size
from anchorkit.geometry.layout import as_size
from anchorkit.kernels import operators
from anchorkit.kernels.types import MAX_COORDINATE, Targets
from anchorkit.part import NonNegative, Part

TargetDicts = Sequence[Mapping[str, Any]]

_OFF_IMAGE = -2.0, -2.0, -1.0, -1.0


@dataclass(frozen=True)
class Border(Part):
    """Ignore, in training, the anchors that cross the border of the unpadded image.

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
) -> Targets:
    """Pack a batch onto `device`.

    Args:
        targets: for each image, "boxes" (G, 4) xyxy pixels and "labels" (G,) integers; optionally "iscrowd"
            (G,) and "image_size", the unpadded (height, width).
        default_size: the size of an image that gives none.
        class_agnostic: labels are optional, and all become 0.
    """
    if isinstance(targets, Mapping) or not len(targets) or not all(isinstance(t, Mapping) for t in targets):
        raise AnchorkitError('Targets are a list with one {"boxes": ..., "labels": ...} dict for each image.')
    boxes = [_boxes(target, image) for image, target in enumerate(targets)]
    labels = _column(targets, boxes, "labels", torch.int64, required=not class_agnostic)
    has_crowds = any(target.get("iscrowd") is not None for target in targets)
    crowds = _column(targets, boxes, "iscrowd", torch.bool, required=False) if has_crowds else None
    packed = _move(_join(boxes, torch.float32), device)
    offsets = constant([0, *accumulate(image.shape[0] for image in boxes)], packed, torch.int64)
    sizes = size_tensor([_size_of(target, default_size) for target in targets], packed)

    return screened(
        packed,
        _move(labels, device),
        None if crowds is None else _move(crowds, device),
        offsets,
        sizes,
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
    """Make `Targets` of boxes that are already joined. The tensors are those of `screen_boxes`."""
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
    )


def off_image_unless_valid(boxes: Tensor, valid: Tensor | None = None) -> Tensor:
    """Move those of (N, 4) xyxy boxes that have no area, or are not finite or `valid`, off the image.

    There they take no anchors and raise no error, and the other boxes keep their indices.
    """
    near, far = boxes[:, :2], boxes[:, 2:]
    usable = ((far > near) & (far <= MAX_COORDINATE) & (near >= -MAX_COORDINATE)).all(dim=1)
    usable = usable if valid is None else usable & valid
    return torch.where(usable[:, None], boxes, constant(_OFF_IMAGE, boxes))


def joined_labels(targets: TargetDicts, device: torch.device, num_classes: int) -> Tensor:
    """Return the batch's (N,) labels, clamped to the classes. Boxes with none get 0."""
    boxes = [_boxes(target, image) for image, target in enumerate(targets)]
    return _move(_column(targets, boxes, "labels", torch.int64, required=False), device).clamp(
        0, num_classes - 1
    )


def size_tensor(sizes: Sequence[Any] | Tensor, like: Tensor) -> Tensor:
    """Return (B, 2) float32 heights and widths on the device of `like`. Tensors are not read on the host."""
    if not any(isinstance(size, Tensor) for size in sizes):
        return constant([as_size(size) for size in sizes], like)
    rows = [_move(torch.as_tensor(size), like.device).float() for size in sizes]
    if any(row.shape != (2,) for row in rows):
        raise AnchorkitError("Each image size must be (height, width).")
    return torch.stack(rows)


def _size_of(target: Mapping[str, Any], default: Size) -> Any:
    size = target.get("image_size")
    return default if size is None else size


def _boxes(target: Mapping[str, Any], image: int) -> Tensor:
    if "boxes" not in target:
        raise AnchorkitError(f'Image {image} has no "boxes". Give an image without any a (0, 4) tensor.')
    boxes = torch.as_tensor(target["boxes"])
    if boxes.ndim == 1 and boxes.shape[0] == 0:
        return boxes.reshape(0, 4)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise AnchorkitError(f"Image {image}: boxes must be (G, 4) xyxy, not {tuple(boxes.shape)}.")
    return boxes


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
    if any(part.device != parts[0].device for part in parts):
        raise AnchorkitError("The images' targets are on different devices. Put them all on one.")
    # The subclasses of torchvision's transforms, and a graph behind pseudo-labels, both end here.
    return torch.cat([part if part.dtype == dtype else part.to(dtype) for part in parts]).detach()


def _move(values: Tensor, device: torch.device) -> Tensor:
    return values.to(device, non_blocking=device.type == "cuda")
