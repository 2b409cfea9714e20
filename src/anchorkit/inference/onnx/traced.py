"""`Recipe.detect` and the second stage, in a form that can be traced.

The kernels cannot be exported, and a trace cannot follow sizes that depend on the image. So every image has a
fixed count of candidates and a mask, and NMS and RoIAlign are placeholders for the graphs in `operators`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anchorkit.detect.postprocess import Postprocess
from anchorkit.detect.suppression import NMS
from anchorkit.geometry import rotated
from anchorkit.geometry.boxes import extend
from anchorkit.geometry.generators import GeneratorTraits
from anchorkit.geometry.grid import AnchorGrid, Anchors, Size
from anchorkit.models.detector import Detector
from anchorkit.part import declared
from anchorkit.predictions import Predictions

_MAX_CANDIDATES = 30_000  # For recipes that set no cap of their own.
_MAX_TOP_K = 3840  # TensorRT refuses a larger TopK.

torch.library.define(
    "anchorkit_onnx::nms",
    "(Tensor boxes, Tensor members, Tensor cap, Tensor threshold, Tensor? exponent) -> Tensor",
)
torch.library.define(
    "anchorkit_onnx::oriented_nms", "(Tensor boxes, Tensor groups, Tensor cap, Tensor threshold) -> Tensor"
)
torch.library.define(
    "anchorkit_onnx::pool_some",
    "(Tensor pooled, Tensor level, Tensor boxes, Tensor chosen, float scale, int side, int samples, "
    "bool aligned) -> Tensor",
)
torch.library.register_fake("anchorkit_onnx::nms", lambda boxes, *_: boxes.new_empty(boxes.shape[:2]))
torch.library.register_fake(
    "anchorkit_onnx::oriented_nms", lambda boxes, *_: boxes.new_empty(boxes.shape[:2])
)
torch.library.register_fake("anchorkit_onnx::pool_some", lambda pooled, *_: torch.empty_like(pooled))


class GraphLayout(NamedTuple):
    """What a graph takes and gives.

    Attributes:
        free_size: it takes any height and width.
        free_batch: it takes any number of images.
        nms: it gives final detections, and not every anchor's box and scores.
        takes_sizes: it also takes the (B, 2) bottom and right edges of the images, and clips boxes to them.
        most_anchors: a bound on the number of anchors under a free size, if one is known.
    """

    free_size: bool
    free_batch: bool
    nms: bool
    takes_sizes: bool
    most_anchors: int | None

    @property
    def output_names(self) -> list[str]:
        if not self.nms:
            return ["boxes", "scores"]
        return ["boxes", "scores", "labels", "counts"] if self.free_batch else ["boxes", "scores", "labels"]


class _Slots(NamedTuple):
    """K candidates for each of B images. Slots that hold no candidate are not `usable`."""

    boxes: Tensor  # (B, K, 4) float32 xyxy pixels, or (B, K, 5) oriented boxes
    scores: Tensor
    labels: Tensor
    levels: Tensor
    usable: Tensor

    def best(self, priority: Tensor, count: int) -> "_Slots":
        """Return each image's `count` usable candidates of the highest (B, K) priority, in that order."""
        top, order = _top(priority.masked_fill(~self.usable, -torch.inf), count)
        scores, labels, levels = (column.gather(1, order) for column in self[1:4])
        return _Slots(_rows(self.boxes, order), scores, labels, levels, top > -torch.inf)

    def first(self, count: int | None) -> "_Slots":
        """Return each image's first `count` usable candidates."""
        places = torch.arange(self.scores.shape[1], dtype=torch.float32)
        return self.best(-places.expand_as(self.scores), count or len(places))


