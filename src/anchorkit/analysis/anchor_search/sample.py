"""The boxes that a search scores its candidates on, as the network would see them."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from anchorkit.data import Dataset
from anchorkit.recipes.recipe import Recipe

# Labels are not exact, so sides vary by this much even without scale jitter.
_SIDE_NOISE = 0.02
_SMALLEST_SIDE = 1e-3  # pixels; keeps every float32 area above zero


@dataclass(frozen=True)
class BoxSample:
    """N boxes in input pixels. Arrays of shape (2, N) hold x and then y."""

    rows: NDArray[np.int64]  # (N,): each one's row in the dataset
    centres: NDArray[np.float64]  # (2, N)
    sides: NDArray[np.float64]  # (2, N)
    padded: NDArray[np.int64]  # (2, N): the input that holds the box
    unpadded: NDArray[np.int64]  # (2, N): where its image ends in that input

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: NDArray[np.int64] | slice) -> "BoxSample":
        """Return the boxes at these indices."""
        return BoxSample(**{name: values[..., indices] for name, values in vars(self).items()})


def every_box(dataset: Dataset, recipe: Recipe) -> BoxSample:
    """Return all the dataset's boxes, in order, after the recipe's resize."""
    placement = recipe.resize.place(dataset.image_sizes)
    images = dataset.box_images
    corners = placement.to_input(dataset.boxes, images).T.astype(np.float64)
    low = corners[:2]
    high = corners[2:] + recipe.plus_one
    return BoxSample(
        rows=np.arange(len(images)),
        centres=(low + high) / 2,
        sides=(high - low).clip(min=_SMALLEST_SIDE),
        padded=placement.padded[images].T[::-1],
        unpadded=(placement.origin + placement.resized)[images].T[::-1],
    )


def draw(
    boxes: BoxSample, count: int, stride: int, scale_jitter: float, rng: np.random.Generator
) -> BoxSample:
    """Return `count` of the boxes, jittered as in training. The boxes of a small dataset are repeated.

    Each moves by up to half the finest `stride`, so that anchors do not overfit to its position.
    """
    drawn = boxes.take(np.resize(rng.permutation(len(boxes)), count))
    scales = 1 + rng.uniform(-scale_jitter, scale_jitter, count)
    return replace(
        drawn,
        centres=drawn.centres + rng.uniform(-stride / 2, stride / 2, (2, count)),
        sides=drawn.sides * scales * np.exp(rng.uniform(-_SIDE_NOISE, _SIDE_NOISE, (2, count))),
    )
