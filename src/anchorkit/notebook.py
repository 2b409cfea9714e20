"""Showing progress and pages in a Jupyter notebook. Outside one, nothing here does anything."""

import html
import sys
import time
from collections.abc import Callable
from typing import Any

_SECONDS_BETWEEN_UPDATES = 0.25


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def progress_bar() -> Callable[[str, int, int], None] | None:
    """Return a function of a stage's name, the work done and the work in all; or None outside a notebook."""
    if not in_notebook():
        return None
    handle: Any = None
    shown = 0.0

    def advance(stage: str, done: int, total: int) -> None:
        nonlocal handle, shown
        finished = done + 1 >= total
        if finished or time.monotonic() - shown > _SECONDS_BETWEEN_UPDATES:
            bar = (
                "" if finished else f'<progress value="{done}" max="{total}"></progress> {html.escape(stage)}'
            )
            handle = handle or sys.modules["IPython"].display.display(
                {"text/html": ""}, raw=True, display_id=True
            )
            handle.update({"text/html": bar}, raw=True)
            shown = time.monotonic()

    return advance


def framed(page: str) -> str:
    """Return a whole page as a cell's output. The frame keeps its styles from the notebook's."""
    return f'<iframe sandbox srcdoc="{html.escape(page)}" style="width:100%;height:720px;border:0"></iframe>'
