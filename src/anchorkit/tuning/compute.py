"""What a geometry costs to run, counted on a particular network and on the user's images."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from anchorkit.models.flops import multiply_adds
from anchorkit.recipes.recipe import Recipe
from anchorkit.settings import Settings
from anchorkit.tiling.plan import Tiling

Sizes = NDArray[np.int64]
"""(N, 2) heights and widths in pixels."""


class Network(Protocol):
    """A network whose levels and input size a recipe can change."""

    @property
    def description(self) -> str:
        """The network in words, such as "the YOLO11n of best.pt"."""

    def multiply_adds(self, recipe: Recipe, image_sizes: Sizes) -> float:
        """Return the mean cost of an image. Raise `AnchorkitError` if it cannot have the recipe's levels."""


@dataclass(frozen=True)
class DetectorNetwork:
    """anchorkit's own `Detector`, with the backbone, width and architecture of some settings."""

    settings: Settings = field(default_factory=Settings)
    # A list, because a recipe with a user's own parts may not be hashable.
    _counts: list[tuple[Recipe, tuple[int, int], int]] = field(
        default_factory=list, init=False, compare=False
    )

    @property
    def description(self) -> str:
        return f"anchorkit's detector with a {self.settings.backbone} backbone"

    def multiply_adds(self, recipe: Recipe, image_sizes: Sizes) -> float:
        input_sizes = recipe.resize.place(image_sizes).padded
        return mean_cost(lambda size: self._count(recipe, size), input_sizes)

    def _count(self, recipe: Recipe, size: tuple[int, int]) -> int:
        for counted_recipe, counted_size, count in self._counts:
            if counted_size == size and counted_recipe == recipe:
                return count
        count = multiply_adds(recipe, size, self.settings)
        self._counts.append((recipe, size, count))
        return count


def cost_of_image(network: Network, recipe: Recipe, image_sizes: Sizes, tiling: Tiling | None) -> float:
    """Return the mean multiply-adds of an image, over all the passes that its tiles take."""
    if tiling is None:
        return network.multiply_adds(recipe, image_sizes)
    view_sizes = np.repeat(image_sizes.clip(max=tiling.size), tiling.counts(image_sizes), axis=0)
    seen_whole = tiling.passes(image_sizes) > tiling.counts(image_sizes)
    view_sizes = np.concatenate([view_sizes, image_sizes[seen_whole]])
    return network.multiply_adds(recipe, view_sizes) * len(view_sizes) / len(image_sizes)


def mean_cost(cost_at: Callable[[tuple[int, int]], int], input_sizes: Sizes) -> float:
    """Return the mean cost of these inputs: that of the median input, scaled to their mean area."""
    areas = input_sizes.prod(axis=1)
    median = np.argsort(areas, kind="stable")[len(areas) // 2]
    height, width = input_sizes[median].tolist()
    return cost_at((height, width)) * float(areas.mean() / areas[median])
