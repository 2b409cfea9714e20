"""The types that YOLO's operators take. There are P pairs of an anchor and a box, on L levels."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from anchorkit.geometry.boxes import convert_boxes
from anchorkit.geometry.coders import BoxCoder, CellCoder
from anchorkit.geometry.grid import Anchors
from anchorkit.kernels.types import Maps

OBJECTNESS = 4  # an anchor's outputs are x, y, width, height, objectness, classes
FOCAL_ALPHA = 0.25
LEAST_MISS = 1e-30  # the least base of the focal power, whose gradient at 0 is infinite for γ < 1


class LinkedPairs(NamedTuple):
    """Pairs of an anchor and a box. Those that share an anchor are chained from the last to the first."""

    images: Tensor  # (P,) int64
    anchors: Tensor  # (P,) int64; -1 for padding
    boxes: Tensor  # (P,) int64, among the packed targets
    last: Tensor  # (B, A) int32: each anchor's last pair, or -1
    previous: Tensor  # (P,) int32: the pair before this one on its anchor, or -1


class CellCoding(NamedTuple):
    """The settings of a `CellCoder`, in the form that the kernels take."""

    reach: list[float]  # each level's `scale_xy`
    squared: bool


class YoloRule(NamedTuple):
    """The settings in which the losses of YOLOv3, v4 and v5 differ."""

    shares_anchors: bool  # every pair trains its anchor's box outputs, rather than only the last
    merges_classes: bool  # an anchor learns all its pairs' classes at once, rather than once for each pair
    objectness: str  # its target: 1 where "matched", or the IoU of the anchor's "last" or "best" pair
    smoothing: float  # class targets are ε / 2 and 1 − ε / 2
    image_area: float = 0.0  # in square pixels. Unless 0, a box term weighs 2 − the box's share of this
    iou_share: float = 1.0  # how much of an objectness target is that IoU. The rest is 1
    class_positive_weight: float = 1.0
    objectness_positive_weight: float = 1.0
    gamma: float = 0.0  # above 0, both BCEs are focal


class YoloXRule(NamedTuple):
    """The coder and the box loss of YOLOX's terms."""

    in_pixels: bool  # a `PixelCoder`, rather than a `CornerCoder`
    kind: str  # of IoU
    squared: bool  # the loss is 1 − IoU², rather than 1 − IoU


@dataclass(frozen=True)
class PixelCoder:
    """A coder for outputs that are already centres and sides in pixels, as YOLOX's head gives its loss."""

    def encode(self, boxes: Tensor, anchors: Anchors) -> Tensor:
        return convert_boxes(boxes, "xyxy", "cxcywh")

    def decode(self, deltas: Tensor, anchors: Anchors) -> Tensor:
        return convert_boxes(deltas.float(), "cxcywh", "xyxy")


def cell_coding(coder: BoxCoder, num_levels: int) -> CellCoding | None:
    """Describe `coder` to the kernels, or return None if they do not know its formula."""
    if type(coder) is not CellCoder:  # a subclass may have changed it
        return None
    reach = coder.scale_xy if isinstance(coder.scale_xy, tuple) else (coder.scale_xy,) * num_levels
    return CellCoding([float(cells) for cells in reach], coder.sides == "squared")


def head_parts(maps: Maps, whole: bool) -> tuple[Maps, Maps, Maps]:
    """Return the logits, the deltas and the objectness.

    If `whole`, each map holds all three, as YOLO's head gives them. Otherwise `maps` is the three lists
    joined.

    An operator takes whole maps unsliced, since each slice would fill a whole gradient of its own.
    """
    if whole:
        parts = slice(OBJECTNESS + 1, None), slice(OBJECTNESS), slice(OBJECTNESS, OBJECTNESS + 1)
        logits, deltas, objectness = ([view[..., part] for view in maps] for part in parts)
        return logits, deltas, objectness
    levels = len(maps) // 3
    return maps[:levels], maps[levels : 2 * levels], maps[2 * levels :]


def levels_alike(maps: Maps, whole: bool) -> Maps:
    """Return the maps, in float32 if the levels of some part differ in dtype."""
    levels = len(maps) if whole else len(maps) // 3
    alike = all(view.dtype == maps[index - index % levels].dtype for index, view in enumerate(maps))
    return maps if alike else [view.float() for view in maps]
