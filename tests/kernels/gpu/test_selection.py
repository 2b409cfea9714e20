"""Sampling and NMS at a GPU's block sizes, against the reference."""

import pytest
import torch

from anchorkit.kernels import reference


@pytest.mark.slow
def test_subsample_settles_ties_across_spans(run):
    generator = torch.Generator().manual_seed(0)
    matched = torch.randint(-2, 2, (1, 203), generator=generator, dtype=torch.int32)
    values = torch.tensor([-torch.inf, -1.0, -0.0, 0.0, 1.0, 1.0000001, torch.inf, torch.nan])
    arguments = matched, values[torch.randint(8, (1, 203), generator=generator)], torch.tensor([[60, 9]])
    assert torch.equal(run("subsample", *arguments), reference.subsample(*arguments))


@pytest.mark.parametrize(("exponent", "limit"), [(0.0, 70), (0.6, 200)])
def test_nms_across_chunks(run, exponent, limit):
    generator = torch.Generator().manual_seed(0)
    corners = torch.randint(0, 60, (230, 2), generator=generator)
    boxes, groups = (
        torch.cat([corners, corners + 16], dim=1).float(),
        torch.randint(2, (230,), generator=generator),
    )
    arguments = boxes, groups, torch.tensor([0, 30, 30, 230]), 0.4, exponent, limit
    assert torch.equal(run("nms", *arguments), reference.nms(*arguments))


def test_nms_follows_a_chain_through_a_whole_chunk(run):
    # Each box suppresses only the next, so whether the last survives depends on every one before it.
    boxes = torch.tensor([0.0, 0, 10, 10]) + torch.arange(70)[:, None] * torch.tensor([3, 0, 3, 0])
    keep = run("nms", boxes, torch.zeros(70, dtype=torch.int64), torch.tensor([0, 70]), 0.5, 0.0, 100)
    assert keep.tolist() == [True, False] * 35


@pytest.mark.slow
def test_nms_across_slabs(run):
    generator = torch.Generator().manual_seed(0)
    corners = torch.randint(0, 90, (1100, 2), generator=generator)
    boxes = torch.cat([corners, corners + 16], dim=1).float()
    arguments = boxes, torch.zeros(1100, dtype=torch.int64), torch.tensor([0, 1100]), 0.5, 0.0, 1000
    expected = reference.nms(*arguments)
    assert 0 < expected[1024:].sum() < 76
    assert torch.equal(run("nms", *arguments), expected)
