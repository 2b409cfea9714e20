"""Runs kernels on as many threads as torch uses.

After each of torch's own operators its OpenMP threads spin for milliseconds, and would take the cores from
any other pool. So work that can fill them all borrows those threads. The rest goes to a pool of our own, as
does all work in a child process, where GNU OpenMP may hang. Numba's `parallel=True` would change torch's
thread count, and kill forked DataLoader workers.
"""

import ctypes
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

# Waking a thread takes about this long, so shorter work is not shared out.
_TASK_NANOSECONDS = 100_000
_TASKS_PER_THREAD = 8


class KernelJob(NamedTuple):
    """Work in independent units: `kernel(start, stop, *arguments)` does units start to stop - 1."""

    kernel: Callable[..., None]
    units: int
    nanoseconds: float  # a rough cost for all of them
    arguments: tuple[Any, ...]


_Region = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_openmp: Any = None
if sys.platform == "linux" and multiprocessing.parent_process() is None:
    _openmp = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_pool = ThreadPoolExecutor(os.cpu_count(), "anchorkit")  # its threads start when first needed


def _after_fork() -> None:
    global _openmp, _pool
    _openmp = None
    _pool = ThreadPoolExecutor(os.cpu_count(), "anchorkit")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def run(*jobs: KernelJob) -> None:
    """Run the jobs. Their results must not depend on how the units are divided among threads."""
    total = sum(job.nanoseconds for job in jobs)
    threads = min(torch.get_num_threads(), int(total // _TASK_NANOSECONDS), sum(job.units for job in jobs))
    if threads <= 1:
        for job in jobs:
            job.kernel(0, job.units, *job.arguments)
        return

    task_cost = max(total / (threads * _TASKS_PER_THREAD), _TASK_NANOSECONDS)
    tasks = []
    for job in jobs:
        step = max(int(job.units * task_cost / max(job.nanoseconds, 1)), 1)
        tasks += [(job, start, min(start + step, job.units)) for start in range(0, job.units, step)]
    waiting = iter(tasks)
    failures: list[BaseException] = []

    def work(_: object = None) -> None:
        try:
            for job, start, stop in waiting:
                job.kernel(start, stop, *job.arguments)
        except BaseException as failure:  # No exception can pass through OpenMP, not even Ctrl-C.
            failures.append(failure)

    # A smaller team would make OpenMP end its other threads, and start them again for torch.
    if _openmp and threads == torch.get_num_threads():
        _openmp(_Region(work), None, threads, 0)
    else:
        others = [_pool.submit(work) for _ in range(threads - 1)]
        work()
        for other in others:
            if not other.cancel():
                other.result()
    if failures:
        raise min(failures, key=lambda failure: isinstance(failure, Exception))  # Ctrl-C comes first
