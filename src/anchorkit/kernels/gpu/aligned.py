"""Task-aligned assignment: boxes pick anchors, anchors resolve conflicts, and qualities are scaled."""

import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.kernels import types
from anchorkit.kernels.gpu.boxes import BACKGROUND, anchor_at, anchor_index, load_box
from anchorkit.kernels.gpu.centres import begin_walk, launch_walk, walk_cells
from anchorkit.kernels.gpu.contests import (
    add_picks,
    check_count,
    find_anchors,
    launch_anchors,
    load_owners,
    new_shortlists,
    shortlist,
)
from anchorkit.kernels.gpu.keys import index_of, pack, value_of
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, dense, kernel
from anchorkit.kernels.gpu.oriented_windows import holds_centre, load_outline
from anchorkit.kernels.gpu.overlap import overlap_and_slopes
from anchorkit.kernels.gpu.probiou import load_oriented, probiou_of
from anchorkit.kernels.gpu.scores import load_logits, sigmoid, usable_part
from anchorkit.kernels.gpu.tiles import Tiling
from anchorkit.kernels.types import Maps, Targets

ALIGNMENT_EPSILON = tl.constexpr(types.ALIGNMENT_EPSILON)


def match_aligned(
    logits: Maps,
    predicted: Tensor,
    grid: GridTables,
    targets: Targets,
    windows: Tensor,
    count: int,
    score_power: float,
    iou_power: float,
    complete: bool,
    keep_best: bool,
) -> tuple[Tensor, Tensor]:
    """Compute `reference.match_aligned` with Triton."""
    powers, kind = (float(score_power), float(iou_power)), "ciou" if complete else "iou"
    return match_by_overlap(logits, predicted, grid, targets, windows, None, count, powers, kind, keep_best)


def match_by_overlap(
    logits: Maps,
    predicted: Tensor,
    grid: GridTables,
    targets: Targets,
    windows: Tensor,
    outlines: Tensor | None,
    count: int,
    powers: tuple[float, float],
    kind: str,
    keep_best: bool,
) -> tuple[Tensor, Tensor]:
    """Match by "iou" or "ciou" or, given the `outlines` of oriented boxes, by "probiou"."""
    check_count(count)
    tiling = Tiling(logits)
    shape = targets.batch_size, grid.num_anchors
    # One allocation, so that one launch clears it.
    parts = [shape[0] * shape[1]] * 2 + [targets.boxes.shape[0]] * 2
    picks, bids, best_alignments, best_ious = targets.labels.new_zeros(sum(parts)).split_with_sizes(parts)
    matched = windows.new_empty(shape)
    quality = predicted.new_empty(shape)
    ious = predicted.new_empty(shape) if keep_best else None

    boxes, edges = (targets.boxes, None) if outlines is None else (targets.oriented_boxes, grid.edges)
    tensors = dense(predicted, boxes, targets.labels, targets.offsets)
    inputs = *tiling.description(), *tensors, powers, picks, bids
    candidates = dense(targets.images, outlines, edges)
    results = quality, ious, best_alignments, best_ious
    launch_walk(_pick, grid, windows, *inputs, *candidates, count, KIND=kind)
    launch_anchors(_settle, matched, *inputs, *results, KIND=kind)
    launch_anchors(_scale, matched, *dense(targets.offsets), *results, KEEP_BEST=keep_best)
    return matched, quality


@triton.jit
def _load(boxes: Pointer, index: Block, mask: Block, KIND: tl.constexpr) -> Blocks:
    """Read true or predicted boxes, of the kind that the overlap takes."""
    return load_oriented(boxes, index, mask) if KIND == "probiou" else load_box(boxes, index, mask)


@triton.jit
def _measure(box: Blocks, guess: Blocks, logit: Block, powers: Blocks, KIND: tl.constexpr) -> Blocks:
    """Return the IoU and the alignment of a predicted box and its logit."""
    iou = usable_part(
        probiou_of(box, guess) if KIND == "probiou" else overlap_and_slopes(guess, box, KIND)[0]
    )
    exponent = _log2_of_power(usable_part(sigmoid(logit)), powers[0]) + _log2_of_power(iou, powers[1])
    root = tl.exp2(0.5 * exponent)  # `exp2` flushes subnormal results to 0, and a product does not
    return iou, root * root


@triton.jit
def _log2_of_power(base: Block, power: Block) -> Block:
    return power * tl.log2(tl.where(power == 0, 1.0, base))


