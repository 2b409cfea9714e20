"""Selects the highest values of each map, by radix selection.

Each candidate has a key of its own: its value's bits, then its index counted backwards. A *segment* is one
map of one image. Each pass counts a segment's keys by their next byte, and the next pass raises the segment's
cut from those counts, until just the wanted number lie at or above it. The CPU waits once, after the first
pass, for the size of the result. If no segment has too many candidates, that pass is the only one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.kernels.gpu.keys import count_digits, ordered
from anchorkit.kernels.gpu.launch import Block, Blocks, Pointer, blocks, kernel
from anchorkit.kernels.gpu.tiles import Tiling, column_block, find_rows, find_tile
from anchorkit.kernels.reference.top import probabilities_by_class
from anchorkit.kernels.types import Maps

# A segment's tally of one pass: a count for each byte, the cut so far, and how many keys lie above the bins.
BINS = tl.constexpr(256)
CUT, ABOVE, TALLY_WIDTH = map(tl.constexpr, range(256, 259))

# Up to this many keys of a block are counted by an atomic each. More would queue on the same few bins.
SPARSE = tl.constexpr(32)

# The bits of a float32 that tell apart the values of each dtype, in whole bytes.
_VALUE_BITS = {torch.bfloat16: 16, torch.float16: 24}


def select_top(maps: Maps, threshold: float, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `reference.select_top` with Triton."""
    tiling = Tiling(maps)
    device = maps[0].device
    per_image = tiling.anchors * tiling.columns
    if per_image > 2**32:
        raise AnchorkitError(f"An image has {per_image:,} scores, past the GPU kernels' limit of {2**32:,}.")
    bits = _VALUE_BITS.get(tiling.maps[0].dtype, 32), 8 * blocks((per_image - 1).bit_length(), 8)
    count, shifts = min(max(count, 0), per_image), range(sum(bits) - 8, -1, -8)
    segments = tiling.batch_size * len(maps)
    peaks = tiling.new_sums()
    tallies = peaks.new_zeros((len(shifts), segments, TALLY_WIDTH.value), dtype=torch.int64)
    rule = threshold, count, *bits

    tiling.launch(_count, peaks, None, tallies[0], shifts[0], *rule)
    candidates = tallies[0].sum(dim=1)
    known = candidates.cpu().tolist()
    total = sum(min(number, count) for number in known)
    images, codes = (torch.empty(total, dtype=torch.int64, device=device) for _ in range(2))
    values = torch.empty(total, dtype=torch.float32, device=device)
    if not total:
        return images, codes, values

    last = len(shifts) - 1 if max(known) > count else 0
    for step in range(1, last + 1):
        tiling.launch(_count, peaks, tallies[step - 1], tallies[step], shifts[step], *rule)
    cursors = candidates.clamp_(max=count).cumsum(0)
    tiling.launch(_collect, peaks, tallies[last], cursors, images, codes, values, shifts[last], *rule)
    codes, order = codes.sort()
    return images, codes % per_image, values[order]


