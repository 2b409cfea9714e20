"""Tells a framework's own code from code that a user has put in its place.

A patch skips some of the framework's methods, and the functions that they call. If a user has changed one of
them, on the instance, in a subclass or by monkeypatching, the patch would train another loss than theirs. The
patches therefore run these checks at every call, and each check is only a few dictionary lookups.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from anchorkit.errors import AnchorkitError
from anchorkit.interop.patching.swap import unpatched_class

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_DETECTION_LIBRARIES = {"torchvision", "fvcore"}  # Frameworks take losses and box operations from these.
_BASE_LIBRARIES = {"torch", "numpy", *sys.stdlib_module_names}


class _Global(NamedTuple):
    """A module-level name that a framework's function uses, and the value that it had when it was checked."""

    namespace: dict[str, Any]
    name: str
    value: Any


class _Check(NamedTuple):
    """The result of following a function's globals. It holds as long as they keep their values."""

    seen: list[_Global]
    replaced: str | None


_checks: dict[FunctionType, _Check] = {}


def require_stock(thing: Any, base: type, *methods: str) -> None:
    """Raise an error unless `thing` is a `base` whose `methods`, and what they call, are the framework's."""
    require_stock_class(thing, base, *methods)
    for method in methods:
        if method in vars(thing):
            raise _changed_method(thing, base, method)


def require_stock_class(thing: Any, base: type, *methods: str) -> None:
    """Do what `require_stock` does, but allow a replacement on the instance.

    This is for the methods that a patch overrides. A wrapper that is put around one of them after patching,
    as Accelerate puts one around `forward`, still runs.
    """
    if not isinstance(thing, base):
        raise AnchorkitError(
            f"It has a {unpatched_class(thing).__name__} in the place of {_package(base)}'s "
            f"{base.__name__}, and anchorkit cannot know what that computes."
        )
    for method in methods:
        if not _inherits(thing, base, method):
            raise _changed_method(thing, base, method)
        require_stock_function(getattr(base, method))


def require_stock_function(function: Any) -> None:
    """Raise an error if a function that the framework's `function` calls, directly or not, was replaced."""
    if replaced := replaced_global(function):
        raise AnchorkitError(f"{replaced} has been replaced, and anchorkit would run without it.")


def replaced_global(function: Any) -> str | None:
    """Return the full name of a replaced function that `function` calls, directly or not, or None."""
    return _current_check(function).replaced


def checked_globals(function: Any) -> list[tuple[dict[str, Any], str]]:
    """Return the namespace and the name of each global on which `replaced_global(function)` depends."""
    return [(namespace, name) for namespace, name, _ in _current_check(function).seen]


def can_bypass(module: nn.Module, *bases: type) -> bool:
    """Tell whether calling `module` would run the `forward` of one of `bases`, and nothing else."""
    return (
        any(isinstance(module, base) and _inherits(module, base, "forward") for base in bases)
        and "forward" not in vars(module)
        and module._compiled_call_impl is None
        and not has_hooks(module)
    )


def has_hooks(module: nn.Module) -> bool:
    """Tell whether a hook, or a subclass's `__call__`, would run around the module's `forward`."""
    return type(module).__call__ is not nn.Module.__call__ or any(getattr(module, name) for name in _HOOKS)


def _changed_method(thing: Any, base: type, method: str) -> AnchorkitError:
    return AnchorkitError(
        f"{unpatched_class(thing).__name__}.{method} is not {_package(base)}'s own, and anchorkit would run "
        "without it."
    )


def _inherits(thing: Any, base: type, method: str) -> bool:
    """Tell whether the class of `thing` has the method that the framework wrote for `base`."""
    function = getattr(unpatched_class(thing), method)
    return function is getattr(base, method) and written_in(function, method) == _package(base)


def written_in(function: Any, name: str) -> str | None:
    """Return the package whose source defines `function` under this name, or None if there is none.

    The code object is asked, because `functools.wraps` gives a replacement the original's name and module.
    The decorators of PyTorch and the standard library, such as `no_grad`, are looked through.
    """
    while isinstance(function, FunctionType):
        package = _package(function)
        code = function.__code__
        if package in _BASE_LIBRARIES and "__wrapped__" in vars(function):
            function = vars(function)["__wrapped__"]
        elif code.co_name == name and code.co_filename == function.__globals__.get("__file__"):
            return package
        else:
            break
    return None


def _current_check(function: Any) -> _Check:
    check = _checks.get(function)
    if check is None or any(namespace.get(name) is not value for namespace, name, value in check.seen):
        check = _checks[function] = _check_globals(inspect.unwrap(function))
    return check


def _check_globals(root: FunctionType) -> _Check:
    """Check every global that `root` reaches through the framework's functions."""
    followed = _DETECTION_LIBRARIES | {_package(root)}
    found: dict[tuple[int, str], _Global] = {}
    unvisited = [root]
    while unvisited:
        function = unvisited.pop()
        for entry in _globals_used(function.__code__, function.__globals__):
            namespace, name, value = entry
            if (id(namespace), name) in found or _is_basic_operation(namespace, name):
                continue
            found[id(namespace), name] = entry
            if callable(value) and not _is_library_code(value, name, followed):
                return _Check(list(found.values()), f"{namespace['__name__']}.{name}")
            if written_in(value, name) in followed:
                unvisited.append(inspect.unwrap(value))
    return _Check(list(found.values()), None)


def _globals_used(code: CodeType, namespace: dict[str, Any]) -> Iterator[_Global]:
    """Yield the globals that `code` loads, and the members that it takes from modules among them."""
    scope: dict[str, Any] | None = None
    for instruction in dis.get_instructions(code):
        if instruction.opname == "EXTENDED_ARG":
            continue
        if instruction.opname == "LOAD_GLOBAL":
            scope = namespace
        elif instruction.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            scope = None
        if scope is not None and instruction.argval in scope:
            value = scope[instruction.argval]
            # PyTorch's `ops` and the like make their members on demand, and hold no formulas.
            if not isinstance(value, ModuleType) or type(value) is ModuleType:
                yield _Global(scope, instruction.argval, value)
            scope = vars(value) if type(value) is ModuleType else None
        else:
            scope = None
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_used(constant, namespace)


def _is_basic_operation(namespace: dict[str, Any], name: str) -> bool:
    """Tell whether this is a function of PyTorch or Python that is not a loss. Profilers wrap those."""
    is_loss = "loss" in name or "entropy" in name
    return namespace["__name__"].partition(".")[0] in _BASE_LIBRARIES and not is_loss


def _is_library_code(value: Any, name: str, frameworks: set[str]) -> bool:
    """Tell whether a callable is what a library itself would keep under `name`."""
    if isinstance(value, torch.jit.ScriptFunction):
        _, package, *_, original = value.qualified_name.split(".")
        return package in frameworks and original == name.removesuffix("_jit")
    if isinstance(value, FunctionType):
        layers = value, inspect.unwrap(value)
        if all(_package(layer) in _BASE_LIBRARIES for layer in layers):
            return True
        return written_in(value, name) in frameworks
    if isinstance(value, functools.partial | nn.Module) or inspect.ismethod(value):
        return False
    return _package(value if isinstance(value, type) else type(value)) in frameworks | _BASE_LIBRARIES


def _package(definition: Any) -> str:
    """Return the top-level package in which a function or a class was defined."""
    if isinstance(definition, FunctionType):
        return str(definition.__globals__.get("__name__")).partition(".")[0]
    return str(definition.__module__).partition(".")[0]
