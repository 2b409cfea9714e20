"""Gradients that are drafted in the forward pass. No result may depend on the guess."""

import collections
from unittest import mock

import pytest
import torch
from support.scenes import awkward_targets, head_outputs, small_preset
from torch.utils.checkpoint import checkpoint

import anchorkit as ak
from anchorkit.kernels import gradients, operators
from anchorkit.kernels.cases import CASES, SMALL, Scene
from anchorkit.kernels.cpu import focal, quality
from anchorkit.kernels.verify import map_tensors, tensors_in

DRAFTING = pytest.mark.parametrize("name", ["focal_loss", "quality_loss", "focal_box_loss", "yolov8_loss"])


@pytest.fixture(autouse=True)
def no_step_so_far(monkeypatch):
    monkeypatch.setattr(gradients, "_turns", collections.Counter())
    monkeypatch.setattr(gradients, "_last_upstream", {})


@pytest.fixture
def sweeps(monkeypatch):
    """Counts the CPU's passes over the logits."""
    counter = mock.Mock(wraps=focal.sweep)
    monkeypatch.setattr(focal, "sweep", counter)
    monkeypatch.setattr(quality, "sweep", counter)
    with ak.backend("numba"):
        yield counter


def arguments_of(name, device="cpu", dtype=torch.float32):
    """Return an operator's maps as leaves, and its other arguments."""
    maps, *rest = map_tensors(CASES[name](Scene(SMALL, dtype)), lambda tensor: tensor.to(device))
    return [view.requires_grad_() for view in maps], rest


def operator_case(name, device="cpu"):
    """Return an operator's maps as leaves, and a function that gives its () loss of them."""
    leaves, rest = arguments_of(name, device)
    return leaves, lambda: sum(output.sum() for output in tensors_in(getattr(operators, name)(leaves, *rest)))


def recipe_case(name):
    recipe, size = small_preset(name)
    anchors, targets = recipe.eval().anchors(size), awkward_targets((5, 0), size, 0)
    outputs = head_outputs(recipe, anchors, 2)
    second = head_outputs(recipe, anchors, 2, seed=1) if recipe.one_to_one else {}
    predictions = ak.Predictions(**outputs, one_to_one=ak.Predictions(**second) if second else None)
    leaves = [*outputs.values(), *second.values()]
    return leaves, lambda: sum(recipe.loss(predictions, anchors, targets).values())


def assert_like_the_reference(found, leaves, loss, scale=1.0):
    with ak.backend("reference"):
        expected = torch.autograd.grad(scale * loss(), leaves)
    for gradient, wanted in zip(found, expected, strict=True):
        rounding = max(1e-4, torch.finfo(wanted.dtype).eps)
        torch.testing.assert_close(gradient, wanted, rtol=rounding, atol=1e-5 * float(wanted.abs().max()))


@DRAFTING
def test_a_wrong_and_a_right_guess_give_the_same_bits(fast_device, name):
    leaves, loss = operator_case(name, fast_device)
    wrong, right = (torch.autograd.grad(0.3 * loss(), leaves) for _ in range(2))
    torch.testing.assert_close(wrong, right, rtol=0, atol=0)
    assert_like_the_reference(right, leaves, loss, 0.3)


def test_each_term_may_have_its_own_upstream_gradient(fast_device):
    leaves, rest = arguments_of("yolov8_loss", fast_device)

    def loss():
        classes, boxes, _ = operators.yolov8_loss(leaves, *rest)
        return classes + 2 * boxes

    assert_like_the_reference(torch.autograd.grad(loss(), leaves), leaves, loss)


def test_each_image_may_have_its_own_upstream_gradient(fast_device):
    leaves, rest = arguments_of("focal_loss", fast_device)

    def loss():
        return operators.focal_loss(leaves, *rest) @ torch.tensor([1.0, 0.0, -2.0], device=fast_device)

    assert_like_the_reference(torch.autograd.grad(loss(), leaves), leaves, loss)


@pytest.mark.slow
def test_float16_neither_underflows_nor_keeps_an_overflow_when_the_loss_scale_changes(fast_device):
    leaves, rest = arguments_of("quality_loss", fast_device, torch.float16)

    def loss():  # Unscaled, every gradient is below the least float16.
        return operators.quality_loss(leaves, *rest[:-1], torch.tensor(2.0**-26, device=fast_device))

    assert torch.autograd.grad(2.0**50 * loss(), leaves)[0].isinf().any()
    for scale in (2.0**30, 1.0, 2.0**30, 2.0**30):
        assert_like_the_reference(torch.autograd.grad(scale * loss(), leaves), leaves, loss, scale)


