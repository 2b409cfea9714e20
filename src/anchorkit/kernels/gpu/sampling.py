"""Keeps the anchors of highest priority by radix selection: four passes find the cut, a byte at a time.

A *pool* is one image's positives or its background. It is split into SPANS runs of anchors, with a program
for each. Every program writes a histogram of its own, and reads only those of earlier launches.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.kernels.gpu.boxes import BACKGROUND, IGNORED
from anchorkit.kernels.gpu.keys import count_digits, ordered
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, block_size, blocks, dense, kernel, launch

BYTES, BINS = tl.constexpr(4), tl.constexpr(256)


def subsample(matched: Tensor, priority: Tensor, quotas: Tensor) -> Tensor:
    """Compute `reference.subsample` with Triton."""
    batch_size, anchors = matched.shape
    result = torch.empty_like(matched, memory_format=torch.contiguous_format)
    spans, size = block_size(16, 1, 1), block_size(1024, anchors, 2**18)
    programs = 2 * batch_size * spans if anchors else 0
    histograms = result.new_empty((2 * batch_size, BYTES.value, spans, BINS.value), dtype=torch.int32)
    inputs = *dense(matched, priority, quotas), histograms, anchors, blocks(anchors, spans)
    for known in range(BYTES.value):
        launch(_count, programs, *inputs, known, SPANS=spans, ANCHORS=size, num_warps=8)
    launch(_keep, programs, *inputs, result, SPANS=spans, ANCHORS=size, num_warps=8)
    return result


@triton.jit
def _find_cut(quotas: Pointer, histograms: Pointer, known: Block, SPANS: tl.constexpr) -> Blocks:
    """Return the cut's first `known` bytes, and how many keys that begin with them the pool has room for.

    The third value is how many such keys lie in earlier spans. A pool within its quota gets a cut of 0.
    """
    pool, span = tl.program_id(0) // SPANS, tl.program_id(0) % SPANS
    spans, bins = tl.arange(0, SPANS)[:, None], tl.arange(0, BINS)[None, :]
    room = tl.minimum(tl.load(quotas + pool), 2**31 - 1).to(tl.int32)
    cut, earlier = tl.full((), 0, tl.int64), tl.full((), 0, tl.int32)
    for byte in range(known):
        counts = tl.load(histograms + ((pool.to(tl.int64) * BYTES + byte) * SPANS + spans) * BINS + bins)
        totals = tl.sum(counts, 0, keep_dims=True)
        from_here_up = tl.sum(totals) - tl.cumsum(totals, 1) + totals
        digit = tl.max(tl.where(from_here_up >= room, bins, 0))
        room -= tl.sum(tl.where(bins > digit, totals, 0))
        earlier = tl.sum(tl.where((bins == digit) & (spans < span), counts, 0))
        cut = cut * BINS + digit
    return cut, room, earlier


@triton.jit
def _load_pool(
    matched: Pointer, priority: Pointer, place: Block, present: Block, is_background: Block
) -> Blocks:
    match = tl.load(matched + place, present, IGNORED)
    member = tl.where(is_background, match == BACKGROUND, match >= 0)
    return match, member, ordered(tl.load(priority + place, member, 0)).to(tl.int64)


@triton.jit
def _find_span(anchors: Block, length: Block, SPANS: tl.constexpr) -> Blocks:
    """Return where this program's image starts, its span's ends, and whether its pool is background."""
    pool, first = tl.program_id(0) // SPANS, tl.program_id(0) % SPANS * length
    return (pool // 2).to(tl.int64) * anchors, first, tl.minimum(first + length, anchors), pool % 2 == 1


@kernel
def _count(
    matched: Pointer,
    priority: Pointer,
    quotas: Pointer,
    histograms: Pointer,
    anchors: int,
    length: int,
    known: int,
    SPANS: tl.constexpr,
    ANCHORS: tl.constexpr,
) -> None:
    """Count the next byte of the keys that share the cut's `known` bytes."""
    cut, _room, _earlier = _find_cut(quotas, histograms, known, SPANS)
    row, first, stop, is_background = _find_span(anchors, length, SPANS)
    counts = tl.full((BINS,), 0, tl.int32)
    for start in range(first, stop, ANCHORS):
        anchor = start + tl.arange(0, ANCHORS)
        _match, member, key = _load_pool(matched, priority, row + anchor, anchor < stop, is_background)
        leading = key >> (24 - 8 * known)
        counts += count_digits((leading % BINS).to(tl.int32), member & (leading // BINS == cut), BINS)
    pool = (tl.program_id(0) // SPANS).to(tl.int64)
    span = tl.program_id(0) % SPANS
    tl.store(histograms + ((pool * BYTES + known) * SPANS + span) * BINS + tl.arange(0, BINS), counts)


@kernel
def _keep(
    matched: Pointer,
    priority: Pointer,
    quotas: Pointer,
    histograms: Pointer,
    anchors: int,
    length: int,
    result: Pointer,
    SPANS: tl.constexpr,
    ANCHORS: tl.constexpr,
) -> None:
    cut, room, ties = _find_cut(quotas, histograms, BYTES, SPANS)
    row, first, stop, is_background = _find_span(anchors, length, SPANS)
    for start in range(first, stop, ANCHORS):
        anchor = start + tl.arange(0, ANCHORS)
        match, member, key = _load_pool(matched, priority, row + anchor, anchor < stop, is_background)
        tied = (member & (key == cut)).to(tl.int32)
        kept = member & ((key > cut) | ((key == cut) & (ties + tl.cumsum(tied, 0) <= room)))
        ties += tl.sum(tied)
        # The background's programs also write the anchors that were ignored already.
        owned = (anchor < stop) & ((match < 0) == is_background)
        tl.store(result + row + anchor, tl.where(kept, match, IGNORED), owned)
