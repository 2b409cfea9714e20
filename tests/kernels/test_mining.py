"""Hard-negative mining ranks float32 losses. The backends may differ only where those all but tie."""

import pytest
import torch
from support.scenes import seeded

import anchorkit as ak
from anchorkit.kernels import operators

BOUND = 1e-6  # of the larger of the loss and 1, as docs/conventions.md states
HEADS = {
    "untrained": lambda logits: 1e-4 * logits,
    "confident": lambda logits: logits + 12 * (torch.arange(21) == 0),
    "far from zero": lambda logits: logits + 30,
    "wide": lambda logits: 8 * logits,
}


def as_planes(view):
    return view.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)


@pytest.mark.parametrize("layout", [torch.Tensor.contiguous, as_planes], ids=["rows", "planes"])
@pytest.mark.parametrize("head", HEADS)
def test_only_near_ties_swap(fast_device, head, layout):
    logits = layout(HEADS[head](torch.randn(2, 300, 4, 21, generator=seeded(0))))
    exact = -logits.double().log_softmax(dim=3)[..., 0].flatten(1)
    maps, matched = [logits.to(fast_device)], torch.full((2, 1200), -1, dtype=torch.int32, device=fast_device)
    matched[:, ::12] = 0
    for backend in (ak.backend("reference"), torch.no_grad()):
        with backend:
            losses, kept = operators.background_loss(maps), ak.HardNegativeMiner().sample(matched, maps).cpu()
        assert ((losses.cpu() - exact).abs() <= BOUND / 2 * exact.clamp(min=1)).all()
        for row, marks in zip(exact, kept, strict=True):
            easiest_mined, hardest_left = row[marks == -1].min(), row[marks == -2].max()
            assert (marks == -1).sum() == 300
            assert hardest_left - easiest_mined <= BOUND * max(hardest_left, 1)


@pytest.mark.parametrize("seed", range(10))
def test_equal_rows_tie_on_the_cpu_in_any_layout(seed):
    row = torch.randn(21, generator=seeded(seed))
    maps = [as_planes(row.expand(1, 37, 4, 21)), row.expand(1, 1, 4, 21).contiguous()]
    assert len(operators.background_loss(maps).unique()) == 1
