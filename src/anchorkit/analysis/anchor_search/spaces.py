"""The anchors that a search may choose from: for each generator, those that its framework can express.

A vector holds the logarithms of a generator's D parameters. Before a vector is scored it is sorted, clipped
to its bounds and rounded, so the search returns exactly the anchors that it scored.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from anchorkit.analysis.anchor_search import bounds
from anchorkit.analysis.anchor_search.bounds import RATIO_GAP, SIZE_GAP, WIDEST_RATIO, Array, ascending
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import AnchorGenerator, ShapeAnchors, SizeRatioAnchors, SSDPriors
from anchorkit.recipes.recipe import Recipe

_OCTAVE = np.log(2)


class Space(ABC):
    """The search space of one generator's parameters.

    Attributes:
        initial: (D,) the current anchors, or the closest ones that have the requested count.
        grow, stretch: (D,) the directions that make all anchors larger, and all anchors more elongated.
        groups: the indices of the parameters that the search also moves together.
        levels: (S,) the level of each shape.
    """

    def __init__(
        self, initial: Array, grow: ArrayLike, stretch: ArrayLike, groups: list[NDArray[np.int64]]
    ) -> None:
        self.initial = self.constrain(initial[None])[0]
        self.groups = groups
        self.grow = np.asarray(grow, np.float64)
        self.stretch = np.asarray(stretch, np.float64)
        counts = self.generator(self.initial).anchors_per_cell
        self.levels = np.repeat(np.arange(len(counts)), counts)

    @abstractmethod
    def constrain(self, vectors: Array) -> Array:
        """Return the (P, D) vectors, sorted and clipped to their bounds."""

    @abstractmethod
    def sides(self, vectors: Array) -> Array:
        """Return the (P, S, 2) widths and heights of constrained vectors, in pixels."""

    @abstractmethod
    def generator(self, vector: Array) -> AnchorGenerator:
        """Return the generator of one constrained vector."""

    def jumps(self, group: NDArray[np.int64], box_sides: Array) -> Array:
        """Return (J, len(group)) distant values to try for a group, given a few boxes' (n, 2) sides."""
        return self.initial[None, group]

    def violations(self, sides: Array) -> NDArray[np.int64]:
        """Return (P,) counts of invalid anchors: by default, thin ones that torchvision rounds to zero."""
        return (sides <= 0).sum(axis=(1, 2))


