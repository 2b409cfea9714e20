import os
import tempfile
from functools import cache, partial
from pathlib import Path

import pytest
import torch
from support.shapes import write_shapes

import anchorkit as ak
from anchorkit.analysis.anchor_search.search import fit_anchors
from anchorkit.kernels.dispatch import triton_obstacle

os.environ.update(
    YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=tempfile.gettempdir()
)
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

collect_ignore = ["kernels/gpu"] if triton_obstacle() else []


_BACKENDS = ["reference", "numba", pytest.param("triton", marks=pytest.mark.slow)]


@pytest.fixture(scope="session")
def quick_interpreter():
    """Stop Triton's interpreter from repeating its set-up at every nested call: a third of its time."""
    from triton.runtime import interpreter

    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    numpy_dtype = interpreter._get_np_dtype
    scalar_dtype = cache(numpy_dtype)
    scopes = {}  # of the current launch

    def patch_once(function):
        # Triton's own functions import other parts of its language than ours do.
        key = function.__module__ if function.__module__.startswith("triton") else "ours"
        if key not in scopes:
            scopes[key] = patch_language(function)
        return scopes[key]

    def launch_afresh(self, *arguments, **keywords):
        scopes.clear()
        return launch(self, *arguments, **keywords)

    def cached_dtype(kind):
        return numpy_dtype(kind) if kind.scalar.is_ptr() else scalar_dtype(kind.scalar)

    with pytest.MonkeyPatch.context() as changes:
        changes.setattr(interpreter, "_patch_lang", patch_once)
        changes.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        changes.setattr(interpreter, "_get_np_dtype", cached_dtype)
        yield


def _use(request):
    name = request.param
    if name == "triton":
        if triton_obstacle():
            pytest.skip(triton_obstacle())
        request.getfixturevalue("quick_interpreter")
    with ak.backend(name):
        yield torch.device("cuda" if name == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture(params=_BACKENDS)
def device(request):
    """Runs the test on each backend, and gives the device that its tensors belong on."""
    yield from _use(request)


@pytest.fixture(params=_BACKENDS[1:])
def fast_device(request):
    """Like `device`, for tests that hold a fast backend to the reference."""
    yield from _use(request)


@pytest.fixture
def quick_fits(monkeypatch):
    """A short search, for the tests of what surrounds it."""
    monkeypatch.setattr("anchorkit.analysis.fitting.fit.fit_anchors", partial(fit_anchors, effort=0.03))


@pytest.fixture
def shapes(tmp_path):
    """The COCO file of four images."""
    return write_shapes(tmp_path / "shapes")


@pytest.fixture(scope="session")
def run():
    """A RetinaNet that has learnt `shapes`."""
    return ak.load_run(Path(__file__).parent / "fixtures" / "run-v1", device="cpu")
