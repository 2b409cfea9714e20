import math

import numpy as np
import pytest
from support.tiles import as_set
from tiles_merge import simulate

from anchorkit.detections import Detections
from anchorkit.geometry import oriented
from anchorkit.geometry.clipping import clipped
from anchorkit.tiling.merge import LEAST_SAY, merge
from anchorkit.tiling.plan import Tiling

PAIR = Tiling(100, 0.2), (100, 180)  # two tiles that share x from 80 to 100; view 2 is the whole image


def merged(*rows, tiling=PAIR[0], size=PAIR[1], labels=None):
    views, boxes, scores = zip(*rows, strict=True)
    found = merge(Detections.from_arrays(views, boxes, scores, labels or [0] * len(rows)), tiling, size)
    return list(zip(found.own_boxes.round(6).tolist(), found.scores.tolist(), strict=True))


def crowd(seed, count=150, size=(300, 400)):
    random = np.random.default_rng(seed)
    corners = random.uniform(0, size[::-1], (count, 2)) * 0.95
    sides = np.exp(random.uniform(np.log(8), np.log(160), (count, 2)))
    return np.concatenate([corners, np.minimum(corners + sides, size[::-1])], axis=1)


def test_objects_that_one_tile_saw_apart_stay_apart():
    first, second = [85, 10, 95, 40], [85, 12, 95, 42]
    assert merged((0, first, 0.9), (0, second, 0.6)) == [(first, 0.9), (second, 0.6)]
    both = merged((0, first, 0.9), (1, second, 0.8), (1, first, 0.7), (0, second, 0.6))
    assert both == [(first, 0.9), (second, 0.8)]


def test_a_piece_gives_way_to_the_whole_box_though_it_is_more_confident():
    assert merged((0, [95, 10, 100, 30], 0.9), (1, [95, 10, 130, 30], 0.4)) == [([95, 10, 130, 30], 0.9)]


def test_a_very_weak_detection_does_not_shape_a_confident_one():
    assert merged((0, [85, 10, 100, 30], 0.9), (1, [85, 10, 170, 30], 0.01)) == [([85, 10, 100, 30], 0.9)]


def test_a_small_object_inside_a_large_one_is_not_taken_for_its_piece():
    assert len(merged((0, [95, 40, 100, 45], 0.9), (1, [85, 10, 160, 90], 0.8))) == 2


@pytest.mark.parametrize(("overlap", "size", "seam"), [(0.2, (100, 180), 80), (0, (100, 200), 100)])
def test_pieces_are_joined_if_no_view_saw_the_box_whole(overlap, size, seam):
    pieces = (0, [50, 10, 99, 30], 0.7), (1, [seam + 1, 11, 150, 31], 0.8)
    assert merged(*pieces, tiling=Tiling(100, overlap), size=size) == [([50, 10, 150, 31], 0.8)]


def test_classes_are_never_merged():
    assert len(merged((0, [85, 10, 95, 40], 0.9), (1, [85, 10, 95, 40], 0.8), labels=[0, 1])) == 2


def test_the_whole_image_counts_only_for_boxes_that_no_tile_holds():
    assert merged((2, [5, 5, 60, 60], 0.9), (2, [50, 70, 150, 90], 0.8)) == [([50, 70, 150, 90], 0.8)]
    assert merged((2, [20, 20, 104, 62], 0.8), (0, [20, 20, 90, 60], 0.7)) == [([20, 20, 90, 60], 0.8)]


def test_boxes_that_two_tiles_saw_whole_are_averaged_by_confidence():
    assert merged((0, [84, 10, 95, 40], 0.75), (1, [84, 14, 95, 40], 0.25)) == [([84, 11, 95, 40], 0.75)]


def test_nothing_gives_nothing():
    assert len(merge(Detections.concatenate([]), *PAIR)) == 0


@pytest.mark.parametrize("whole_image", [True, False])
def test_a_perfect_detector_gives_back_its_boxes(whole_image):
    tiling = Tiling(100, 0.2, whole_image)
    boxes = crowd(0, count=60)
    windows = np.array([*tiling.windows((300, 400)), [0, 0, 400, 300]])[: tiling.passes((300, 400))[0]]
    found = simulate(boxes, np.zeros(60, int), windows, 0, np.random.default_rng(0))
    found = merge(found, tiling, (300, 400))
    assert len(found) == 60
    # A sliver of under a pixel is not detected, so a joined box may be that much short.
    assert np.abs(found.boxes[:, None] - boxes).max(axis=2).min(axis=0).max() < 1


@pytest.mark.parametrize("threshold", [0.01, 0.25, 0.6])
def test_the_result_above_a_threshold_does_not_depend_on_far_weaker_detections(threshold):
    random = np.random.default_rng(1)
    tiling = Tiling(100, 0.3)
    found = simulate(crowd(1), np.zeros(150, int), tiling.windows((300, 400)), 3, random)
    found = Detections(found.images, found.boxes, random.random(len(found)) ** 4, found.labels)
    everything = merge(found, tiling, (300, 400))
    fewer = merge(found[found.scores > LEAST_SAY * threshold], tiling, (300, 400))
    expected = as_set(everything.boxes[everything.scores > threshold])
    assert expected and as_set(fewer.boxes[fewer.scores > threshold]) == expected


def test_oriented_boxes_that_cross_are_two_objects_though_one_upright_box_encloses_both():
    rising = [90, 50, 16, 3, -0.75]
    falling = [90, 50, 16, 3, 0.75]
    assert merged((0, rising, 0.9), (1, falling, 0.8)) == [(rising, 0.9), (falling, 0.8)]


def test_oriented_boxes_are_averaged_whichever_side_each_calls_its_width():
    [(box, _)] = merged((0, [90, 50, 12, 6, 0.1], 0.5), (1, [90, 52, 6, 10, 0.3 + math.pi / 2], 0.5))
    assert box == pytest.approx([90, 51, 11, 6, 0.2])


def test_oriented_pieces_that_only_meet_at_the_seam_are_joined():
    bar = [100, 50, 80, 8, 0.5]
    tiling = Tiling(100, 0)
    pieces, _ = clipped([bar, bar], tiling.windows((100, 200)))
    assert merged((0, pieces[0], 0.7), (1, pieces[1], 0.8), tiling=tiling, size=(100, 200)) == [(bar, 0.8)]


@pytest.mark.parametrize("whole_image", [True, False])
def test_a_perfect_detector_gives_back_its_oriented_boxes(whole_image):
    random = np.random.default_rng(0)
    tiling = Tiling(100, 0.2, whole_image)
    boxes = random.uniform([80, 80, 12, 6, -1], [420, 320, 150, 12, 2], (30, 5))
    windows = np.array([*tiling.windows((400, 500)), [0, 0, 500, 400]])[: tiling.passes((400, 500))[0]]
    found = merge(simulate(boxes, np.zeros(30, int), windows, 0, random), tiling, (400, 500))
    assert len(found) == 30
    assert oriented.iou(found.oriented_boxes[:, None], boxes).max(axis=0).min() > 0.9
