"""Makes Numba compile a kernel in a third of its usual time.

Numba optimises every function that a kernel calls, its own `min` and `np.empty` included, and makes machine
code for it. Then it links them all into the kernel, and does both again. Here only the kernel gets either.
"""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.targetconfig import ConfigStack

from anchorkit.kernels.compiling import compiling


class KernelPipeline(Compiler):
    """Numba's own passes, with the libraries below. Numba holds its compiler's lock meanwhile."""

    def compile_extra(self, function: Any) -> Any:
        with compiling("CPU"), _own_libraries(self.state.targetctx.codegen()):
            return super().compile_extra(function)


@contextlib.contextmanager
def _own_libraries(codegen: Any) -> Iterator[None]:
    def create_library(name: str) -> JITCodeLibrary:
        is_callee = ConfigStack().top().no_cpython_wrapper
        return (_CalleeLibrary if is_callee else _KernelLibrary)(codegen, name)

    codegen.create_library = create_library
    try:
        yield
    finally:
        del codegen.create_library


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
        """Simplify each function that has a body. Numba also sets up its passes for each declaration."""
        defined = [function for function in module.functions if not function.is_declaration]
        module.data_layout = self._codegen._data_layout
        super()._optimize_functions(SimpleNamespace(functions=[] if module.name == "wrapper" else defined))


class _CalleeLibrary(_KernelLibrary):
    """The code of a function that only compiled code calls, which is linked into its callers."""

    @property
    def codegen(self) -> Any:
        """Stand in for the engine, which has no machine code to point at the function's Python objects."""
        return SimpleNamespace(set_env=lambda *_: None)

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True
