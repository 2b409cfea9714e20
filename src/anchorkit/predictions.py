"""A head's raw outputs, held as views of whatever layout the head gave them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import torch
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import AnchorGrid, Size
from anchorkit.kernels import operators
from anchorkit.kernels.types import Maps
from anchorkit.kernels.yolo import OBJECTNESS, head_parts

_KERNEL_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class HeadSpec:
    """What a head gives for each anchor.

    Attributes:
        logits: class logits: one for each class, plus background in column 0 under `softmax`.
        box_channels: the coder's deltas.
        confidence: the meaning of one more logit, if there is one.
        one_to_one: a second head gives all of these again, and is the one that detects.
    """

    logits: int
    box_channels: int = 4
    softmax: bool = False
    confidence: Literal["objectness", "centerness"] | None = None
    one_to_one: bool = False


class Predictions:
    """Raw head outputs for B images and A anchors, in float32, float16 or bfloat16. Views are not copied.

    Args:
        logits: (B, A, C) class logits. A softmax head has C + 1 columns, with background first.
        deltas: (B, A, 4) box outputs, or as many as the coder's `box_channels`.
        objectness: (B, A) logits: YOLO's objectness, or FCOS's centre-ness.
        angles: (B, A): an oriented coder's last delta, from a head that gives it apart from the others.
        one_to_one: the outputs of a second head that needs no NMS, as in YOLO26.
    """

    def __init__(
        self,
        logits: Tensor,
        deltas: Tensor,
        objectness: Tensor | None = None,
        *,
        angles: Tensor | None = None,
        one_to_one: "Predictions | None" = None,
    ) -> None:
        logits, deltas = _checked("logits", logits, 3), _checked("deltas", deltas, 3)
        _expect("deltas", deltas, (*logits.shape[:2], max(deltas.shape[2], 4)), logits)
        self.one_to_one = one_to_one
        self.logit_maps: Maps = [logits.unsqueeze(2)]
        self.delta_maps: Maps = [deltas.unsqueeze(2)]
        self.objectness_maps: Maps | None = None
        self._angle_maps: Maps = []
        self._whole: Maps | None = None  # YOLO's maps, of which the three above are slices
        self.grid_sizes: list[Size] | None = None
        if objectness is not None:
            objectness = _checked("objectness", objectness, 2)
            _expect("objectness", objectness, tuple(logits.shape[:2]), logits)
            self.objectness_maps = [objectness[:, :, None, None]]
        if angles is not None:
            angles = _checked("angles", angles, 2)
            _expect("angles", angles, tuple(logits.shape[:2]), logits)
            self._angle_maps = [angles[:, :, None, None]]

    @classmethod
    def from_maps(
        cls,
        logits: Sequence[Tensor],
        deltas: Sequence[Tensor] | None = None,
        *,
        num_classes: int | None = None,
        class_major: bool = False,
        box_channels: int = 4,
        objectness: Sequence[Tensor] | None = None,
        one_to_one: "Predictions | None" = None,
    ) -> Self:
        """Take a head's maps, one for each level, as they come. Nothing is flattened or copied.

        The result's `grid_sizes` holds each level's rows and columns, ready for `Recipe.anchors`.

        Args:
            logits: (B, n · C, H, W) maps for n anchors per cell, where channel = anchor · C + class. Without
                `deltas`, YOLO's whole maps instead: (B, n · (5 + C), H, W) or (B, n, H, W, 5 + C), with the
                finest or the coarsest level first.
            deltas: (B, n · `box_channels`, H, W) maps.
            num_classes: C, which only YOLO's four-dimensional maps need.
            class_major: channel = class · n + anchor in `logits`, as in the 2015 Faster R-CNN.
            objectness: (B, n, H, W) maps of objectness or centre-ness, beside maps of `deltas`.
        """
        if isinstance(logits, Tensor) or isinstance(deltas, Tensor) or not logits:
            raise AnchorkitError("from_maps takes lists, with one map for each level.")
        self = cls.__new__(cls)
        self.objectness_maps = self._whole = None
        self._angle_maps = []
        self.one_to_one = one_to_one
        if deltas is None:
            maps = [_yolo_map(level, num_classes) for level in logits]
            if maps[0].shape[3] * maps[0].shape[4] < maps[-1].shape[3] * maps[-1].shape[4]:
                maps.reverse()
            self._whole = _views(maps)
            self.logit_maps, self.delta_maps, self.objectness_maps = head_parts(self._whole, True)
        else:
            if len(logits) != len(deltas):
                raise AnchorkitError(f"There are {len(logits)} maps of logits but {len(deltas)} of deltas.")
            pairs = [
                _paired_maps(*pair, class_major, box_channels) for pair in zip(logits, deltas, strict=True)
            ]
            maps = [pair[0] for pair in pairs]
            self.logit_maps = _views(maps)
            self.delta_maps = _views([pair[1] for pair in pairs])
            if objectness is not None:
                self.objectness_maps = _views(_objectness_maps(objectness, maps))
        self.grid_sizes = [(level.shape[3], level.shape[4]) for level in maps]
        return self

    @property
    def logits(self) -> Tensor:
        """(B, A, C). Made from maps, this is a copy."""
        return _flat(self.logit_maps)

    @property
    def deltas(self) -> Tensor:
        """(B, A, `box_channels`). Made from maps, this is a copy."""
        if self._angle_maps:
            return torch.cat([_flat(self.delta_maps), _flat(self._angle_maps)], dim=2)
        return _flat(self.delta_maps)

    @property
    def box_maps(self) -> Maps:
        """The maps of deltas, and then any of angles that were given apart, as `box_parts` takes them."""
        return [*self.delta_maps, *self._angle_maps]

    @property
    def objectness(self) -> Tensor | None:
        """(B, A), or None. Made from maps, this is a copy."""
        return None if self.objectness_maps is None else _flat(self.objectness_maps)[..., 0]

    @property
    def batch_size(self) -> int:
        return self.logit_maps[0].shape[0]

    @property
    def device(self) -> torch.device:
        return self.logit_maps[0].device

    @property
    def num_logits(self) -> int:
        return self.logit_maps[0].shape[3]

    @property
    def box_channels(self) -> int:
        return self.delta_maps[0].shape[3] + bool(self._angle_maps)

    def rows(self, images: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the (P, C) logits and the deltas of P anchors, and any (B, A) objectness; all float32.

        Args:
            images: (P,) int64 index of each anchor's image.
            anchors: (P,) int64 anchor indices. Anchor -1 reads zeros.
        """
        images, anchors = images.contiguous(), anchors.contiguous()
        if self._whole is not None:
            rows, objectness = operators.gather_rows(self._whole, images, anchors, OBJECTNESS)
            # Slices would each fill a whole gradient of their own.
            deltas, _, logits = rows.split([OBJECTNESS, 1, rows.shape[1] - OBJECTNESS - 1], dim=1)
            return logits, deltas, objectness
        logits = operators.gather_rows(self.logit_maps, images, anchors, -1)[0]
        every = self.objectness
        return logits, self.delta_rows(images, anchors), None if every is None else every.float()

    def yolo_maps(self) -> tuple[Maps, bool]:
        """Return every output of a head that has objectness, as `kernels.yolo.head_parts` takes them."""
        if self._whole is not None:
            return self._whole, True
        assert self.objectness_maps is not None
        return [*self.logit_maps, *self.delta_maps, *self.objectness_maps], False

    def delta_rows(self, images: Tensor, anchors: Tensor) -> Tensor:
        """Return the (P, `box_channels`) float32 deltas of P anchors."""
        images, anchors = images.contiguous(), anchors.contiguous()
        rows = operators.gather_rows(self.delta_maps, images, anchors, -1)[0]
        if self._angle_maps:
            return torch.cat([rows, operators.gather_rows(self._angle_maps, images, anchors, -1)[0]], dim=1)
        return rows

    def check(self, anchors: AnchorGrid, head: HeadSpec) -> None:
        """Refuse outputs whose shapes do not match these anchors and this head. The kernels rely on this."""
        if self.box_channels != head.box_channels:
            raise AnchorkitError(
                f"The head gives {self.box_channels} deltas per anchor but the recipe's coder needs "
                f"{head.box_channels}. Size the head by recipe.head, and give from_maps its box_channels=."
            )
        if self.device != anchors.device:
            raise AnchorkitError(
                f"The predictions are on {self.device} but the anchors are on {anchors.device}. "
                "Pass device= to recipe.anchors."
            )
        if self.grid_sizes is None:
            if self.logit_maps[0].shape[1] != len(anchors):
                raise AnchorkitError(
                    f"The predictions are for {self.logit_maps[0].shape[1]} anchors but the grid has "
                    f"{len(anchors)}. Give recipe.anchors the padded input's size, or the maps' grid_sizes."
                )
        else:
            given = [
                (*size, view.shape[2]) for size, view in zip(self.grid_sizes, self.logit_maps, strict=True)
            ]
            wanted = [(*level.grid_size, level.anchors_per_cell) for level in anchors.levels]
            if given != wanted:
                raise AnchorkitError(
                    f"The maps have (rows, columns, anchors per cell) {given} but the grid has {wanted}. "
                    "Pass grid_sizes=predictions.grid_sizes to recipe.anchors, and check the head's channels."
                )
        if self.num_logits != head.logits:
            raise AnchorkitError(
                f"The head gives {self.num_logits} logits per anchor but the recipe needs "
                f"{head.logits}. Set its num_classes, and size the head by recipe.num_logits."
            )
        if (head.confidence is None) != (self.objectness_maps is None):
            needs = f"needs {head.confidence}" if head.confidence else "takes no objectness"
            raise AnchorkitError(f"This recipe {needs} predictions.")


