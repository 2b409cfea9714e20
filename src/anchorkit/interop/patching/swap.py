"""Patches one module, by changing its class to a subclass that overrides a few methods.

Nothing is stored on the instance: its account and its options are kept here. So its state dict is unchanged,
its copies and replicas use their own weights, and restoring its class undoes the patch.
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
from anchorkit.assign.screening import finish_target_checks
from anchorkit.errors import AnchorkitError
from anchorkit.kernels.dispatch import has_fast_kernels, is_chosen_by_name
from anchorkit.predictions import Predictions
from anchorkit.recipes.recipe import Recipe

# The modules that define each framework's patches. They are imported only if the framework already is, since
# the user cannot otherwise hold one of its models, and it may not be installed.
_PATCH_MODULES = {
    "torchvision": ("torchvision.retinanet", "torchvision.fcos", "torchvision.ssd", "torchvision.rcnn"),
    "detectron2": ("detectron2.patches",),
    "ultralytics.nn.tasks": ("ultralytics.model",),
    "ultralytics.engine.model": ("ultralytics.yolo",),
    "yolox.models": ("yolox.head",),
}

Network = Callable[[Tensor], Predictions]
"""A function from (B, 3, H, W) float RGB images, from 0 to 1, to a head's raw outputs."""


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
    """The base of the overriding classes. Each also derives from the framework's class that it patches."""

    stock_class: ClassVar[type]
    replaces: ClassVar[str]  # what anchorkit runs, for the text that `patch` returns
    has_anchors: ClassVar[bool] = True
    _unpatched: ClassVar[type]  # the instance's own class: the framework's, or a user's subclass of it

    @staticmethod
    def check(module: Any) -> None:
        """Raise an error that says why, unless the patch can reproduce this module's results."""
        raise NotImplementedError

    @staticmethod
    def check_options(module: Any, options: PatchOptions, owner: Any) -> None:
        """Raise an error unless the patch can follow these options. `owner` holds the module, or is None."""
        if options.ignore:
            raise AnchorkitError("ignore= works only for Ultralytics' detection and OBB models.")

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
        """Return a function that runs the model, if its assigner reads predictions, and otherwise None."""
        return None

    def train(self, mode: bool = True) -> Any:
        """Set the mode. Leaving training first reports any invalid target of the last batches on a GPU."""
        if not mode:
            finish_target_checks(self)
        return super().train(mode)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # A class made at run time cannot be pickled by name.
        return blank_patched, (self._unpatched,), self.__getstate__()

    def __prepare_scriptable__(self) -> Any:
        raise AnchorkitError(
            "TorchScript cannot run anchorkit's kernels. Call anchorkit.unpatch(model) first."
        )


class Portable:
    """Makes a patched module's pickles unpatched, while its copies stay patched.

    This is for a framework that pickles whole models into checkpoints, which must load without anchorkit.
    """

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        set_options(twin, options_for(self))
        return twin

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return copyreg._reconstructor, (unpatched_class(self), object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __prepare_scriptable__(self) -> Any:
        return self  # Only the loss is patched.


@contextlib.contextmanager
def unpatched(module: nn.Module) -> Iterator[None]:
    """Restore a module's own class within the block, so that it is saved exactly as if it were unpatched."""
    patched = type(module)
    module.__class__ = unpatched_class(module)
    try:
        yield
    finally:
        module.__class__ = patched


@contextlib.contextmanager
def shadowed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Give an object or a class another attribute within the block. A module's children are not touched."""
    attributes = vars(owner)
    had_one = name in attributes
    previous = attributes.get(name)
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
    """Give a module the account of another one, whose place it takes after training."""
    _accounts[module] = account


def options_for(module: Any) -> PatchOptions:
    """Return the options that a module was patched with."""
    return _options.get(module, PatchOptions())


def set_options(module: Any, options: PatchOptions) -> None:
    """Replace a module's options."""
    _options[module] = options


def patch_for(cls: type) -> type[Patch] | None:
    """Return the patch for modules of this class, if there is one."""
    for framework, modules in _PATCH_MODULES.items():
        if framework in sys.modules:
            for module in modules:
                importlib.import_module(f"{__package__}.{module}")
    return next((kind for kind in Patch.__subclasses__() if issubclass(cls, kind.stock_class)), None)


@functools.cache
def patched_class(cls: type) -> type:
    """Return the class that a module of class `cls` has once it is patched."""
    kind = patch_for(cls)
    assert kind is not None
    return type(f"Patched{cls.__name__}", (kind, cls), {"_unpatched": cls})


def unpatched_class(thing: object) -> type:
    """Return the class that an object has when it is not patched."""
    return thing._unpatched if isinstance(thing, Patch) else type(thing)


def blank_patched(cls: type) -> nn.Module:
    """Return a patched module for pickle to fill. Stored models name this function, so it must stay here."""
    return object.__new__(patched_class(cls))


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a function out of `torch.compile`'s graph, as it reads settings and its shapes follow the data."""
    if "torch._dynamo" in sys.modules:
        return torch.compiler.disable(function)
    hidden: list[Callable[..., Any]] = []

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        # Hiding it imports the compiler, which takes over a second, so that waits until another has done so.
        if not hidden and "torch._dynamo" in sys.modules:
            hidden.append(torch.compiler.disable(function))
        return (hidden[0] if hidden else function)(*arguments, **keywords)

    return call


def exporting() -> bool:
    """Tell whether a graph is being traced or exported. Such a graph cannot hold anchorkit's kernels."""
    if torch.jit.is_tracing():
        return True
    if hasattr(torch.compiler, "is_exporting"):
        return torch.compiler.is_exporting()
    return torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()  # PyTorch 2.6


def leave_to_framework(device: torch.device) -> bool:
    """Tell whether the framework's own code should run: in an export, or on a device without kernels."""
    return exporting() or not (has_fast_kernels(device) or is_chosen_by_name(device))
