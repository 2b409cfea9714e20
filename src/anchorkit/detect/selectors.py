"""Selectors, which pick the (anchor, class) pairs that are worth decoding."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from anchorkit.detect.ranking import capped, ranked
from anchorkit.geometry.grid import AnchorGrid
from anchorkit.kernels import operators
from anchorkit.kernels.types import Maps
from anchorkit.part import Count, Fraction, Part
from anchorkit.predictions import HeadSpec, Predictions

UNLIMITED = 2**31 - 1
EVALUATION_THRESHOLD = 0.001
"""The confidence down to which a YOLO's AP is measured."""


class Selection(NamedTuple):
    """n candidates, image after image."""

    images: Tensor  # (n,) int64
    anchors: Tensor  # (n,) int64
    labels: Tensor  # (n,) int64
    scores: Tensor  # (n,) float32

    def above(self, threshold: float | None) -> "Selection":
        if threshold is None:
            return self
        kept = (self.scores > threshold).nonzero()[:, 0]
        return Selection(*(column[kept] for column in self))


class Quota(NamedTuple):
    """The maximum number of (anchor, class) pairs that a selector takes from each level, class or image."""

    within: Literal["anchor", "level", "class", "image"]  # "anchor": the image, of each anchor's best class
    most: int | None


class SelectorTraits(NamedTuple):
    """What a selector may declare. Export to ONNX needs `score_table` and `quota`.

    Attributes:
        score_table: returns the (B, A, C) float32 scores of some predictions.
        quota: how many of those scores the selector takes.
        top_k: its setting for that count, if it has one.
        for_evaluation: returns the selector with the settings that AP is usually measured with.
    """

    score_table: Callable[[Predictions], Tensor] | None = None
    quota: Quota | None = None
    top_k: int | None = None
    for_evaluation: Callable[[], "Selector"] | None = None


@runtime_checkable
class Selector(Protocol):
    """Picks the (anchor, class) pairs that go on to NMS. It may also declare `SelectorTraits`."""

    @property
    def score_threshold(self) -> float | None:
        """A score must be above this."""

    def head(self, num_classes: int) -> HeadSpec:
        """Return the outputs that it reads."""

    def select(self, predictions: Predictions, anchors: AnchorGrid) -> Selection:
        """Return the pairs, or any tuple of the same four (n,) tensors."""


