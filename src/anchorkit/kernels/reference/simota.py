"""SimOTA, YOLOX's assignment. Its inputs and outputs are those that `aligned` describes."""

import torch
from torch import Tensor
from torch.nn import functional

from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.iou import overlap
from anchorkit.kernels.reference.centres import in_windows
from anchorkit.kernels.reference.contests import owners, resolved, top_mask
from anchorkit.kernels.reference.dense import each_image, flatten
from anchorkit.kernels.types import BACKGROUND, COST_IOU_EPSILON, OUTSIDER_COST, Maps, Targets


def match_simota(
    logits: Maps,
    objectness: Tensor | None,
    predicted: Tensor,
    grid: GridTables,
    targets: Targets,
    windows: Tensor,
    count: int,
    iou_weight: float,
) -> tuple[Tensor, Tensor]:
    """Give each usable box its k cheapest anchors, among those in any box's windows.

    k is the sum of its `count` highest IoUs among them, added in float64, rounded down and at least 1. The
    cost is the BCE of all the classes, minus `iou_weight` · ln IoU, plus `OUTSIDER_COST` outside the box's
    own windows. An anchor that several boxes pick goes to the cheapest of all boxes. Quality is the IoU.

    Args:
        objectness: (B, A) contiguous float32 logits. With them, a class's probability is
            √(σ(class) · σ(objectness)), and otherwise σ(class).
    """
    scores = flatten(logits).detach().sigmoid()
    if objectness is not None:
        scores = (scores * objectness.detach().sigmoid()[..., None]).sqrt()
    scores = scores.nan_to_num(0)
    as_absent, as_present = (
        functional.binary_cross_entropy(scores, torch.full_like(scores, target), reduction="none")
        for target in (0, 1)
    )
    class_costs = as_absent.sum(dim=2, keepdim=True) - as_absent + as_present  # (B, A, C), by the box's class

    matched = windows.new_full(scores.shape[:2], BACKGROUND)
    quality = scores.new_zeros(scores.shape[:2])
    for image, span in each_image(targets):
        held = in_windows(grid, windows[span])
        offered = held.any(dim=0) & targets.usable[span, None]
        iou = overlap(targets.boxes[span, None], predicted[image]).nan_to_num(0, 0, 0).clamp(min=0) * offered
        cost = class_costs[image, :, targets.labels[span]].T - iou_weight * (iou + COST_IOU_EPSILON).log()
        merit = torch.where(offered, -(cost + OUTSIDER_COST * ~held), -torch.inf)

        # MPS has no float64.
        wanted = (iou * top_mask(iou, count)).cpu().double().sum(dim=1, keepdim=True).long().clamp(min=1)
        kept = resolved(top_mask(merit, wanted.to(iou.device)) & offered, merit)
        matched[image], quality[image] = owners(kept), (iou * kept).amax(dim=0)
    return matched, quality
