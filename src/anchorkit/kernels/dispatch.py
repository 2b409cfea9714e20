"""Chooses the backend that runs an operator, and the cheapest way to call it."""

import contextlib
import importlib.metadata
import importlib.util
import os
import sys
import threading
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.torch_version import TorchVersion

from anchorkit.errors import AnchorkitError, suggest
from anchorkit.kernels.autograd import eager_function, register_autograd
from anchorkit.kernels.guard import Guard, load_kernel
from anchorkit.kernels.registry import Registered, is_watched
from anchorkit.kernels.verify import ReferenceKernel, device_of, without_autocast

Backend = Literal["auto", "reference", "numba", "triton"]
Function = TypeVar("Function", bound=Callable[..., Any])

OLDEST_TRITON = "3.3"  # The first that has tuples, in which the kernels pass boxes and tables.
REFERENCES: dict[str, ReferenceKernel] = {}  # of every registered operator and backward pass, by name


def triton_version() -> str | None:
    """Return the version of Triton, without importing it, which is slow."""
    for name in ("triton", "pytorch-triton", "triton-windows"):
        for distribution in importlib.metadata.distributions(name=name):
            return distribution.version
    return None


def triton_obstacle() -> str | None:
    """Say why the Triton kernels cannot run here, or return None."""
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed"
    version = triton_version()
    if version and TorchVersion(".".join(version.split(".")[:2])) < OLDEST_TRITON:
        return f"Triton {version} is older than {OLDEST_TRITON}, which comes with PyTorch 2.7"
    return None


def _valid_backend(name: str, source: str = "") -> str:
    if name not in typing.get_args(Backend):
        raise AnchorkitError(f"Unknown backend {name!r}{source}. {suggest(name, typing.get_args(Backend))}")
    if name == "triton" and _TRITON_OBSTACLE:
        raise AnchorkitError(f"The triton backend{source} cannot run: {_TRITON_OBSTACLE}.")
    return name


class _Choice(threading.local):
    name: str | None = None


_TRITON_OBSTACLE = triton_obstacle()
# Meta tensors take a GPU's path, which reads no values. The operators give them their shapes alone.
_BY_DEVICE = {"cpu": "numba", "meta": "triton"}
if torch.version.cuda and not _TRITON_OBSTACLE:
    _BY_DEVICE["cuda"] = "triton"

_DEFAULT = _valid_backend(
    os.environ.get("ANCHORKIT_BACKEND", "").strip().lower() or "auto", " in ANCHORKIT_BACKEND"
)
# The variable holds for a whole process, which may train on a GPU and audit on the CPU.
_DEVICE_LEFT_ON_AUTO = {
    "numba": "cuda",
    "triton": None if os.environ.get("TRITON_INTERPRET") == "1" else "cpu",
}

_choice = _Choice()
_guard = Guard()
_hidden_execute: Callable[..., Any] | None = None


