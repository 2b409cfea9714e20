"""The check at first use runs the very variants of the kernels that training runs."""

import contextlib
from unittest import mock

import numba
import pytest
import torch
from numba.core.registry import CPUDispatcher
from support.scenes import as_maps, head_outputs

import anchorkit as ak
from anchorkit.kernels import dispatch, guard, operators
from anchorkit.kernels.cases import CASES, SMALL, Scene
from anchorkit.kernels.cpu import compiler
from anchorkit.kernels.imitation import case_like, form_of
from anchorkit.kernels.verify import map_tensors

ONE_STAGE = [name for name in ak.presets() if ak.preset(name).box_head is None]


def variant(value):
    """What Triton compiles apart in an argument that it may not specialise on."""
    if isinstance(value, tuple):
        return tuple(map(variant, value))
    return value.dtype if isinstance(value, torch.Tensor) else type(value)


@pytest.fixture
def launches():
    """Returns the variants that an operator's Triton function launches, at a GPU's block sizes. None runs."""
    jit = pytest.importorskip("triton.runtime.jit")
    from anchorkit.kernels.gpu import launch

    def launched(plain, arguments, **keywords):
        seen = set()

        def note(kernel, _):
            return lambda *given, **constants: seen.add(
                (kernel.fn.__name__, variant(given), *constants.items())
            )

        with (
            mock.patch.object(jit.KernelInterface, "__getitem__", note),
            mock.patch.multiple(launch, WIDE_BLOCKS=False, INTERPRETED=True),
            torch.no_grad(),
        ):
            guard.load_kernel("triton", plain)(*arguments, **keywords)
        return seen

    return launched


@contextlib.contextmanager
def recorded_calls():
    """Give the list of the kernels' calls in the block. Their references stand in for them."""
    calls = []

    def run(_, plain, __, arguments, **keywords):
        calls.append((plain, arguments, keywords))
        return plain(*arguments)

    with mock.patch.object(dispatch._guard, "run", run):
        yield calls


def training_calls(name, layout, dtype, classes):
    recipe, size = ak.preset(name, num_classes=classes), (64, 96)
    anchors = recipe.anchors(size)
    box = [20.0, 20, 30, 24, 0.5] if recipe.oriented else [4.0, 8, 40, 44]
    targets = [{"boxes": torch.tensor([box]), "labels": torch.tensor([0])}] * 2
    outputs = head_outputs(recipe, anchors, 2, dtype=dtype)

    def predictions(second=None):
        if layout == "flat":
            return ak.Predictions(**outputs, one_to_one=second)
        if layout == "transposed":  # as Ultralytics' heads give them
            turned = {key: value.mT.contiguous().mT for key, value in outputs.items()}
            return ak.Predictions(**turned, one_to_one=second)
        logits, deltas, *objectness = (
            as_maps(value.reshape(*value.shape[:2], -1), anchors) for value in outputs.values()
        )
        if recipe.head.confidence == "objectness":
            whole = torch.cat([outputs["deltas"], outputs["objectness"][..., None], outputs["logits"]], dim=2)
            return ak.Predictions.from_maps(as_maps(whole, anchors), num_classes=classes)
        channels, extra = recipe.head.box_channels, objectness[0] if objectness else None
        return ak.Predictions.from_maps(
            logits, deltas, box_channels=channels, objectness=extra, one_to_one=second
        )

    with recorded_calls() as calls:
        both = predictions(predictions() if recipe.one_to_one else None)
        sum(recipe.loss(both, anchors, targets, account=ak.Account()).values()).backward()
    return calls


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "dtype", "classes"),
    [("maps", torch.bfloat16, 80), ("flat", torch.float32, 1), ("transposed", torch.float16, 9)],
    ids=str,
)
@pytest.mark.parametrize("name", ONE_STAGE)
def test_the_check_launches_every_variant_that_a_step_does(launches, name, layout, dtype, classes):
    checked, drafts = {}, []
    for plain, arguments, keywords in training_calls(name, layout, dtype, classes):
        key = plain, form_of(plain, arguments)
        if key not in checked:
            checked[key] = launches(plain, case_like(plain, arguments))
        if "draft" in keywords:
            drafts.append(keywords["draft"])
        if "written" in keywords:  # The reference wrote none.
            keywords = {"written": drafts.pop().written}
        assert set() < launches(plain, arguments, **keywords) <= checked[key], plain.name


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov8", "yolo26"])
def test_the_check_calls_every_cpu_variant_that_a_step_does(name):
    def variants(plain, arguments):
        seen = set()

        def note(kernel, *given):
            seen.add((kernel, *map(numba.typeof, given)))
            return CPUDispatcher.__call__(kernel, *given)

        with mock.patch.object(compiler._Kernel, "__call__", note), torch.no_grad():
            guard.load_kernel("numba", plain)(*arguments)
        return seen

    calls = training_calls(name, "transposed", torch.float32, 9)
    trained = set().union(*(variants(plain, arguments) for plain, arguments, _ in calls))
    checked = set().union(*(variants(plain, case_like(plain, arguments)) for plain, arguments, _ in calls))
    assert set() < trained <= checked


def test_a_call_of_a_new_form_is_checked_again(monkeypatch):
    monkeypatch.setattr(dispatch, "_guard", guard.Guard())
    plain = dispatch.REFERENCES["background_loss"]

    def wrong_in_half_precision(maps):
        return plain(maps) * (1.01 if maps[0].dtype == torch.bfloat16 else 1)

    monkeypatch.setattr(guard, "load_kernel", lambda *_: wrong_in_half_precision)
    [maps] = CASES["background_loss"](Scene(SMALL))
    operators.background_loss(maps)
    halves = map_tensors(maps, torch.Tensor.bfloat16)
    with pytest.warns(RuntimeWarning, match="background_loss failed on cpu"):
        assert torch.equal(operators.background_loss(halves), plain(halves))


@pytest.mark.parametrize("wrong_calls", [1, 2])
def test_a_choice_by_score_fails_only_if_it_differs_in_two_scenes(monkeypatch, wrong_calls):
    plain, calls = dispatch.REFERENCES["match_aligned"], []

    def kernel(*arguments):
        calls.append(arguments[0][0])
        matched, quality = plain(*arguments)
        return matched + (len(calls) <= wrong_calls), quality

    monkeypatch.setattr(guard, "load_kernel", lambda *_: kernel)
    with pytest.warns(RuntimeWarning) if wrong_calls == 2 else contextlib.nullcontext():
        guard.Guard().run("numba", plain, torch.device("cpu"), plain.case(Scene(SMALL)))
    assert len(calls) == 4 - wrong_calls and not torch.equal(calls[0], calls[1])
