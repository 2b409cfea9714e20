"""Tell whether an object would run only Ultralytics' own code. This is quick enough for every step."""

import functools
import inspect
import os
from collections.abc import Iterator
from types import FunctionType
from typing import Any

import torch
import ultralytics
from torch import nn

# A function's code knows its file, whereas `functools.wraps` copies its name and module to a replacement.
_STOCK_FOLDERS = tuple(package.__path__[0] + os.sep for package in (ultralytics, torch))
_METHODS = FunctionType, staticmethod, classmethod, property, functools.partialmethod


def replaced_code(part: Any) -> str | None:
    """Name a method of `part`, or a function that one calls, which is neither Ultralytics' nor PyTorch's."""
    kind = type(part)
    for name, value in vars(part).items():
        if callable(value) and hasattr(kind, name):
            return f"{kind.__name__}.{name}"
    seen: set[FunctionType] = set()
    for base in kind.__mro__:
        if base in nn.Module.__mro__:
            break
        for name, value in vars(base).items():
            if name != "__init__" and (isinstance(value, _METHODS) or callable(value)):
                replaced = _replaced_in(getattr(value, "__func__", value), f"{base.__name__}.{name}", seen)
                if replaced:
                    return replaced
    return None


def is_stock_function(function: Any) -> bool:
    """Tell whether a function, and every function that it wraps, is Ultralytics' or PyTorch's."""
    return all(
        isinstance(layer, FunctionType) and layer.__code__.co_filename.startswith(_STOCK_FOLDERS)
        for layer in _layers(function)
    )


def has_hooks(module: Any) -> bool:
    """Tell whether calling a module would run a hook."""
    kinds = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
    return any(getattr(module, kind, None) for kind in kinds)


def _replaced_in(function: Any, name: str, seen: set[FunctionType]) -> str | None:
    if not is_stock_function(function):
        return name
    *_, function = _layers(function)
    if function in seen or not function.__code__.co_filename.startswith(_STOCK_FOLDERS[0]):
        return None
    seen.add(function)
    for called in _called_functions(function):
        value = function.__globals__.get(called)
        if getattr(value, "__name__", None) != called:
            return called
        if replaced := _replaced_in(value, called, seen):
            return replaced
    return None


@functools.lru_cache(256)
def _called_functions(function: FunctionType) -> tuple[str, ...]:
    """Return the names of the module-level functions that a function refers to."""
    values = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return tuple(
        name
        for name, value in values.items()
        if callable(value) and not inspect.isclass(value) and not inspect.isbuiltin(value)
    )


def _layers(function: Any) -> Iterator[Any]:
    yield function
    while function := getattr(function, "__wrapped__", None):
        yield function
