"""Rows of targets are sorted by image and screened alike on every backend."""

import math

import pytest
import torch

from anchorkit.kernels import operators, reference
from anchorkit.kernels.types import OBJECT, OUTSIDE

OFF = [-2, -2, -1, -1]


def screen(device, rows, batch_size, fractions):
    table = torch.tensor(rows, dtype=torch.float32, device=device).view(-1, 6)
    found = operators.screen_rows(table[:, 2:], table[:, 0], table[:, 1], batch_size, 40, 80, 3, fractions)
    return [column.tolist() for column in found]


def test_fractions_become_corners_image_after_image(device):
    rows = [[2, 1, 0.5, 0.5, 0.25, 0.5], [0, 2, 0.25, 0.25, 0.5, 0.5], [2, 1, 1.5, 0.5, 0.5, 0.5]]
    boxes, *columns = screen(device, rows, 4, True)
    assert boxes == [[0, 0, 40, 20], [30, 10, 50, 30], [100, 10, 140, 30]]
    assert columns == [[2, 1, 0], [0, 2, 2], [OBJECT, OBJECT, OUTSIDE], [0, 1, 1, 3, 3], [1, 0, 2]]


def test_invalid_rows_leave_the_image(device):
    box = [1, 1, 9, 9]
    rows = [[7, 1, *box], [-1, 1, *box], [math.nan, 1, *box], [0, 3, *box], [0, math.nan, *box]]
    rows += [[1, 1, 1, 1, 1, 9], [1, 1, 1, 1, math.inf, 9], [1, 1, math.nan, 1, 9, 9]]
    boxes, labels, images, roles, offsets, order = screen(device, rows, 2, False)
    assert (boxes, labels, roles) == ([OFF] * 8, [0] * 8, [OUTSIDE] * 8)
    assert (images, offsets, order) == ([0] * 4 + [1] * 4, [0, 4, 8], [1, 2, 3, 4, 0, 5, 6, 7])


def test_no_rows(device):
    assert screen(device, [], 2, True) == [[], [], [], [], [0, 0, 0], []]


@pytest.mark.parametrize("fractions", [False, True])
def test_many_rows_equal_the_references(fast_device, fractions):
    lots = torch.rand(5000, 6, generator=torch.Generator().manual_seed(0))
    columns = lots[:, 2:], (5 * lots[:, 0]).floor(), (3 * lots[:, 1]).floor()
    settings = 5, 33, 77, 3, fractions
    found = operators.screen_rows(*(column.to(fast_device) for column in columns), *settings)
    expected = reference.screen_rows(*columns, *settings)
    torch.testing.assert_close([column.cpu() for column in found], list(expected), rtol=0, atol=0)
