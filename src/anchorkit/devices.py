"""Chooses the device that a network runs on, and the floating-point type that it computes in."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from anchorkit.errors import AnchorkitError
from anchorkit.settings import Precision


def choose_device(name: str | torch.device | None) -> torch.device:
    """Return the named device, or else this process's GPU, or else the CPU."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except RuntimeError:
        raise AnchorkitError(
            f"There is no device {name!r} here. Give cpu, or a GPU such as cuda:0."
        ) from None
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line.partition(". ")[0].rstrip(".")  # The rest is boilerplate.
        raise AnchorkitError(
            f"The device {device} cannot be used: {cause}. Give another, such as cpu."
        ) from error
    return device


def compute_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Return the type that autocast computes in. "auto" is a half type on a GPU and float32 elsewhere."""
    if precision != "auto":
        return {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}[precision]
    if device.type != "cuda":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return a context that computes in `dtype`. With float32 it does nothing."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


@contextmanager
def enough_memory(options: str) -> Iterator[None]:
    """Turn running out of memory, on any device, into an error that advises lowering `options`."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError) and "CPU" not in str(error)
        # PyTorch's CPU allocator, oneDNN and a loader's killed worker raise plain RuntimeErrors.
        words = "allocate memory|not enough memory|bad_alloc|create a (memory|primitive)$|signal: Killed"
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or re.search(words, str(error))):
            raise
        raise AnchorkitError(
            f"The {'GPU' if on_gpu else 'machine'} ran out of memory. Use a smaller {options}."
        ) from None
