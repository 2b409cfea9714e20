import pytest
import torch
from torch import nn

from anchorkit.training.optimizer import Optimizer, backbone_share
from anchorkit.training.settings import Settings


def test_the_rate_warms_up_and_then_decays():
    optimizer = Optimizer(nn.Linear(2, 2), Settings(learning_rate=1), total_steps=1000)
    rates = [optimizer.learning_rate(step) for step in (0, 500, 1000)]
    assert rates == pytest.approx([0.01, 0.505, 0.01])


def test_a_backbone_of_small_weights_takes_small_steps():
    model = nn.ModuleDict({name: nn.Linear(100, 100, bias=False) for name in ("backbone", "head")})
    for layer in model.values():
        layer.weight.data = torch.tensor([0.02, -0.02]).repeat(100, 50)
    before = model.head.weight.detach().clone()
    optimizer = Optimizer(model, Settings(learning_rate=0.01, weight_decay=0), total_steps=1)
    loss = sum(weight.sum() for weight in model.parameters())
    optimizer.descend(loss, 0, backbone_share(model), torch.amp.GradScaler("cpu", enabled=False))
    # Adam's first step is the rate itself.
    steps = [(before - layer.weight).mean().item() for layer in model.values()]
    assert steps == pytest.approx([0.001, 0.01], rel=1e-3)
