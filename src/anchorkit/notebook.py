"""Detects a Jupyter notebook, and shows HTML reports in it."""

import html
import sys


def in_notebook() -> bool:
    """Tell whether this code runs in a notebook's kernel."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def framed(page: str) -> str:
    """Return a whole page as a cell's output. The frame keeps its styles from the notebook's."""
    return f'<iframe sandbox srcdoc="{html.escape(page)}" style="width:100%;height:720px;border:0"></iframe>'
