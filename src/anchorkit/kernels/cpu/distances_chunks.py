"""Reads the distances that a head predicts at chosen anchors, and writes their gradients.

The anchors are taken a chunk at a time and copied side by side, so that the softmax over the bins vectorises
across anchors whatever the maps' strides. Each step is a small kernel that Python calls, so that decoding,
the losses and the gradients share its machine code. Python holds the GIL between steps, so it does little.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np
from numpy import float32

from anchorkit.geometry.boxes import centres_and_sides
from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.points import LAST_BIN_MARGIN
from anchorkit.kernels.cpu.compiler import Array, bare_kernel, prefetch, uncounted_kernel
from anchorkit.kernels.cpu.floats import ONE, ZERO, exp, load, log, store
from anchorkit.kernels.cpu.threads import KernelJob, run
from anchorkit.kernels.cpu.views import Head, row_start
from anchorkit.kernels.reference.dense import anchor_boxes

# A multiple of 16, but not a power of two, whose rows would share cache sets.
_CHUNK = 1040
_NEGLIGIBLE = float32(-40)  # A bin's distance below the best is capped here, to avoid subnormals.
_CACHED_GRIDS = 8
_QUARTER = float32(0.25)

Result = TypeVar("Result")


class Chunk(NamedTuple):
    """Some anchors of one map, n in all."""

    level: int  # the map's place in its list
    images: Array  # (n,) int64
    anchors: Array  # (n,) int64, among all the maps' anchors


def for_each_chunk(
    levels: list[Head], chosen: Array, work: Callable[[Chunk], Result], nanoseconds: float
) -> list[Result]:
    """Call `work` on chunks of the (B, A) bool `chosen` anchors, and return its results in their order.

    Args:
        nanoseconds: the rough cost of one anchor.
    """
    chunks = []
    total = 0
    for level, head in enumerate(levels):
        count = head.cells * head.per_cell
        places = np.flatnonzero(chosen[:, head.first : head.first + count])
        images = places // count
        anchors = places - images * count + head.first
        total += len(places)
        for start in range(0, len(places), _CHUNK):
            chunks.append(Chunk(level, images[start : start + _CHUNK], anchors[start : start + _CHUNK]))
    results: dict[int, Result] = {}

    def do(start: int, stop: int) -> None:
        with np.errstate(all="ignore"):  # A diverged head gives infinities, which pass on as in PyTorch.
            for index in range(start, stop):
                results[index] = work(chunks[index])

    run(KernelJob(do, len(chunks), nanoseconds * total, ()))
    return [results[index] for index in range(len(chunks))]


def weighted_sums(chunk: Chunk, weights: Array, terms: list[Array], batch_size: int) -> Array:
    """Return (T, B) float64: by image, the sums of T of the chunk's (n,) terms times its (n,) weights."""
    sums = np.zeros((len(terms), batch_size))
    for values, row in zip(terms, sums, strict=True):
        _add_by_image(chunk.images, weights, values, row)
    return sums


def anchor_frames(grid: GridTables) -> Array:
    """Return (A, 4) float32: each anchor's centre x and y, width and height. It is shared between calls."""
    slot = _slot(grid.edges.numpy().tobytes(), grid.layout.numpy().tobytes())
    if not slot:
        slot.append(np.concatenate(centres_and_sides(anchor_boxes(grid)), axis=1))
    return slot[0]


@functools.lru_cache(_CACHED_GRIDS)
def _slot(edges: bytes, layout: bytes) -> list[Array]:
    return []


def read_columns(head: Head, chunk: Chunk) -> Array:
    """Return the chunk's outputs as (K, n) float32."""
    columns = np.empty((head.width, len(chunk.anchors)), float32)
    _gather(head, chunk.images, chunk.anchors, np.empty(len(chunk.anchors), np.uint64), columns)
    return columns


def write_columns(head: Head, chunk: Chunk, columns: Array) -> None:
    """Write (K, n) float32 to the chunk's places in a map."""
    _scatter(head, chunk.images, chunk.anchors, np.empty(len(chunk.anchors), np.uint64), columns)


class Distances:
    """A chunk's predicted distances, from a map of 4 · bins columns.

    Attributes:
        means: (4, n) float32: left, top, right and bottom, in anchor sides.
    """

    def __init__(self, head: Head, chunk: Chunk) -> None:
        self._chunk = chunk
        self._outputs = self.means = read_columns(head, chunk)
        self._has_bins = head.width > 4
        if self._has_bins:
            rows = np.empty((9, len(chunk.anchors)), float32)
            self.means, self._log_totals = rows[:4], rows[4:8]
            _summarise(self._outputs, self.means, self._log_totals, rows[8])

    def errors(self, wanted: Array, frames: Array, input_sides: tuple[int, int]) -> Array:
        """Return (n,): the coder's `distance_loss` for the (4, n) float32 `wanted` distances.

        Args:
            frames: what `anchor_frames` returns.
            input_sides: the input's width and height.
        """
        if not self._has_bins:
            return (np.abs(self.means - wanted) * self._fractions(frames, input_sides)).sum(axis=0) / 4
        errors = np.zeros(wanted.shape[1], float32)
        _add_cross_entropies(self._outputs, self._log_totals, wanted, errors)
        return errors

    def write_gradients(
        self,
        gradient: Head,
        by_means: Array,
        by_errors: Array,
        wanted: Array,
        frames: Array,
        input_sides: tuple[int, int],
    ) -> None:
        """Write the outputs' gradients, given those of the (4, n) `means` and the (n,) `errors`.

        This uses up the outputs, so ask for the errors first.
        """
        if self._has_bins:
            columns = self._outputs
            _differentiate(columns, self.means, self._log_totals, wanted, by_means, by_errors)
        else:
            slopes = np.sign(self.means - wanted) * self._fractions(frames, input_sides)
            columns = by_means + by_errors / 4 * slopes
        write_columns(gradient, self._chunk, np.ascontiguousarray(columns))

    def _fractions(self, frames: Array, input_sides: tuple[int, int]) -> Array:
        """Return (4, n): each distance's unit, as a fraction of the input."""
        fractions = (frames[self._chunk.anchors, 2:] / np.array(input_sides, float32)).T
        return np.concatenate([fractions, fractions])


