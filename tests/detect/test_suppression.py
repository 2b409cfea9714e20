import math

import pytest
import torch
from support.scenes import awkward_boxes, seeded
from torchvision import ops

import anchorkit as ak
from anchorkit.geometry import oriented
from anchorkit.kernels import operators, reference


@pytest.mark.parametrize("threshold", [0.0, 0.25, 0.6])
def test_nms_equals_torchvisions(threshold, device):
    boxes, scores = awkward_boxes(300, (100, 100), 0), torch.randperm(300, generator=seeded(0)).float()
    boxes[:2] = torch.tensor([[500.0, 0, 510, 10], [500, 0, 506, 10]])  # IoU is float32(0.6), just above 0.6
    assert torch.equal(
        ak.nms(boxes.to(device), scores.to(device), threshold).cpu(), ops.nms(boxes, scores, threshold)
    )


def test_nms_within_groups_up_to_a_limit():
    boxes, scores = awkward_boxes(5000, (300, 300), 1), torch.randperm(5000, generator=seeded(0)).float()
    groups = torch.randint(-3, 3, (5000,), generator=seeded(1)) * 10**12
    expected = ops.boxes._batched_nms_vanilla(boxes, scores, groups, 0.5)
    assert torch.equal(ak.nms(boxes, scores, 0.5, groups=groups), expected)
    assert torch.equal(ak.nms(boxes, scores, 0.5, groups=groups, limit=7), expected[:7])


def test_nms_of_nothing_and_of_broken_boxes():
    assert ak.nms(torch.zeros(0, 4), torch.zeros(0), 0.5).tolist() == []
    boxes = torch.tensor([[0, 0, torch.nan, 9], [0, 0, 9, 9], [0, 0, 9, 9]])
    assert ak.nms(boxes, torch.tensor([3, torch.nan, 1]), 0.5).tolist() == [2]
    with pytest.raises(ak.AnchorkitError, match="needs boxes"):
        ak.nms(boxes, torch.zeros(2), 0.5)


def turned_boxes(count, extent):
    """Return boxes in clusters, a few of them as large as the scene."""
    lots = torch.rand(count, 5, generator=seeded(2))
    objects = lots[: count // 4] * torch.tensor([extent, extent, 60, 15, 7]) + torch.tensor([0, 0, 5, 2, -3])
    objects[:2, 2:4] = extent
    return objects.repeat(4, 1) + (lots - 0.5) * torch.tensor([6, 6, 4, 2, 0.3])


def plain_greedy(boxes, scores, groups, threshold):
    rivals = (oriented.iou(boxes[:, None], boxes) > threshold) & (groups[:, None] == groups).numpy()
    kept = []
    for index in scores.argsort(descending=True).tolist():
        if not rivals[index, kept].any():
            kept.append(index)
    return kept


@pytest.mark.parametrize(("threshold", "group_count", "shift"), [(0.0, 1, 0), (0.3, 3, 1e5), (0.6, 1, 0)])
def test_oriented_nms_equals_a_plain_greedy_loop(threshold, group_count, shift, device):
    boxes = turned_boxes(600, 300) + torch.tensor([shift, -shift, 0, 0, 0])
    scores = torch.randperm(600, generator=seeded(0)).float()
    groups = torch.randint(group_count, (600,), generator=seeded(1))
    expected = plain_greedy(boxes, scores, groups, threshold)
    boxes, scores, groups = (column.to(device) for column in (boxes, scores, groups))
    assert ak.nms(boxes, scores, threshold, groups=groups).tolist() == expected
    assert ak.nms(boxes, scores, threshold, groups=groups, limit=9).tolist() == expected[:9]


def test_oriented_nms_of_many_boxes_in_several_images(fast_device):
    boxes = turned_boxes(1400, 1000).to(fast_device)
    groups = (torch.randint(2, (1400,), generator=seeded(1)) * 3).to(fast_device)
    offsets = torch.tensor([0, 1200, 1200, 1201, 1400], device=fast_device)
    expected = reference.oriented_nms(boxes, groups, offsets, 0.5, 1400)
    assert 300 < expected.sum() < 1400
    assert torch.equal(operators.oriented_nms(boxes, groups, offsets, 0.5, 1400), expected)


@pytest.mark.parametrize(
    ("boxes", "threshold", "kept"),
    [
        pytest.param([[0, 0, 9, 2, 0], [2, 0, 9, 2, 0], [4, 0, 9, 2, 0]], 0.5, [0, 2], id="greedy"),
        pytest.param([[0, 0, 50, 2, math.pi / 4], [0, 0, 50, 2, -math.pi / 4]], 0.1, [0, 1], id="crossed"),
        pytest.param([[0, 0, 8, 8, 0], [0, 0, 8, 8, math.pi / 4]], 0.71, [0, 1], id="turned square"),
        pytest.param([[0, 0, 8, 4, 1], [0, 0, 4, 4, 1]], 0.5, [0, 1], id="on the threshold"),
        pytest.param([[0, 0, 8, 4, 0], [8, 1, 8, 4, 0]], 0.0, [0, 1], id="touching"),
        pytest.param([[9e4, 0, 900, 1e-3, 1]] * 2, 0.999, [0], id="hair-thin"),
        pytest.param([[3, 3, 8, 4, 1]] * 2, 1.0, [0, 1], id="equal"),
        pytest.param(
            [[0, 0, 8, 0, 1], [0, 0, 8, 0, 1], [0, 0, -4, -4, 1], [0, 0, 4, 4, 1]],
            0.0,
            [0, 1, 2, 3],
            id="no area",
        ),
        pytest.param(
            [[0, 0, 8, 4, math.nan], [0, 0, 8, 4, math.inf], [0, 0, 8, 4, 0]], 0.5, [2], id="broken"
        ),
        pytest.param([[-3e38, 0, 8, 4, 0], [3e38, 0, 8, 4, 0], [3e38, 0, 8, 4, 0]], 0.5, [0, 1], id="remote"),
        pytest.param([], 0.5, [], id="none"),
    ],
)
def test_oriented_nms_by_hand(boxes, threshold, kept, device):
    boxes = torch.tensor(boxes, device=device).view(-1, 5)
    assert ak.nms(boxes, -torch.arange(len(boxes), device=device).float(), threshold).tolist() == kept


def test_oriented_nms_keeps_the_precision_of_float64(device):
    # Two cars side by side, in metres on a map. In float32 their centres would be the same.
    boxes = torch.tensor([[5e5, 4e7, 4, 1.5, 0], [5e5, 4e7 + 1.75, 4, 1.5, 0]], dtype=torch.double)
    assert ak.nms(boxes.to(device), torch.ones(2, device=device), 0.5).tolist() == [0, 1]
