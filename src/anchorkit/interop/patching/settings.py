"""Helpers that the torchvision and detectron2 patches share, to read settings and to return results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anchorkit.assign.targets import TargetDicts, pack_targets
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import AnchorGrid, Size
from anchorkit.interop.patching.swap import account_for
from anchorkit.kernels.types import Targets
from anchorkit.losses.criterion import Step
from anchorkit.losses.regression import IoULoss, SmoothL1Loss
from anchorkit.recipes.recipe import Recipe

_MOST_RPN_CLASSES = 2048  # An RPN does not know how many there are. LVIS has 1,203.


class TargetSummary(NamedTuple):
    """The facts that decide whether a batch must be left to the framework's own code."""

    all_have_area: bool
    lowest_label: float  # without any boxes, infinite
    highest_label: float


def summarize_targets(boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> TargetSummary:
    """Summarize each image's (G, 4) xyxy boxes and (G,) labels. The CPU waits for the device once."""
    corners = torch.cat(list(boxes))
    classes = torch.cat([column.flatten() for column in labels])
    if not len(classes):
        return TargetSummary(True, np.inf, -np.inf)
    have_area = (corners[:, 2:] > corners[:, :2]).all().to(classes)
    all_have_area, lowest, highest = torch.stack([have_area, classes.min(), classes.max()]).tolist()
    return TargetSummary(bool(all_have_area), lowest, highest)


def pack_for(module: Any, recipe: Recipe, anchors: AnchorGrid, targets: TargetDicts) -> Targets:
    """Do what `recipe.pack` does, but report invalid targets to `module`, since models share recipes."""
    return pack_targets(
        targets,
        anchors.image_size,
        anchors.device,
        recipe.num_classes,
        class_agnostic=recipe.box_head is not None,
        border=recipe.border,
        owner=module,
    )


def count_by_class(module: Any, step: Step, labels: Sequence[Tensor | None]) -> None:
    """Add an RPN's step to its account, given each image's (G,) labels. The step's own are all 0."""
    targets = step.targets
    if all(column is not None for column in labels):
        joined = torch.cat([column for column in labels if column is not None]).to(targets.labels)
        targets = targets._replace(labels=joined.clamp(0, _MOST_RPN_CLASSES - 1))
    account_for(module).add(step.assignment, targets, _MOST_RPN_CLASSES)


def box_loss(kind: str, beta: float) -> SmoothL1Loss | IoULoss:
    """Return the box loss that both frameworks call `kind`."""
    if kind in ("l1", "smooth_l1"):
        return SmoothL1Loss(0.0 if kind == "l1" else beta)
    if kind in ("giou", "diou", "ciou"):
        return IoULoss(kind)  # type: ignore[arg-type]
    raise AnchorkitError(f"Its box loss {kind!r} is none of l1, smooth_l1, giou, diou and ciou.")


def score_threshold(value: Any) -> float | None:
    """Convert a framework's threshold on a sigmoid. One below 0 lets every score pass, and becomes None."""
    return None if value < 0 else min(float(value), 1.0)


def next_float32(value: Any, towards: float) -> float:
    """Return the float32 next to `value`, which turns one of > and ≥ into the other."""
    return float(np.nextafter(np.float32(value), np.float32(towards)))


def grid_sizes(maps: Sequence[Tensor]) -> list[Size]:
    """Return the rows and columns of each (B, K, H, W) map."""
    return [(level.shape[-2], level.shape[-1]) for level in maps]


def result_dtype(output: Tensor) -> torch.dtype:
    """Return the dtype for boxes and scores: the head's, as in the framework, or float32 under autocast."""
    return torch.float32 if torch.is_autocast_enabled(output.device.type) else output.dtype


def named_losses(losses: dict[str, Tensor], names: dict[str, str], output: Tensor) -> dict[str, Tensor]:
    """Return the terms under the framework's `names`, in float32 unless the head's `output` is float64."""
    dtype = torch.promote_types(output.dtype, torch.float32)
    return {name: losses[term].to(dtype) for name, term in names.items()}