@kernel
def _pick(
    windows: Pointer,
    layout: Pointer,
    count: int,
    shapes: int,
    anchors: int,
    logits: Pointer,
    table: Blocks,
    sizes: Blocks,
    predicted: Pointer,
    boxes: Pointer,
    labels: Pointer,
    offsets: Pointer,
    powers: Blocks,
    picks: Pointer,
    bids: Pointer,
    images: Pointer,
    outlines: Pointer,
    edges: Pointer,
    wanted: int,
    KIND: tl.constexpr,
    BOXES: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BOXES + tl.arange(0, BOXES)[:, None]
    present = index < count
    box, image = _load(boxes, index, present, KIND), tl.load(images + index, present, 0)
    label = tl.load(labels + index, present, 0)
    number = index - tl.load(offsets + image)
    row = image * anchors
    lists = new_shortlists(tl.where(present, wanted, 0))
    walk, length = begin_walk(windows, layout, shapes, index, present)
    if outlines is not None:
        outline = load_outline(outlines, index, present)
    for start in range(0, length, STEP):
        entry, cell_row, cell_column, real = walk_cells(walk, start, STEP)
        anchor = anchor_index(entry, cell_row, cell_column)
        if outlines is not None:
            real &= holds_centre(outline, anchor_at(edges, entry, cell_row, cell_column))
        logit = load_logits(logits, table, sizes, image, anchor, label, real)
        iou, alignment = _measure(box, _load(predicted, row + anchor, real, KIND), logit, powers, KIND)
        tl.atomic_max(bids + row + anchor, pack(iou, number), real & (iou + alignment > 0), sem="relaxed")
        lists = shortlist(lists, pack(alignment, anchor), real & (alignment > 0))
    add_picks(picks + row, lists, number)


@kernel
def _settle(
    matched: Pointer,
    tiles: int,
    anchors: int,
    logits: Pointer,
    table: Blocks,
    sizes: Blocks,
    predicted: Pointer,
    boxes: Pointer,
    labels: Pointer,
    offsets: Pointer,
    powers: Blocks,
    picks: Pointer,
    bids: Pointer,
    alignments: Pointer,
    ious: Pointer,
    best_alignments: Pointer,
    best_ious: Pointer,
    KIND: tl.constexpr,
    ANCHORS: tl.constexpr,
) -> None:
    image, anchor, place, present = find_anchors(tiles, anchors, ANCHORS)
    owner = load_owners(picks, bids, place, present)
    positive = owner >= 0
    index = tl.load(offsets + image) + owner
    logit = load_logits(logits, table, sizes, image, anchor, tl.load(labels + index, positive, 0), positive)
    box = _load(boxes, index, positive, KIND)
    guess = _load(predicted, place, positive, KIND)
    iou, alignment = _measure(box, guess, logit, powers, KIND)
    tl.store(matched + place, owner, present)
    tl.store(alignments + place, tl.where(positive, alignment, 0.0), present)
    if ious is not None:
        tl.store(ious + place, iou, positive)
    tl.atomic_max(best_alignments + index, pack(alignment, anchor), positive, sem="relaxed")
    tl.atomic_max(best_ious + index, pack(iou, anchor), positive, sem="relaxed")


@kernel
def _scale(
    matched: Pointer,
    tiles: int,
    anchors: int,
    offsets: Pointer,
    quality: Pointer,
    ious: Pointer,
    best_alignments: Pointer,
    best_ious: Pointer,
    KEEP_BEST: tl.constexpr,
    ANCHORS: tl.constexpr,
) -> None:
    """Turn the alignments in `quality` into qualities."""
    image, anchor, place, present = find_anchors(tiles, anchors, ANCHORS)
    owner = tl.load(matched + place, present, BACKGROUND)
    positive = owner >= 0
    index = tl.load(offsets + image) + owner
    alignment = tl.load(quality + place, positive, 0)
    best = tl.load(best_alignments + index, positive, 0)
    if KEEP_BEST:
        kept = positive & (anchor == index_of(best)) & (alignment > 0)
        best_iou = tl.load(ious + place, kept, 0)
        tl.store(matched + place, BACKGROUND, positive & ~kept)
    else:
        best_iou = value_of(tl.load(best_ious + index, positive, 0))
    tl.store(quality + place, tl.div_rn(alignment * best_iou, value_of(best) + ALIGNMENT_EPSILON), positive)
