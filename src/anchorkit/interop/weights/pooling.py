"""RoIAlign on the level that suits each region, as in FPN."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchvision.ops import roi_align


@dataclass(frozen=True)
class Pooling:
    """How a second stage reads the maps.

    Attributes:
        strides: the strides of the levels that it pools from, finest first.
        cells_per_region: a region goes to the coarsest level on which its side spans this many cells.
        side: the height and width of the pooled map.
        samples: a pooled cell averages this many points on each axis.
        aligned: a pixel's centre lies at a half, as in detectron2.
    """

    strides: tuple[int, ...]
    cells_per_region: float = 14  # FPN pools a region of 224 pixels at stride 16.
    side: int = 7
    samples: int = 2
    aligned: bool = True

    def levels(self, boxes: Tensor) -> Tensor:
        """Return the (...) int64 level of each of (..., 4) xyxy boxes."""
        sides = ((boxes[..., 2] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 1])).sqrt()
        return (sides[..., None] >= sides.new_tensor(self.strides[1:]) * self.cells_per_region).sum(dim=-1)

    def pool(self, levels: Sequence[Tensor], regions: Sequence[Tensor]) -> Tensor:
        """Return (R, channels, side, side) float32, given each image's (r, 4) xyxy pixel regions."""
        rois = torch.cat([nn.functional.pad(boxes, (1, 0), value=i) for i, boxes in enumerate(regions)])
        homes = self.levels(rois[:, 1:])
        pooled = [
            roi_align(level.float(), rois[homes == home], self.side, 1 / stride, self.samples, self.aligned)
            for home, (level, stride) in enumerate(zip(levels, self.strides, strict=False))
        ]
        return torch.cat(pooled)[homes.argsort(stable=True).argsort()]
