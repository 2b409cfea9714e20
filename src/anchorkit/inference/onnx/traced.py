"""`Recipe.detect` and the second stage, in a form that can be traced.

The kernels cannot be exported, and a trace cannot follow sizes that depend on the image. So every image has a
fixed count of candidates and a mask, and NMS and RoIAlign are placeholders for the graphs in `operators`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anchorkit.detect.postprocess import Postprocess
from anchorkit.detect.suppression import NMS
from anchorkit.geometry.boxes import extend
from anchorkit.geometry.grid import AnchorGrid, Anchors, Size
from anchorkit.models.detector import Detector
from anchorkit.predictions import Predictions

_MAX_CANDIDATES = 30_000  # for recipes that set no cap of their own

torch.library.define(
    "anchorkit_onnx::nms",
    "(Tensor boxes, Tensor members, Tensor cap, Tensor threshold, Tensor? exponent) -> Tensor",
)
torch.library.define(
    "anchorkit_onnx::pool_some",
    "(Tensor pooled, Tensor level, Tensor boxes, Tensor chosen, float scale, int side, int samples, "
    "bool aligned) -> Tensor",
)
torch.library.register_fake("anchorkit_onnx::nms", lambda boxes, *_: boxes.new_empty(boxes.shape[:2]))
torch.library.register_fake("anchorkit_onnx::pool_some", lambda pooled, *_: torch.empty_like(pooled))


class _Candidates(NamedTuple):
    """K for each of B images."""

    boxes: Tensor  # (B, K, 4) float32 xyxy pixels
    scores: Tensor
    labels: Tensor
    levels: Tensor
    usable: Tensor

    def best(self, priority: Tensor, count: int) -> "_Candidates":
        """Return each image's `count` usable ones of the highest (B, K) priority, in that order."""
        order = _top(priority.masked_fill(~self.usable, -torch.inf), count)[1]
        return _Candidates(_rows(self.boxes, order), *(column.gather(1, order) for column in self[1:]))

    def first(self, count: int | None) -> "_Candidates":
        """Return each image's first `count` usable ones."""
        places = torch.arange(self.scores.shape[1], dtype=torch.float32)
        return self.best(-places.expand_as(self.scores), count or len(places))


