"""`ak.box_iou` on oriented boxes.

`oriented_pairs.npz` holds 24 float32 pairs of each kind, near the origin and 100,000 pixels from it. Their
IoU is recorded from shapely 2.2.0 and torchvision 0.29.1, and their ProbIoU from Ultralytics 8.4.190, all
given float64. torchvision is wrong on some pairs whose edges coincide, so it judges only the general ones.
"""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import anchorkit as ak
from anchorkit.geometry import oriented

PEERS = dict(np.load(Path(__file__).with_name("oriented_pairs.npz")))
FIRST, SECOND = torch.from_numpy(PEERS["first"]), torch.from_numpy(PEERS["second"])


def test_hard_pairs_get_the_peers_values(device):
    first, second = FIRST.to(device), SECOND.to(device)
    general = PEERS["kinds"] == "general"
    for ones, others in ((first, second), (second, first)):
        iou = ak.box_iou(ones, others, aligned=True).cpu().numpy()
        assert iou == pytest.approx(PEERS["shapely_iou"], abs=1e-6)
        assert iou[general] == pytest.approx(PEERS["torchvision_iou"][general], abs=1e-6)
        probiou = ak.box_iou(ones, others, "probiou", aligned=True).cpu().numpy()
        assert probiou == pytest.approx(PEERS["ultralytics_probiou"], abs=2e-5)
    assert (ak.box_iou(first, first, aligned=True) == 1).all()


def test_arrays_get_the_peers_values():
    assert oriented.iou(FIRST, SECOND) == pytest.approx(PEERS["shapely_iou"], abs=1e-8)
    assert oriented.probiou(FIRST, SECOND) == pytest.approx(PEERS["ultralytics_probiou"], abs=2e-5)


def test_a_table_equals_live_shapelys_and_is_exactly_zero_for_boxes_apart(device):
    shapely = pytest.importorskip("shapely")
    first, second = FIRST[:24], SECOND[:19] * torch.tensor([2, 2, 0.5, 0.5, 1])
    ones, others = (shapely.polygons(oriented.corners(boxes)) for boxes in (first[:, None], second))
    expected = shapely.area(shapely.intersection(ones, others)) / shapely.area(shapely.union(ones, others))
    table = ak.box_iou(first.to(device), second.to(device)).cpu().numpy()
    assert table == pytest.approx(expected, abs=1e-6)
    assert (expected == 0).sum() > 50
    assert ((table == 0) == (expected == 0)).all()


def test_a_square_turned_by_an_eighth(device):
    squares = torch.tensor([[5, 5, 8, 8, 0], [5, 5, 8, 8, math.pi / 4]], device=device)
    assert ak.box_iou(squares, squares)[0, 1].item() == pytest.approx(math.sqrt(0.5))
    assert ak.box_iou(squares, squares, "probiou")[0, 1].item() == pytest.approx(1 - math.sqrt(2e-7))


@pytest.mark.parametrize("kind", ["iou", "probiou"])
def test_batches_broadcast(kind, device):
    first, second = FIRST[:24].view(2, 3, 4, 5), SECOND[:18].view(3, 6, 5)
    measure = oriented.iou if kind == "iou" else oriented.probiou
    table = ak.box_iou(first.to(device), second.to(device), kind)
    assert table.cpu().numpy() == pytest.approx(measure(first[..., None, :], second[:, None]), abs=1e-6)
    assert ak.box_iou(FIRST[:0].to(device), SECOND.to(device), kind).shape == (0, len(SECOND))
    assert ak.box_iou(FIRST.to(device), SECOND[:0].to(device), kind).shape == (len(FIRST), 0)


@pytest.mark.slow
def test_the_result_is_float32_unless_the_boxes_are_float64():
    boxes = torch.tensor([[0, 0, 300, 300, 0], [100, 0, 300, 300, 0]])
    for given, returned in [(torch.int64, torch.float32), (torch.half, torch.float32), (torch.double,) * 2]:
        expected = torch.tensor([[1, 0.5], [0.5, 1]], dtype=returned)
        torch.testing.assert_close(ak.box_iou(boxes.to(given), boxes.to(given)), expected)


def test_bad_boxes_give_what_bad_upright_ones_do(device):
    good = [5, 5, 4, 4, 0.3]
    empty = [[5, 5, 0, 4, 0], [5, 5, -3, 4, 0], [5, 5, -3, -3, 0]]
    broken = [[5, 5, 4, 4, math.nan], [5, 5, 4, 4, math.inf], [math.nan, 5, 4, 4, 0], [5, 5, math.inf, 4, 1]]
    boxes = torch.tensor([good, *empty, *broken], device=device)
    expected = torch.full((8, 8), math.nan)
    expected[0, :4] = expected[:4, 0] = torch.tensor([1.0, 0, 0, 0])
    torch.testing.assert_close(ak.box_iou(boxes, boxes).cpu(), expected, equal_nan=True)
    assert ak.box_iou(boxes[:1], boxes[4:], "probiou").isnan().all()


@pytest.mark.parametrize("kind", ["iou", "probiou"])
@pytest.mark.parametrize("aligned", [False, True])
def test_gradients_equal_finite_differences(kind, aligned):
    # The first boxes of the two sets are exactly parallel, and the last are far apart.
    first = torch.tensor([[0, 0, 10, 6, 0], [3, 1, 8, 9, 0.7], [90, 0, 5, 5, 1]], dtype=torch.double)
    second = torch.tensor([[4, 2, 7, 5, 0], [1, 2, 12, 3, -1], [0, 90, 5, 4, 2]], dtype=torch.double)
    with ak.backend("reference"):
        assert torch.autograd.gradcheck(
            lambda ones, others: ak.box_iou(ones, others, kind, aligned=aligned),
            (first.requires_grad_(), second.requires_grad_()),
            fast_mode=True,
        )


@pytest.mark.parametrize("kind", ["iou", "probiou"])
def test_hard_pairs_have_finite_gradients(kind):
    first = FIRST.clone().requires_grad_()
    ak.box_iou(first, SECOND, kind, aligned=True).sum().backward()
    assert first.grad.isfinite().all()


@pytest.mark.slow
def test_forward_mode_keeps_its_tangent():
    # Of two 4 × 4 squares d apart, the IoU is (4 − d) / (4 + d), whose slope is −8 / (4 + d)².
    with forward_ad.dual_level():
        moving = forward_ad.make_dual(torch.tensor([[1.0, 0, 4, 4, 0]]), torch.tensor([[1.0, 0, 0, 0, 0]]))
        iou = ak.box_iou(moving, torch.tensor([[0.0, 0, 4, 4, 0]]))
        assert forward_ad.unpack_dual(iou).tangent.item() == pytest.approx(-8 / 25)


@pytest.mark.parametrize(
    ("first", "second", "kind", "message"),
    [
        ((2, 4), (2, 5), "iou", "first holds upright boxes .* second holds oriented"),
        ((2, 5), (2, 4), "iou", "first holds oriented boxes .* second holds upright"),
        ((2, 5), (2, 8), "iou", r"second has shape \(2, 8\)"),
        ((5,), (2, 5), "iou", r"first has shape \(5,\)"),
        ((2, 5), (2, 5), "giou", '"giou" is for upright boxes'),
        ((2, 4), (2, 4), "probiou", '"probiou" is for oriented boxes'),
    ],
)
def test_boxes_of_the_wrong_kind_are_named(first, second, kind, message):
    with pytest.raises(ak.AnchorkitError, match=message):
        ak.box_iou(torch.ones(first), torch.ones(second), kind)
