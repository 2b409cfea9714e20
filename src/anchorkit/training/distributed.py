"""Data-parallel training over the processes that `torchrun` starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, distributed, nn

from anchorkit.devices import choose_device
from anchorkit.training.resources import usable_cores

T = TypeVar("T")


class ProcessGroup(NamedTuple):
    """This process's place among those that train together. With one process, the methods do nothing."""

    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which writes the files and logs."""
        return self.rank == 0

    @property
    def cores(self) -> int:
        """How many CPU cores this process has, if it shares them equally with the others on its machine."""
        neighbours = int(os.environ.get("LOCAL_WORLD_SIZE", self.size)) if self.size > 1 else 1
        return usable_cores() // neighbours

    def sum(self, values: Tensor) -> Tensor:
        """Sum a tensor over all ranks, in place."""
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def mean(self, values: Tensor) -> Tensor:
        return self.sum(values) / self.size

    def gather(self, value: T) -> list[T]:
        """Return every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        if self.size > 1:
            distributed.barrier()

    def broadcast_buffers(self, model: nn.Module) -> None:
        """Give every rank the buffers of rank 0, such as its batch norm statistics."""
        if self.size > 1:
            for buffer in model.buffers():
                distributed.broadcast(buffer, 0)

    def parallel(self, model: nn.Module) -> Any:
        return nn.parallel.DistributedDataParallel(model) if self.size > 1 else model


@contextmanager
def process_group(device_name: str | torch.device | None) -> Iterator[ProcessGroup]:
    """Join the processes that `torchrun` started, if it started this one."""
    device = choose_device(device_name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    starts = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if starts:
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        if distributed.is_available() and distributed.is_initialized():
            yield ProcessGroup(device, distributed.get_rank(), distributed.get_world_size())
        else:
            yield ProcessGroup(device)
    finally:
        if starts:
            distributed.destroy_process_group()


def is_main_process() -> bool:
    """Tell whether this is rank 0 of the processes that `torchrun` started, or the only process."""
    return os.environ.get("RANK", "0") == "0"
