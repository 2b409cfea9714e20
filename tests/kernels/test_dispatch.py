"""The operators as PyTorch sees them: profiles, opcheck and torch.compile."""

import dataclasses

import pytest
import torch
from support.scenes import ONE_GRAPH, as_maps, awkward_targets, head_outputs, small_preset
from torch.utils._python_dispatch import TorchDispatchMode

import anchorkit as ak
from anchorkit.kernels import dispatch, operators
from anchorkit.kernels.cases import CASES, SMALL, Scene
from anchorkit.kernels.verify import tensors_in


class Recorder(TorchDispatchMode):
    """Keeps the first call of each of our operators."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if operator.namespace == "anchorkit":
            self.calls.setdefault(operator.name().removeprefix("anchorkit::"), (operator, arguments))
        return operator(*arguments, **keywords or {})


def step(name, **keywords):
    recipe, size = small_preset(name, **keywords)
    anchors, targets = recipe.anchors(size), awkward_targets((5, 0), size, 0)
    targets[0]["iscrowd"] = torch.arange(5) == 4
    outputs = head_outputs(recipe, anchors, 2)
    if recipe.has_objectness:
        whole = torch.cat([outputs["deltas"], outputs["objectness"][..., None], outputs["logits"]], dim=2)
        maps = [as_maps(whole, anchors)]
    else:
        maps = [as_maps(output, anchors) for output in outputs.values()]
    return recipe, anchors, targets, [[level.detach().requires_grad_() for level in head] for head in maps]


@pytest.mark.parametrize("name", dispatch.REFERENCES)
@pytest.mark.slow
def test_every_operator_passes_opcheck(name):
    forward = name.removesuffix("_backward")
    differentiable = f"{forward}_backward" in dispatch.REFERENCES
    first, *rest = CASES[forward](Scene(SMALL))
    with Recorder() as recorder:
        outputs = getattr(operators, forward)(_leaves(first, differentiable), *rest)
        if name != forward:
            sum(output.sum() for output in tensors_in(outputs)).backward()
    operator, arguments = recorder.calls[name]
    leaves = tuple(_leaves(argument, differentiable and name == forward) for argument in arguments)
    assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}


def _leaves(argument, differentiable):
    return (
        [view.detach().requires_grad_(differentiable) for view in argument]
        if _is_maps(argument)
        else argument
    )


def _is_maps(argument):
    return isinstance(argument, list) and isinstance(argument[0], torch.Tensor)


@pytest.mark.parametrize("name", ["retinanet", "faster-rcnn-original", "ssd300", "yolov4", "yolov5"])
@pytest.mark.slow
def test_loss_compiles_as_one_graph(name):
    # A budget that takes every anchor makes the RPN deterministic.
    keywords = {"samples_per_image": 10_000} if "rcnn" in name else {}
    results = []
    for compiled in (False, True):
        recipe, anchors, targets, maps = step(name, **keywords)

        def loss(maps, targets, recipe=recipe, anchors=anchors):
            return recipe.loss(ak.Predictions.from_maps(*maps, num_classes=3), anchors, targets)

        torch.compiler.reset()
        losses = (torch.compile(loss, fullgraph=ONE_GRAPH, backend="aot_eager") if compiled else loss)(
            maps, targets
        )
        gradients = torch.autograd.grad(sum(losses.values()), [level for head in maps for level in head])
        results.append((losses, gradients, recipe.state_dict()))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["fcos", "yolox", "yolov8", "yolo26"])
@pytest.mark.slow
def test_the_loss_of_points_compiles_as_one_graph(name):
    recipe, size = small_preset(name)
    anchors, targets = recipe.anchors(size), awkward_targets((5, 0), size, 0)
    outputs = head_outputs(recipe, anchors, 2)

    def loss(outputs):
        second = ak.Predictions(**outputs) if recipe.one_to_one else None
        return recipe.loss(ak.Predictions(**outputs, one_to_one=second), anchors, targets)

    torch.compiler.reset()
    results = []
    for function in (loss, torch.compile(loss, fullgraph=ONE_GRAPH, backend="aot_eager")):
        losses = function(outputs)
        results.append((losses, torch.autograd.grad(sum(losses.values()), list(outputs.values()))))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("name", ["retinanet", "ssd300", "yolov3", "yolov5", "fcos", "yolox", "yolov8"])
def test_a_second_derivative_matches_the_change_in_the_kernels_gradient(name):
    recipe, size = small_preset(name)
    recipe.eval()
    anchors, targets = recipe.anchors(size), awkward_targets((5, 0), size, 0)
    outputs = head_outputs(recipe, anchors, 2)
    step = recipe.step(ak.Predictions(**outputs), anchors, targets)  # The assignment is held fixed.

    def gradients(outputs, create_graph=False):
        terms = recipe.criterion.compute(dataclasses.replace(step, predictions=ak.Predictions(**outputs)))
        return torch.autograd.grad(sum(terms.values()), list(outputs.values()), create_graph=create_graph)

    def second_derivatives():
        first = gradients(outputs, create_graph=True)
        torch.testing.assert_close(first, gradients(outputs), rtol=1e-4, atol=1e-5)
        return torch.autograd.grad(sum(part.sum() for part in first), list(outputs.values()))

    found = second_derivatives()
    with ak.backend("reference"):
        torch.testing.assert_close(found, second_derivatives())
    if name != "ssd300":  # A shift of all the logits does not change a softmax.
        above, below = (gradients(outputs | {"logits": outputs["logits"] + by})[0] for by in (0.01, -0.01))
        torch.testing.assert_close(found[0], (above - below) / 0.02, rtol=0.01, atol=1e-4)


def test_a_second_derivative_follows_the_upstream_gradient():
    """With L = scale · loss, the gradient's derivative by the scale is the loss's gradient."""
    maps, *rest = CASES["focal_box_loss"](Scene(SMALL))
    maps[0].requires_grad_()
    scale = torch.tensor(3.0, requires_grad=True)
    loss = scale * sum(operators.focal_box_loss(maps, *rest))
    [gradient] = torch.autograd.grad(loss, maps[0], create_graph=True)
    torch.testing.assert_close(torch.autograd.grad(gradient.sum(), scale)[0], gradient.sum() / 3)


def test_a_forward_mode_derivative_is_not_dropped():
    (first, *others), *rest = CASES["focal_loss"](Scene(SMALL))

    def loss(logits):
        return operators.focal_loss([logits, *others], *rest).sum()

    tangent = torch.func.jvp(loss, (first,), (torch.ones_like(first),))[1]
    [gradient] = torch.autograd.grad(loss(first.requires_grad_()), first)
    torch.testing.assert_close(tangent, gradient.sum(), rtol=1e-4, atol=0)


@pytest.mark.slow
def test_the_operators_show_in_a_profile_unless_the_reference_runs():
    recipe, anchors, targets, maps = step("retinanet")
    for backend, expected in (
        ("auto", {"screen_boxes", "match_iou", "ignore_crowds", "loss_scales", "focal_loss", "box_loss"}),
        ("reference", set()),
    ):
        with torch.profiler.profile() as profile, ak.backend(backend):
            recipe.loss(ak.Predictions.from_maps(*maps), anchors, targets)
        assert {
            event.name[11:] for event in profile.events() if event.name.startswith("anchorkit::")
        } == expected


def test_an_unknown_backend_is_refused():
    with pytest.raises(ak.AnchorkitError, match="Did you mean 'reference'"), ak.backend("referense"):
        pass
