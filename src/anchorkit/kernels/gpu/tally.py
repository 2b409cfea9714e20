"""Counts each box's positive anchors, with one launch over the matches and one over the boxes."""

import triton.language as tl
from torch import Tensor

from anchorkit.geometry.size_bands import SIZE_EDGES
from anchorkit.kernels.gpu.boxes import area
from anchorkit.kernels.gpu.launch import Blocks, Pointer, block_size, blocks, dense, kernel, launch
from anchorkit.kernels.gpu.windows import load_objects
from anchorkit.kernels.types import Targets

BANDS = tl.constexpr(len(SIZE_EDGES) + 1)


def tally_positives(matched: Tensor, paired: Tensor | None, targets: Targets, num_classes: int) -> Tensor:
    """Compute `reference.tally_positives` with Triton."""
    count = targets.boxes.shape[0]
    cells = num_classes * BANDS.value * 3
    counters = targets.labels.new_zeros(cells + count)  # the table, and then each box's positives
    source = matched if paired is None else paired
    size = block_size(1024, source.numel(), 2**16)
    launch(
        _count_positives,
        blocks(source.numel(), size) if count else 0,
        *dense(source, targets.offsets if paired is None else None),
        *(counters[cells:], source.numel(), matched.shape[1]),
        BLOCK=size,
    )
    size = block_size(128, count, 2**14)
    launch(
        _count_boxes,
        blocks(count, size),
        *dense(targets.boxes, targets.labels, targets.images, targets.roles),
        *(counters[cells:], counters, count, tuple(map(float, SIZE_EDGES))),
        BLOCK=size,
    )
    return counters[:cells].view(num_classes, -1, 3)


@kernel
def _count_positives(
    source: Pointer, offsets: Pointer, positives: Pointer, total: int, anchors: int, BLOCK: tl.constexpr
) -> None:
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    box = tl.load(source + place, place < total, -1).to(tl.int64)
    positive = box >= 0
    if offsets is not None:
        box += tl.load(offsets + place // anchors, positive, 0)
    tl.atomic_add(positives + box, 1, positive, sem="relaxed")


@kernel
def _count_boxes(
    boxes: Pointer,
    labels: Pointer,
    images: Pointer,
    roles: Pointer,
    positives: Pointer,
    table: Pointer,
    count: int,
    edges: Blocks,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    box, _, usable = load_objects(boxes, images, roles, index, count)
    row = tl.load(labels + index, usable, 0) * BANDS
    for edge in tl.static_range(BANDS - 1):
        row += (area(box) >= edges[edge] * edges[edge]).to(tl.int64)
    found = tl.load(positives + index, usable, 0)
    tl.atomic_add(table + row * 3, 1, usable, sem="relaxed")
    tl.atomic_add(table + row * 3 + 1, 1, usable & (found == 0), sem="relaxed")
    tl.atomic_add(table + row * 3 + 2, found, usable, sem="relaxed")
