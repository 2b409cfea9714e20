"""Copies Python numbers to a device without making the CPU wait for it."""

import functools
from collections.abc import Hashable

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

CACHED_CONSTANTS = 1024

# A CUDA graph reads its constants by address, so those must outlive the cache.
_captured: dict[Hashable, Tensor] = {}


def upload(values: object, like: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return a new tensor on the device of `like`. Use it for numbers that change from batch to batch."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(like.device, non_blocking=True)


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
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_fake(tensor)


def is_capturing(device: torch.device) -> bool:
    """Tell whether work on `device` is being recorded into a CUDA graph, rather than run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@functools.lru_cache(CACHED_CONSTANTS)
def _slot(key: Hashable) -> list[Tensor]:
    return []
