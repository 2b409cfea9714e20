import pytest
import torch
from torch import nn

from anchorkit.settings import Settings
from anchorkit.training.optimizer import Optimizer, backbone_share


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
    optimizer.step(loss, 0, backbone_share(model), torch.amp.GradScaler("cpu", enabled=False))
    # Adam's first step is the rate itself.
    steps = [(before - layer.weight).mean().item() for layer in model.values()]
    assert steps == pytest.approx([0.001, 0.01], rel=1e-3)


@pytest.mark.parametrize("scale", [1, 1024])
@pytest.mark.parametrize(("longest", "followed"), [(0, [30, 40]), (1, [0.6, 0.8]), (100, [30, 40])])
def test_a_long_gradient_is_shortened_whatever_the_losss_scale(longest, followed, scale):
    model = nn.Linear(2, 1, bias=False)
    optimizer = Optimizer(model, Settings(clip_gradients=longest), total_steps=1)
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=scale > 1)
    optimizer.step(model(torch.tensor([30.0, 40.0])).sum(), 0, 1, scaler)
    # Adam's first moment is then a tenth of the gradient.
    assert (10 * optimizer.tensors()["optimizer.weight.exp_avg"][0]).tolist() == pytest.approx(followed)


def hidden_and_output():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(4, 8, 3, bias=False), nn.Conv2d(8, 8, 1))


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="torch has had Muon since 2.9")
def test_hidden_layers_step_as_under_torchs_muon():
    model = hidden_and_output().to(memory_format=torch.channels_last)
    start = model[0].weight.detach().flatten(1).clone()
    theirs = nn.Parameter(start.clone())
    peer = torch.optim.Muon([theirs], weight_decay=0.05, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    optimizer = Optimizer(model, Settings(clip_gradients=0), total_steps=5)
    for step in range(5):
        theirs.grad, peer.param_groups[0]["lr"] = torch.randn(8, 36), optimizer.learning_rate(step)
        loss = (model[0].weight.flatten(1) * theirs.grad.clone()).sum() + model[1].weight.sum()
        peer.step()
        optimizer.step(loss, step, 1, torch.amp.GradScaler("cpu", enabled=False))
    # torch iterates in bfloat16.
    assert (model[0].weight.flatten(1) - theirs).norm() < 0.03 * (theirs - start).norm()
    assert {"optimizer.0.weight.momentum", "optimizer.1.weight.exp_avg"} <= set(optimizer.tensors())


@pytest.mark.parametrize("layer", [0, 1])
def test_an_overflow_in_any_layer_spoils_no_weight(layer):
    model, scaler = hidden_and_output(), torch.amp.GradScaler("cpu", init_scale=1024)
    model[layer].weight.register_hook(lambda gradient: gradient * torch.inf)
    Optimizer(model, Settings(), total_steps=1).step(model(torch.randn(1, 4, 5, 5)).sum(), 0, 1, scaler)
    assert all(weight.isfinite().all() for weight in model.parameters()) and scaler.get_scale() == 512