class Traced(nn.Module):
    """Takes (B, 3, H, W) images and, if their size is free, the (B, 2) unpadded heights and widths.

    Args:
        grid: the anchors of the input, or of any one input if `free_size`.
    """

    def __init__(self, detector: Detector, grid: AnchorGrid, *, free_size: bool, free_batch: bool) -> None:
        super().__init__()
        self.detector, self.grid, self.free_batch = detector, grid, free_batch
        self.anchors, self.offset = (
            None if free_size else grid.take(),
            getattr(detector.recipe.generator, "offset", 0),
        )
        self.first_cells = [
            level.boxes[: level.anchors_per_cell] - self.offset * torch.tensor(level.stride[::-1] * 2)
            for level in grid.levels
        ]

    def forward(self, image: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
        recipe, size = self.detector.recipe, (image.shape[2], image.shape[3])
        whole = torch.stack([torch.full((), side, dtype=torch.float32) for side in size[::-1] * 2])
        far = whole if sizes is None else torch.minimum(sizes.flip(1).repeat(1, 2)[:, None], whole)
        levels, predictions = self.detector.run_network(image)
        found = self._candidates(predictions.one_to_one or predictions, size)
        found = self._finished(found, recipe.postprocess, recipe.nms, far, whole)
        if head := recipe.box_head:
            found = self._finished(
                self._refined(levels, found), head.postprocess, head.nms, far, torch.ones(4)
            )

        used = found.usable.any(dim=0).nonzero()[:, 0]
        boxes, scores, labels, _, usable = (column[:, used] for column in found)
        if not self.free_batch:
            return boxes[0], scores[0], labels[0]
        filled = boxes.masked_fill(~usable[..., None], 0), scores.masked_fill(~usable, 0), labels * usable
        return *filled, usable.sum(dim=1)

    def _candidates(self, predictions: Predictions, size: Size) -> _Candidates:
        recipe = self.detector.recipe
        grid_sizes = predictions.grid_sizes or [level.grid_size for level in self.grid.levels]
        counts = [
            rows * columns * level.anchors_per_cell
            for (rows, columns), level in zip(grid_sizes, self.grid.levels, strict=True)
        ]
        indices, labels, scores = _select(recipe.selector, predictions, counts)
        anchors = Anchors(*(field[indices] for field in self.anchors or self._laid_out(size, grid_sizes)))
        boxes = recipe.coder.decode(_rows(predictions.deltas, indices), anchors)
        threshold = getattr(recipe.selector, "score_threshold", None)
        usable = scores > (-torch.inf if threshold is None else threshold)
        return _Candidates(boxes, scores, labels, anchors.levels, usable)

    def _laid_out(self, size: Size, grid_sizes: list[Size]) -> Anchors:
        infers, parts = getattr(self.detector.recipe.generator, "infer_strides", False), []
        for level, cells, (rows, columns) in zip(self.grid.levels, self.first_cells, grid_sizes, strict=True):
            steps = (size[0] // rows, size[1] // columns) if infers else level.stride
            stride = torch.stack([torch.full((), step, dtype=torch.float32) for step in steps[::-1]])
            y, x = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
            centres = (torch.stack([x, y], dim=2).float() + self.offset) * stride
            boxes = (centres.repeat(1, 1, 2)[:, :, None] + cells).flatten(0, 2)
            parts.append((boxes, stride.expand(boxes.shape[0], 2), torch.full(boxes.shape[:1], level.index)))
        return Anchors(*map(torch.cat, zip(*parts, strict=True)))

    def _refined(self, levels: list[Tensor], proposals: _Candidates) -> _Candidates:
        head, layers = self.detector.recipe.box_head, self.detector.second_stage
        assert head is not None
        pooling, regions = layers.pooling, proposals.boxes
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
        classes, (scores, pairs) = table.shape[2], _top(table.flatten(1), _MAX_CANDIDATES)
        by_class = deltas.unflatten(2, (-1, 4))[:, :, -classes:].expand(-1, -1, classes, -1).flatten(1, 2)
        boxes = head.coder.decode(
            _rows(by_class, pairs), _rows(extend(regions, head.plus_one), pairs // classes)
        )
        return _Candidates(boxes, scores, pairs % classes, pairs * 0, scores > head.score_threshold)

    def _finished(
        self, found: _Candidates, rules: Postprocess, nms: NMS | None, far: Tensor, unit: Tensor
    ) -> _Candidates:
        """Follow `Postprocess.apply`. `far` is where boxes are clipped, and `unit` what DIoU measures in."""
        plus_one = self.detector.recipe.plus_one

        def clipped(found: _Candidates) -> _Candidates:
            inside = extend(found.boxes, -plus_one).clamp(min=0).minimum(far - int(plus_one))
            return found._replace(boxes=extend(inside, plus_one))

        def large(found: _Candidates) -> _Candidates:
            if rules.min_side is None:
                return found
            shorter = (found.boxes[..., 2:] - found.boxes[..., :2]).amin(dim=2)
            return found._replace(
                usable=found.usable & (shorter >= rules.min_side if rules.min_side else shorter > 0)
            )

        found = found._replace(usable=found.usable & found.boxes.isfinite().all(dim=2))
        found = clipped(found) if rules.clip == "before-nms" else found
        found = large(found) if rules.clip != "after-nms" else found
        found = found.best(found.scores, rules.max_candidates or _MAX_CANDIDATES)
        if nms is not None:
            found = found._replace(usable=self._survivors(found, rules, nms, unit))
        found = found.first(rules.max_detections)
        found = large(clipped(found)).first(None) if rules.clip == "after-nms" else found
        return found._replace(boxes=extend(found.boxes, -plus_one))

    def _survivors(self, found: _Candidates, rules: Postprocess, nms: NMS, unit: Tensor) -> Tensor:
        groups, count = {
            "class": (found.labels, self.detector.recipe.num_classes),
            "level": (found.levels, len(self.grid.levels)),
            "image": (found.labels * 0, 1),
        }[rules.suppress_within]
        kept: Tensor = torch.ops.anchorkit_onnx.nms(
            found.boxes / unit if nms.distance_exponent else found.boxes,
            (groups[:, None] == torch.arange(count)[:, None]) & found.usable[:, None],
            torch.tensor([rules.max_detections or found.scores.shape[1]]),
            torch.tensor([float(nms.iou_threshold)]),
            torch.tensor([float(nms.distance_exponent)]) if nms.distance_exponent else None,
        )
        return kept > 0


def _select(selector: Any, predictions: Predictions, counts: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (B, K) anchors, labels and scores that fill the selector's quota, before its threshold."""
    table, (within, count) = selector.score_table(predictions), selector.quota
    classes = table.shape[2]
    if within == "anchor":
        best, labels = table.max(dim=2)
        scores, indices = _top(best, count or _MAX_CANDIDATES)
        return indices, labels.gather(1, indices), scores
    if within == "class":
        scores, indices = _top(table.mT, count or _MAX_CANDIDATES)
        return (
            indices.flatten(1),
            torch.arange(classes)[:, None].expand_as(indices).flatten(1),
            scores.flatten(1),
        )
    tops, start = [], 0
    for anchors in counts if within == "level" else [table.shape[1]]:
        scores, pairs = _top(table.narrow(1, start, anchors).flatten(1), count or 2 * _MAX_CANDIDATES)
        tops.append((scores, pairs + start * classes))
        start += anchors
    scores, pairs = (torch.cat(parts, dim=1) for parts in zip(*tops, strict=True))
    return pairs // classes, pairs % classes, scores


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the highest on the last axis. If its length is free, −∞ fills up to `count`."""
    if isinstance(length := values.shape[-1], int):
        return values.topk(min(count, length))
    top, places = nn.functional.pad(values, (0, count), value=-torch.inf).topk(count)
    return top, places.masked_fill(top == -torch.inf, 0)


def _rows(table: Tensor, places: Tensor) -> Tensor:
    """Return the (B, K, n) rows of a (B, A, n) table at (B, K) places."""
    return table.gather(1, places[..., None].expand(-1, -1, table.shape[2]))