class Traced(nn.Module):
    """A detector whose inputs and outputs are those of `layout`.

    Args:
        grid: the anchors of the input, or of any one input if its size is free.
    """

    def __init__(self, detector: Detector, grid: AnchorGrid, layout: GraphLayout) -> None:
        super().__init__()
        self.detector = detector
        self.grid = grid
        self.layout = layout
        self.anchors = None if layout.free_size else grid.take()
        self.generator = declared(GeneratorTraits, detector.recipe.generator)
        self.first_cells = [
            level.boxes[: level.anchors_per_cell]
            - self.generator.centre * torch.tensor(level.stride[::-1] * 2)
            for level in grid.levels
        ]

    def forward(self, image: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
        recipe = self.detector.recipe
        selector: Any = recipe.selector
        size = image.shape[2], image.shape[3]
        levels, predictions = self.detector.run_network(image)
        predictions = predictions.one_to_one or predictions
        grid_sizes = predictions.grid_sizes or self._grid_sizes(size)
        anchors = self.anchors or self._laid_out(size, grid_sizes)
        if not self.layout.nms:
            boxes = recipe.coder.decode(predictions.deltas, anchors)
            return extend(boxes, -recipe.plus_one), selector.score_table(predictions)

        whole = torch.stack([torch.full((), side, dtype=torch.float32) for side in size[::-1] * 2])
        far = whole if sizes is None else torch.minimum(sizes.flip(1).repeat(1, 2)[:, None], whole)
        found = self._candidates(predictions, anchors, grid_sizes)
        is_sorted = selector.quota.within in ("anchor", "image")
        found = self._finished(found, recipe.postprocess, recipe.nms, far, whole, is_sorted)
        if head := recipe.box_head:
            found = self._refined(levels, found)
            found = self._finished(found, head.postprocess, head.nms, far, torch.ones(4), is_sorted=True)

        used = found.usable.any(dim=0).nonzero()[:, 0]
        boxes, scores, labels, _, usable = (column[:, used] for column in found)
        if not self.layout.free_batch:
            return boxes[0], scores[0], labels[0]
        filled = boxes.masked_fill(~usable[..., None], 0), scores.masked_fill(~usable, 0), labels * usable
        return *filled, usable.sum(dim=1)

    def _grid_sizes(self, size: Size) -> list[Size]:
        """Return each level's rows and columns, for a network whose outputs are flat."""
        if not self.layout.free_size:
            return [level.grid_size for level in self.grid.levels]
        strides = [(int(level.stride[0]), int(level.stride[1])) for level in self.grid.levels]
        return [((size[0] + down - 1) // down, (size[1] + across - 1) // across) for down, across in strides]

    def _candidates(self, predictions: Predictions, anchors: Anchors, grid_sizes: list[Size]) -> _Slots:
        recipe = self.detector.recipe
        counts = [
            rows * columns * level.anchors_per_cell
            for (rows, columns), level in zip(grid_sizes, self.grid.levels, strict=True)
        ]
        indices, labels, scores = _select(recipe.selector, predictions, counts, self.layout.most_anchors)
        chosen = Anchors(*(field[indices] for field in anchors))
        boxes = recipe.coder.decode(_rows(predictions.deltas, indices), chosen)
        threshold = recipe.selector.score_threshold
        usable = scores > (-torch.inf if threshold is None else threshold)
        return _Slots(boxes, scores, labels, chosen.levels, usable)

    def _laid_out(self, size: Size, grid_sizes: list[Size]) -> Anchors:
        """Return the anchors of an input whose size is free."""
        parts = []
        for level, cells, (rows, columns) in zip(self.grid.levels, self.first_cells, grid_sizes, strict=True):
            steps = (size[0] // rows, size[1] // columns) if self.generator.infer_strides else level.stride
            stride = torch.stack([torch.full((), step, dtype=torch.float32) for step in steps[::-1]])
            y, x = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
            centres = (torch.stack([x, y], dim=2).float() + self.generator.centre) * stride
            boxes = (centres.repeat(1, 1, 2)[:, :, None] + cells).flatten(0, 2)
            parts.append((boxes, stride.expand(boxes.shape[0], 2), torch.full(boxes.shape[:1], level.index)))
        return Anchors(*map(torch.cat, zip(*parts, strict=True)))

    def _refined(self, levels: list[Tensor], proposals: _Slots) -> _Slots:
        """Return the second stage's candidates, best first."""
        head = self.detector.recipe.box_head
        assert head is not None
        layers = self.detector.second_stage
        pooling = layers.pooling
        regions = proposals.boxes
        homes = pooling.levels(regions)
        pooled = regions.new_zeros(*homes.shape, levels[0].shape[1], pooling.side, pooling.side)
        for home, (level, stride) in enumerate(zip(levels, pooling.strides, strict=False)):
            settings = 1 / stride, pooling.side, pooling.samples, pooling.aligned
            chosen = (homes == home) & proposals.usable
            pooled = torch.ops.anchorkit_onnx.pool_some(pooled, level, regions, chosen, *settings)
        logits, deltas = (
            one.reshape(-1, homes.shape[1], one.shape[1]) for one in layers.classify(pooled.flatten(0, 1))
        )

        table = logits.softmax(dim=2)[..., 1:] * proposals.usable[..., None]
        classes = table.shape[2]
        scores, pairs = _top(table.flatten(1), _MAX_CANDIDATES)
        by_class = deltas.unflatten(2, (-1, 4))[:, :, -classes:].expand(-1, -1, classes, -1).flatten(1, 2)
        boxes = head.coder.decode(
            _rows(by_class, pairs), _rows(extend(regions, head.plus_one), pairs // classes)
        )
        return _Slots(boxes, scores, pairs % classes, pairs * 0, scores > head.score_threshold)

    def _finished(
        self, found: _Slots, rules: Postprocess, nms: NMS | None, far: Tensor, unit: Tensor, is_sorted: bool
    ) -> _Slots:
        """Follow `Postprocess.apply`. `far` is where boxes are clipped, and `unit` what DIoU measures in."""
        oriented = self.detector.recipe.oriented
        plus_one = self.detector.recipe.plus_one and not oriented

        def clipped(found: _Slots) -> _Slots:
            if oriented:
                around = rotated.enclosing(found.boxes).clamp(min=0).minimum(far)
                return found._replace(
                    usable=found.usable & ((around[..., 2:] - around[..., :2]).amin(dim=2) > 0)
                )
            inside = extend(found.boxes, -plus_one).clamp(min=0).minimum(far - int(plus_one))
            return found._replace(boxes=extend(inside, plus_one))

        def large(found: _Slots) -> _Slots:
            if rules.min_side is None:
                return found
            sides = found.boxes[..., 2:4] if oriented else found.boxes[..., 2:] - found.boxes[..., :2]
            shorter = sides.amin(dim=2)
            return found._replace(
                usable=found.usable & (shorter >= rules.min_side if rules.min_side else shorter > 0)
            )

        found = found._replace(usable=found.usable & found.boxes.isfinite().all(dim=2))
        if rules.clip == "before-nms":
            found = clipped(found)
        if rules.clip != "after-nms":
            found = large(found)
        most = rules.max_candidates or _MAX_CANDIDATES
        if not is_sorted or found.scores.shape[1] > most:
            found = found.best(found.scores, most)
        if nms is not None:
            found = found._replace(usable=self._survivors(found, rules, nms, unit))
        found = found.first(rules.max_detections)
        if rules.clip == "after-nms":
            found = large(clipped(found)).first(None)
        return found._replace(boxes=extend(found.boxes, -plus_one))

    def _survivors(self, found: _Slots, rules: Postprocess, nms: NMS, unit: Tensor) -> Tensor:
        groups, count = {
            "class": (found.labels, self.detector.recipe.num_classes),
            "level": (found.levels, len(self.grid.levels)),
            "image": (found.labels * 0, 1),
        }[rules.suppress_within]
        cap = torch.tensor([rules.max_detections or found.scores.shape[1]])
        threshold = torch.tensor([float(nms.iou_threshold)])
        kept: Tensor
        if self.detector.recipe.oriented:
            groups = groups.masked_fill(~found.usable, -1)
            kept = torch.ops.anchorkit_onnx.oriented_nms(found.boxes, groups, cap, threshold)
            return kept > 0
        kept = torch.ops.anchorkit_onnx.nms(
            found.boxes / unit if nms.distance_exponent else found.boxes,
            (groups[:, None] == torch.arange(count)[:, None]) & found.usable[:, None],
            cap,
            threshold,
            torch.tensor([float(nms.distance_exponent)]) if nms.distance_exponent else None,
        )
        return kept > 0


def _select(
    selector: Any, predictions: Predictions, counts: list[int], most_anchors: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (B, K) anchors, labels and scores that fill the selector's quota, before its threshold."""
    table = selector.score_table(predictions)
    within, quota = selector.quota
    classes = table.shape[2]
    if within == "anchor":
        best, labels = table.max(dim=2)
        count = quota or _MAX_CANDIDATES
        scores, indices = _top(best, min(count, most_anchors or count))
        return indices, labels.gather(1, indices), scores
    if within == "class":
        scores, indices = _top(table.mT, quota or _MAX_CANDIDATES)
        labels = torch.arange(classes)[:, None].expand_as(indices)
        return indices.flatten(1), labels.flatten(1), scores.flatten(1)
    group_sizes = counts if within == "level" else [table.shape[1]]
    tops = []
    start = 0
    for anchors in group_sizes:
        scores, pairs = _top(table.narrow(1, start, anchors).flatten(1), quota or _MAX_CANDIDATES)
        tops.append((scores, pairs + start * classes))
        start += anchors
    scores, pairs = (torch.cat(parts, dim=1) for parts in zip(*tops, strict=True))
    return pairs // classes, pairs % classes, scores


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the highest `count` values on the last axis and their indices. If its length is free, −∞ pads.

    They are taken in rounds that TensorRT accepts, so that a crowded image loses no candidates to its limit.
    """
    if isinstance(length := values.shape[-1], int):
        count = min(count, length)
    else:
        values = nn.functional.pad(values, (0, min(count, _MAX_TOP_K)), value=-torch.inf)
    rounds = [values.topk(min(count, _MAX_TOP_K))]
    for taken in range(_MAX_TOP_K, count, _MAX_TOP_K):
        values = values.scatter(-1, rounds[-1].indices, torch.full_like(rounds[-1].values, -torch.inf))
        rounds.append(values.topk(min(count - taken, _MAX_TOP_K)))
    top, indices = (torch.cat(parts, dim=-1) for parts in zip(*rounds, strict=True))
    return top, indices.masked_fill(top == -torch.inf, 0)


def _rows(table: Tensor, places: Tensor) -> Tensor:
    """Return the (B, K, n) rows of a (B, A, n) table at (B, K) places."""
    return table.gather(1, places[..., None].expand(-1, -1, table.shape[2]))
