"""The two changes that a patched run can make to assignment: steering and ignore regions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from anchorkit.assign.account import Account
from anchorkit.assign.assignment import Assignment
from anchorkit.assign.dynamic import TaskAlignedAssigner
from anchorkit.assign.windows import Windows
from anchorkit.data.class_names import same_classes
from anchorkit.errors import AnchorkitError, suggest
from anchorkit.geometry.boxes import area
from anchorkit.geometry.constants import constant
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.kernels.types import BACKGROUND, CROWD, IGNORED, Targets

STEERED_STRIDES = 4
"""A box is steered if its √area is under this many strides of the new level."""


@dataclass(frozen=True)
class StepOptions:
    """What one call of a criterion does besides Ultralytics' own loss.

    Attributes:
        ignored: the numbers of the classes whose boxes are ignore regions.
        steered_stride: the stride of the level that small boxes are steered to, or None.
        account: counts the positives, or None.
        model: is told of invalid targets at a later step, so that a GPU need not be waited for.
    """

    ignored: tuple[int, ...] = ()
    steered_stride: int | None = None
    account: Account | None = None
    model: object = None

    def steered_level(self, anchors: AnchorGrid) -> int | None:
        """Return the index of the level that small boxes are steered to, or None."""
        return next((level.index for level in anchors.levels if level.stride[0] == self.steered_stride), None)

    def is_small(self, boxes: Tensor) -> Tensor:
        """Return (...) bool: which of the (..., 4) xyxy or (..., 5) oriented boxes in pixels are steered."""
        assert self.steered_stride is not None
        areas = boxes[..., 2] * boxes[..., 3] if boxes.shape[-1] == 5 else area(boxes)
        return areas < (STEERED_STRIDES * self.steered_stride) ** 2

    def is_region(self, labels: Tensor) -> Tensor:
        """Return (...) bool: which of the (...) labels are those of ignore regions."""
        return (labels[..., None] == constant(self.ignored, labels)).any(dim=-1)


def assign(
    rule: TaskAlignedAssigner,
    anchors: AnchorGrid,
    targets: Targets,
    num_classes: int,
    options: StepOptions,
    match: Callable[[Targets, Windows], Assignment],
) -> Assignment:
    """Assign one step's boxes under the options, and add the result to the account.

    Args:
        rule: gives each box its candidates.
        anchors: the grid.
        targets: the boxes, ignore regions included.
        num_classes: the model's number of classes.
        options: what to steer, ignore and count.
        match: picks the positives among the candidates.
    """
    windows = rule.candidates(anchors, targets)
    in_regions = None
    if options.ignored:
        # An anchor is ignored if it would have been a candidate, had the region been an object.
        regions = options.is_region(targets.labels) & targets.usable
        in_regions = replace(windows, cells=windows.cells * regions[:, None, None]).marked(anchors, targets)
        windows = replace(windows, cells=windows.cells * ~regions[:, None, None])
        targets = targets._replace(roles=targets.roles.masked_fill(regions, CROWD))

    level = options.steered_level(anchors)
    if level is not None:
        windows = _steered(windows, level, options.is_small(own_boxes(targets)))

    assignment = match(targets, windows)
    if options.account is not None:
        options.account.add(assignment, targets, num_classes)
    if in_regions is None:
        return assignment
    matched = assignment.matched
    return replace(assignment, matched=matched.masked_fill(in_regions & (matched == BACKGROUND), IGNORED))


def own_boxes(targets: Targets) -> Tensor:
    """Return the (N, 5) oriented boxes if there are any, and otherwise the (N, 4) upright ones."""
    return targets.boxes if targets.oriented_boxes is None else targets.oriented_boxes


def class_numbers(ignore: Sequence[str | int], names: Sequence[str]) -> tuple[int, ...]:
    """Return the numbers of the classes that `ignore` names, or raise an error for one that is unknown."""
    numbers = set()
    for wanted in ignore:
        number = int(same_classes([str(wanted)], names)[0])
        if isinstance(wanted, int) and 0 <= wanted < len(names):
            number = wanted
        if number < 0:
            raise AnchorkitError(f"There is no class {wanted!r} to ignore. {suggest(wanted, names)}")
        numbers.add(number)
    if numbers and len(numbers) == len(names):
        raise AnchorkitError("ignore= names every class, so nothing would be left to detect.")
    return tuple(sorted(numbers))


def _steered(windows: Windows, level: int, small: Tensor) -> Windows:
    """Leave the (N,) `small` boxes only their candidates on one level, unless they have none there."""
    steered = small & (windows.counts[:, level] > 0)
    on_other_level = torch.arange(windows.cells.shape[1], device=small.device) != level
    return replace(
        windows, cells=windows.cells.masked_fill((steered[:, None] & on_other_level)[..., None], 0)
    )
