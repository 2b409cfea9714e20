"""One test case for each operator: the arguments on which a kernel is compared with its reference.

The check at first use takes the `SMALL` scale, in the form that `imitation` gives it, and `anchorkit check`
the `REALISTIC` one. Tensors are on the CPU. No match in a case depends on rounding, so a correct kernel gives
exactly the reference's matches.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anchorkit.geometry.boxes import convert_boxes
from anchorkit.geometry.generators import AnchorGenerator, SizeRatioAnchors
from anchorkit.geometry.grid import AnchorGrid, GridTables, Size
from anchorkit.geometry.layout import default_grid_sizes
from anchorkit.geometry.points import AnchorPoints
from anchorkit.kernels import reference
from anchorkit.kernels.reference import dense
from anchorkit.kernels.types import BACKGROUND, CROWD, IGNORED, OBJECT, Maps, Targets
from anchorkit.kernels.yolo import CellCoding, LinkedPairs, YoloRule, YoloXRule


class Scale(NamedTuple):
    """The size of a test scene."""

    image_size: Size
    box_counts: tuple[int, ...]  # for each image
    classes: int
    candidates: int  # for each image: what top-k keeps of a level, and what NMS is given


SMALL = Scale((64, 96), (9, 0, 3), 5, 60)
REALISTIC = Scale((512, 512), (60, 20, 7, 0), 80, 1000)


@dataclass
class Scene:
    """Seeded boxes, anchors and head outputs, each made when first asked for. The head's are in `dtype`."""

    scale: Scale
    dtype: torch.dtype = torch.float32
    seed: int = 0
    levels: int = 3
    bounded: bool = False  # whether only the anchors inside the image take part
    paired: bool = False  # whether positives are counted from pairs

    def uniform(self, *shape: int) -> Tensor:
        """Return float32 values from 0 to 1, which depend on the shape and `seed` alone: not on PyTorch."""
        return torch.from_numpy(self._lots(*shape).random_sample(shape).astype(np.float32))

    def normal(self, *shape: int) -> Tensor:
        """Return float32 values from the standard normal distribution, seeded as in `uniform`."""
        return torch.from_numpy(self._lots(*shape).standard_normal(shape).astype(np.float32))

    def integers(self, stop: int, *shape: int) -> Tensor:
        """Return int64 values from 0 to `stop` − 1, seeded as in `uniform`."""
        return torch.from_numpy(self._lots(stop, *shape).randint(stop, size=shape, dtype=np.int64))

    def boxes(self, *shape: int) -> Tensor:
        """Return (..., 4) float32 xyxy boxes in the image, with sides from 12 pixels to half of its own."""
        lots = self.uniform(*shape, 4)
        extent = self.floats(self.scale.image_size[::-1])
        sides = 12 + (extent / 2 - 12) * lots[..., 2:].square()
        corners = lots[..., :2] * (extent - sides)
        return torch.cat([corners, corners + sides], dim=-1)

    def head(self, grid: GridTables, columns: int, mean: float = 0.0, first: float = 0.0) -> Maps:
        """Return maps laid out as a convolution writes them, with `first` added to column 0."""
        levels = {
            level: (per_cell, rows * width) for _, per_cell, rows, width, *_, level in grid.layout.tolist()
        }
        maps = [1.5 * self.normal(self.images, n, columns, cells) + mean for n, cells in levels.values()]
        for level in maps:
            level[:, :, 0] += first
        return [level.to(self.dtype).permute(0, 3, 1, 2) for level in maps]

    def floats(self, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values, np.float32))

    def offsets(self, counts: Any) -> Tensor:
        return torch.from_numpy(np.cumsum([0, *counts], dtype=np.int64))

    @property
    def images(self) -> int:
        return len(self.scale.box_counts)

    @property
    def strides(self) -> tuple[int, ...]:
        return tuple(8 << level for level in range(self.levels))

    @cached_property
    def targets(self) -> Targets:
        """The ground truth. Its last box is a crowd region."""
        counts = self.scale.box_counts
        total = sum(self.scale.box_counts)
        labels = self.integers(self.scale.classes, total)
        images = torch.from_numpy(np.repeat(np.arange(self.images, dtype=np.int64), counts))
        roles = torch.full_like(labels, OBJECT, dtype=torch.int8)
        labels[-1] = 0
        roles[-1] = CROWD
        bounds = self.floats([[0, 0, *self.scale.image_size[::-1]]] * self.images) if self.bounded else None
        return Targets(self.boxes(total), labels, images, roles, self.offsets(counts), bounds, True)

    @cached_property
    def oriented_targets(self) -> Targets:
        """The ground truth, with each box turned about its centre."""
        oriented, enclosing = reference.outline_boxes(_turned(self, len(self.targets.boxes)), 0, 0, 0, 0)
        return self.targets._replace(boxes=enclosing, oriented_boxes=oriented)

    @cached_property
    def grid(self) -> GridTables:
        """Anchor boxes, three to a cell."""
        sizes = tuple((2 * stride,) for stride in self.strides)
        return self._tables(SizeRatioAnchors(sizes, (0.5, 1, 2), self.strides))

    @cached_property
    def points(self) -> GridTables:
        return self._tables(AnchorPoints(self.strides))

    @cached_property
    def matched(self) -> Tensor:
        """The IoU matches on `grid`."""
        return reference.match_iou(self.grid, self.targets, 0.2, 0.3, "none", 0.0)

    @cached_property
    def windows(self) -> Tensor:
        """The boxes' windows on `points`."""
        return reference.centre_windows(self.points, self.targets, True, 0.0, 0.0, math.inf, False)

    @cached_property
    def matched_points(self) -> Tensor:
        ranges = self.floats([[0, math.inf]] * self.levels)
        return reference.match_smallest(self.points, self.targets, self.windows, ranges, True, False)

    @cached_property
    def predicted(self) -> Tensor:
        anchors = dense.anchor_boxes(self.points)
        return anchors + self.uniform(self.images, len(anchors), 4) * self.floats([-16, -16, 16, 16])

    @cached_property
    def point_logits(self) -> Maps:
        return self.head(self.points, self.scale.classes, mean=-2.0)

    @cached_property
    def point_weights(self) -> Tensor:
        return self.uniform(self.images, self.points.num_anchors)

    @cached_property
    def logits(self) -> Maps:
        """Sigmoid logits on `grid`."""
        return self.head(self.grid, self.scale.classes, mean=-4.0)

    @cached_property
    def softmax_logits(self) -> Maps:
        """Softmax logits on `grid`. Background is the likeliest class, as in a trained head."""
        return self.head(self.grid, self.scale.classes + 1, first=2 * math.log(self.scale.classes))

    def _lots(self, *key: int) -> np.random.RandomState:
        return np.random.RandomState([number + 1000 * self.seed for number in key] or self.seed)

    def _tables(self, generator: AnchorGenerator) -> GridTables:
        size = self.scale.image_size
        levels = generator.levels(size, default_grid_sizes(self.strides, size))
        return AnchorGrid(levels, size, torch.device("cpu")).tables


