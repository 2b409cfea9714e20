"""A run never trains on a wrong kernel, and never dies of one.

A kernel's first use on a device is compared with its twin. One that differs, or that fails then or later, is
replaced by the twin. All this happens inside the registered operator, so a compiled graph stays whole.
"""

import importlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

from anchorkit.errors import AnchorkitError
from anchorkit.kernels.cases import SMALL, Scene
from anchorkit.kernels.verify import Twin, difference, map_tensors

_PACKAGES = {"numba": "anchorkit.kernels.cpu", "triton": "anchorkit.kernels.gpu"}
_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")
_LONGEST_CAUSE = 300


def load_kernel(backend: str, name: str) -> Callable[..., Any]:
    """Return a backend's function. Numba and Triton are slow to import, so neither is loaded before this."""
    return getattr(importlib.import_module(_PACKAGES[backend]), name)


class Guard:
    """What this process has learnt of the kernels."""

    def __init__(self) -> None:
        self._verdicts: dict[tuple[Twin, torch.device], Callable[..., Any]] = {}  # the kernel, or the twin
        self._works: dict[str, bool] = {}  # by type of device: whether any kernel has passed
        self._said: set[str] = set()

    def run(self, backend: str, twin: Twin, device: torch.device, arguments: list[Any]) -> Any:
        """Call the kernel if it is sound, and otherwise its twin."""
        function = self._verdicts.get((twin, device)) or self._first_use(backend, twin, device, arguments)
        try:
            return function(*arguments)
        except Exception as error:
            if function is twin:
                raise
            cause = _cause(error)
        result = twin(*arguments)  # If this fails too, the arguments were at fault, and the kernel stays.
        self._give_up(backend, twin, device, cause)
        return result

    def all_failed(self, device: torch.device) -> bool:
        """Tell whether kernels were tried on this type of device, and none passed."""
        return not self._works.get(device.type, True)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(message, RuntimeWarning, stacklevel=2)

    def _first_use(
        self, backend: str, twin: Twin, device: torch.device, arguments: list[Any]
    ) -> Callable[..., Any]:
        if _is_capturing(device):  # Reading a value would end the capture. The next plain call is checked.
            return load_kernel(backend, twin.name)
        # The caller's dtype, so that the kernel under test is one that has to be compiled anyway.
        maps = arguments[twin.gradients]
        scene = Scene(SMALL, maps[0].dtype if isinstance(maps, list) else torch.float32)
        try:
            kernel, case = load_kernel(backend, twin.name), twin.case(scene)
            expected = twin(*case)
            cause = difference(kernel(*map_tensors(case, lambda tensor: tensor.to(device))), expected)
        except Exception as error:
            cause = _cause(error)
        if cause:
            self._give_up(backend, twin, device, cause)
            return twin
        self._verdicts[twin, device], self._works[device.type] = kernel, True
        return kernel

    def _give_up(self, backend: str, twin: Twin, device: torch.device, cause: str) -> None:
        self._verdicts[twin, device] = twin
        self._works.setdefault(device.type, False)
        # A missing compiler stops every kernel with the same words, and is worth one warning.
        self.warn_once(
            cause,
            f"anchorkit's {backend} kernel {twin.name} failed on {device}: {cause}. The slower PyTorch "
            "reference takes its place, and that of any kernel that fails likewise. For a bug report, run "
            f"`anchorkit check --device {device}`.",
        )


def reraise_interrupt(error: BaseException | None) -> None:
    """Raise the Ctrl-C behind `error`, if there is one. Numba can turn it into a SystemError."""
    while error is not None:
        if isinstance(error, KeyboardInterrupt):
            raise error
        error = error.__cause__


def _cause(error: Exception) -> str:
    """Return one line on a kernel's exception, or raise it again if the kernel is not to blame."""
    reraise_interrupt(error)
    is_memory = isinstance(error, MemoryError | torch.OutOfMemoryError)
    if is_memory or isinstance(error, AnchorkitError) or any(words in str(error) for words in _OUT_OF_MEMORY):
        raise error
    return summary(error)


def summary(error: Exception) -> str:
    """Return an exception as one line. Compilers put the cause first or last, so the middle is cut."""
    text, half = " ".join(f"{type(error).__name__}: {error}".split()).rstrip("."), _LONGEST_CAUSE // 2
    return text if len(text) <= _LONGEST_CAUSE else f"{text[:half]} ... {text[-half:]}"


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
