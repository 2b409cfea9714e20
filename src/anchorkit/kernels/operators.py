"""Registers every operator, with a function that gives its output shapes. `reference` documents them."""

from typing import Any

import torch
from torch import Tensor

from anchorkit.geometry.grid import GridTables
from anchorkit.geometry.size_bands import SIZE_BANDS
from anchorkit.kernels import reference
from anchorkit.kernels.dispatch import operator
from anchorkit.kernels.types import Maps, Targets


def _empty(like: Tensor, dtype: torch.dtype, *shape: Any) -> Tensor:
    return like.new_empty(shape, dtype=dtype)


def _screened(boxes: Tensor, *_: Any) -> tuple[Tensor, ...]:
    columns = [_empty(boxes, dtype, boxes.shape[0]) for dtype in (torch.int64, torch.int64, torch.int8)]
    return boxes.new_empty(boxes.shape), *columns


def _screened_rows(boxes: Tensor, _: Tensor, __: Tensor, batch_size: int, *___: Any) -> tuple[Tensor, ...]:
    offsets, order = _empty(boxes, torch.int64, batch_size + 1), _empty(boxes, torch.int64, boxes.shape[0])
    return *_screened(boxes), offsets, order


def _matched(grid: GridTables, targets: Targets, *_: Any) -> Tensor:
    return _empty(targets.boxes, torch.int32, targets.batch_size, grid.num_anchors)


def _rematched(matched: Tensor, *_: Any) -> Tensor:
    return matched.new_empty(matched.shape)


def _best_anchors(grid: GridTables, targets: Targets) -> tuple[Tensor, Tensor]:
    count = targets.boxes.shape[0]
    return _empty(targets.boxes, torch.float32, count), _empty(targets.boxes, torch.int64, count)


def _best_boxes(queries: Tensor, _: Targets) -> tuple[Tensor, Tensor]:
    return _empty(queries, torch.float32, *queries.shape[:2]), _empty(
        queries, torch.int32, *queries.shape[:2]
    )


def _nearest(grid: GridTables, targets: Targets, count: int, _: float, per_level: bool) -> Tensor:
    return _empty(
        targets.boxes, torch.int64, targets.boxes.shape[0], grid.num_levels if per_level else 1, count
    )


def _cells(grid: GridTables, targets: Targets, *settings: Any) -> Tensor:
    neighbours = settings[-1]
    return _empty(
        targets.boxes, torch.int64, targets.boxes.shape[0], grid.layout.shape[0], 5 if neighbours else 1
    )


def _windows(grid: GridTables, targets: Targets, *_: Any) -> Tensor:
    return _empty(targets.boxes, torch.int32, targets.boxes.shape[0], grid.layout.shape[0], 4)


def _marked(grid: GridTables, targets: Targets, _: Tensor) -> Tensor:
    return _empty(targets.boxes, torch.bool, targets.batch_size, grid.num_anchors)


def _decoded(_: Maps, wanted: Tensor, *__: Any) -> Tensor:
    return _empty(wanted, torch.float32, *wanted.shape, 4)