def _screening(s: Scene) -> tuple[Any, ...]:
    boxes, labels, _, roles, offsets, *_ = s.targets
    sizes = s.floats([s.scale.image_size] * s.images) / 2  # which leaves some boxes outside
    return boxes, labels, roles == CROWD, offsets, sizes, s.scale.classes


def _screening_rows(s: Scene) -> tuple[Any, ...]:
    count = s.scale.candidates
    images, labels = s.integers(s.images + 1, count), s.integers(s.scale.classes + 1, count)  # some invalid
    boxes = 1.5 * s.uniform(count, 4) - 0.1
    return boxes, images.float(), labels.float(), s.images, *s.scale.image_size, s.scale.classes, True


def _matching_smallest(s: Scene) -> tuple[Any, ...]:
    edges = [0, *(16 * 4**level for level in range(s.levels - 1)), math.inf]
    return s.points, s.targets, s.windows, s.floats(list(itertools.pairwise(edges))), False, True


def _tallying(s: Scene) -> tuple[Any, ...]:
    paired = s.integers(len(s.targets.boxes) + 1, s.scale.candidates) - 1 if s.paired else None
    return s.matched, paired, s.targets, s.scale.classes


def _mined(s: Scene) -> tuple[Any, ...]:
    easy = (s.matched < 0) & (s.uniform(*s.matched.shape) < 0.9)
    return s.softmax_logits, s.matched.masked_fill(easy, IGNORED), s.targets


