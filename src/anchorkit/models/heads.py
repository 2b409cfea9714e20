"""The layers that turn a neck's maps into the raw outputs that a recipe reads."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import CoderTraits
from anchorkit.interop.weights.graph import BOX_AND_OBJECTNESS
from anchorkit.interop.weights.pooling import Pooling
from anchorkit.models.neck import conv_block
from anchorkit.part import declared
from anchorkit.predictions import Predictions
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import option

# Nearly every anchor is background. A head that starts out predicting that is not swamped by their loss.
_OBJECT_PRIOR = 0.01
_OBJECT_LOGIT = math.log(_OBJECT_PRIOR / (1 - _OBJECT_PRIOR))

_COARSEST_POOLED_STRIDE = 32


class ClassRows(NamedTuple):
    """The layout of one anchor's rows in an output layer, so that fine-tuning can keep classes by name.

    Attributes:
        before: the leading rows that belong to no class, such as the box, objectness or background.
        each: the rows that then follow for every class.
    """

    before: int
    each: int = 1


class LayerTraits(NamedTuple):
    """What a layer may declare."""

    class_rows: ClassRows | None = None


class AnchorHead(nn.Module):
    """Class logits and box deltas for RetinaNet, the RPN, SSD and FCOS.

    Args:
        depth: the convolutions in each of the two towers, which all levels share.
        shared: the levels share the last layers too, where they have the same count of anchors.
    """

    def __init__(self, recipe: Recipe, width: int, depth: int, *, shared: bool) -> None:
        super().__init__()
        counts = recipe.generator.anchors_per_cell
        if shared and len(set(counts)) == 1:
            counts = counts[:1]
        self.class_tower = nn.Sequential(*(conv_block(width, width) for _ in range(depth)))
        self.box_tower = nn.Sequential(*(conv_block(width, width) for _ in range(depth)))
        self.logits = nn.ModuleList(_class_output(recipe, width, count, 3) for count in counts)
        self.deltas = nn.ModuleList(_output(width, _box_prior(recipe) * count, 3) for count in counts)
        self.confidence = nn.ModuleList(
            _output(width, _confidence_prior(recipe) * count, 3) for count in counts if recipe.has_objectness
        )
        self.box_channels = recipe.head.box_channels
        # As in FCOS, distances pass through a ReLU. GIoU would reward a box that is inside out on both axes.
        # An angle may be negative, so oriented boxes are left as they are.
        self.rectifies = declared(CoderTraits, recipe.coder).max_distance == math.inf and not recipe.oriented

    def forward(self, levels: list[Tensor]) -> Predictions:
        logits, deltas, confidence = [], [], []
        for index, level in enumerate(levels):
            layer = index % len(self.logits)
            logits.append(self.logits[layer](self.class_tower(level)))
            features = self.box_tower(level)
            boxes = self.deltas[layer](features)
            deltas.append(boxes.relu() if self.rectifies else boxes)
            if self.confidence:
                confidence.append(self.confidence[layer](features))
        return Predictions.from_maps(
            logits, deltas, box_channels=self.box_channels, objectness=confidence or None
        )


class DecoupledHead(nn.Module):
    """YOLOX and Ultralytics: each level has a branch for classes, and one for boxes and any objectness."""

    def __init__(self, recipe: Recipe, width: int) -> None:
        super().__init__()
        counts = recipe.generator.anchors_per_cell
        self.box_channels = recipe.head.box_channels
        self.class_branches = nn.ModuleList(
            nn.Sequential(conv_block(width, width), _class_output(recipe, width, count, 1))
            for count in counts
        )
        self.box_towers = nn.ModuleList(conv_block(width, width) for _ in counts)
        self.deltas = nn.ModuleList(_output(width, _box_prior(recipe) * count, 1) for count in counts)
        self.confidence = nn.ModuleList(
            _output(width, _confidence_prior(recipe) * count, 1) for count in counts if recipe.has_objectness
        )

    def forward(self, levels: list[Tensor]) -> Predictions:
        features = _each(self.box_towers, levels)
        return Predictions.from_maps(
            _each(self.class_branches, levels),
            _each(self.deltas, features),
            box_channels=self.box_channels,
            objectness=_each(self.confidence, features) if self.confidence else None,
        )


class TwoHeads(nn.Module):
    """A one-to-many head, which trains the features, and a copy that learns to match one to one on them."""

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.one_to_many = head
        self.one_to_one = copy.deepcopy(head)

    def forward(self, levels: list[Tensor]) -> Predictions:
        predictions: Predictions = self.one_to_many(levels)
        predictions.one_to_one = self.one_to_one([level.detach() for level in levels])
        return predictions


class YoloHead(nn.Module):
    """One map for each level, holding each anchor's box, objectness and classes."""

    def __init__(self, recipe: Recipe, width: int) -> None:
        super().__init__()
        if not recipe.has_objectness or recipe.head.box_channels != 4 or recipe.head.softmax:
            raise AnchorkitError(
                "YOLO's head gives four deltas, objectness and sigmoid classes, which this recipe does not "
                f"take. Use {option('architecture', 'decoupled')}."
            )
        self.num_classes = recipe.num_classes
        prior = yolo_prior(recipe)
        rows = ClassRows(BOX_AND_OBJECTNESS)
        self.levels = nn.ModuleList(
            nn.Sequential(
                conv_block(width, 2 * width), _with_rows(_output(2 * width, prior * count, 1), rows)
            )
            for count in recipe.generator.anchors_per_cell
        )

    def forward(self, levels: list[Tensor]) -> Predictions:
        return Predictions.from_maps(_each(self.levels, levels), num_classes=self.num_classes)


