"""Copies numbers to a device without making the CPU wait for it."""

import functools
from collections.abc import Hashable

import torch
from torch import Tensor
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._subclasses.fake_tensor import is_fake

CACHED_CONSTANTS = 1024

# A CUDA graph reads its constants by address, so those must outlive the cache.
_captured: dict[Hashable, Tensor] = {}


def to_device(values: Tensor, device: torch.device) -> Tensor:
    """Return `values` on `device`. A copy from the CPU to a GPU does not wait for the work queued there."""
    # CUDA may wait for the stream before it copies from pageable memory. PyTorch keeps a pinned block from
    # other uses until the copy is done.
    if device.type == "cuda" and values.is_cpu and not is_traced(values) and not is_capturing(device):
        values = values.contiguous().pin_memory()  # An expanded tensor cannot be pinned.
    # A copy to the CPU must have arrived before it is read, and MPS may read its source after it is freed.
    return values.to(device, non_blocking=device.type not in ("cpu", "mps"))


def upload(values: object, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a new tensor on the device of `like`. Use it for numbers that change from batch to batch."""
    return to_device(torch.tensor(values, dtype=dtype, device="cpu"), like.device)


def constant(values: Hashable, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a cached tensor of a number or nested tuples. The result is shared, so never write to it."""
    if is_traced(like):
        return upload(values, like, dtype)
    key = values, dtype, like.device
    slot, capturing = _slot(key), is_capturing(like.device)
    if not slot:
        with torch.inference_mode(False):  # Autograd must be able to save a tensor made in validation.
            made = upload(values, like, dtype)
        if capturing or is_fake(made):  # Neither holds its values yet.
            return made
        slot.append(made)
    return _captured.setdefault(key, slot[0]) if capturing else slot[0]


def is_traced(tensor: Tensor) -> bool:
    """Tell whether a compiler or an exporter is tracing this code, so that no tensor may be cached."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return True
    # `is_fake` is slow, and only a subclass or a wrapper can be fake.
    is_wrapper = torch._is_functional_tensor(tensor) or is_functorch_wrapped_tensor(tensor)
    return (is_wrapper or type(tensor) is not Tensor) and is_fake(tensor)


def is_capturing(device: torch.device) -> bool:
    """Tell whether work on `device` is being recorded into a CUDA graph, rather than run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.lru_cache(CACHED_CONSTANTS)
def _slot(key: Hashable) -> list[Tensor]:
    return []
