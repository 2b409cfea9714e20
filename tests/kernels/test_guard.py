"""A kernel that is wrong or fails is replaced by the reference, with one warning."""

import os
import subprocess
import sys
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch
from support.scenes import ONE_GRAPH, awkward_targets, head_outputs, seeded, small_preset
from torch.utils.checkpoint import checkpoint

import anchorkit as ak
from anchorkit.kernels import dispatch, guard, operators
from anchorkit.kernels.cases import CASES, SMALL, Scene
from anchorkit.kernels.verify import difference, map_tensors

CPU = torch.device("cpu")
RECIPE, SIZE = small_preset("retinanet-torchvision")
ANCHORS, TARGETS = RECIPE.anchors(SIZE), awkward_targets((5, 2), SIZE, 0)


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(dispatch, "_guard", guard.Guard())


@pytest.fixture
def replace(monkeypatch):
    """Puts `fault(sound_kernel, *arguments)` in a CPU kernel's place, and returns the list of its calls."""

    def install(name, fault):
        module = guard.kernel_module("numba", dispatch.REFERENCES[name])
        sound, calls = getattr(module, name), []

        def faulty(*given, **keywords):
            calls.append(given)
            return fault(lambda *arguments: sound(*arguments, **keywords), *given)

        monkeypatch.setattr(module, name, faulty)
        return calls

    return install


def a_little_off(sound, *arguments):
    return map_tensors(sound(*arguments), lambda output: output * 1.001)


def raising(error, in_the_check=True):
    def fault(sound, *arguments):
        maps = next(argument for argument in arguments if isinstance(argument, list))
        if in_the_check or len(maps[0]) != len(SMALL.box_counts):
            raise error
        return sound(*arguments)

    return fault


def loss(logits, deltas):
    return sum(RECIPE.loss(ak.Predictions(logits, deltas), ANCHORS, TARGETS).values())


def step(function=loss, dtype=torch.float32):
    leaves = list(head_outputs(RECIPE, ANCHORS, 2, dtype=dtype).values())
    total = function(*leaves)
    return total, torch.autograd.grad(total, leaves)


def assert_right(result, **keywords):
    with ak.backend("reference"):
        torch.testing.assert_close(result, step(**keywords))


@contextmanager
def one_warning(pattern):
    with pytest.warns(RuntimeWarning, match=pattern) as caught:
        yield
    assert sum("anchorkit" in str(warning.message) for warning in caught) == 1


def test_every_operator_has_a_case():
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    registered = {name for namespace, _, name in names if namespace == "anchorkit"} - {"check_targets"}
    assert set(dispatch.REFERENCES) == registered
    assert set(CASES) == {name.removesuffix("_backward") for name in registered}


@pytest.mark.slow
@pytest.mark.parametrize("name", dispatch.REFERENCES)
def test_each_kernel_passes_its_case_and_a_blank_result_does_not(name, fast_device):
    plain = dispatch.REFERENCES[name]
    case = plain.case(Scene(SMALL))
    kernel, expected = guard.load_kernel(dispatch.backend_for(fast_device), plain), plain(*case)
    assert difference(kernel(*map_tensors(case, lambda tensor: tensor.to(fast_device))), expected) is None
    for blank in (0, -1, 1):
        assert difference(map_tensors(expected, lambda x, blank=blank: torch.full_like(x, blank)), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["match_aligned", "match_simota", "select_per_class"])
def test_no_match_in_a_case_depends_on_rounding(name, dtype):
    plain = dispatch.REFERENCES[name]
    maps, *rest = plain.case(Scene(SMALL, dtype))
    for seed in range(5):
        shaken = [view + 5e-6 * torch.randn(view.shape, generator=seeded(seed)) for view in maps]
        assert difference(plain(shaken, *rest), plain(maps, *rest)) is None


