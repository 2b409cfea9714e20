"""What surrounds a kernel's compilation on either backend."""

import contextlib
import gc
import sys
from collections.abc import Iterator

_announced: set[str] = set()


@contextlib.contextmanager
def compiling(hardware: str) -> Iterator[None]:
    """Say why the program pauses, and hold off the garbage collector.

    A compiler makes so many objects that Python would search all of PyTorch's for garbage again and again.
    """
    announce(hardware)
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():  # This makes the new objects old, so they wait for a full collection.
            gc.freeze()
            gc.unfreeze()
        if was_collecting:
            gc.enable()


def announce(hardware: str) -> None:
    """Say that the kernels for the "CPU" or the "GPU" are compiling, unless that has been said."""
    if hardware not in _announced and sys.stderr is not None:
        _announced.add(hardware)
        print(f"anchorkit is compiling its {hardware} kernels, which later runs reuse...", file=sys.stderr)
