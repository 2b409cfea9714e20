import importlib.util

import pytest
import torch

from anchorkit.kernels import dispatch, guard, operators  # noqa: F401 (`operators` fills the registry)

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.slow)


def moved(value, device):
    """Tensors anywhere within `value`, on `device` and with their strides, gaps included."""
    if isinstance(value, torch.Tensor):
        if value.device == device or not value.numel():
            return value.to(device)
        storage = value.new_empty(0).set_(value.untyped_storage()).to(device)
        return storage.as_strided(value.shape, value.stride(), value.storage_offset())
    if isinstance(value, list | tuple):
        members = [moved(member, device) for member in value]
        return type(value)(*members) if hasattr(value, "_fields") else type(value)(members)
    return value


@pytest.fixture
def run(monkeypatch, quick_interpreter):
    """Calls a Triton operator by name on CPU arguments, always with the block sizes that a GPU gets."""
    from anchorkit.kernels.gpu import launch

    monkeypatch.setattr(launch, "WIDE_BLOCKS", False)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def call(name, *arguments):
        kernel = guard.load_kernel("triton", dispatch.REFERENCES[name])
        return moved(kernel(*moved(arguments, device)), torch.device("cpu"))

    return call


@pytest.fixture
def assert_matches_autograd(run):
    """Holds a loss operator and its backward pass to the reference and its gradient."""

    def check(name, upstream, maps, *rest):
        leaves = [view.detach().requires_grad_() for view in maps]
        expected = dispatch.REFERENCES[name].reference(leaves, *rest)
        torch.testing.assert_close(run(name, maps, *rest), expected, rtol=1e-5, atol=1e-5)
        gradients = run(f"{name}_backward", *upstream, maps, *rest)
        for view, found, wanted in zip(
            maps, gradients, torch.autograd.grad(expected, leaves, upstream), strict=True
        ):
            assert found.stride() == torch.empty_like(view).stride()
            torch.testing.assert_close(found, wanted, rtol=max(1e-4, torch.finfo(view.dtype).eps), atol=1e-5)

    return check
