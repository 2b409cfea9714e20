"""The two streams: results go to stdout, and progress and warnings to stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from anchorkit.text import printable


def say(text: object) -> None:
    """Print one line on stderr."""
    print(printable(text), file=sys.stderr)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yield a function of a stage's name, the work done and the work in all (0 if that is unknown).

    A terminal shows a bar that goes away at the end. A log gets one line for each stage.
    """
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
    )
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    current = ""

    def advance(stage: str, done: int, total: int) -> None:
        nonlocal current
        if stage != current:
            current = stage
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(printable(stage), total=None)
            if not console.is_terminal:
                say(f"{stage}...")
        bar.update(bar.task_ids[0], completed=done, total=total or None)

    if console.is_terminal:
        with bar:
            yield advance
    else:
        yield advance
