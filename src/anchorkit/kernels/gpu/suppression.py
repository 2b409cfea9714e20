"""Greedy NMS for every image and group at once, with no matrix of overlaps in memory.

One program sweeps an image's boxes in order, a chunk at a time, comparing each chunk with the boxes kept so
far, and stops at the limit. A long list of kept boxes is too much for one program. Then the sweep takes one
slab of boxes a launch, and in between many programs strike out of the next slab whatever earlier slabs
suppress.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.geometry.rotated import with_direction
from anchorkit.kernels.gpu.boxes import centre_gap, hull_sides, iou_of, load_box
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, block_size, blocks, dense, kernel, launch
from anchorkit.kernels.gpu.rotated_iou import exact_iou, load_rectangle, may_exceed

# Up to this limit, one launch sweeps everything.
SHORT_LIST = 512


def nms(
    boxes: Tensor, groups: Tensor, offsets: Tensor, threshold: float, exponent: float, limit: int
) -> Tensor:
    """Compute `reference.nms` with Triton."""
    return _kept(boxes, groups, offsets, threshold, exponent, limit, "diou" if exponent else "iou")


def oriented_nms(boxes: Tensor, groups: Tensor, offsets: Tensor, threshold: float, limit: int) -> Tensor:
    """Compute `reference.oriented_nms` with Triton."""
    return _kept(with_direction(boxes).T, groups, offsets, threshold, 0.0, limit, "oriented")


def _kept(
    boxes: Tensor, groups: Tensor, offsets: Tensor, threshold: float, exponent: float, limit: int, kind: str
) -> Tensor:
    count = boxes.shape[0]
    batch_size = offsets.shape[0] - 1
    keep = groups.new_zeros(count, dtype=torch.bool)
    limit = min(limit, count)
    if limit <= 0:
        return keep
    struck = torch.zeros_like(keep)
    kept = groups.new_empty(count, dtype=torch.int32)  # each image's list starts where its boxes do
    lengths = groups.new_zeros(batch_size, dtype=torch.int32)

    longest = count if limit <= SHORT_LIST else int(offsets.diff().max())
    slab = count if limit <= SHORT_LIST else block_size(1024, longest, 4096)
    # The exact IoU of oriented boxes takes many registers for each pair.
    chunk = block_size(32 if kind == "oriented" else 64, slab, 256)
    rivals = block_size(32, limit, 1024)
    chunks, shares = blocks(slab, chunk), block_size(32, 1, 1)
    state = *dense(boxes, groups, offsets), struck, kept, lengths, limit, threshold, exponent
    settings: dict[str, Any] = {"KIND": kind, "CHUNK": chunk, "RIVALS": rivals, "num_warps": 8}
    for start in range(0, longest, slab):
        if start:
            launch(_strike, batch_size * chunks * shares, *state, start, chunks, shares, **settings)
        launch(_sweep, batch_size, *state, start, slab, keep, **settings)
    return keep


@kernel
def _sweep(
    boxes: Pointer,
    groups: Pointer,
    offsets: Pointer,
    struck: Pointer,
    kept: Pointer,
    lengths: Pointer,
    limit: int,
    threshold: float,
    exponent: float,
    slab_start: int,
    slab: int,
    keep: Pointer,
    KIND: tl.constexpr,
    CHUNK: tl.constexpr,
    RIVALS: tl.constexpr,
) -> None:
    image = tl.program_id(0)
    first = tl.load(offsets + image)
    start = first + slab_start
    stop = tl.minimum(start + slab, tl.load(offsets + image + 1))
    checked = tl.load(lengths + image)  # `_strike` has already checked this many kept boxes
    length = checked
    while (start < stop) & (length < limit):
        index = start + tl.arange(0, CHUNK)
        alive = (index < stop) & (tl.load(struck + index, index < stop, 0) == 0)
        chunk = _load_entries(boxes, groups, index[None, :], (index < stop)[None, :], KIND)
        alive &= ~_suppressed(
            boxes, groups, kept + first, checked, length, RIVALS, chunk, threshold, exponent, KIND, RIVALS
        )

        rivals = _load_entries(boxes, groups, index[:, None], (index < stop)[:, None], KIND)
        beats = _beats(rivals, chunk, threshold, exponent, KIND) & (index[:, None] < index[None, :])
        survives = _survivors(alive, beats)
        rank = length + tl.cumsum(survives.to(tl.int32), 0)
        survives &= rank <= limit
        tl.store(keep + index, 1, survives)
        tl.store(kept + first + rank - 1, index, survives)
        length += tl.sum(survives.to(tl.int32))
        start += CHUNK
        tl.debug_barrier()  # other threads read the list in the next round
    tl.debug_barrier()  # every thread has read the old length
    tl.store(lengths + image, length)


@triton.jit
def _survivors(alive: Block, beats: Block) -> Block:
    """Run the greedy rule within a chunk. Each round settles one more box at least, and often all."""
    survives = alive
    changes = tl.full((), 1, tl.int32)
    while changes > 0:
        revised = alive & (tl.max((beats & survives[:, None]).to(tl.int32), 0) == 0)
        changes = tl.sum((revised != survives).to(tl.int32))
        survives = revised
    return survives


@kernel
def _strike(
    boxes: Pointer,
    groups: Pointer,
    offsets: Pointer,
    struck: Pointer,
    kept: Pointer,
    lengths: Pointer,
    limit: int,
    threshold: float,
    exponent: float,
    slab_start: int,
    chunks: int,
    shares: int,
    KIND: tl.constexpr,
    CHUNK: tl.constexpr,
    RIVALS: tl.constexpr,
) -> None:
    """Compare one chunk of the slab with one share of the kept boxes."""
    image, share = tl.program_id(0) // (chunks * shares), tl.program_id(0) % shares
    first = tl.load(offsets + image)
    stop = tl.load(offsets + image + 1)
    length = tl.load(lengths + image)
    start = first + slab_start + tl.program_id(0) // shares % chunks * CHUNK
    if (start < stop) & (length < limit):
        index = start + tl.arange(0, CHUNK)
        chunk = _load_entries(boxes, groups, index[None, :], (index < stop)[None, :], KIND)
        suppressed = _suppressed(
            boxes,
            groups,
            kept + first,
            share * RIVALS,
            length,
            shares * RIVALS,
            chunk,
            threshold,
            exponent,
            KIND,
            RIVALS,
        )
        tl.store(struck + index, 1, suppressed & (index < stop))


@triton.jit
def _load_entries(boxes: Pointer, groups: Pointer, index: Block, mask: Block, KIND: tl.constexpr) -> Blocks:
    """Return boxes with their group as a last member, which is -1 where `mask` is false."""
    group = tl.load(groups + index, mask, -1)
    if KIND == "oriented":
        x, y, half_width, half_height, cos, sin = load_rectangle(boxes, index, mask)
        entries = x, y, half_width, half_height, cos, sin, group
    else:
        left, top, right, bottom = load_box(boxes, index, mask)
        entries = left, top, right, bottom, group  # type: ignore[assignment]
    return entries


@triton.jit
def _suppressed(
    boxes: Pointer,
    groups: Pointer,
    kept: Pointer,
    first: Block,
    stop: Block,
    step: Block,
    chunk: Blocks,
    threshold: Block,
    exponent: Block,
    KIND: tl.constexpr,
    RIVALS: tl.constexpr,
) -> Block:
    """Return which boxes of the chunk are suppressed by blocks of the kept list, from `first` to `stop`."""
    beaten = tl.full((RIVALS, chunk[0].shape[1]), 0, tl.int1)
    for start in range(first, stop, step):
        place = start + tl.arange(0, RIVALS)[:, None]
        rivals = _load_entries(boxes, groups, tl.load(kept + place, place < stop, 0), place < stop, KIND)
        beaten |= _beats(rivals, chunk, threshold, exponent, KIND)
    return tl.max(beaten.to(tl.int32), 0) > 0


@triton.jit
def _beats(rivals: Blocks, chunk: Blocks, threshold: Block, exponent: Block, KIND: tl.constexpr) -> Block:
    if KIND == "oriented":
        beats = may_exceed(rivals, chunk, threshold) & (rivals[6] == chunk[6])
        if tl.max(beats.to(tl.int32)) > 0:
            beats &= exact_iou(rivals, chunk).to(tl.float32) > threshold
    else:
        score = iou_of(rivals, chunk)
        if KIND == "diou":
            x, y = centre_gap(rivals, chunk)
            width, height = hull_sides(rivals, chunk)
            penalty = tl.div_rn(x * x + y * y, width * width + height * height)
            score -= tl.where(exponent == 1, penalty, tl.exp2(exponent * tl.log2(penalty)))
        beats = (score > threshold) & (rivals[4] == chunk[4])
    return beats
