"""Defines the `Criterion` protocol and the `Step` that a criterion receives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import torch
from torch import Tensor

from anchorkit.assign.assignment import Assignment, Pairs
from anchorkit.geometry.boxes import centres_and_sides
from anchorkit.geometry.coders import BoxCoder
from anchorkit.geometry.grid import AnchorGrid, Anchors, Size
from anchorkit.kernels.types import Targets
from anchorkit.losses.regression import BoxLoss
from anchorkit.predictions import HeadSpec, Predictions


class Positives(NamedTuple):
    """The P positive (anchor, box) pairs, with the target of each.

    On a GPU some are padding, which holds harmless values. Multiply each pair's loss by `used` or `quality`.
    """

    pairs: Pairs
    used: Tensor  # (P,) float32: 1, or 0 for padding
    quality: Tensor  # (P,) float32: the assignment's, or else `used`
    labels: Tensor  # (P,) int64
    boxes: Tensor  # (P, 4) float32 xyxy pixels, or (P, 5) if they are oriented
    anchors: Anchors


@dataclass(frozen=True, eq=False)
class Step:
    """One training step, after assignment.

    Attributes:
        generator: seeds any sampling.
        running_positives: () float32, the recipe's running normaliser, if the criterion keeps one.
        training: whether the step may update that normaliser.
    """

    predictions: Predictions
    anchors: AnchorGrid
    targets: Targets
    assignment: Assignment
    coder: BoxCoder
    box_loss: BoxLoss
    generator: torch.Generator | None = None
    running_positives: Tensor | None = None
    training: bool = True

    def positives(self) -> Positives:
        """Return the pairs that train, which are also the ones that an audit counts."""
        pairs = self.assignment.trained_pairs(self.targets)
        quality = self.assignment.quality
        anchors = self.anchors.take(pairs.anchors)
        used = pairs.anchors >= 0
        boxes, padding = self.targets.boxes, anchors.boxes
        if self.targets.oriented_boxes is not None:
            boxes = self.targets.oriented_boxes
            padding = torch.cat([*centres_and_sides(padding), torch.zeros_like(padding[:, :1])], dim=1)
        boxes = torch.where(used[:, None], boxes[pairs.boxes], padding)
        weights = used.float()
        quality = weights if quality is None else quality[pairs.images, pairs.anchors] * weights
        return Positives(pairs, weights, quality, self.targets.labels[pairs.boxes], boxes, anchors)

    def box_losses(self, positives: Positives, deltas: Tensor | None = None) -> Tensor:
        """Return (P,) float32: the recipe's box loss of each pair. Pass its `deltas` if they are at hand."""
        if deltas is None:
            deltas = self.predictions.delta_rows(positives.pairs.images, positives.pairs.anchors)
        return self.box_loss.per_pair(deltas, positives.boxes, positives.anchors, self.coder)


class CriterionTraits(NamedTuple):
    """What a criterion may declare.

    Attributes:
        shares_anchors: True if it trains every pair on a shared anchor, and False if only the box in
            `matched`. The recipe makes its assignment agree. None lets the assignment decide.
        per_image: takes the terms, the batch size and the input's size, and returns the terms for the trainer
            to minimise. It is for a criterion whose own terms grow with the batch.
        running_start: the first value of the recipe's running normaliser, if the criterion keeps one.
    """

    shares_anchors: bool | None = None
    per_image: Callable[[dict[str, Tensor], int, Size], dict[str, Tensor]] | None = None
    running_start: float | None = None


@runtime_checkable
class Criterion(Protocol):
    """Computes a training step's loss terms. It may also declare `CriterionTraits`."""

    def head(self, num_classes: int) -> HeadSpec:
        """Return the outputs that it trains. The recipe fills in the coder's `box_channels`."""

    def compute(self, step: Step) -> dict[str, Tensor]:
        """Return the named, weighted () float32 terms, whose sum is differentiated."""


def named_terms(names: Iterable[str], terms: Tensor) -> dict[str, Tensor]:
    """Return (T,) terms as () tensors by name. Unlike those of `unbind`, each may be changed in place."""
    return {name: term.squeeze(0) for name, term in zip(names, terms.unsafe_split(1), strict=True)}
