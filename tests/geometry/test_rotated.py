import math

import numpy as np
import pytest
import torch

from anchorkit.geometry import oriented, rotated


def random_boxes(count, seed=0):
    random = np.random.default_rng(seed)
    centres, sides = random.uniform(0, 60, (count, 2)), np.exp(random.uniform(-1, 4, (count, 2)))
    return np.column_stack([centres, sides, random.uniform(-7, 7, count)])


def test_the_angle_turns_clockwise_on_the_screen():
    # The width's axis is (0.8, 0.6): to the right and down.
    box = [10, 20, 10, 5, math.atan2(3, 4)]
    assert oriented.corners(box) == pytest.approx(np.array([[7.5, 15], [15.5, 21], [12.5, 25], [4.5, 19]]))
    assert oriented.enclosing(box) == pytest.approx([4.5, 15, 15.5, 25])
    assert oriented.from_upright([[1, 2, 4, 8]]).tolist() == [[2.5, 5, 3, 6, 0]]


def test_regularizing_keeps_the_rectangle():
    boxes = random_boxes(200)
    boxes[:5, 2:4] = 4, 2
    boxes[:5, 4] = -math.pi / 4, 3 * math.pi / 4, np.nextafter(-math.pi / 4, -1), -1e-20, 7 * math.pi / 4
    x, y, width, height, angle = oriented.regularized(boxes).T
    assert (width >= height).all()
    assert ((-math.pi / 4 <= angle) & (angle < 3 * math.pi / 4)).all()
    assert oriented.iou(boxes, np.column_stack([x, y, width, height, angle])) == pytest.approx(1)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 1, 0, 3), (0, 2, 1, 3), (0, 1, 2, 3) * 3])
def test_corners_in_any_order_give_their_box(order):
    boxes = oriented.regularized(random_boxes(50) + np.array([1e5, -1e5, 0, 0, 0]))
    assert oriented.from_corners(oriented.corners(boxes)[:, order]) == pytest.approx(boxes, abs=1e-8)


@pytest.mark.parametrize("count", [3, 4, 20])
def test_the_least_rectangle_has_the_area_of_shapelys(count):
    shapely = pytest.importorskip("shapely")
    points = np.random.default_rng(0).normal(size=(40, count, 2))
    boxes = oriented.from_corners(points)
    least = shapely.area(shapely.oriented_envelope(shapely.multipoints(points)))
    assert boxes[:, 2] * boxes[:, 3] == pytest.approx(least)
    assert (
        shapely.distance(shapely.polygons(oriented.corners(boxes))[:, None], shapely.points(points)).max()
        < 1e-9
    )


@pytest.mark.parametrize("copies", [1, 4])
def test_points_that_make_no_rectangle(copies):
    line, point, broken = [[0, 0], [3, 4], [6, 8]], [[2, 3]] * 3, [[0, 0], [1, math.inf], [1, 0]]
    boxes = oriented.from_corners([line * copies, point * copies, broken * copies])
    assert boxes[:2] == pytest.approx(np.array([[3, 4, 10, 0, math.atan2(4, 3)], [2, 3, 0, 0, 0]]))
    assert boxes[0, 3] == 0
    assert np.isnan(boxes[2]).all()


@pytest.mark.parametrize("matrix", [[[-1, 0, 64], [0, 1, 0]], [[1.6, -1.2, 5], [1.2, 1.6, 7]]])
def test_a_flip_or_a_rotation_moves_the_corners_exactly(matrix):
    boxes, matrix = random_boxes(100), np.array(matrix)
    moved = oriented.from_corners(oriented.corners(boxes) @ matrix[:, :2].T + matrix[:, 2])
    assert oriented.transformed(boxes, matrix) == pytest.approx(moved)


def test_unequal_scales_keep_the_area_and_the_longer_side():
    # The long side goes from (8, 6) to (8, 15), and the area from 20 to 50.
    moved = oriented.transformed([4, 4, 10, 2, math.atan2(6, 8)], [[1, 0, 0], [0, 2.5, 1]])
    assert moved == pytest.approx([4, 11, 17, 50 / 17, math.atan2(15, 8)])


def test_pairs_broadcast_across_chunks_and_no_area_gives_zero():
    boxes = random_boxes(70)
    table = oriented.iou(boxes[:, None], boxes)
    assert table == pytest.approx(np.stack([oriented.iou(box, boxes) for box in boxes]))
    assert oriented.iou(boxes[:0], boxes[:0]).shape == (0,)
    assert oriented.iou([1, 1, 0, 5, 0], [1, 1, 0, 5, 0]) == 0
    assert oriented.intersection([0, 0, 4, 4, 0], [1, 1, 4, 4, math.pi / 2]) == pytest.approx(9)


def test_tensors_get_what_arrays_do():
    boxes = random_boxes(30)
    tensor = torch.from_numpy(boxes)
    assert rotated.corners(tensor).numpy() == pytest.approx(oriented.corners(boxes))
    assert rotated.enclosing(tensor).numpy() == pytest.approx(oriented.enclosing(boxes))
