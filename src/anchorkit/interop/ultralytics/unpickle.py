"""Turns the inert records of a checkpoint into a live Ultralytics model.

A record becomes an object only if its class is an installed layer. No constructor is called, nothing is
imported at the file's request, and the only functions that an object can hold are its own forward methods.
"""

import sys
from collections import OrderedDict
from pathlib import Path, PurePosixPath, PureWindowsPath
from types import MethodType
from typing import Any

import numpy as np
from torch import nn

from anchorkit.interop.configs.pickled import PickledObject, needs_code
from anchorkit.interop.configs.ultralytics.safety import is_layer

# Classes of earlier releases, and those that Ultralytics loads them as.
_RENAMED = {
    "ultralytics.nn.modules.block.Silence": "torch.nn.modules.linear.Identity",
    "ultralytics.nn.tasks.YOLOv10DetectionModel": "ultralytics.nn.tasks.DetectionModel",
}
# The trainer makes the first two again, and nothing here needs a classifier's or a text model's helpers.
_LEFT_OUT = ("criterion", "args", "transforms", "clip_model")


class Reviver:
    """Rebuilds the objects of one checkpoint. An object that the file holds twice is built once."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._built: dict[int, Any] = {}

    def model(self, record: PickledObject, base: type) -> Any:
        """Return the whole model, whose class must derive from `base`."""
        found = _find_class(record.origin)
        if not isinstance(found, type) or not issubclass(found, base):
            raise needs_code(self._path, record.origin)
        state = {name: value for name, value in record.attributes.items() if name not in _LEFT_OUT}
        state["_modules"] = {name: child for name, child in record.children.items() if name not in _LEFT_OUT}
        return self._module(record, found, state)

    def value(self, value: Any) -> Any:
        """Return a value of the file's, with each record in it replaced by a layer or by plain data."""
        if id(value) in self._built:
            return self._built[id(value)]
        if isinstance(value, PickledObject):
            built = self._object(value)
        elif isinstance(value, dict):
            kind = OrderedDict if isinstance(value, OrderedDict) else dict
            built = kind((self.value(key), self.value(item)) for key, item in value.items())
        elif type(value) in (list, tuple, set):
            built = type(value)(map(self.value, value))
        elif callable(value):
            return None  # torchvision's networks remember the classes that they were built from.
        else:
            return value
        self._built[id(value)] = built
        return built

    def _object(self, record: PickledObject) -> Any:
        if is_layer(found := _find_class(record.origin)):
            return self._module(record, found, record.attributes)
        package = record.origin.partition(".")[0]
        if record.kind == "getattr":
            return self._method(*record.arguments)
        if record.kind.endswith("Namespace"):
            return self.value(record.attributes)
        if package == "pathlib":
            return str((PureWindowsPath if "Windows" in record.kind else PurePosixPath)(*record.arguments))
        if package == "numpy" and record.kind == "scalar":
            dtype, data = record.arguments
            return np.frombuffer(data, dtype.arguments[0]).item()
        raise needs_code(self._path, record.origin)

    def _module(self, record: PickledObject, kind: Any, state: dict[str, Any]) -> nn.Module:
        for name in state:  # Ultralytics itself shadows these two methods.
            if name not in ("forward", "type") and callable(getattr(kind, name, None)):
                raise needs_code(self._path, f"{record.kind}.{name}")
        module: nn.Module = kind.__new__(kind)
        self._built[id(record)] = module
        module.__setstate__({name: self.value(value) for name, value in state.items()})
        return module

    def _method(self, owner: Any, name: str) -> MethodType | None:
        """Return the forward method that fusing has bound to a layer."""
        if name not in ("forward", "forward_fuse"):
            raise needs_code(self._path, f"getattr {name}")
        if not isinstance(owner, PickledObject):
            return None  # Early segmentation and pose heads hold Detect.forward, which nothing reads now.
        module = self.value(owner)
        return MethodType(getattr(type(module), name), module)


def _find_class(name: str) -> Any:
    module, _, last = _RENAMED.get(name, name).rpartition(".")
    return vars(sys.modules[module]).get(last) if module in sys.modules else None
