"""Tells whether an object would run only Ultralytics' own code, and whether it has changed since."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, takewhile
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from anchorkit.interop.patching.stock import checked_globals, replaced_global, written_in
from anchorkit.interop.patching.ultralytics.reading import tensor_values

_PLAIN = int, float, str, tuple, list, dict, Tensor, FunctionType, staticmethod, classmethod, type


def replaced_code(part: Any) -> str | None:
    """Name a method of `part`, or a function that one calls, which is neither Ultralytics' nor PyTorch's."""
    kind = type(part)
    for name, value in vars(part).items():
        if callable(value) and hasattr(kind, name):
            return f"{kind.__name__}.{name}"
    for base, name, method in _methods(kind):
        package = written_in(method, name)
        if package not in ("ultralytics", "torch"):
            return f"{base.__name__}.{name}"
        if package == "ultralytics" and (replaced := replaced_global(method)):
            return replaced
    return None


class Snapshot:
    """Notes some objects' attributes, their classes' members and the globals that their methods use.

    To see that all of these are still the same objects takes a tenth of the time that judging them does.

    Args:
        parts: objects in which `replaced_code` finds nothing.
        settings: any other values that must stay.
    """

    def __init__(self, parts: Sequence[Any], settings: Iterable[Any]) -> None:
        attributes = [value for part in parts for value in vars(part).values()]
        self._tensors = [value for value in attributes if isinstance(value, Tensor)]
        # These are live, and a module keeps its hooks, buffers and children in such dicts.
        self._collections: list[Iterable[Any]] = [
            *(value.values() for value in attributes if isinstance(value, dict)),
            *(value for value in attributes if isinstance(value, list)),
            *(vars(base).values() for part in parts for base in _own_bases(type(part))),
        ]
        used = {
            (id(namespace), name): namespace
            for part in parts
            for _, method_name, method in _methods(type(part))
            if written_in(method, method_name) == "ultralytics"
            for namespace, name in checked_globals(method)
        }
        self._namespaces = list(used.values())
        self._names = [name for _, name in used]
        values = self._values(parts, settings)
        self._ids = list(map(id, values))
        # While a value is held, no other can take its id. Holding any object could keep the model alive.
        self._held = [value for value in values if isinstance(value, _PLAIN)]

    def matches(self, parts: Sequence[Any], settings: Iterable[Any]) -> bool:
        """Tell whether nothing has changed."""
        return list(map(id, self._values(parts, settings))) == self._ids

    def _values(self, parts: Sequence[Any], settings: Iterable[Any]) -> list[Any]:
        values = [*settings, *map(type, parts), *map(dict.get, self._namespaces, self._names)]
        values += chain.from_iterable(self._collections)
        for part in parts:
            values += getattr(part, "__dict__", {}).values()
        for tensor in self._tensors:
            values += tensor_values(tensor), tensor.requires_grad
        return values


def _own_bases(kind: type) -> Iterator[type]:
    return takewhile(lambda base: base not in nn.Module.__mro__, kind.__mro__)


def _methods(kind: type) -> Iterator[tuple[type, str, Any]]:
    """Yield the class, the name and the function of each method, but for constructors and `nn.Module`'s."""
    for base in _own_bases(kind):
        for name, value in vars(base).items():
            if isinstance(value, staticmethod | classmethod):
                value = value.__func__
            if name != "__init__" and (
                callable(value) or isinstance(value, property | functools.partialmethod)
            ):
                yield base, name, value