@pytest.mark.parametrize("name", ["focal_loss", "focal_loss_backward", "box_loss", "box_loss_backward"])
def test_a_wrong_loss_is_caught_at_first_use(replace, name):
    calls = replace(name, a_little_off)
    with one_warning(f"numba kernel {name} failed on cpu: .* values differ.*anchorkit check"):
        results = step(), step()
    for result in results:
        assert_right(result)
    assert len(calls) == 1 and dispatch.has_fast_kernels(CPU)


def test_one_wrong_match_is_caught_at_first_use(replace):
    replace(
        "match_iou", lambda sound, *arguments: sound(*arguments).put_(torch.tensor(0), torch.tensor(3).int())
    )
    with one_warning("match_iou failed on cpu: 1 of"):
        assert_right(step())


def test_a_sound_kernel_is_checked_once_in_the_callers_dtype(replace):
    calls = replace("focal_loss", lambda sound, *arguments: sound(*arguments))
    step(dtype=torch.bfloat16), step(dtype=torch.bfloat16)
    assert [(len(maps[0]), maps[0].dtype) for maps, *_ in calls] == [(n, torch.bfloat16) for n in (3, 2, 2)]


def test_no_compiler_is_one_warning(monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler.\nPlease specify via CC environment variable.")

    monkeypatch.setattr(guard, "load_kernel", lambda *_: no_compiler)
    assert dispatch.has_fast_kernels(CPU)
    with one_warning("RuntimeError: Failed to find C compiler. Please"):
        assert_right(step())
    assert not dispatch.has_fast_kernels(CPU)


@pytest.mark.parametrize("name", ["focal_loss", "focal_loss_backward"])
def test_a_failure_after_the_check_is_not_fatal(replace, name):
    calls = replace(name, raising(RuntimeError("PTX assembly aborted"), in_the_check=False))
    with one_warning("PTX assembly aborted"):
        assert_right(step())
        assert_right(step())
    assert len(calls) == 2


@pytest.mark.parametrize("in_the_check", [True, False])
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("Tried to allocate 2 GiB"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        MemoryError(),
        ak.AnchorkitError("Bad input."),
        KeyboardInterrupt(),
    ],
    ids=repr,
)
def test_what_is_not_the_kernels_fault_passes_through(replace, error, in_the_check):
    calls = replace("focal_loss", raising(error, in_the_check))
    for _ in range(2):
        before = len(calls)
        with pytest.raises(type(error)):
            step()
        assert len(calls) > before


def test_ctrl_c_is_found_behind_numbas_system_error(replace):
    error = SystemError("CPUDispatcher returned a result with an exception set")
    error.__cause__ = KeyboardInterrupt()
    replace("focal_loss", raising(error))
    with pytest.raises(KeyboardInterrupt):
        step()


def test_bad_arguments_do_not_disable_the_kernel(replace):
    calls = replace("best_boxes", lambda sound, queries, targets: sound(queries.view(3, -1, 4), targets))
    queries, targets = CASES["best_boxes"](Scene(SMALL))
    with pytest.raises(IndexError):  # the reference's own complaint
        operators.best_boxes(queries[:, :1, :3], targets)
    operators.best_boxes(queries, targets)
    assert len(calls) == 3


def test_a_forced_backend_is_neither_checked_nor_replaced(replace):
    calls = replace("focal_loss", raising(RuntimeError("broken")))
    with ak.backend("numba"), pytest.raises(RuntimeError, match="broken"):
        step()
    assert [len(maps[0]) for maps, *_ in calls] == [2]


def test_a_graph_capture_puts_the_check_off(replace, monkeypatch):
    calls = replace("focal_loss", lambda sound, *arguments: sound(*arguments))
    with monkeypatch.context() as capture:
        capture.setattr(guard, "is_capturing", lambda _: True)
        step()
    step()
    assert [len(maps[0]) for maps, *_ in calls] == [2, 3, 2]


def test_meta_tensors_run_no_kernel(monkeypatch):
    monkeypatch.setattr(guard, "load_kernel", None)
    anchors = RECIPE.anchors(SIZE, device="meta")
    outputs = head_outputs(RECIPE, anchors, 2)
    sum(RECIPE.loss(ak.Predictions(**outputs), anchors, TARGETS).values()).backward()
    assert outputs["logits"].grad.shape == outputs["logits"].shape


@contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "state",
    [nullcontext, torch.no_grad, torch.inference_mode, default_float64, lambda: torch.autocast("cpu")],
    ids=["plain", "no_grad", "inference_mode", "float64", "autocast"],
)
def test_the_check_passes_in_any_state_and_leaves_it_alone(state):
    def snapshot():
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")
        return torch.get_rng_state().tolist(), modes

    with state():
        before, judge = snapshot(), guard.Guard()
        for plain in dispatch.REFERENCES.values():
            judge.run("numba", plain, CPU, plain.case(Scene(SMALL)))  # a warning would be an error
        assert snapshot() == before


@pytest.mark.parametrize(
    "wrap",
    [
        lambda: torch.compile(loss, fullgraph=ONE_GRAPH, backend="aot_eager"),
        lambda: lambda *leaves: checkpoint(loss, *leaves, use_reentrant=False),
    ],
    ids=["compiled", "checkpointed"],
)
@pytest.mark.slow
def test_the_fallback_works_within_a_compiled_or_checkpointed_step(replace, wrap):
    torch.compiler.reset()
    replace("focal_loss", a_little_off), replace("box_loss_backward", a_little_off)
    with pytest.warns(RuntimeWarning, match="values differ") as caught:
        assert_right(step(wrap()))
    assert sum("values differ" in str(warning.message) for warning in caught) == 2


def test_a_device_without_kernels_says_so_once(monkeypatch):
    monkeypatch.delitem(dispatch._BY_DEVICE, "cpu")
    with ak.backend("reference"), warnings.catch_warnings(action="error"):
        step()
    with one_warning("On cpu, anchorkit runs its slower PyTorch reference"):
        assert_right(step())
    assert not dispatch.has_fast_kernels(CPU)


@pytest.mark.parametrize(
    ("version", "fits"), [("3.2.0", False), ("3.3.1", True), ("3.6.0+git1a2b", True), ("3.10.0.post3", True)]
)
def test_an_old_triton_is_an_obstacle(monkeypatch, version, fits):
    monkeypatch.setattr(dispatch.importlib.util, "find_spec", lambda _: True)
    monkeypatch.setattr(dispatch, "triton_version", lambda: version)
    obstacle = dispatch.triton_obstacle()
    assert obstacle is None if fits else obstacle.startswith(f"Triton {version} is older than 3.3")


def test_triton_cannot_be_forced_past_an_obstacle(monkeypatch):
    monkeypatch.setattr(dispatch, "_TRITON_OBSTACLE", "Triton is not installed")
    with pytest.raises(ak.AnchorkitError, match="Triton is not installed"), ak.backend("triton"):
        pass


@pytest.mark.slow
def test_the_environment_chooses_the_backend():
    program = """
import os, sys, torch, anchorkit as ak
try:
    ak.backend
except ak.AnchorkitError as error:
    print(error)
os.environ["ANCHORKIT_BACKEND"] = " Reference "
boxes = torch.tensor([[0.0, 0, 9, 9]] * 2)
print(ak.nms(boxes, torch.ones(2), 0.5).tolist(), "numba" in sys.modules)
"""
    environment = os.environ | {"ANCHORKIT_BACKEND": "referense"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines() == [
        "Unknown backend 'referense' in ANCHORKIT_BACKEND. Did you mean 'reference'?",
        "[0] False",
    ], done.stderr


def test_the_environment_leaves_on_auto_a_device_that_its_backend_cannot_serve(monkeypatch):
    monkeypatch.setattr(dispatch, "_DEFAULT", "numba")
    monkeypatch.setitem(dispatch._BY_DEVICE, "cuda", "triton")
    assert [dispatch.backend_for(torch.device(name)) for name in ("cpu", "cuda")] == ["numba", "triton"]
    with ak.backend("reference"):
        assert not dispatch.has_fast_kernels(CPU)
