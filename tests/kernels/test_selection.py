"""The fast selection kernels keep exactly what the reference's full sorts keep."""

import pytest
import torch
from support.scenes import awkward_boxes, seeded

import anchorkit as ak
from anchorkit.kernels import operators


def agree(operator, *arguments):
    fast = operator(*arguments)
    with ak.backend("reference"):
        torch.testing.assert_close(fast, operator(*arguments), rtol=0, atol=0)
    return fast


def tied_values(*shape):
    """Values with many ties, both zeros, infinities and NaN."""
    values = (torch.randn(shape, generator=seeded(shape[1])) * 8).round() / 4
    values.view(-1)[1:5] = torch.tensor([torch.nan, torch.inf, -torch.inf, -0.0])
    return values


@pytest.mark.slow
@pytest.mark.parametrize("planes", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_select_top(planes, dtype, fast_device):
    maps = [tied_values(2, cells, 3, 5).to(fast_device, dtype) for cells in (700, 30, 1)]
    if planes:
        maps = [view.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2) for view in maps]
    for threshold, count in (
        (-torch.inf, 1),
        (-torch.inf, 5000),
        (1.0, 40),
        (4.1, 2**31 - 1),
        (torch.inf, 9),
    ):
        agree(operators.select_top, maps, threshold, count)


def test_select_top_across_the_parts_that_threads_share():
    values = torch.randn(1, 300_000, 1, 16, generator=seeded(0))
    _, indices, _ = operators.select_top([values], -torch.inf, 100)
    assert indices.tolist() == sorted(values.flatten().topk(100).indices.tolist())


def test_select_top_of_equal_and_of_rising_values(fast_device):
    values = torch.stack([torch.zeros(3000), torch.arange(3000.0)]).view(2, 3000, 1, 1).to(fast_device)
    assert agree(operators.select_top, [values], -1.0, 3)[1].tolist() == [0, 1, 2, 2997, 2998, 2999]


@pytest.mark.parametrize(("threshold", "count"), [(0.0, 7), (0.05, 40), (0.6, 2**31 - 1), (1.0, 5)])
def test_select_per_class(threshold, count, fast_device):
    logits = [3 * torch.randn(2, cells, 3, 5, generator=seeded(cells)).to(fast_device) for cells in (200, 4)]
    logits[0][..., 0] += 4
    logits[0][0, 0, 0, 2], logits[0][1, 50:90] = torch.nan, logits[0][1, 49]
    fast = operators.select_per_class(logits, threshold, count)
    with ak.backend("reference"):
        torch.testing.assert_close(
            fast, operators.select_per_class(logits, threshold, count), rtol=0, atol=1e-6
        )


def test_subsample(fast_device):
    matched = torch.randint(-2, 2, (4, 3000), generator=seeded(0), dtype=torch.int32).to(fast_device)
    quotas = torch.tensor([[0, 1], [128, 128], [5000, 0], [1, 749]], device=fast_device)
    kept = agree(operators.subsample, matched, tied_values(4, 3000).to(fast_device), quotas)
    assert [(kept[1] >= 0).sum(), (kept[1] == -1).sum()] == [128, 128]


@pytest.mark.parametrize(("exponent", "limit"), [(0.0, 2**31 - 1), (0.0, 25), (0.6, 1000)])
@pytest.mark.parametrize("group_count", [1, 7])
def test_nms(exponent, limit, group_count, fast_device):
    boxes = awkward_boxes(700, (200, 300), 3).to(fast_device)
    boxes[10:12] = 5  # no area
    groups = torch.randint(group_count, (700,), generator=seeded(0)).to(fast_device)
    offsets = torch.tensor([0, 600, 600, 601, 700], device=fast_device)
    assert 0 < agree(operators.nms, boxes, groups, offsets, 0.5, exponent, limit).sum() < 700