@contextlib.contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Within the block, and in this thread, run every operator on one backend.

    "reference" is plain PyTorch. "auto" takes "numba" for CPU tensors, "triton" for CUDA tensors where Triton
    is installed, and the reference otherwise. Only "auto" checks each kernel at its first use, and replaces
    one that fails by the reference. It is the default, unless ANCHORKIT_BACKEND names another. A backward
    pass uses its forward pass's backend.
    """
    previous = _choice.name
    _choice.name = _valid_backend(name)
    try:
        yield
    finally:
        _choice.name = previous


def backend_for(device: torch.device) -> str:
    """Return the name of the backend that tensors on `device` get now."""
    chosen = _chosen(device)
    return _BY_DEVICE.get(device.type, "reference") if chosen == "auto" else chosen


def has_fast_kernels(device: torch.device) -> bool:
    """Tell whether tensors on `device` get kernels now, rather than the reference.

    This turns false once kernels have been tried there and all have failed, as they do with no C compiler.
    """
    return backend_for(device) != "reference" and not (
        _chosen(device) == "auto" and _guard.all_failed(device)
    )


def is_chosen_by_name(device: torch.device) -> bool:
    """Tell whether the user has said which backend tensors on `device` get."""
    return _chosen(device) != "auto"


def why_no_kernels(device: torch.device) -> str | None:
    """Say why "auto" gives `device` the reference, or return None if it does not."""
    if device.type in _BY_DEVICE:
        return None
    if device.type == "cuda" and torch.version.cuda:
        return _TRITON_OBSTACLE
    return "the kernels are for the CPU and NVIDIA's GPUs"


def _chosen(device: torch.device) -> str:
    if _choice.name is not None:
        return _choice.name
    if _DEFAULT in _DEVICE_LEFT_ON_AUTO and _DEVICE_LEFT_ON_AUTO[_DEFAULT] == device.type:
        return "auto"
    return _DEFAULT


def operator(
    reference: Function, fake: Callable[..., Any], *, gradients: int = 0, drafts: bool = False
) -> Function:
    """Register `anchorkit::NAME`, and return a dispatcher with the signature of `reference`.

    Each fast backend has a function of the same name, in a file of the same name. Arguments are
    positional.

    Args:
        reference: the plain PyTorch function. It runs outside the dispatcher, so autograd differentiates it.
        fake: given the same arguments, returns empty outputs of the right shapes.
        gradients: for an operator that is differentiable in its first argument, the `Maps`, its count of
            outputs. The backends then also have `NAME_backward(*output_gradients, *arguments)`, which
            returns the maps' gradients, each laid out as `torch.empty_like` lays it out.
        drafts: whether its kernels take the keywords `draft` and `written`. See `kernels.gradients`.
    """
    forward = _register(ReferenceKernel(reference), fake)
    if gradients:
        backward = _register(
            ReferenceKernel(reference, gradients),
            lambda *arguments: [torch.empty_like(view) for view in arguments[gradients]],
        )
        register_autograd(forward, backward)
        record = eager_function(forward, backward, _execute_plainly, drafts)

    def dispatch(*arguments: Any) -> Any:
        device = device_of(arguments)
        chosen, kind = _chosen(device), device.type
        if chosen == "auto" and kind not in _BY_DEVICE:
            _warn_of_no_kernels(device)
            chosen = "reference"
        # PyTorch would silently drop a forward-mode tangent at a custom operator.
        if chosen == "reference" or (gradients and _has_tangent(arguments[0])):
            with without_autocast(device):
                return reference(*arguments)
        if is_watched() or kind == "meta":
            return forward.call(chosen, arguments)
        # PyTorch's dispatcher costs the host more than a launch does, so a plain call goes around it.
        if not torch.is_grad_enabled():
            return _execute_plainly(chosen, forward.plain, arguments)
        if gradients and any(view.requires_grad for view in arguments[0]):
            return record(chosen, arguments[1:], *arguments[0])
        with torch.set_grad_enabled(False):
            return _execute_plainly(chosen, forward.plain, arguments)

    dispatch.__name__, dispatch.__doc__ = reference.__name__, reference.__doc__
    return cast(Function, dispatch)


def _has_tangent(maps: list[Tensor]) -> bool:
    return any(forward_ad.unpack_dual(view).tangent is not None for view in maps)


def _warn_of_no_kernels(device: torch.device) -> None:
    if not torch.compiler.is_compiling():
        _guard.warn_once(
            device.type,
            f"On {device.type}, anchorkit runs its slower PyTorch reference: {why_no_kernels(device)}. "
            "Set ANCHORKIT_BACKEND=reference to choose it without this warning.",
        )


def _execute(chosen: str, plain: ReferenceKernel, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    device = device_of(arguments)
    if chosen == "auto":
        return _guard.run(_BY_DEVICE[device.type], plain, device, arguments, **keywords)
    if chosen == "numba" and device.type != "cpu":
        raise AnchorkitError(f"The numba backend needs CPU tensors, and these are on {device}.")
    return load_kernel(chosen, plain)(*arguments, **keywords)


def _executor() -> Callable[..., Any]:
    """Return `_execute`, hidden from Dynamo, which after a graph break would trace into Numba or Triton."""
    global _hidden_execute
    if _hidden_execute is None and "torch._dynamo" in sys.modules:  # It is slow to import, so we never do.
        _hidden_execute = torch.compiler.disable(_execute)
    return _hidden_execute or _execute


def _execute_plainly(chosen: str, plain: ReferenceKernel, arguments: Sequence[Any], **keywords: Any) -> Any:
    """Execute a call that went around PyTorch's dispatcher. A profile shows it as if it had not."""
    if not torch.autograd._profiler_enabled():
        return _executor()(chosen, plain, arguments, keywords)
    with torch.profiler.record_function(f"anchorkit::{plain.name}"):
        return _executor()(chosen, plain, arguments, keywords)


def _register(plain: ReferenceKernel, fake: Callable[..., Any]) -> Registered:
    REFERENCES[plain.name] = plain
    return Registered(plain, fake, lambda *call: _executor()(*call, {}))
