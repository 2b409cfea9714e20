import os
import tempfile
from functools import partial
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


def _use(name):
    if name == "triton" and triton_obstacle():
        pytest.skip(triton_obstacle())
    with ak.backend(name):
        yield torch.device("cuda" if name == "triton" and torch.cuda.is_available() else "cpu")


@pytest.fixture(params=["reference", "numba", "triton"])
def device(request):
    """Runs the test on each backend, and gives the device that its tensors belong on."""
    yield from _use(request.param)


@pytest.fixture(params=["numba", "triton"])
def fast_device(request):
    """Like `device`, for tests that hold a fast backend to the reference."""
    yield from _use(request.param)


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