def _checked(name: str, output: Tensor, *ranks: int) -> Tensor:
    if not isinstance(output, Tensor) or not output.is_floating_point() or output.ndim not in ranks:
        found = (
            f"{output.dtype} {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        )
        raise AnchorkitError(f"{name} must be a floating-point tensor of {ranks[0]} dimensions, not {found}.")
    return output if output.dtype in _KERNEL_DTYPES else output.float()


def _expect(name: str, output: Tensor, shape: tuple[int, ...], logits: Tensor) -> None:
    if tuple(output.shape) != shape or output.device != logits.device:
        raise AnchorkitError(
            f"{name} is {tuple(output.shape)} on {output.device}, but logits of {tuple(logits.shape)} "
            f"need {shape} on {logits.device}."
        )


def _paired_maps(
    logits: Tensor, deltas: Tensor, class_major: bool, box_channels: int
) -> tuple[Tensor, Tensor]:
    """Return one level's logits and deltas, each as (B, n, K, H, W)."""
    logits = _checked("Each map of logits", logits, 4)
    deltas = _checked("Each map of deltas", deltas, 4)
    per_cell = max(deltas.shape[1] // box_channels, 1)
    _expect("A map of deltas", deltas, (logits.shape[0], per_cell * box_channels, *logits.shape[2:]), logits)
    if logits.shape[1] % per_cell:
        raise AnchorkitError(
            f"{logits.shape[1]} channels of logits do not divide among {per_cell} anchors per cell. If an "
            f"anchor has more than {box_channels} deltas, pass box_channels=."
        )
    columns = logits.shape[1] // per_cell
    deltas = deltas.unflatten(1, (per_cell, box_channels))
    if class_major:
        return logits.unflatten(1, (columns, per_cell)).transpose(1, 2), deltas
    return logits.unflatten(1, (per_cell, columns)), deltas


def _objectness_maps(objectness: Sequence[Tensor], logits: list[Tensor]) -> list[Tensor]:
    """Return each level as (B, n, 1, H, W), given the logits' (B, n, C, H, W)."""
    if isinstance(objectness, Tensor) or len(objectness) != len(logits):
        raise AnchorkitError(f"objectness must be a list of {len(logits)} maps, one for each level.")
    maps = [_checked("Each map of objectness", level, 4) for level in objectness]
    for level, classes in zip(maps, logits, strict=True):
        _expect("A map of objectness", level, (*classes.shape[:2], *classes.shape[3:]), classes)
    return [level[:, :, None] for level in maps]


def _yolo_map(level: Tensor, num_classes: int | None) -> Tensor:
    """Return one level as (B, n, 5 + C, H, W)."""
    level = _checked("Each YOLO map", level, 4, 5)
    if level.ndim == 5:
        return level.permute(0, 1, 4, 2, 3)
    if num_classes is None:
        raise AnchorkitError("Pass from_maps the maps of deltas too or, for YOLO's whole maps, num_classes=.")
    if level.shape[1] % (5 + num_classes):
        raise AnchorkitError(
            f"A YOLO map has {level.shape[1]} channels, not a multiple of 5 + {num_classes}."
        )
    return level.unflatten(1, (level.shape[1] // (5 + num_classes), 5 + num_classes))


def _views(maps: list[Tensor]) -> Maps:
    """Turn (B, n, K, H, W) levels into (B, H · W, n, K) views."""
    first = maps[0]
    for level in maps:
        if (level.shape[0], level.shape[2], level.device) != (first.shape[0], first.shape[2], first.device):
            raise AnchorkitError(
                "The maps must agree on the batch size, the outputs per anchor and the device."
            )
    return [level.flatten(3).permute(0, 3, 1, 2) for level in maps]


def _flat(maps: Maps) -> Tensor:
    return (
        maps[0].flatten(1, 2) if len(maps) == 1 else torch.cat([view.flatten(1, 2) for view in maps], dim=1)
    )