def _outlined(boxes: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return boxes.new_empty(boxes.shape), boxes.new_empty(boxes.shape[0], 4)


def _scanned(grid: GridTables, targets: Targets, windows: Tensor, _: Tensor) -> tuple[Tensor, Tensor]:
    return windows.new_empty(windows.shape[:2]), _marked(grid, targets, windows)


def _decoded_oriented(_: Maps, wanted: Tensor, *__: Any) -> Tensor:
    return _empty(wanted, torch.float32, *wanted.shape, 5)


def _three_per_image(maps: Maps, *_: Any) -> Tensor:
    return _empty(maps[0], torch.float32, 3, maps[0].shape[0])


def _matched_with_quality(logits: Maps, *_: Any) -> tuple[Tensor, Tensor]:
    quality = _per_anchor(logits)
    return torch.empty_like(quality, dtype=torch.int32), quality


def _two_per_image(maps: Maps, *_: Any) -> tuple[Tensor, Tensor]:
    return _per_image(maps), _per_image(maps)


def _per_image(maps: Maps, *_: Any) -> Tensor:
    return _empty(maps[0], torch.float32, maps[0].shape[0])


def _per_anchor(maps: Maps) -> Tensor:
    return _empty(
        maps[0], torch.float32, maps[0].shape[0], sum(view.shape[1] * view.shape[2] for view in maps)
    )


def _rows(maps: Maps, images: Tensor, _: Tensor, column: int) -> tuple[Tensor, Tensor]:
    dense = _per_anchor(maps) if column >= 0 else _empty(maps[0], torch.float32, maps[0].shape[0], 0)
    return _empty(maps[0], torch.float32, images.shape[0], maps[0].shape[3]), dense


def _links(images: Tensor, _: Tensor, __: Tensor, targets: Targets, num_anchors: int) -> tuple[Tensor, ...]:
    matched = _empty(images, torch.int32, targets.batch_size, num_anchors)
    return matched, torch.empty_like(matched), _empty(images, torch.int32, images.shape[0])


def _ignoring(_: Maps, __: Maps, matched: Tensor, *___: Any) -> Tensor:
    return _rematched(matched)


def _level_sums(maps: Maps, _: bool, __: Tensor, ___: Any, grid: GridTables, *____: Any) -> Tensor:
    return _empty(maps[0], torch.float32, 4, grid.num_levels)


def _scales(matched: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _empty(matched, torch.float32, 2, matched.shape[0]), _empty(matched, torch.float32)


def _yolox_sums(maps: Maps, *_: Any) -> Tensor:
    return _empty(maps[0], torch.float32, 5)


def _scalar(maps: Maps, *_: Any) -> Tensor:
    return _empty(maps[0], torch.float32)


def _two_scalars(maps: Maps, *_: Any) -> tuple[Tensor, Tensor]:
    return _scalar(maps), _scalar(maps)


def _three_scalars(maps: Maps, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _scalar(maps), _scalar(maps), _scalar(maps)


def _selected(maps: Maps, *_: Any) -> tuple[Tensor, ...]:
    count = torch.library.get_ctx().new_dynamic_size()
    return tuple(_empty(maps[0], dtype, count) for dtype in (torch.int64, torch.int64, torch.float32))


def _tallied(matched: Tensor, _: Tensor | None, __: Targets, num_classes: int) -> Tensor:
    return _empty(matched, torch.int64, num_classes, len(SIZE_BANDS), 3)


def _overlaps(first: Tensor, second: Tensor, _: bool) -> Tensor:
    return _empty(first, first.dtype, *first.shape[:2], second.shape[1])


def _kept(boxes: Tensor, *_: Any) -> Tensor:
    return _empty(boxes, torch.bool, boxes.shape[0])


screen_boxes = operator(reference.screen_boxes, _screened)
screen_rows = operator(reference.screen_rows, _screened_rows)
match_iou = operator(reference.match_iou, _matched)
claim_anchors = operator(reference.claim_anchors, _rematched)
ignore_crowds = operator(reference.ignore_crowds, _rematched)
best_anchors = operator(reference.best_anchors, _best_anchors)
best_boxes = operator(reference.best_boxes, _best_boxes)
nearest_anchors = operator(reference.nearest_anchors, _nearest)
pair_cells = operator(reference.pair_cells, _cells)
link_pairs = operator(reference.link_pairs, _links)
ignore_predicted = operator(reference.ignore_predicted, _ignoring)

centre_windows = operator(reference.centre_windows, _windows)
mark_windows = operator(reference.mark_windows, _marked)
match_smallest = operator(reference.match_smallest, _matched)
decode_distances = operator(reference.decode_distances, _decoded)
match_aligned = operator(reference.match_aligned, _matched_with_quality)
match_simota = operator(reference.match_simota, _matched_with_quality)
tally_positives = operator(reference.tally_positives, _tallied)

focal_loss = operator(reference.focal_loss, _per_image, gradients=1, drafts=True)
softmax_loss = operator(reference.softmax_loss, _per_image, gradients=1)
box_loss = operator(reference.box_loss, _per_image, gradients=1)
loss_scales = operator(reference.loss_scales, _scales)
focal_box_loss = operator(reference.focal_box_loss, _two_scalars, gradients=2, drafts=True)
yolo_loss = operator(reference.yolo_loss, _level_sums, gradients=1)
quality_loss = operator(reference.quality_loss, _scalar, gradients=1, drafts=True)
distance_loss = operator(reference.distance_loss, _two_per_image, gradients=2)
yolov8_loss = operator(reference.yolov8_loss, _three_scalars, gradients=3, drafts=True)
centerness_loss = operator(reference.centerness_loss, _per_image, gradients=1)
yolox_loss = operator(reference.yolox_loss, _yolox_sums, gradients=1)
background_loss = operator(reference.background_loss, _per_anchor)
gather_rows = operator(reference.gather_rows, _rows, gradients=2)

outline_boxes = operator(reference.outline_boxes, _outlined)
scan_outlines = operator(reference.scan_outlines, _scanned)
decode_oriented = operator(reference.decode_oriented, _decoded_oriented)
match_oriented = operator(reference.match_oriented, _matched_with_quality)
oriented_loss = operator(reference.oriented_loss, _three_per_image, gradients=1)

subsample = operator(reference.subsample, _rematched)
select_top = operator(reference.select_top, _selected)
select_per_class = operator(reference.select_per_class, _selected)
nms = operator(reference.nms, _kept)
oriented_nms = operator(reference.oriented_nms, _kept)
oriented_iou = operator(reference.oriented_iou, _overlaps)
