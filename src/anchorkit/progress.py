"""How long jobs report their progress, and the bars that show it in a terminal or a notebook."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import rich.progress
from rich.console import Console

from anchorkit.notebook import in_notebook
from anchorkit.text import printable

Progress = Callable[[str, int, int], None]
"""Called with a stage's name, the work done, and the total work or 0 if that is unknown."""

_SECONDS_BETWEEN_UPDATES = 0.25


class _Bar(rich.progress.Progress):
    """Shows one stage at a time, with the time that it has taken and the time that it still needs."""

    def __init__(self, console: Console | None = None) -> None:
        super().__init__(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TaskProgressColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
        )
        self.stage = ""

    def show(self, stage: str, done: int, total: int) -> None:
        if stage != self.stage:
            self.stage = stage
            for task in self.task_ids:
                self.remove_task(task)
            self.add_task(printable(stage), total=None)
        self.update(self.task_ids[0], completed=done, total=total or None)


@contextmanager
def terminal_progress() -> Iterator[Progress]:
    """Yield a `Progress` for stderr. A terminal gets a bar, and a log gets one line for each stage."""
    bar = _Bar(Console(stderr=True))

    def log_stage(stage: str, done: int, total: int) -> None:
        if stage != bar.stage:
            bar.stage = stage
            print(f"{printable(stage)}...", file=sys.stderr)

    if bar.console.is_terminal:
        with bar:
            yield bar.show
    else:
        yield log_stage


def notebook_progress() -> Progress | None:
    """Return a `Progress` that shows a bar in the current notebook cell, or None outside a notebook."""
    if not in_notebook():
        return None
    bar = _Bar()
    output: Any = None
    last_update = 0.0

    def show(stage: str, done: int, total: int) -> None:
        nonlocal output, last_update
        bar.show(stage, done, total)
        finished = done + 1 >= total
        if finished or time.monotonic() - last_update > _SECONDS_BETWEEN_UPDATES:
            # A plain display handle spares users the ipywidgets that rich's live display needs.
            output = output or sys.modules["IPython"].display.display({}, raw=True, display_id=True)
            content = {} if finished else bar.make_tasks_table(bar.tasks)._repr_mimebundle_([], [])
            output.update({"text/html": content.get("text/html", "")}, raw=True)
            last_update = time.monotonic()

    return show