@pytest.mark.parametrize("name", ["retinanet", "fcos", "yolov8"])
def test_a_scale_of_1_takes_one_pass(sweeps, name):
    leaves, loss = recipe_case(name)
    found = torch.autograd.grad(loss(), leaves)
    assert sweeps.call_count == 1
    assert_like_the_reference(found, leaves, loss)


def test_each_of_two_heads_learns_its_share_of_a_steady_scale(sweeps):
    leaves, loss = recipe_case("yolo26")
    counts = []
    for scale in (1024, 1024, 1024, 512, 512):
        sweeps.reset_mock()
        found = torch.autograd.grad(scale * loss(), leaves)
        counts.append(sweeps.call_count)
    assert counts == [4, 2, 2, 4, 2]
    assert_like_the_reference(found, leaves, loss, 512)


@DRAFTING
def test_the_backward_pass_leaves_a_right_draft_alone(fast_device, name):
    """Only a change that autograd cannot see tells a draft from a second pass."""
    leaves, loss = operator_case(name, fast_device)
    expected, total = torch.autograd.grad(loss(), leaves[0]), loss()
    leaves[0].data.add_(1)
    torch.testing.assert_close(torch.autograd.grad(total, leaves[0]), expected, rtol=0, atol=0)


def test_a_retained_graph_survives_changes_to_its_first_gradient(fast_device):
    leaves, loss = operator_case("quality_loss", fast_device)
    total = loss()
    for gradient in torch.autograd.grad(total, leaves, retain_graph=True):
        gradient.zero_()
    assert_like_the_reference(torch.autograd.grad(total, leaves), leaves, loss)


def test_the_guess_may_be_changed_in_place_between_the_passes(fast_device):
    leaves, rest = arguments_of("quality_loss", fast_device)

    def loss():
        return operators.quality_loss(leaves, *rest)

    upstream = torch.tensor(2.0, device=fast_device)
    torch.autograd.grad(loss(), leaves, upstream)
    total = loss()
    assert_like_the_reference(torch.autograd.grad(total, leaves, upstream.fill_(5)), leaves, loss, 5.0)


@DRAFTING
def test_no_gradient_is_written_where_none_is_recorded(sweeps, name):
    leaves, loss = operator_case(name)
    recorded = loss().detach()
    with torch.no_grad():
        torch.testing.assert_close(loss(), recorded)
    for leaf in leaves:
        leaf.requires_grad_(False)
    torch.testing.assert_close(loss(), recorded)
    assert [call.args[-1] is None for call in sweeps.call_args_list] == [False, True, True]


def test_only_a_few_losses_hold_gradients_while_they_wait(sweeps):
    leaves, loss = operator_case("quality_loss")
    count = gradients.MOST_WAITING + 2
    total = sum(loss() for _ in range(count))
    assert sum(call.args[-1] is not None for call in sweeps.call_args_list) == gradients.MOST_WAITING
    assert_like_the_reference(torch.autograd.grad(total, leaves), leaves, loss, count)


def test_drafts_come_back_after_losses_that_had_no_backward_pass(sweeps):
    leaves, loss = operator_case("quality_loss")
    for _ in range(gradients.MOST_WAITING):
        loss()
    torch.autograd.grad(loss(), leaves)
    sweeps.reset_mock()
    torch.autograd.grad(loss(), leaves)
    assert sweeps.call_count == 1


def test_a_leaf_takes_the_draft_without_a_copy():
    leaves, loss = operator_case("quality_loss")
    total, addresses = loss(), []
    leaves[0].register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
    total.backward()
    assert addresses == [leaves[0].grad.data_ptr()]


@DRAFTING
def test_create_graph_and_checkpointing_after_a_draft(name):
    leaves, loss = operator_case(name)
    found = torch.autograd.grad(3 * loss(), leaves, create_graph=True)
    assert found[0].requires_grad
    assert_like_the_reference([gradient.detach() for gradient in found], leaves, loss, 3.0)
    for _ in range(2):
        found = torch.autograd.grad(3 * checkpoint(loss, use_reentrant=False), leaves)
        assert_like_the_reference(found, leaves, loss, 3.0)


@pytest.mark.slow
def test_compiled_and_eager_steps_may_take_turns():
    leaves, rest = arguments_of("quality_loss")

    def loss():
        return operators.quality_loss(leaves, *rest)

    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager")
    for function, scale in ((loss, 2.0), (compiled, 2.0), (compiled, 7.0), (loss, 7.0)):
        assert_like_the_reference(torch.autograd.grad(scale * function(), leaves), leaves, loss, scale)