@bare_kernel
def _add_by_image(images: Array, weights: Array, values: Array, sums: Array) -> None:
    for place in range(len(images)):
        sums[images[place]] += weights[place] * values[place]


@bare_kernel
def _gather(head: Head, images: Array, anchors: Array, starts: Array, columns: Array) -> None:
    values, step = head.values, head.column_stride
    width, count = columns.shape
    for place in range(count):
        starts[place] = row_start(head, images[place], anchors[place])
    if step == 1:
        for place in range(count):
            for column in range(width):
                columns[column, place] = load(values, starts[place] + np.uint64(column))
        return
    for column in range(width):
        plane = np.uint64(column * step)
        for place in range(count):
            # There are too many planes for the processor's own prefetching to follow. The hint also keeps
            # LLVM from using gather instructions, which are slower than single loads.
            prefetch(values, np.int64(starts[place]) + (column + 1) * step)
            columns[column, place] = load(values, plane + starts[place])


@bare_kernel
def _scatter(head: Head, images: Array, anchors: Array, starts: Array, columns: Array) -> None:
    values, step = head.values, head.column_stride
    width, count = columns.shape
    for place in range(count):
        starts[place] = row_start(head, images[place], anchors[place])
    if step == 1:
        for place in range(count):
            for column in range(width):
                store(values, starts[place] + np.uint64(column), columns[column, place])
        return
    for column in range(width):
        plane = np.uint64(column * step)
        for place in range(count):
            prefetch(values, np.int64(starts[place]) + (column + 1) * step)
            store(values, plane + starts[place], columns[column, place])


@uncounted_kernel
def _summarise(logits: Array, means: Array, log_totals: Array, totals: Array) -> None:
    """Fill the (4, n) means of each side's softmax, and the logs of the sums of its exponentials."""
    bins, count = len(logits) // 4, len(totals)
    for side in range(4):
        highest, mean = log_totals[side], means[side]
        for place in range(count):
            highest[place] = -np.inf
            mean[place] = 0
            totals[place] = 0
        for value in range(bins):
            row = logits[side * bins + value]
            for place in range(count):
                highest[place] = row[place] if row[place] > highest[place] else highest[place]
        for value in range(bins):
            row = logits[side * bins + value]
            for place in range(count):
                gap = row[place] - highest[place]
                power = exp(_NEGLIGIBLE if gap < _NEGLIGIBLE else gap)
                totals[place] += power
                mean[place] += float32(value) * power
        for place in range(count):
            highest[place] += log(totals[place])
            mean[place] /= totals[place]


@bare_kernel
def _add_cross_entropies(logits: Array, log_totals: Array, wanted: Array, errors: Array) -> None:
    """Add to `errors` the mean, over the sides, of the cross-entropy on the two bins around each distance."""
    bins = len(logits) // 4
    last = float32(bins - 1 - LAST_BIN_MARGIN)
    for side in range(4):
        for place in range(len(errors)):
            target = wanted[side, place]
            target = (target if target < last else last) if target > ZERO else ZERO
            lower = np.int64(target)
            share = target - float32(lower)
            below = log_totals[side, place] - logits[side * bins + lower, place]
            above = log_totals[side, place] - logits[side * bins + lower + 1, place]
            errors[place] += _QUARTER * ((ONE - share) * below + share * above)


@uncounted_kernel
def _differentiate(
    logits: Array, means: Array, log_totals: Array, wanted: Array, by_means: Array, by_errors: Array
) -> None:
    """Replace the logits by their gradients, given those of the means and of the mean cross-entropy."""
    bins = len(logits) // 4
    last = float32(bins - 1 - LAST_BIN_MARGIN)
    for column in range(len(logits)):
        side, value = column // bins, float32(column % bins)
        row = logits[column]
        for place in range(len(row)):
            gap = row[place] - log_totals[side, place]
            share = exp(_NEGLIGIBLE if gap < _NEGLIGIBLE else gap)
            target = wanted[side, place]
            target = (target if target < last else last) if target > ZERO else ZERO
            nearness = ONE - abs(target - value)
            through_mean = by_means[side, place] * share * (value - means[side, place])
            surplus = share - (nearness if nearness > 0 else ZERO)
            row[place] = through_mean + _QUARTER * by_errors[place] * surplus
