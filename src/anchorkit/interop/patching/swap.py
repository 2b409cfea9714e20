"""How one module is patched: its class becomes a subclass that overrides a few methods.

Nothing is stored on the instance. So its state dict is unchanged, its copies and replicas call their own
weights, and giving it back its class undoes everything.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import nn

from anchorkit.errors import AnchorkitError
from anchorkit.recipes.recipe import Recipe

# A model's framework is already imported, so one that is not needs no patches, and may not be installed.
_FAMILIES = {"torchvision": ("retinanet", "fcos", "ssd", "rcnn"), "detectron2": ("detectron2",)}


class Patch:
    """The base of the overriding classes. Each also derives from its `host`."""

    host: ClassVar[type]
    replaces: ClassVar[str]  # for the account that `patch` returns
    has_anchors: ClassVar[bool] = True
    _unpatched: ClassVar[type]  # the class that the instance had: `host`, or a user's subclass of it

    @staticmethod
    def check(module: Any) -> None:
        """Raise an error that says why, unless the patch reproduces this instance of `host`."""
        raise NotImplementedError

    @staticmethod
    def describe(module: Any, owner: Any) -> Recipe:
        """Return the module's whole recipe. `owner` is the module that holds it, or None."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A class made at run time cannot be pickled by name.
        return blank_patched, (self._unpatched,), self.__getstate__()

    def __prepare_scriptable__(self) -> None:
        raise AnchorkitError(
            "TorchScript cannot run anchorkit's kernels. Call anchorkit.unpatch(model) first."
        )


def patch_for(cls: type) -> type[Patch] | None:
    """Return the patch for modules of this class, if there is one."""
    for framework, families in _FAMILIES.items():
        if framework in sys.modules:
            for family in families:
                importlib.import_module(f"{__package__}.{family}")
    return next((kind for kind in Patch.__subclasses__() if issubclass(cls, kind.host)), None)


@functools.cache
def patched_class(cls: type) -> type:
    """Return the class that a module of class `cls` has once it is patched."""
    kind = patch_for(cls)
    assert kind is not None
    return type(f"Patched{cls.__name__}", (kind, cls), {"_unpatched": cls})


def host_class(thing: object) -> type:
    """Return the class that an object has when it is not patched."""
    return thing._unpatched if isinstance(thing, Patch) else type(thing)


def blank_patched(cls: type) -> nn.Module:
    """Return a patched module for pickle to fill. Stored models name this function, so it must stay here."""
    return object.__new__(patched_class(cls))


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Stop `torch.compile` after the network: from here on, settings are read and shapes follow the data."""
    return torch.compiler.disable(function)


def exporting() -> bool:
    """Tell whether a graph is being recorded for use elsewhere, which only the host's own code is fit for."""
    return torch.jit.is_tracing() or torch.compiler.is_exporting()