def _gathering(s: Scene) -> tuple[Any, ...]:
    anchors = s.integers(s.grid.num_anchors, s.scale.candidates).unique()
    anchors[0] = -1
    return s.logits, s.integers(s.images, len(anchors)), anchors, 4


def _pairing(s: Scene) -> tuple[Any, ...]:
    cells = reference.pair_cells(s.grid, s.targets, *s.scale.image_size, "ratio", 4.0, True)
    boxes = torch.arange(cells.numel(), device="cpu") // cells[0].numel()
    return s.targets.images[boxes], cells.flatten(), boxes, s.targets, s.grid.num_anchors


def _ignoring(s: Scene) -> tuple[Any, ...]:
    deltas, coding = s.head(s.grid, 4), CellCoding([1.2, 1.1, 1.05], False)
    return deltas, s.logits, s.matched.clamp(max=BACKGROUND), s.grid, s.targets, coding, 0.4, 0.1


def _yolo_terms(s: Scene) -> tuple[Any, ...]:
    pairing = _pairing(s)
    matched, *links = reference.link_pairs(*pairing)
    matched.masked_fill_((matched < 0) & (s.matched == IGNORED), IGNORED)
    maps = s.head(s.grid, 5 + s.scale.classes)
    pairs = LinkedPairs(*pairing[:3], *links)
    coding = CellCoding([2.0] * s.levels, True)
    rule = YoloRule(True, False, "last", 0.1)
    return maps, True, matched, pairs, s.grid, s.targets, coding, "ciou", rule


def _turned(s: Scene, *shape: int) -> Tensor:
    """Return the scene's boxes as (..., 5) oriented ones, each turned about its centre."""
    return torch.cat([convert_boxes(s.boxes(*shape), "xyxy", "cxcywh"), s.normal(*shape, 1)], dim=-1)


def _outlines(s: Scene) -> tuple[Any, ...]:
    targets = s.oriented_targets
    windows = reference.centre_windows(s.points, targets, True, 0.0, 0.0, math.inf, False)
    return s.points, targets, windows, targets.oriented_boxes


def _aligning_oriented(s: Scene) -> tuple[Any, ...]:
    upright = convert_boxes(s.predicted, "xyxy", "cxcywh")
    predicted = torch.cat([upright, s.normal(*upright.shape[:2], 1)], dim=2)
    return s.point_logits, predicted, *_outlines(s), 10, 0.5, 6.0, False


def _suppressing_oriented(s: Scene) -> tuple[Any, ...]:
    boxes, groups, offsets, threshold, _, limit = _suppressing(s)
    return _turned(s, len(boxes)), groups, offsets, threshold, limit


def _suppressing(s: Scene) -> tuple[Any, ...]:
    each = s.scale.candidates
    boxes, groups = s.boxes(s.images * each), s.integers(2, s.images * each)
    return boxes, groups, s.offsets([each] * s.images), 0.25, 0.0, each // 3


