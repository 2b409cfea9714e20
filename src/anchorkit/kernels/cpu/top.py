"""Selects the top k values while streaming through them, with no sort.

Each value becomes a key (see `keys`). Keys above the current threshold, the *bar*, go into a buffer of 2k.
When it fills, the best k stay, and the lowest of them is the new bar.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.kernels.cpu.compiler import Array, inline, kernel, prefetch_span
from anchorkit.kernels.cpu.floats import load
from anchorkit.kernels.cpu.keys import LAST_INDEX, index_of, keep_highest, sort_key, value_of
from anchorkit.kernels.cpu.softmax import anchor_softmax, background_loss
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import Head, dense, heads, is_rows
from anchorkit.kernels.types import Maps

_LOWEST_KEY = np.iinfo(np.int64).min
_PART = 2**21  # values that one thread scans at a time
_BLOCK = 256  # values that one vectorised test can rule out


def select_top(maps: Maps, threshold: float, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `reference.select_top` with Numba."""
    maps, images = dense(maps), maps[0].shape[0]
    levels = heads(maps)
    jobs = []
    found = []
    for view, head in zip(maps, levels, strict=True):
        if head.size > LAST_INDEX:
            raise AnchorkitError(
                f"A level has {head.size:,} logits for each image, more than the limit of {LAST_INDEX:,}."
            )
        parts = -(-head.size // _PART)
        keys = np.empty((images, parts, min(count, head.size, _PART)), np.int64)
        found.append((keys, np.empty((images, parts), np.int64)))
        cost = 0.15 * view.numel() + 10 * keys.size
        jobs.append(
            KernelJob(_scan, images * parts, cost, (head, is_rows(view), float32(threshold), *found[-1]))
        )
    run(*jobs)

    per_image = sum(head.size for head in levels)
    levels_found = zip(found, levels, strict=True)
    return _in_order(
        [_merge(*level, count, head.first * head.width, per_image) for level, head in levels_found], per_image
    )


def select_per_class(logits: Maps, threshold: float, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Compute `reference.select_per_class` with Numba."""
    # No class can pass unless the background leaves that much probability, which rules out most anchors.
    losses = background_loss(logits).numpy()
    gate = float32(-math.log1p(-0.999 * threshold) - 1e-4)
    images, anchors = losses.shape
    classes = logits[0].shape[3]
    count = min(count, anchors)
    keys = np.empty((images, classes, 2 * count), np.int64)
    sizes = np.zeros((images, classes), np.int64)
    bars = np.full((images, classes), threshold, float32)
    for head in heads(logits):  # one after another, since they fill the same buffers
        run(
            KernelJob(
                _scan_classes, images, 0.5 * images * head.size, (head, losses, gate, keys, sizes, bars)
            )
        )
    return _in_order(
        [_merge(keys.reshape(sizes.size, 1, -1), sizes.reshape(-1, 1), count, 0, anchors)], anchors
    )


def _in_order(merged: list[tuple[Array, Array]], row_length: int) -> tuple[Tensor, Tensor, Tensor]:
    places, values = map(np.concatenate, zip(*merged, strict=True))
    order = places.argsort()
    rows, indices = np.divmod(places[order], row_length)
    return torch.from_numpy(rows), torch.from_numpy(indices), torch.from_numpy(values[order])


@kernel
def _scan(start: int, stop: int, head: Head, rows: bool, threshold: Any, best: Array, counts: Array) -> None:
    """Keep each unit's best keys. A unit is one part of one image's values, in memory order."""
    count = best.shape[2]
    total = head.cells * head.per_cell * head.width
    keys = np.empty(2 * count + _BLOCK, np.int64)
    for unit in range(start, stop):
        image, part = divmod(unit, best.shape[1])
        values = head.values[image * head.image_stride :][:total]
        size = 0
        bar = threshold
        bar_key = _LOWEST_KEY
        for first in range(part * _PART, min((part + 1) * _PART, total), _BLOCK):
            block = values[first : first + _BLOCK]
            prefetch_span(block, 4 * _BLOCK, _BLOCK)
            if not _reaches(block, bar):
                continue
            for place in range(len(block)):
                value = load(block, place)
                if value >= bar and value > threshold:
                    index = first + place
                    if not rows:
                        channel, cell = divmod(index, head.cells)
                        index = cell * head.per_cell * head.width + channel
                    keys[size] = sort_key(value, index)
                    size += keys[size] > bar_key
            if size > 2 * count:
                size = keep_highest(keys, size, count)
                bar = value_of(keys[count - 1])
                bar_key = keys[count - 1]
        counts[image, part] = size = keep_highest(keys, size, count)
        for place in range(size):
            best[image, part, place] = keys[place]


@kernel
def _scan_classes(
    start: int, stop: int, head: Head, losses: Array, gate: Any, keys: Array, sizes: Array, bars: Array
) -> None:
    count = keys.shape[2] // 2
    probabilities = np.empty(head.width, float32)
    for image in range(start, stop):
        for anchor in range(head.first, head.first + head.cells * head.per_cell):
            if losses[image, anchor] < gate:
                continue
            anchor_softmax(head, image, anchor, 0, probabilities)
            for column in range(1, head.width):
                if probabilities[column] > bars[image, column]:  # anchors come in order, so a tie loses
                    keys[image, column, sizes[image, column]] = sort_key(probabilities[column], anchor)
                    sizes[image, column] += 1
                    if sizes[image, column] == 2 * count:
                        sizes[image, column] = keep_highest(keys[image, column], 2 * count, count)
                        bars[image, column] = value_of(keys[image, column, count - 1])


@inline
def _reaches(block: Array, bar: Any) -> bool:
    found = False
    for place in range(len(block)):
        found |= load(block, place) >= bar
    return found


@kernel
def _merge(best: Array, counts: Array, count: int, first_index: int, per_image: int) -> tuple[Array, Array]:
    """Return the places in the batch, and the values, of each image's best among its parts' best."""
    keys = np.empty(counts.sum(), np.int64)
    total = 0
    places, values = np.empty_like(keys), np.empty(len(keys), float32)
    for image in range(len(best)):
        size = 0
        for part in range(best.shape[1]):
            for place in range(counts[image, part]):
                keys[size] = best[image, part, place]
                size += 1
        for place in range(keep_highest(keys, size, count)):
            places[total] = image * per_image + first_index + index_of(keys[place])
            values[total] = value_of(keys[place])
            total += 1
    return places[:total], values[:total]
