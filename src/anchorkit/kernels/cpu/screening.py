"""Gives each box its role."""

import numpy as np
import torch
from torch import Tensor

from anchorkit.kernels.cpu.compiler import Array, bare_kernel
from anchorkit.kernels.cpu.views import array
from anchorkit.kernels.types import CROWD, INVALID, MAX_COORDINATE, OBJECT, OUTSIDE, refuse_invalid

_NO_CROWDS = np.empty(0, np.bool_)


def screen_boxes(
    boxes: Tensor,
    labels: Tensor,
    crowds: Tensor | None,
    offsets: Tensor,
    image_sizes: Tensor,
    num_classes: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Compute `reference.screen_boxes` with Numba."""
    corners = array(boxes)
    flags = _NO_CROWDS if crowds is None else array(crowds)
    columns = (
        np.zeros(len(corners), np.int64),
        np.empty(len(corners), np.int64),
        np.empty(len(corners), np.int8),
    )
    valid = _screen(corners, array(labels), flags, array(offsets), array(image_sizes), num_classes, *columns)
    classes, images, roles = map(torch.from_numpy, columns)
    if not valid:
        refuse_invalid(boxes, labels, images, roles, num_classes)
    return torch.from_numpy(corners.copy()), classes, images, roles


@bare_kernel
def _screen(
    boxes: Array,
    labels: Array,
    crowds: Array,
    offsets: Array,
    image_sizes: Array,
    num_classes: int,
    classes: Array,
    images: Array,
    roles: Array,
) -> bool:
    """Fill the `classes`, which start as zeros, the `images` and the `roles`. Tell whether all are valid."""
    all_valid = True
    for image in range(len(image_sizes)):
        for box in range(offsets[image], offsets[image + 1]):
            left = boxes[box, 0]
            top = boxes[box, 1]
            right = boxes[box, 2]
            bottom = boxes[box, 3]
            crowd = len(crowds) > 0 and crowds[box]
            valid = (
                -MAX_COORDINATE <= left < right <= MAX_COORDINATE
                and -MAX_COORDINATE <= top < bottom <= MAX_COORDINATE
            )
            images[box] = image
            if not (valid and (crowd or 0 <= labels[box] < num_classes)):
                roles[box] = INVALID
                all_valid = False
            elif right <= 0 or bottom <= 0 or left >= image_sizes[image, 1] or top >= image_sizes[image, 0]:
                roles[box] = OUTSIDE
            elif crowd:
                roles[box] = CROWD
            else:
                roles[box], classes[box] = OBJECT, labels[box]
    return all_valid
