"""The types and constants that the operators share. There are B images, A anchors and N boxes in a batch."""

from typing import NamedTuple

from torch import Tensor

from anchorkit.errors import AnchorkitError

# Values of `matched` besides a box's index within its image.
BACKGROUND, IGNORED = -1, -2

# A box's role. Only objects take anchors.
OBJECT, CROWD, OUTSIDE, INVALID = 0, 1, 2, 3

# Past this, a box's float32 area and squared distances lose their meaning.
MAX_COORDINATE = 1e9

# These constants are the original frameworks', and decide their ties.
ROUNDING_AREA = 1e8  # torchvision's FCOS ranks boxes by this minus their area, in float32
ALIGNMENT_EPSILON = 1e-9  # added to a box's best alignment, in Ultralytics' quality
COST_IOU_EPSILON, OUTSIDER_COST = 1e-8, 1e6  # in SimOTA's cost

# One head output, as one or more (B, cells, anchors per cell, K) views of any strides, in float32, float16 or
# bfloat16. Flattening the two middle axes and joining the views would give (B, A, K).
Maps = list[Tensor]


def box_parts(maps: Maps) -> tuple[Maps, Maps]:
    """Return views of an oriented head's distances, with 4 · bins columns, and of its angles, with one.

    Either each of the `maps` has the angle as its last column, or maps of angles follow those of distances.
    """
    if maps[0].shape[3] % 4:
        return [view[..., :-1] for view in maps], [view[..., -1:] for view in maps]
    return maps[: len(maps) // 2], maps[len(maps) // 2 :]


class Targets(NamedTuple):
    """A batch's boxes, packed image after image."""

    boxes: Tensor  # (N, 4) float32 xyxy pixels, around any oriented ones; always finite, with positive sides
    labels: Tensor  # (N,) int64; always a valid class
    images: Tensor  # (N,) int64: the image of each box
    roles: Tensor  # (N,) int8
    offsets: Tensor  # (B + 1,) int64: image i has boxes offsets[i] to offsets[i + 1] - 1
    bounds: Tensor | None  # (B, 4) float32 xyxy: only anchors inside take part; see `AnchorGrid.inside`
    has_crowds: bool  # whether any box may be a crowd region, known without waiting for the device
    oriented_boxes: Tensor | None = None  # (N, 5) float32 cx, cy, w, h, angle; likewise always valid

    @property
    def batch_size(self) -> int:
        return self.offsets.shape[0] - 1

    @property
    def usable(self) -> Tensor:
        """(N,) bool: the boxes that may take anchors."""
        return self.roles == OBJECT

    @property
    def sides(self) -> Tensor:
        """(N, 2) float32: each box's width and height in pixels, along its own axes if it is oriented."""
        if self.oriented_boxes is not None:
            return self.oriented_boxes[:, 2:4]
        return self.boxes[:, 2:] - self.boxes[:, :2]


def refuse_invalid(boxes: Tensor, labels: Tensor, images: Tensor, roles: Tensor, num_classes: int) -> None:
    """Raise an error that names the first invalid box, if there is one. Waits for the device."""
    invalid = roles == INVALID
    if invalid.any():
        position = int(invalid.nonzero()[0])
        image = int(images[position])
        box = position - int((images < image).sum())
        problem = box_problem(boxes[position].tolist()) or label_problem(int(labels[position]), num_classes)
        raise AnchorkitError(f"Image {image}, box {box}: {problem}")


def box_problem(box: list[float]) -> str | None:
    """Return a message on what is wrong with an xyxy box or an oriented one, or None if it is valid."""
    if not all(abs(value) <= MAX_COORDINATE for value in box):
        return f"{box} is not a finite box in pixels. Remove or correct it."
    if len(box) == 5 and (box[2] <= 0 or box[3] <= 0):
        return f"{box} has no area. Oriented boxes are (cx, cy, w, h, angle), with w > 0 and h > 0."
    if len(box) == 4 and (box[2] <= box[0] or box[3] <= box[1]):
        return f"{box} has no area. Boxes are xyxy, with x2 > x1 and y2 > y1."
    return None


def label_problem(label: int, num_classes: int) -> str:
    """Return the message for a label that is out of range."""
    return (
        f"label {label} is outside 0 to {num_classes - 1}. Labels count the foreground classes from 0; fix "
        "the label or raise num_classes."
    )