@dataclass(frozen=True)
class TopPerLevel(Part):
    """Selects each level's highest-scoring (anchor, class) pairs, as RetinaNet and the RPN do.

    Attributes:
        score_threshold: a score must be above this. None takes any.
        top_k: the maximum number of pairs per level. None takes all.
        scores: "sigmoid" of the logit, the "logit" itself, or "softmax" with background in column 0.
    """

    score_threshold: Fraction | None = 0.05
    top_k: Count | None = 1000
    scores: Literal["sigmoid", "logit", "softmax"] = "sigmoid"

    @property
    def quota(self) -> Quota:
        return Quota("level", self.top_k)

    def head(self, num_classes: int) -> HeadSpec:
        softmax = self.scores == "softmax"
        return HeadSpec(num_classes + softmax, softmax=softmax)

    def score_table(self, predictions: Predictions) -> Tensor:
        logits = predictions.logits.float()
        if self.scores == "softmax":
            return logits.softmax(dim=2)[..., 1:]
        return logits.sigmoid() if self.scores == "sigmoid" else logits

    def select(self, predictions: Predictions, anchors: AnchorGrid) -> Selection:
        maps = _by_level(predictions.logit_maps, anchors)
        floor = -math.inf if self.score_threshold is None else self.score_threshold
        if self.scores == "softmax":
            maps = [view.softmax(dim=3, dtype=torch.float32)[..., 1:] for view in maps]
        elif self.scores == "sigmoid":
            floor = _logit_below(floor)
        images, indices, values = operators.select_top(maps, floor, self.top_k or UNLIMITED)
        classes = maps[0].shape[3]
        scores = values.sigmoid() if self.scores == "sigmoid" else values
        return Selection(images, indices // classes, indices % classes, scores).above(self.score_threshold)


@dataclass(frozen=True)
class TopPerClass(Part):
    """Selects each class's best anchors whose softmax probability is above `score_threshold`, as in SSD."""

    score_threshold: Fraction = 0.01
    top_k: Count | None = 400

    @property
    def quota(self) -> Quota:
        return Quota("class", self.top_k)

    def head(self, num_classes: int) -> HeadSpec:
        return HeadSpec(num_classes + 1, softmax=True)

    def score_table(self, predictions: Predictions) -> Tensor:
        return predictions.logits.float().softmax(dim=2)[..., 1:]

    def select(self, predictions: Predictions, anchors: AnchorGrid) -> Selection:
        logits, columns = predictions.logit_maps, predictions.num_logits
        rows, indices, scores = operators.select_per_class(
            logits, self.score_threshold, self.top_k or UNLIMITED
        )
        return Selection(rows // columns, indices, rows % columns - 1, scores)


@dataclass(frozen=True)
class TopPerImage(Part):
    """Selects each image's best pairs whose σ(class) is above `score_threshold`, as Ultralytics does.

    Attributes:
        multi_label: an anchor offers every class that passes, rather than only its best.
    """

    score_threshold: Fraction = 0.25
    top_k: Count | None = 30_000
    multi_label: bool = False

    @property
    def quota(self) -> Quota:
        return Quota("image" if self.multi_label else "anchor", self.top_k)

    def head(self, num_classes: int) -> HeadSpec:
        return HeadSpec(num_classes)

    def for_evaluation(self) -> Self:
        return replace(self, score_threshold=EVALUATION_THRESHOLD, multi_label=True)

    def score_table(self, predictions: Predictions) -> Tensor:
        return predictions.logits.float().sigmoid()

    def select(self, predictions: Predictions, anchors: AnchorGrid) -> Selection:
        maps, classes = predictions.logit_maps, predictions.num_logits
        offered = maps if self.multi_label else [view.amax(dim=3, keepdim=True) for view in maps]
        images, indices, logits = operators.select_top(
            offered, _logit_below(self.score_threshold), self.top_k or UNLIMITED
        )
        if len(maps) > 1 and self.top_k and len(images) > self.top_k:  # Each map has given its own best.
            kept = capped(ranked(images, logits), images, self.top_k).sort().values
            images, indices, logits = images[kept], indices[kept], logits[kept]
        if self.multi_label:
            indices, labels = indices // classes, indices % classes
        else:
            labels = operators.gather_rows(maps, images, indices, -1)[0].sigmoid().argmax(dim=1)
        return Selection(images, indices, labels, logits.sigmoid()).above(self.score_threshold)


@dataclass(frozen=True)
class CenternessGate(Part):
    """Selects each level's best pairs whose √(σ(class) · σ(centre-ness)) is above `score_threshold`."""

    score_threshold: Fraction = 0.2
    top_k: Count | None = 1000

    @property
    def quota(self) -> Quota:
        return Quota("level", self.top_k)

    def head(self, num_classes: int) -> HeadSpec:
        return HeadSpec(num_classes, confidence="centerness")

    def score_table(self, predictions: Predictions) -> Tensor:
        return _gated(predictions).sqrt()

    def select(self, predictions: Predictions, anchors: AnchorGrid) -> Selection:
        assert predictions.objectness_maps is not None
        levels = (_by_level(maps, anchors) for maps in (predictions.logit_maps, predictions.objectness_maps))
        squares = [
            view.float().sigmoid().mul_(gate.float().sigmoid()) for view, gate in zip(*levels, strict=True)
        ]
        floor = self.score_threshold**2 * (1 - 1e-5)
        classes = predictions.num_logits
        images, indices, values = operators.select_top(squares, floor, self.top_k or UNLIMITED)
        return Selection(images, indices // classes, indices % classes, values.sqrt()).above(
            self.score_threshold
        )


@dataclass(frozen=True)
class ObjectnessGate(Part):
    """Selects the pairs whose σ(objectness) · σ(class) is above `score_threshold`, as in YOLOv3 to v5.

    Attributes:
        multi_label: an anchor offers every class that passes, rather than only its best.
    """

    score_threshold: Fraction = 0.25
    multi_label: bool = False

    @property
    def quota(self) -> Quota:
        return Quota("image" if self.multi_label else "anchor", None)

    def head(self, num_classes: int) -> HeadSpec:
        return HeadSpec(num_classes, confidence="objectness")

    def for_evaluation(self) -> Self:
        return replace(self, score_threshold=EVALUATION_THRESHOLD, multi_label=True)

    def score_table(self, predictions: Predictions) -> Tensor:
        return _gated(predictions)

    def select(self, predictions: Predictions, anchors: AnchorGrid) -> Selection:
        assert predictions.objectness_maps is not None
        # A class can only lower the score, so most anchors' class logits are never read.
        images, indices, objectness = operators.select_top(
            predictions.objectness_maps, _logit_below(self.score_threshold), UNLIMITED
        )
        logits = operators.gather_rows(predictions.logit_maps, images, indices, -1)[0]
        rows, labels, scores = self.passing(logits.sigmoid_().mul_(objectness.sigmoid()[:, None]))
        return Selection(images[rows], indices[rows], labels, scores)

    def passing(self, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (n,) rows, labels and scores that pass, among (P, C) scores."""
        if self.multi_label:
            rows, labels = (scores > self.score_threshold).nonzero(as_tuple=True)
            return rows, labels, scores[rows, labels]
        best, labels = scores.max(dim=1)
        rows = (best > self.score_threshold).nonzero()[:, 0]
        return rows, labels[rows], best[rows]


def _gated(predictions: Predictions) -> Tensor:
    assert predictions.objectness is not None
    return predictions.logits.float().sigmoid() * predictions.objectness[..., None].float().sigmoid()


def _logit_below(probability: float) -> float:
    """Return a logit just under the probability's, so that the float32 score decides a close case."""
    probability *= 1 - 1e-5
    return math.log(probability / (1 - probability)) if probability > 0 else -math.inf


def _by_level(maps: Maps, anchors: AnchorGrid) -> Maps:
    if len(maps) == len(anchors.levels):
        return maps
    return list(maps[0].split([len(level) for level in anchors.levels], dim=1))
