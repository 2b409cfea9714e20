"""Declares, sizes and launches Triton kernels."""

import inspect
import os
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.kernels.compiling import announce

# Inside a kernel: a tensor in global memory, a block of values or one value, and a tuple of those.
Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor
Blocks: TypeAlias = tl.tuple

TRITON_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"

# The interpreter runs each program in Python, so it is far quicker with a few wide ones.
WIDE_BLOCKS = INTERPRETED


def kernel(function: Callable[..., None]) -> Any:
    """Apply `triton.jit` so that a new count, size or pointer alignment does not recompile the kernel."""
    parameters = inspect.signature(function).parameters.values()
    at_run_time = [parameter.name for parameter in parameters if parameter.annotation is not tl.constexpr]

    def name(_: object) -> str:
        announce("GPU")  # Triton asks for the name only when its cache lacks the kernel.
        return function.__name__

    return triton.jit(function, do_not_specialize=at_run_time, repr=name)


def has_wide_blocks() -> bool:
    """Tell whether blocks are sized for the interpreter."""
    return WIDE_BLOCKS


def block_size(on_gpu: int, needed: int, widest: int) -> int:
    """Return a block's side: `on_gpu`, or under the interpreter enough for `needed` items, up to `widest`."""
    return min(power_of_two(needed), widest) if WIDE_BLOCKS else on_gpu


def power_of_two(count: int) -> int:
    """Return the least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length() if count > 1 else 1


def blocks(count: int, size: int) -> int:
    """Return how many blocks of `size` cover `count` items."""
    return -(-count // size)


def dense(*tensors: Tensor | None) -> list[Tensor | None]:
    """Return the tensors laid out as the kernels index them. Most already are, and are not copied."""
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def is_on_current_gpu(tensor: Tensor) -> bool:
    """Tell whether a launch on the tensor's device needs no change of device, as is nearly always so."""
    return tensor.is_cuda and tensor.get_device() == torch.cuda.current_device()


def launch(function: Any, programs: int, *arguments: Any, exact: bool = True, **constants: Any) -> None:
    """Run `programs` programs of a kernel on the device of its first argument.

    Args:
        exact: round every product before it is added, as PyTorch's separate operations do.
    """
    if not programs:
        return
    if not INTERPRETED and is_on_current_gpu(arguments[0]):
        function[(programs,)](*arguments, enable_fp_fusion=not exact, **constants)
        return
    device = arguments[0].device
    if device.type == "cpu" and not INTERPRETED:
        raise AnchorkitError(
            "The triton backend needs CUDA tensors. Move them to a GPU, or set TRITON_INTERPRET=1 before "
            "Triton is imported to run the kernels slowly on the CPU."
        )
    # The interpreter computes with NumPy, which would warn about lanes that are masked off.
    with torch.cuda.device(device.index) if device.type == "cuda" else np.errstate(all="ignore"):
        function[(programs,)](*arguments, enable_fp_fusion=not exact, **constants)
