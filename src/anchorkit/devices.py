"""Where a network runs, and in which floating-point type."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed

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
        cause = (
            str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
        )  # The rest is boilerplate.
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
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


class Team(NamedTuple):
    """This process among those that train together. The first one writes the files and does the talking."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def cores(self) -> int:
        """This process's share of the cores, which it divides with the others on its own machine."""
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", self.size)) if self.size > 1 else 1
        return (os.cpu_count() or 1) // neighbours

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.size

    def gather(self, text: str) -> list[str]:
        """Return every process's text. PyTorch's own `all_gather_object` would unpickle it."""
        if self.size == 1:
            return [text]
        encoded = torch.frombuffer(bytearray(b" " + text.encode()), dtype=torch.uint8).to(self.device)
        lengths = torch.zeros(self.size, dtype=torch.int64, device=self.device)
        lengths[self.rank] = len(encoded)
        distributed.all_reduce(lengths)
        texts = []
        for rank, length in enumerate(lengths.tolist()):
            received = encoded if rank == self.rank else encoded.new_empty(length)
            distributed.broadcast(received, rank)
            texts.append(received[1:].cpu().numpy().tobytes().decode())
        return texts

    def parallel(self, model: torch.nn.Module) -> Any:
        return torch.nn.parallel.DistributedDataParallel(model) if self.size > 1 else model


@contextmanager
def enough_memory(options: str) -> Iterator[None]:
    """Turn running out of memory, on any device, into advice to lower these options."""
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


@contextmanager
def join_team(device_name: str | torch.device | None) -> Iterator[Team]:
    """Join the processes that `torchrun` started, if it did."""
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    starts = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if starts:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        joined = distributed.is_available() and distributed.is_initialized()
        yield Team(device, distributed.get_rank(), distributed.get_world_size()) if joined else Team(device)
    finally:
        if starts:
            distributed.destroy_process_group()


def leads_team() -> bool:
    """Tell whether this is the first of the processes that `torchrun` started, or the only one."""
    return os.environ.get("RANK", "0") == "0"
