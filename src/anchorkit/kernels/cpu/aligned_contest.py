"""What task-aligned assignment does alike for upright and oriented boxes.

A box's windows are visited from the coarsest level down. The anchors that could matter are *listed*, and
their IoU and logit are put in flat arrays, where the arithmetic vectorises. One pass then keeps the box's
best anchors, and each anchor's best box in case several boxes pick it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels.cpu.compiler import Array, bare_kernel, inline
from anchorkit.kernels.cpu.floats import HALF, ONE, bits_of, from_bits, load, sigmoid
from anchorkit.kernels.cpu.ranking import offer
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import array
from anchorkit.kernels.types import ALIGNMENT_EPSILON, BACKGROUND, Targets

SLACK = float32(0.999)  # for rounding in a bound
_VECTOR = 16
_CONTESTED = -2


class Contest(NamedTuple):
    """The working arrays of one image, whose A anchors its boxes compete for. Floats are float32."""

    score_power: Any
    iou_power: Any
    # For each listed anchor of the window at hand, with room for a whole vector more.
    anchors: Array  # uint32
    ious: Array
    alignments: Array  # at first the logits
    # The best anchors of the box at hand. A key is the anchor above the bits of its IoU.
    best_alignments: Array
    best_keys: Array  # int64
    # For each anchor: the box that it would go to if contested, and that pair's IoU and alignment.
    holders: Array  # int32
    held_ious: Array
    held_alignments: Array
    # For each anchor: the box that picked it, and that pair's IoU and alignment.
    owners: Array  # int32
    owned_ious: Array
    owned_alignments: Array


def hold_contests(
    pick: Callable[[Contest, Array, int, slice], None],
    grid: GridTables,
    targets: Targets,
    count: int,
    score_power: float,
    iou_power: float,
    keep_best: bool,
) -> tuple[Tensor, Tensor]:
    """Return `matched` and the quality.

    Args:
        pick: makes one image's boxes pick their anchors. It takes the contest, (6, ·) float32 of room for the
            listed anchors' predictions, the image, and its span of the targets.
    """
    total = grid.num_anchors
    matched = np.full((targets.batch_size, total), BACKGROUND, np.int32)
    quality = np.zeros(matched.shape, float32)
    offsets = array(targets.offsets).tolist()

    def match(start: int, stop: int) -> None:
        listed = np.zeros((8, total + _VECTOR + 1), float32)
        held_ious, held_alignments, owned_ious = np.empty((3, total), float32)
        shared = (
            *(float32(score_power), float32(iou_power)),
            *(np.empty(total + 1, np.uint32), listed[6], listed[7]),
            *(np.empty(count, float32), np.empty(count, np.int64)),
            *(np.empty(total, np.int32), held_ious, held_alignments),
        )
        for image in range(start, stop):
            boxes = offsets[image + 1] - offsets[image]
            if boxes:
                contest = Contest(*shared, matched[image], owned_ious, quality[image])
                held_ious.fill(0)
                pick(contest, listed[:6], image, slice(offsets[image], offsets[image + 1]))
                picked = np.flatnonzero(contest.owners != BACKGROUND)
                _settle(contest, picked, keep_best, np.zeros((2, boxes), float32), np.full(boxes, -1))

    run(KernelJob(match, len(matched), 2 * matched.size + 2000 * offsets[-1], ()))
    return torch.from_numpy(matched), torch.from_numpy(quality)


@inline
def begin_box(contest: Contest) -> None:
    """Empty the list of best anchors."""
    for rank in range(len(contest.best_keys)):
        contest.best_alignments[rank] = 0
        contest.best_keys[rank] = -1


@inline
def least_iou(contest: Contest) -> Any:
    """Return the IoU under which no anchor can be among the box's best, since a score is at most 1."""
    return contest.best_alignments[len(contest.best_keys) - 1] ** (ONE / contest.iou_power)


@inline
def whole_vectors(count: int) -> int:
    """Round up a count of listed anchors. Whole vectors are quicker than a few values one by one."""
    return (count + _VECTOR - 1) & -_VECTOR


@inline
def read_logits(
    contest: Contest, count: int, logits: Array, origin: int, cell_stride: int, first: int, per_cell: int
) -> None:
    """Read the listed anchors' logits, of a shape whose `first` anchor has its logit at `origin`."""
    anchors, alignments = contest.anchors, contest.alignments
    for place in range(count):
        cell = np.uint32(anchors[place] - first)
        if per_cell > 1:
            cell = np.uint32(cell // np.uint32(per_cell))
        alignments[place] = load(logits, np.uint64(origin + np.int64(cell) * cell_stride))


@inline
def rank_listed(contest: Contest, count: int, box: int) -> None:
    """Turn the listed logits into alignments, and offer each anchor to the box and the box to each anchor."""
    score_power, iou_power, anchors, ious, alignments = contest[:5]
    if iou_power == 6 and (score_power == HALF or score_power == 1):
        for place in range(whole_vectors(count)):
            score = sigmoid(alignments[place])
            cube = ious[place] * ious[place] * ious[place]
            alignments[place] = (np.sqrt(score) if score_power == HALF else score) * (cube * cube)
    else:
        for place in range(count):
            alignments[place] = sigmoid(alignments[place]) ** score_power * ious[place] ** iou_power

    best, held_ious = contest.best_alignments, contest.held_ious
    for place in range(count):
        anchor, iou, alignment = anchors[place], ious[place], alignments[place]
        if iou > held_ious[anchor]:
            contest.holders[anchor] = box
            held_ious[anchor] = iou
            contest.held_alignments[anchor] = alignment
        if alignment >= best[len(best) - 1] and alignment > 0:
            offer(best, contest.best_keys, alignment, (np.int64(anchor) << 32) + bits_of(iou))


@inline
def pick_best(contest: Contest, box: int) -> None:
    """Let the box pick its best anchors."""
    for rank in range(len(contest.best_keys)):
        key = contest.best_keys[rank]
        if key >= 0:
            anchor = np.uint64(key >> 32)
            contest.owners[anchor] = box if contest.owners[anchor] == BACKGROUND else _CONTESTED
            contest.owned_ious[anchor] = from_bits(key)
            contest.owned_alignments[anchor] = contest.best_alignments[rank]


@bare_kernel
def _settle(contest: Contest, picked: Array, keep_best: bool, highest: Array, best_anchors: Array) -> None:
    """Give each contested anchor to its holder, and turn the `picked` anchors' alignments into qualities.

    Args:
        keep_best: all but a box's best anchor become background.
        highest: (2, G) zeros, for each box's highest IoU and alignment.
        best_anchors: (G,), all -1.
    """
    owners, ious, alignments = contest.owners, contest.owned_ious, contest.owned_alignments
    for anchor in picked:
        if owners[anchor] == _CONTESTED:
            owners[anchor] = contest.holders[anchor]
            ious[anchor] = contest.held_ious[anchor]
            alignments[anchor] = contest.held_alignments[anchor]
        box = owners[anchor]
        if ious[anchor] > highest[0, box]:
            highest[0, box] = ious[anchor]
        if alignments[anchor] > highest[1, box]:
            highest[1, box] = alignments[anchor]
            best_anchors[box] = anchor
    for anchor in picked:
        box = owners[anchor]
        if keep_best and anchor != best_anchors[box]:
            owners[anchor] = BACKGROUND
            alignments[anchor] = 0
        else:
            scale = ious[anchor] if keep_best else highest[0, box]
            alignments[anchor] = alignments[anchor] * scale / (highest[1, box] + float32(ALIGNMENT_EPSILON))