class RegionHead(nn.Module):
    """Faster R-CNN's second stage: RoIAlign on the level that suits each region, then two hidden layers."""

    def __init__(self, recipe: Recipe, width: int) -> None:
        super().__init__()
        strides = recipe.generator.strides
        hidden = 4 * width
        pooled = [stride for stride in strides if stride <= _COARSEST_POOLED_STRIDE] or [strides[0]]
        self.pooling = Pooling(tuple(pooled))
        self.hidden = nn.Sequential(
            nn.Linear(width * self.pooling.side**2, hidden),
            nn.LayerNorm(hidden),
            nn.ReLU(inplace=True),
            nn.Linear(hidden, hidden),
            nn.ReLU(inplace=True),
        )
        self.logits = _with_rows(nn.Linear(hidden, recipe.num_classes + 1), ClassRows(1))
        self.deltas = _with_rows(nn.Linear(hidden, 4 * recipe.num_classes), ClassRows(0, 4))
        for layer, deviation in ((self.logits, 0.01), (self.deltas, 0.001)):
            nn.init.normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)

    def classify(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        """Return (R, C + 1) logits and (R, 4 · C) deltas, given (R, channels, side, side) pooled regions."""
        hidden = self.hidden(pooled.flatten(1))
        return self.logits(hidden), self.deltas(hidden)


def yolo_prior(recipe: Recipe) -> list[float]:
    """Return the initial biases of one anchor of a YOLO head."""
    classes = recipe.num_classes
    # YOLOv5 never trains a lone class's logit, so it has to start out certain.
    return _box_prior(recipe) + [_OBJECT_LOGIT] + [-math.log(classes - 1) if classes > 1 else 10.0] * classes


def _class_output(recipe: Recipe, width: int, count: int, kernel: int) -> nn.Module:
    layer = _output(width, _class_prior(recipe) * count, kernel)
    if recipe.box_head:  # An RPN has no classes.
        return layer
    return _with_rows(layer, ClassRows(int(recipe.head.softmax)))


def _with_rows(layer: Any, rows: ClassRows) -> Any:
    layer.class_rows = rows
    return layer


def _class_prior(recipe: Recipe) -> list[float]:
    head = recipe.head
    return [-_OBJECT_LOGIT] + [0.0] * (head.logits - 1) if head.softmax else [_OBJECT_LOGIT] * head.logits


def _box_prior(recipe: Recipe) -> list[float]:
    initial = declared(CoderTraits, recipe.coder).initial_deltas
    return [0.0] * recipe.head.box_channels if initial is None else [float(delta) for delta in initial]


def _confidence_prior(recipe: Recipe) -> list[float]:
    return [_OBJECT_LOGIT if recipe.head.confidence == "objectness" else 0.0]


def _each(layers: nn.ModuleList, levels: list[Tensor]) -> list[Tensor]:
    return [layer(level) for layer, level in zip(layers, levels, strict=True)]


def _output(width: int, biases: list[float], kernel: int) -> nn.Conv2d:
    layer = nn.Conv2d(width, len(biases), kernel, padding=kernel // 2)
    nn.init.normal_(layer.weight, std=0.01)
    layer.bias = nn.Parameter(torch.tensor(biases))
    return layer