class SizeRatioSpace(Space):
    """Sizes for each level, and ratios. Levels that share their ratios keep sharing them."""

    def __init__(self, recipe: Recipe, sizes: list[Array], ratios: list[Array]) -> None:
        assert isinstance(recipe.generator, SizeRatioAnchors)
        self._template = recipe.generator
        self._size_first = replace(recipe.generator, order="size-first")  # only this order broadcasts
        self._low, self._high = bounds.size_range(recipe, sizes, bounds.GRID_STRIDES)
        if all(np.array_equal(level, ratios[0]) for level in ratios):
            ratios = ratios[:1]
        sizes, in_pixels = self._size_coordinates(sizes)
        groups = _groups([*sizes, *ratios])
        self._sizes, self._ratios = groups[: len(sizes)], groups[len(sizes) :]
        initial = np.concatenate([*sizes, *ratios])
        index = np.arange(len(initial))
        super().__init__(initial, index < in_pixels, index >= self._ratios[0][0], groups)

    def constrain(self, vectors: Array) -> Array:
        ratios = [ascending(vectors[:, at], RATIO_GAP, -WIDEST_RATIO, WIDEST_RATIO) for at in self._ratios]
        return np.hstack([*self._constrained_sizes(vectors), *ratios])

    def sides(self, vectors: Array) -> Array:
        sizes, ratios = self._sizes_and_ratios(vectors)
        levels = zip(sizes, ratios * (len(sizes) // len(ratios)), self._template.strides, strict=True)
        return np.hstack(
            [
                self._size_first._sides(sizes[:, :, None], ratios[:, None], stride).reshape(
                    len(vectors), -1, 2
                )
                for sizes, ratios, stride in levels
            ]
        )

    def generator(self, vector: Array) -> AnchorGenerator:
        sizes, ratios = (
            [level[0].tolist() for level in part] for part in self._sizes_and_ratios(vector[None])
        )
        return replace(
            self._template, sizes=tuple(sizes), ratios=tuple(ratios[0] if len(ratios) == 1 else ratios)
        )

    def _sizes_and_ratios(self, vectors: Array) -> tuple[list[Array], list[Array]]:
        return self._size_values(vectors), [bounds.two_digits(vectors[:, at]) for at in self._ratios]

    def _size_coordinates(self, sizes: list[Array]) -> tuple[list[Array], int]:
        """Return the parameters that represent the sizes, and how many leading ones are in pixels."""
        return sizes, sum(map(len, sizes))

    def _constrained_sizes(self, vectors: Array) -> list[Array]:
        levels: list[Array] = []
        for at, low, high in zip(self._sizes, self._low, self._high, strict=True):
            sizes = np.sort(vectors[:, at])
            if levels:
                finer = levels[-1] if levels[-1].shape == sizes.shape else levels[-1][:, :1]
                sizes = np.maximum(sizes, finer + SIZE_GAP)
            levels.append(ascending(sizes, SIZE_GAP, low, high))
        return levels

    def _size_values(self, vectors: Array) -> list[Array]:
        return [bounds.pixels(vectors[:, at]) for at in self._sizes]


class SharedScalesSpace(SizeRatioSpace):
    """mmdetection's anchors: a base size for each level, and one list of scales and one of ratios for all."""

    def _size_coordinates(self, sizes: list[Array]) -> tuple[list[Array], int]:
        return [np.array([level[0] for level in sizes]), sizes[0][1:] - sizes[0][0]], len(sizes)

    def _constrained_sizes(self, vectors: Array) -> list[Array]:
        bases, scales = (vectors[:, at] for at in self._sizes)
        scales = ascending(scales, SIZE_GAP, SIZE_GAP, (self._high - self._low).min())
        largest = scales.max(axis=1, keepdims=True, initial=0)
        return [ascending(bases, SIZE_GAP, self._low, self._high - largest), scales]

    def _size_values(self, vectors: Array) -> list[Array]:
        bases, scales = (vectors[:, at] for at in self._sizes)
        scales = np.hstack([np.ones((len(vectors), 1)), np.exp(scales).round(2)])
        return list((bounds.pixels(bases).T[:, :, None] * scales).round(3))


class PriorSpace(Space):
    """SSD's ascending sizes, and each level's ratios."""

    def __init__(self, recipe: Recipe, ratios: list[Array]) -> None:
        assert isinstance(recipe.generator, SSDPriors)
        self._template = generator = recipe.generator
        self._input = np.array(recipe.resize.input_size[::-1], np.float64)
        self._scale = self._input / (generator.reference_size or self._input)
        sizes = np.log(generator.sizes)
        zoom = np.log(self._scale).mean()
        low, high = bounds.size_range(recipe, list(sizes[:-1, None] + zoom), bounds.GRID_STRIDES)
        self._low = np.append(low, low[-1]) - zoom
        self._high = np.append(high, max(high[-1], sizes[-1] + zoom) + SIZE_GAP) - zoom
        self._sizes, *self._ratios = groups = _groups([sizes, *ratios])
        initial = np.concatenate([sizes, *ratios])
        is_size = np.arange(len(initial)) < len(sizes)
        super().__init__(initial, is_size, ~is_size, groups)

    def constrain(self, vectors: Array) -> Array:
        ratios = [ascending(vectors[:, at], RATIO_GAP, RATIO_GAP, WIDEST_RATIO) for at in self._ratios]
        return np.hstack([ascending(vectors[:, self._sizes], SIZE_GAP, self._low, self._high), *ratios])

    def sides(self, vectors: Array) -> Array:
        sizes = bounds.pixels(vectors[:, self._sizes])
        shapes = []
        for level, at in enumerate(self._ratios):
            roots = np.sqrt(bounds.two_digits(vectors[:, at]))
            small = sizes[:, level, None]
            large = np.sqrt(small * sizes[:, level + 1, None])
            long, short = small * roots, small / roots
            widths = np.hstack([small, large, long, short])
            heights = np.hstack([small, large, short, long])
            shapes.append(np.stack([widths, heights], axis=-1))
        sides = np.hstack(shapes) * self._scale
        return np.minimum(sides, self._input) if self._template.cap_sides else sides

    def generator(self, vector: Array) -> AnchorGenerator:
        ratios = tuple(bounds.two_digits(vector[at]).tolist() for at in self._ratios)
        return replace(self._template, sizes=bounds.pixels(vector[self._sizes]).tolist(), ratios=ratios)


class ShapeSpace(Space):
    """YOLO's free widths and heights, which go to the levels in order of area."""

    def __init__(self, recipe: Recipe, shapes: Array, counts: Sequence[int]) -> None:
        assert isinstance(recipe.generator, ShapeAnchors)
        self._template = recipe.generator
        self._whole_pixels = recipe.framework == "darknet"
        self._splits = np.cumsum(counts)[:-1]
        sizes = np.split(np.sort(shapes.mean(axis=1)), self._splits)
        low, high = bounds.size_range(recipe, sizes, bounds.YOLO_STRIDES)
        self._low, self._high = np.repeat(low, counts), np.repeat(high, counts)
        taller = np.tile([-0.5, 0.5], len(shapes))
        super().__init__(shapes.ravel(), np.ones(shapes.size), taller, _groups(list(shapes)))

    def constrain(self, vectors: Array) -> Array:
        shapes = vectors.reshape(len(vectors), -1, 2)
        shapes = _sorted_by(shapes, shapes.sum(axis=2))
        sizes = shapes.mean(axis=2)
        half_log_ratio = (shapes[..., 1] - sizes).clip(-WIDEST_RATIO / 2, WIDEST_RATIO / 2)
        sizes = sizes.clip(self._low, self._high)
        return np.stack([sizes - half_log_ratio, sizes + half_log_ratio], axis=-1).reshape(len(vectors), -1)

    def sides(self, vectors: Array) -> Array:
        shapes = vectors.reshape(len(vectors), -1, 2)
        sides = np.exp(shapes).round().clip(min=1) if self._whole_pixels else bounds.pixels(shapes)
        return _sorted_by(sides, sides.prod(axis=2))

    def generator(self, vector: Array) -> AnchorGenerator:
        levels = np.split(self.sides(vector[None])[0], self._splits)
        return replace(self._template, shapes=tuple(level.tolist() for level in levels))

    def jumps(self, group: NDArray[np.int64], box_sides: Array) -> Array:
        # Shapes are sorted, so an unused one may move to any of the current shapes, or to a box's.
        current = self.initial.reshape(-1, 2)
        some_current = current[:: -(-len(current) // len(box_sides))]
        return np.vstack([self.initial[group], some_current, np.log(box_sides)])

    def violations(self, sides: Array) -> NDArray[np.int64]:
        """Return (P,) counts of the pairs of anchors that are almost equal."""
        widths, heights = (
            np.abs(side[:, None] - side[:, :, None]) for side in np.log(sides).transpose(2, 0, 1)
        )
        return np.triu(np.maximum(widths, heights) < SIZE_GAP, 1).sum(axis=(1, 2))


def spaces(recipe: Recipe, anchors_per_cell: int | None) -> list[Space]:
    """Return the spaces to search: one, or one for each way to divide a new count into sizes and ratios."""
    generator = recipe.generator
    count = anchors_per_cell
    if count is not None and set(generator.anchors_per_cell) == {count}:
        count = None
    if isinstance(generator, SizeRatioAnchors):
        sizes = _logs(generator.sizes_by_level)
        ratios = _logs(generator.ratios_by_level)
        kind = SizeRatioSpace
        if recipe.framework == "mmdet":
            kind = SharedScalesSpace
            ratios = ratios[:1]
        if count is None:
            return [kind(recipe, sizes, ratios)]
        splits = [(n, count // n) for n in range(1, count + 1) if count % n == 0]
        return [
            kind(
                recipe,
                [_spread(at, n, _OCTAVE) for at in sizes],
                [_spread(at, m, 3 * _OCTAVE) for at in ratios],
            )
            for n, m in splits
        ]
    if isinstance(generator, SSDPriors):
        ratios = [np.sort(np.abs(level)) for level in _logs(generator.ratios_by_level)]
        if count is not None:
            if count < 4 or count % 2:
                raise AnchorkitError(
                    f"SSD cannot have {count} anchors per cell: it has two squares, and a wide and a tall "
                    "prior for each ratio. Give an even number from 4."
                )
            ratios = [np.log(np.arange(2, count // 2 + 1))] * len(ratios)
        return [PriorSpace(recipe, ratios)]
    if isinstance(generator, ShapeAnchors):
        shapes = np.log(np.concatenate(generator.shapes))
        if count is None:
            return [ShapeSpace(recipe, shapes, generator.anchors_per_cell)]
        counts = [count] * len(generator.strides)
        shapes = shapes[np.argsort(shapes.sum(axis=1))]
        ranks = np.linspace(0, len(shapes) - 1, sum(counts))
        shapes = np.stack([np.interp(ranks, np.arange(len(shapes)), side) for side in shapes.T], axis=1)
        return [ShapeSpace(recipe, shapes, counts)]
    if recipe.has_points:
        raise AnchorkitError(
            f"The recipe {recipe.name!r} has anchor points, which have no sizes to fit. Leave the count of "
            "anchors out: fit then moves the levels and the input size."
        )
    raise AnchorkitError(
        f"Anchors from a {type(generator).__name__} cannot be fitted. "
        "Use SizeRatioAnchors, SSDPriors or ShapeAnchors as the recipe's generator."
    )


def _logs(levels: Sequence[Sequence[float]]) -> list[Array]:
    return [np.sort(np.log(level)) for level in levels]


def _groups(parts: Sequence[Array]) -> list[NDArray[np.int64]]:
    stops = np.cumsum([len(part) for part in parts])
    return np.split(np.arange(stops[-1]), stops[:-1])


def _spread(logs: Array, count: int, usual_span: float) -> Array:
    """Return `count` evenly spaced values over the range that `logs` covers."""
    span = np.ptp(logs) * len(logs) / (len(logs) - 1) if len(logs) > 1 else usual_span
    return logs.mean() + span * ((np.arange(count) + 0.5) / count - 0.5)


def _sorted_by(shapes: Array, keys: Array) -> Array:
    return np.take_along_axis(shapes, np.argsort(keys, kind="stable")[..., None], axis=1)
