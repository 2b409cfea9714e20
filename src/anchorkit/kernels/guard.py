"""Replaces a kernel that is wrong or fails by its reference, so that training goes on with right results.

At its first use on a device, and whenever a call has a new form, a kernel is compared with its reference. All
of this happens inside the registered operator, so it does not break a compiled graph.
"""

import functools
import importlib
import warnings
from collections.abc import Callable, Hashable, Sequence
from types import ModuleType
from typing import Any

import torch

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.constants import is_capturing
from anchorkit.kernels.imitation import case_like, form_of
from anchorkit.kernels.verify import ReferenceKernel, difference, map_tensors, tensors_in

_PACKAGES = {"numba": "anchorkit.kernels.cpu", "triton": "anchorkit.kernels.gpu"}
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")
_LONGEST_CAUSE = 300


@functools.cache
def kernel_module(backend: str, plain: ReferenceKernel) -> ModuleType:
    """Import the backend's file that has the name of the reference's."""
    stem = plain.reference.__module__.rpartition(".")[2]
    return importlib.import_module(f"{_PACKAGES[backend]}.{stem}")


def load_kernel(backend: str, plain: ReferenceKernel) -> Callable[..., Any]:
    """Return a backend's function. Numba and Triton are slow to import, so neither is loaded before this."""
    return getattr(kernel_module(backend, plain), plain.name)


class Guard:
    """Records which kernels have passed their check in this process, and runs them."""

    def __init__(self) -> None:
        self._passed: dict[tuple[ReferenceKernel, torch.device, Hashable], Callable[..., Any]] = {}  # by form
        self._failed: set[tuple[ReferenceKernel, torch.device]] = set()
        self._works: dict[str, bool] = {}  # by type of device: whether any kernel has passed
        self._warned: set[str] = set()

    def run(
        self,
        backend: str,
        plain: ReferenceKernel,
        device: torch.device,
        arguments: Sequence[Any],
        **keywords: Any,
    ) -> Any:
        """Call the kernel if it has passed its check, and otherwise its reference, without the `keywords`."""
        if self._failed and (plain, device) in self._failed:
            return plain(*arguments)
        passed = self._passed.get((plain, device, form_of(plain, arguments)))
        function = passed or self._first_use(backend, plain, device, arguments)
        if function is plain:
            return plain(*arguments)
        try:
            return function(*arguments, **keywords)
        except Exception as error:
            cause = _cause(error)
        result = plain(*arguments)  # If this fails too, the arguments were at fault, and the kernel stays.
        self._fall_back(backend, plain, device, cause)
        return result

    def all_failed(self, device: torch.device) -> bool:
        """Tell whether kernels were tried on this type of device, and none passed."""
        return not self._works.get(device.type, True)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _first_use(
        self, backend: str, plain: ReferenceKernel, device: torch.device, arguments: Sequence[Any]
    ) -> Callable[..., Any]:
        if is_capturing(device):  # Reading a value would end the capture. The next plain call is checked.
            return load_kernel(backend, plain)
        try:
            kernel = load_kernel(backend, plain)
            cause = _fault(kernel, plain, device, arguments)
        except Exception as error:
            cause = _cause(error)
        if cause:
            self._fall_back(backend, plain, device, cause)
            return plain
        self._passed[plain, device, form_of(plain, arguments)] = kernel
        self._works[device.type] = True
        return kernel

    def _fall_back(self, backend: str, plain: ReferenceKernel, device: torch.device, cause: str) -> None:
        self._failed.add((plain, device))
        self._works.setdefault(device.type, False)
        # A missing compiler stops every kernel with the same message, which needs only one warning.
        self.warn_once(
            cause,
            f"anchorkit's {backend} kernel {plain.name} failed on {device}: {cause}. The slower PyTorch "
            "reference replaces it, and any other kernel that fails in the same way. For a bug report, run "
            f"`anchorkit check --device {device}`.",
        )


def _fault(
    kernel: Callable[..., Any], plain: ReferenceKernel, device: torch.device, arguments: Sequence[Any]
) -> str | None:
    """Say how the kernel differs from its reference on a case in the form of the call, or return None."""
    for seed in range(2):
        case = case_like(plain, arguments, seed)
        expected = plain(*case)
        fault = difference(kernel(*map_tensors(case, lambda tensor: _moved(tensor, device))), expected)
        # A choice by score can meet a near tie under the call's settings, but hardly in two scenes.
        chooses_by_score = isinstance(case[0], list) and not tensors_in(expected)[0].is_floating_point()
        if not (fault and chooses_by_score):
            break
    return fault


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return a tensor on `device` with the same strides. `Tensor.to` would close their gaps."""
    if tensor.device == device:
        return tensor
    return tensor.new_empty_strided(tensor.shape, tensor.stride(), device=device).copy_(tensor)


def reraise_interrupt(error: BaseException | None) -> None:
    """Raise the Ctrl-C behind `error`, if there is one. Numba can turn it into a SystemError."""
    while error is not None:
        if isinstance(error, KeyboardInterrupt):
            raise error
        error = error.__cause__


def _cause(error: Exception) -> str:
    """Return one line on a kernel's exception, or raise it again if the kernel did not cause it."""
    reraise_interrupt(error)
    is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if is_memory or isinstance(error, AnchorkitError) or any(words in str(error) for words in _OUT_OF_MEMORY):
        raise error
    return summary(error)


def summary(error: Exception) -> str:
    """Return an exception as one line. Compilers put the cause first or last, so the middle is cut."""
    text = " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
    half = _LONGEST_CAUSE // 2
    return text if len(text) <= _LONGEST_CAUSE else f"{text[:half]} ... {text[-half:]}"
