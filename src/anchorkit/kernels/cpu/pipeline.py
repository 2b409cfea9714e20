"""Makes Numba compile a kernel in less than half its usual time.

Numba optimises every function that a kernel calls, its own `min` and `np.empty` included, and makes machine
code for it. Then it links them all into the kernel, and does both again. Here only the kernel gets either.
Numba also searches all of an operator's overloads at each `+` or `[]`, several times over. Here it does so
once for each combination of types.
"""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from numba import types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.targetconfig import ConfigStack

from anchorkit.kernels.compiling import compiling

_resolve_call = types.Function.get_call_type
_signatures: dict[tuple[Any, ...], Any] = {}


class KernelPipeline(Compiler):
    """Numba's own passes, with two shortcuts. Numba holds its lock meanwhile, so no other code meets them."""

    def compile_extra(self, function: Any) -> Any:
        codegen = self.state.targetctx.codegen()
        with (
            compiling("CPU"),
            _overridden(type(codegen), "create_library", _create_library),
            _overridden(types.Function, "get_call_type", _remembered_call),
        ):
            return super().compile_extra(function)


@contextlib.contextmanager
def _overridden(kind: type, name: str, method: Any) -> Iterator[None]:
    previous = getattr(kind, name)
    setattr(kind, name, method)
    try:
        yield
    finally:
        setattr(kind, name, previous)


def _remembered_call(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
    if keywords or getattr(function.typing_key, "__module__", None) != "_operator":
        return _resolve_call(function, context, arguments, keywords)
    key = function, *arguments
    if key not in _signatures:
        _signatures[key] = _resolve_call(function, context, arguments, keywords)
    return _signatures[key]


def _create_library(codegen: Any, name: str) -> JITCodeLibrary:
    is_callee = ConfigStack().top().no_cpython_wrapper
    return (_CalleeLibrary if is_callee else _KernelLibrary)(codegen, name)


class _KernelLibrary(JITCodeLibrary):
    """The code of a function that Python calls."""

    def add_ir_module(self, module: Any) -> None:
        # The wrapper only unpacks the arguments, but is often longer than the kernel.
        if module.name == "wrapper":
            for function in module.functions:
                if not function.is_declaration:
                    function.attributes.add("noinline")
                    function.attributes.add("optnone")
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        """Simplify only code that counts references, which Numba must prune before the full optimisation."""
        module.data_layout = self._codegen._data_layout
        if module.name != "wrapper" and any(function.name == "NRT_decref" for function in module.functions):
            super()._optimize_functions(module)


class _CalleeLibrary(_KernelLibrary):
    """The code of a function that only compiled code calls, which is linked into its callers."""

    @property
    def codegen(self) -> Any:
        """Stand in for the engine, which has no machine code to point at the function's Python objects."""
        return SimpleNamespace(set_env=lambda *_: None)

    def add_ir_module(self, module: Any) -> None:
        if module.name != "cfunc_wrapper":  # Numba's own functions have one, for a call through a pointer.
            super().add_ir_module(module)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True