CASES: dict[str, Callable[[Scene], tuple[Any, ...]]] = {
    "screen_boxes": _screening,
    "screen_rows": _screening_rows,
    "match_iou": lambda s: (s.grid, s.targets, 0.4, 0.5, "ties", 0.0),
    "claim_anchors": lambda s: (s.matched, s.grid, s.targets, True, 0.0),
    "ignore_crowds": lambda s: (torch.full_like(s.matched_points, BACKGROUND), s.points, s.targets),
    "best_anchors": lambda s: (s.grid, s.targets),
    "best_boxes": lambda s: (s.predicted, s.targets),
    "nearest_anchors": lambda s: (s.grid, s.targets, 9, 0.0, True),
    "pair_cells": lambda s: (s.grid, s.targets, *s.scale.image_size, "ratio", 4.0, True),
    "link_pairs": _pairing,
    "ignore_predicted": _ignoring,
    "centre_windows": lambda s: (s.points, s.targets, True, 16.0, 16.0, 2.5, False),
    "mark_windows": lambda s: (s.points, s.targets, s.windows),
    "match_smallest": _matching_smallest,
    "decode_distances": lambda s: (s.head(s.points, 64), s.matched_points >= 0, s.points),
    "match_aligned": lambda s: (
        *(s.point_logits, s.predicted, s.points, s.targets, s.windows),
        *(10, 0.5, 6.0, True, False),
    ),
    "match_simota": lambda s: (
        *(s.point_logits, s.point_weights, s.predicted, s.points, s.targets, s.windows),
        *(10, 3.0),
    ),
    "tally_positives": _tallying,
    "focal_loss": lambda s: (s.logits, s.matched, s.targets, 0.25, 2.0, s.uniform(s.images)),
    "softmax_loss": _mined,
    "box_loss": lambda s: (s.head(s.grid, 4), s.matched, s.grid, s.targets, [1.0] * 4, 4.0, "smooth-l1", 0.5),
    "loss_scales": lambda s: (s.matched, s.floats(100.0), 0.1, False, 1.0, 2.0),
    "focal_box_loss": lambda s: (
        *([*s.logits, *s.head(s.grid, 4)], s.uniform(2, s.images), s.matched, s.grid, s.targets),
        *(0.25, 2.0, [1.0] * 4, 4.0, "smooth-l1", 0.5),
    ),
    "yolo_loss": _yolo_terms,
    "quality_loss": lambda s: (s.point_logits, s.matched_points, s.point_weights, s.targets, s.floats(0.3)),
    "distance_loss": lambda s: (
        *(s.head(s.points, 64), s.matched_points, s.point_weights, s.points, s.targets),
        *("ciou", *s.scale.image_size),
    ),
    "outline_boxes": lambda s: (s.oriented_targets.oriented_boxes, 16.0, 16.0, 12.5, 0.05),
    "scan_outlines": _outlines,
    "decode_oriented": lambda s: (s.head(s.points, 65), s.matched_points >= 0, s.points, True),
    "match_oriented": _aligning_oriented,
    "oriented_loss": lambda s: (
        *(s.head(s.points, 65), s.matched_points, s.point_weights, s.points, s.oriented_targets),
        *(True, 0.01, *s.scale.image_size),
    ),
    "yolov8_loss": lambda s: (
        *([*s.point_logits, *s.head(s.points, 64)], [0.5, 7.5, 1.5], s.floats(40.0)),
        *(s.matched_points, s.point_weights, s.points, s.targets, "ciou", *s.scale.image_size),
    ),
    "centerness_loss": lambda s: (s.head(s.points, 1), s.matched_points, s.points, s.targets),
    "yolox_loss": lambda s: (
        *(s.head(s.points, 5 + s.scale.classes), True, s.matched_points, s.point_weights),
        *(s.points, s.targets, YoloXRule(False, "iou", True)),
    ),
    "background_loss": lambda s: (s.softmax_logits,),
    "gather_rows": _gathering,
    "subsample": lambda s: (s.matched, s.uniform(*s.matched.shape), 1 + s.integers(32, s.images, 2)),
    "select_top": lambda s: (s.logits, -2.0, s.scale.candidates // 2),
    "select_per_class": lambda s: (s.softmax_logits, 0.2, s.scale.candidates // 10),
    "nms": _suppressing,
    "oriented_nms": _suppressing_oriented,
    "oriented_iou": lambda s: (
        _turned(s, 1, s.scale.candidates),
        _turned(s, 1, s.scale.box_counts[0]),
        False,
    ),
}
