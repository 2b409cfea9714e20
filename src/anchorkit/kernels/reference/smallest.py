"""FCOS's assignment."""

import torch
from torch import Tensor

from anchorkit.geometry.boxes import area
from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.reference.centres import anchor_cells, in_windows
from anchorkit.kernels.reference.dense import anchor_boxes, each_image
from anchorkit.kernels.types import BACKGROUND, ROUNDING_AREA, Targets


def match_smallest(
    grid: GridTables, targets: Targets, windows: Tensor, ranges: Tensor, closed: bool, round_areas: bool
) -> Tensor:
    """Return `matched`, (B, A) int32: each anchor takes the first smallest box that may have it.

    A box may have an anchor of its windows if its farthest edge from that centre is within the level's range.

    Args:
        ranges: (levels, 2) contiguous float32: the low and the high end, in pixels.
        closed: the ends are part of a range.
        round_areas: compare `ROUNDING_AREA` − area, so that areas within about 8 px² tie, as in torchvision.
    """
    matched = windows.new_full((targets.batch_size, grid.num_anchors), BACKGROUND)
    anchors = anchor_boxes(grid)
    centres = 0.5 * (anchors[:, :2] + anchors[:, 2:])
    low, high = ranges[grid.layout[anchor_cells(grid)[0], -1].long()].T
    for image, span in each_image(targets):
        boxes = targets.boxes[span, None]
        farthest = torch.maximum(centres - boxes[..., :2], boxes[..., 2:] - centres).amax(dim=2)
        in_range = (farthest >= low) & (farthest <= high) if closed else (farthest > low) & (farthest < high)
        allowed = in_windows(grid, windows[span]) & in_range
        smallness = ROUNDING_AREA - area(boxes) if round_areas else -area(boxes)
        smallest = torch.where(allowed, smallness, -torch.inf).argmax(dim=0)
        matched[image] = torch.where(allowed.any(dim=0), smallest, BACKGROUND)
    return matched
