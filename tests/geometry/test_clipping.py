import math

import numpy as np
import pytest
import shapely

from anchorkit.geometry import oriented
from anchorkit.geometry.clipping import areas_within, clipped

WINDOW = np.array([20.0, 30.0, 80.0, 70.0])


def random_boxes(seed, count=300):
    return np.random.default_rng(seed).uniform([0, 0, 1, 1, -4], [100, 100, 90, 30, 4], (count, 5))


def polygons(boxes):
    return shapely.polygons(oriented.corners(boxes))


def test_a_bar_is_shortened_and_keeps_its_angle():
    # The bar runs down the image from y = 0 to 100.
    pieces, shares = clipped([[50, 50, 100, 10, math.pi / 2]], [-np.inf, 75, np.inf, np.inf])
    assert pieces[0] == pytest.approx([50, 87.5, 25, 10, math.pi / 2])
    assert shares[0] == pytest.approx(0.25)


def test_a_box_inside_is_unchanged_and_one_outside_has_no_area():
    pieces, shares = clipped([[50, 50, 20, 5, 0.3], [500, 50, 20, 5, 0.3]], WINDOW)
    assert pieces[0].tolist() == [50, 50, 20, 5, 0.3]
    assert pieces[1, 2:4].tolist() == [0, 0]
    assert shares.tolist() == [1, 0]
    assert clipped(np.zeros((0, 5)), WINDOW)[0].shape == (0, 5)


def test_pieces_hold_what_shapely_finds_inside_the_window():
    boxes = random_boxes(0)
    pieces, shares = clipped(boxes, WINDOW)
    inside = shapely.intersection(polygons(boxes), shapely.box(*WINDOW))
    assert shares == pytest.approx(shapely.area(inside) / (boxes[:, 2] * boxes[:, 3]), abs=1e-9)
    seen = shares > 1e-6
    assert shapely.covers(shapely.buffer(polygons(pieces[seen]), 1e-6), inside[seen]).all()
    assert shapely.covers(shapely.buffer(polygons(boxes[seen]), 1e-6), polygons(pieces[seen])).all()


def test_areas_within_a_window_equal_shapelys():
    first = random_boxes(1)
    second = random_boxes(2)
    shared, union = areas_within(first, second, np.tile(WINDOW, (len(first), 1)))
    for ours, combine in [(shared, shapely.intersection), (union, shapely.union)]:
        theirs = shapely.intersection(combine(polygons(first), polygons(second)), shapely.box(*WINDOW))
        assert ours == pytest.approx(shapely.area(theirs), abs=1e-8)
