"""Tells whether an object would run only Ultralytics' own code. This is quick enough for every step."""

import functools
from typing import Any

from torch import nn

from anchorkit.interop.patching.stock import replaced_global, written_in


def replaced_code(part: Any) -> str | None:
    """Name a method of `part`, or a function that one calls, which is neither Ultralytics' nor PyTorch's."""
    kind = type(part)
    for name, value in vars(part).items():
        if callable(value) and hasattr(kind, name):
            return f"{kind.__name__}.{name}"
    for base in kind.__mro__:
        if base in nn.Module.__mro__:
            break
        for name, value in vars(base).items():
            if isinstance(value, staticmethod | classmethod):
                value = value.__func__
            if name == "__init__" or not (
                callable(value) or isinstance(value, property | functools.partialmethod)
            ):
                continue
            package = written_in(value, name)
            if package not in ("ultralytics", "torch"):
                return f"{base.__name__}.{name}"
            if package == "ultralytics" and (replaced := replaced_global(value)):
                return replaced
    return None
