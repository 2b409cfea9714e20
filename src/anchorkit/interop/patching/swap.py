"""How one module is patched: its class becomes a subclass that overrides a few methods.

Nothing is stored on the instance, not even its account. So its state dict is unchanged, its copies and
replicas call their own weights, and giving it back its class undoes everything.
"""

import contextlib
import copy
import copyreg
import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from anchorkit.assign.account import Account
from anchorkit.errors import AnchorkitError
from anchorkit.kernels.dispatch import has_fast_kernels, is_chosen_by_name
from anchorkit.predictions import Predictions
from anchorkit.recipes.recipe import Recipe

# A model's framework is already imported, so one that is not needs no patches, and may not be installed.
_FAMILIES = {
    "torchvision": ("torchvision.retinanet", "torchvision.fcos", "torchvision.ssd", "torchvision.rcnn"),
    "detectron2": ("detectron2.patches",),
    "ultralytics.nn.tasks": ("ultralytics.model", "ultralytics.yolo"),
    "yolox.models": ("yolox.head",),
}

Network = Callable[[Tensor], Predictions]
"""Turns (B, 3, H, W) RGB from 0 to 1 into a head's outputs."""


@dataclass(frozen=True)
class PatchOptions:
    """The keywords of `patch`. None means that the user did not give one."""

    ignore: tuple[str | int, ...] | None = None
    steer: bool | None = None

    @classmethod
    def parse(cls, ignore: Any = None, steer: Any = None) -> "PatchOptions":
        """Validate the keywords as a user gives them. A single class needs no list."""
        if steer not in (None, True, False):
            raise AnchorkitError(f"steer must be True or False, not {steer!r}.")
        if ignore is None:
            return cls(None, steer)
        classes = tuple(ignore) if isinstance(ignore, list | tuple | set | frozenset) else (ignore,)
        if not all(type(name) is int or isinstance(name, str) for name in classes):
            raise AnchorkitError(f"ignore must be a list of class names or class numbers, not {ignore!r}.")
        return cls(classes, steer)

    def over(self, earlier: "PatchOptions") -> "PatchOptions":
        """Return these options, with those that were not given taken from `earlier`."""
        return PatchOptions(
            earlier.ignore if self.ignore is None else self.ignore,
            earlier.steer if self.steer is None else self.steer,
        )


_accounts: weakref.WeakKeyDictionary[nn.Module, Account] = weakref.WeakKeyDictionary()
_options: weakref.WeakKeyDictionary[nn.Module, PatchOptions] = weakref.WeakKeyDictionary()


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
    def check_options(module: Any, options: PatchOptions, owner: Any) -> None:
        """Raise an error unless the patch can follow these options. `owner` holds the module, or is None."""
        if options.ignore:
            raise AnchorkitError("ignore= works only for Ultralytics' detection models.")

    @classmethod
    def summary(cls, module: Any) -> str:
        """Return what anchorkit runs for this module, for the text that `patch` returns."""
        return cls.replaces

    @staticmethod
    def describe(module: Any, owner: Any) -> Recipe:
        """Return the module's whole recipe. `owner` is the module that holds it, or None."""
        raise NotImplementedError

    @staticmethod
    def class_names(module: Any) -> tuple[str, ...]:
        """Return the names of the module's classes, if it records them."""
        return ()

    @staticmethod
    def network(module: Any, owner: Any) -> Network | None:
        """Return what runs the model in evaluation mode, for a recipe whose assigner reads predictions."""
        return None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A class made at run time cannot be pickled by name.
        return blank_patched, (self._unpatched,), self.__getstate__()

    def __prepare_scriptable__(self) -> Any:
        raise AnchorkitError(
            "TorchScript cannot run anchorkit's kernels. Call anchorkit.unpatch(model) first."
        )


class Portable:
    """For a patch whose host pickles whole models into checkpoints, which must load without anchorkit.

    A copy stays patched, and a pickle does not.
    """

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        set_options(twin, options_for(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copyreg._reconstructor, (host_class(self), object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __prepare_scriptable__(self) -> Any:
        return self  # Only the loss is patched.


@contextlib.contextmanager
def unpatched(module: nn.Module) -> Iterator[None]:
    """Give a module its own class for a while, so that what is saved of it is exactly what the host saves."""
    patched, module.__class__ = type(module), host_class(module)
    try:
        yield
    finally:
        module.__class__ = patched


@contextlib.contextmanager
def shadowed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object or a class another attribute within the block. A module's children are not touched."""
    attributes = vars(owner)
    had_one, previous = name in attributes, attributes.get(name)
    base = type if isinstance(owner, type) else object
    base.__setattr__(owner, name, value)
    try:
        yield
    finally:
        if had_one:
            base.__setattr__(owner, name, previous)
        else:
            base.__delattr__(owner, name)


def account_for(module: Any) -> Account:
    """Return the account of a patched module's training steps. Its copies have their own."""
    if module not in _accounts:
        kind = patch_for(type(module))
        _accounts[module] = Account(kind.class_names(module) if kind else ())
    return _accounts[module]


def adopt(module: nn.Module, account: Account) -> None:
    """Make an account the module's own, when it takes the place of the module that trained."""
    _accounts[module] = account


def options_for(module: nn.Module) -> PatchOptions:
    """Return the options that a module was patched with."""
    return _options.get(module, PatchOptions())


def set_options(module: nn.Module, options: PatchOptions) -> None:
    """Replace a module's options."""
    _options[module] = options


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
    if torch.jit.is_tracing():
        return True
    if hasattr(torch.compiler, "is_exporting"):
        return torch.compiler.is_exporting()
    return torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()  # PyTorch 2.6


def leave_to_host(device: torch.device) -> bool:
    """Tell whether the host's own code should run: for an export, or where we have no kernels to beat it."""
    return exporting() or not (has_fast_kernels(device) or is_chosen_by_name(device))