def select_per_class(logits: Maps, threshold: float, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `reference.select_per_class`: PyTorch's softmax, then `select_top` on each class."""
    return select_top([probabilities_by_class(logits)], threshold, count)


@triton.jit
def _key(value: Block, index: Block, value_bits: Block, index_bits: Block) -> Block:
    leading = (ordered(value).to(tl.int64) >> (32 - value_bits)) + 1
    return ((leading << index_bits) - 1 - index).to(tl.uint64, bitcast=True)


@triton.jit
def _reaches(peak: Block, cut: Block, threshold: Block, value_bits: Block, index_bits: Block) -> Block:
    """Return whether a tile may hold a key at or above the cut."""
    return (peak > threshold) & (_key(peak, 0, value_bits, index_bits) >= cut.to(tl.uint64, bitcast=True))


@triton.jit
def _raise_cut(tally: Pointer, shift: Block, count: Block) -> Blocks:
    """Return the cut with its byte at `shift`, how many keys certainly lie above it, and whether it is final.

    A final cut's tally is empty in later passes, which then leave it as it is.
    """
    bins = tl.arange(0, BINS)
    counts, above = tl.load(tally + bins), tl.load(tally + ABOVE)
    from_here_up = above + tl.sum(counts) - tl.cumsum(counts, 0) + counts
    digit = tl.max(tl.where(from_here_up >= count, bins, 0))
    above += tl.sum(tl.where(bins > digit, counts, 0))
    cut = tl.load(tally + CUT) | (digit.to(tl.int64) << shift)
    return cut, above, above + tl.load(tally + digit) <= count


@kernel
def _count(
    maps: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    peaks: Pointer,
    earlier: Pointer,
    tallies: Pointer,
    shift: int,
    threshold: float,
    count: tl.int64,
    value_bits: int,
    index_bits: int,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Count the byte at `shift` of keys that share the cut's higher bytes. A first pass has no `earlier`."""
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    rows, stride = find_rows(maps, table, spot)
    place = (spot[0] * len(sizes) + spot[1]) * TALLY_WIDTH
    if earlier is None:
        peak = _highest(rows, stride, present, columns, WIDTH, AXIS)
        tl.store(peaks + tl.program_id(0), peak)
        cut = tl.full((), 0, tl.int64)
        live = peak > threshold
    else:
        peak, cut = tl.load(peaks + tl.program_id(0)), tl.load(earlier + place + CUT)
        live = _reaches(peak, cut, threshold, value_bits, index_bits)
        if live:
            # Some tile of a segment reaches its cut, and all that do store the same.
            cut, above, final = _raise_cut(earlier + place, shift + 8, count)
            tl.store(tallies + place + CUT, cut)
            tl.store(tallies + place + ABOVE, above)
            live = ~final & _reaches(peak, cut, threshold, value_bits, index_bits)

    if live:
        for start in range(0, columns, WIDTH):
            column = column_block(start, WIDTH, AXIS)
            value = tl.load(rows + column * stride, present & (column < columns), float("-inf")).to(
                tl.float32
            )
            key = _key(value, anchor.to(tl.int64) * columns + column, value_bits, index_bits)
            digit = (key ^ cut.to(tl.uint64, bitcast=True)) >> tl.cast(shift, tl.uint64)
            _tally(tallies + place, digit.to(tl.int32), (value > threshold) & (digit < BINS))


@triton.jit
def _highest(
    rows: Pointer, stride: Block, present: Block, columns: Block, WIDTH: tl.constexpr, AXIS: tl.constexpr
) -> Block:
    peak = tl.full((rows + column_block(0, WIDTH, AXIS)).shape, float("-inf"), tl.float32)
    for start in range(0, columns, WIDTH):
        column = column_block(start, WIDTH, AXIS)
        value = tl.load(rows + column * stride, present & (column < columns), float("-inf")).to(tl.float32)
        peak = tl.where(value > peak, value, peak)
    return tl.max(peak)


@triton.jit
def _tally(histogram: Pointer, digit: Block, member: Block) -> None:
    digit = tl.where(member, digit, 0)
    if tl.sum(member.to(tl.int32)) <= SPARSE:
        tl.atomic_add(histogram + digit, 1, member, sem="relaxed")
    else:
        counts = count_digits(tl.reshape(digit, digit.numel), tl.reshape(member, member.numel), BINS)
        tl.atomic_add(histogram + tl.arange(0, BINS), counts.to(tl.int64), counts > 0, sem="relaxed")


@kernel
def _collect(
    maps: Pointer,
    table: Blocks,
    sizes: Blocks,
    tiles: int,
    anchors: int,
    columns: int,
    peaks: Pointer,
    tallies: Pointer,
    cursors: Pointer,
    images: Pointer,
    codes: Pointer,
    values: Pointer,
    shift: int,
    threshold: float,
    count: tl.int64,
    value_bits: int,
    index_bits: int,
    ANCHORS: tl.constexpr,
    WIDTH: tl.constexpr,
    AXIS: tl.constexpr,
    BY_SLOT: tl.constexpr,
) -> None:
    """Fill each segment's part of the result from its end, in any order. A code is image · A · K + index."""
    spot, anchor, present = find_tile(sizes, tiles, ANCHORS, AXIS, BY_SLOT)
    segment = spot[0] * len(sizes) + spot[1]
    tally = tallies + segment * TALLY_WIDTH
    peak = tl.load(peaks + tl.program_id(0))
    if _reaches(peak, tl.load(tally + CUT), threshold, value_bits, index_bits):
        cut = _raise_cut(tally, shift, count)[0].to(tl.uint64, bitcast=True)
        rows, stride = find_rows(maps, table, spot)
        for start in range(0, columns, WIDTH):
            column = column_block(start, WIDTH, AXIS)
            value = tl.load(rows + column * stride, present & (column < columns), float("-inf")).to(
                tl.float32
            )
            index = anchor.to(tl.int64) * columns + column
            selected = (value > threshold) & (_key(value, index, value_bits, index_bits) >= cut)
            cursor = tl.broadcast_to(cursors + segment, index.shape)
            place = tl.atomic_add(cursor, -1, selected, sem="relaxed") - 1
            selected &= place >= 0
            tl.store(images + place, spot[0], selected)
            tl.store(codes + place, spot[0] * anchors * columns + index, selected)
            tl.store(values + place, value, selected)
