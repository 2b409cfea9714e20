"""Telling a framework's own code from what a user has put in its place."""

import inspect
from typing import Any

from torch import nn

from anchorkit.errors import AnchorkitError
from anchorkit.interop.patching.swap import host_class

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def require_stock(thing: Any, base: type, *methods: str) -> None:
    """Refuse `thing` unless it is a `base` on which these methods are the framework's own."""
    name, framework = host_class(thing).__name__, _framework(base)
    if not isinstance(thing, base):
        raise AnchorkitError(
            f"It has a {name} in the place of {framework}'s {base.__name__}, and anchorkit cannot know what "
            "that computes."
        )
    for method in methods:
        if not _is_stock(thing, base, method):
            raise AnchorkitError(
                f"{name}.{method} is not {framework}'s own, and anchorkit would run without it."
            )


def require_stock_functions(namespace: Any, *functions: str) -> None:
    """Refuse a framework's Python module in which one of these functions has been replaced."""
    framework = namespace.__name__.partition(".")[0]
    for name in functions:
        function = getattr(namespace, name)
        if _framework(function) != framework or function.__name__ != name:
            raise AnchorkitError(
                f"{namespace.__name__}.{name} has been replaced, and anchorkit would run without it."
            )


def require_framework_code(thing: Any, framework: str) -> None:
    """Refuse an object on which any method comes from outside the framework."""
    for owner in (thing, *(cls for cls in host_class(thing).__mro__ if cls not in nn.Module.__mro__)):
        for name, value in vars(owner).items():
            if inspect.isfunction(value) and name != "__init__" and _framework(value) != framework:
                raise AnchorkitError(
                    f"{host_class(thing).__name__}.{name} is not {framework}'s own, and anchorkit would run "
                    f"without it."
                )


def can_bypass(module: nn.Module, *bases: type) -> bool:
    """Tell whether calling `module` would run the `forward` of one of `bases`, and nothing else."""
    return (
        any(isinstance(module, base) and _is_stock(module, base, "forward") for base in bases)
        and not any(getattr(module, hooks) for hooks in _HOOKS)
        and module._compiled_call_impl is None
    )


def _is_stock(thing: Any, base: type, method: str) -> bool:
    function = getattr(host_class(thing), method)
    return (
        method not in vars(thing)
        and function is getattr(base, method)
        and _framework(function) == _framework(base)
    )


def _framework(definition: Any) -> str:
    return getattr(definition, "__module__", "").partition(".")[0]
