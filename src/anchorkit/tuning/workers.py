"""Carrying out training tasks, in this process or in one process for each device."""

import multiprocessing
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from anchorkit.errors import AnchorkitError
from anchorkit.training.loop import Diverged
from anchorkit.tuning.trainer import Score, Task, Trainer

Outcome = Score | Diverged | None
"""A task's score, the error if it diverged, or None if its deadline came first."""

_SECONDS_BETWEEN_REPORTS = 1.0

_epochs_done: Any = None  # In a worker process: the number that it shares with its parent.


def carry_out(
    work: Sequence[tuple[Trainer, Task]], devices: Sequence[str], report: Callable[[int, float], None]
) -> Iterator[tuple[int, Outcome]]:
    """Yield each task's index and outcome as it ends. No task starts after its deadline.

    Args:
        devices: each trains one task at a time.
        report: called with a task's index and the epochs that its run has done.
    """
    if len(devices) > 1 and len(work) > 1:
        yield from _in_parallel(work, devices[: len(work)], report)
        return
    for index, (trainer, task) in enumerate(work):
        if time.time() < task.deadline:
            yield index, _outcome(trainer, task._replace(device=devices[0]), partial(report, index))


def _in_parallel(
    work: Sequence[tuple[Trainer, Task]], devices: Sequence[str], report: Callable[[int, float], None]
) -> Iterator[tuple[int, Outcome]]:
    context = multiprocessing.get_context("spawn")
    threads = max(torch.get_num_threads() // len(devices), 1)
    epochs_done = [context.RawValue("d", 0.0) for _ in devices]
    waiting = list(enumerate(work))
    idle = list(range(len(devices)))
    busy: dict[Future[Outcome], tuple[int, int]] = {}
    with ExitStack() as stack:
        pools = [
            stack.enter_context(ProcessPoolExecutor(1, context, _start_worker, (threads, shared)))
            for shared in epochs_done
        ]
        while waiting or busy:
            while waiting and idle:
                index, (trainer, task) = waiting.pop(0)
                if time.time() < task.deadline:
                    worker = idle.pop(0)
                    epochs_done[worker].value = 0.0
                    task = task._replace(device=devices[worker])
                    busy[pools[worker].submit(_outcome, trainer, task, _share_progress)] = index, worker
            finished = wait(busy, _SECONDS_BETWEEN_REPORTS, FIRST_COMPLETED).done
            for index, worker in busy.values():
                if epochs_done[worker].value:
                    report(index, epochs_done[worker].value)
            for future in finished:
                index, worker = busy.pop(future)
                idle.append(worker)
                yield index, future.result()


def _outcome(trainer: Trainer, task: Task, report: Callable[[float], None]) -> Outcome:
    try:
        return trainer.train(task, report)
    except Diverged as error:
        return error
    except AnchorkitError as error:
        raise AnchorkitError(f"{task.folder}: {error}") from None


def _start_worker(threads: int, epochs_done: Any) -> None:
    global _epochs_done
    _epochs_done = epochs_done
    torch.set_num_threads(threads)


def _share_progress(epochs_done: float) -> None:
    _epochs_done.value = epochs_done
