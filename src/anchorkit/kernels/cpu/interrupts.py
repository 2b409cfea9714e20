"""Keeps Ctrl-C working during a compilation. LLVM calls Python through ctypes, which drops exceptions."""

import contextlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any


@contextlib.contextmanager
def interrupts_kept() -> Iterator[None]:
    """Raise a Ctrl-C again at the end of the block, in case it was dropped. Blocks may nest."""
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield
        return
    keeper = previous if isinstance(previous, _Keeper) else _Keeper(previous)
    signal.signal(signal.SIGINT, keeper)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
        if keeper.raised is not None:
            raise keeper.raised


@dataclass
class _Keeper:
    """A signal handler that remembers what the program's own handler raised."""

    handler: Callable[[int, FrameType | None], Any]
    raised: BaseException | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            self.handler(number, frame)
        except BaseException as interrupt:
            self.raised = interrupt
            # A callback that is cut short would leave its kernel without machine code.
            modules = (caller.f_globals.get("__name__", "") for caller, _ in traceback.walk_stack(frame))
            if not any(module.startswith("llvmlite.binding") for module in modules):
                raise
