"""The decorators that compile the CPU kernels, and hints for prefetching."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.registry import CPUDispatcher
from numba.extending import intrinsic
from numpy.typing import NDArray

from anchorkit.kernels.cpu.cache import ExpendableCache
from anchorkit.kernels.cpu.interrupts import interrupts_kept
from anchorkit.kernels.cpu.pipeline import KernelPipeline

Array = NDArray[Any]

_OPTIONS = {"nopython": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Callee(CPUDispatcher):
    """A function that only compiled code can call."""

    def get_call_template(self, arguments: Any, keywords: Any) -> Any:
        """Type a call. Numba would compile the function again for each constant that it is given."""
        return super().get_call_template(tuple(map(types.unliteral, arguments)), keywords)


class _Kernel(CPUDispatcher):
    """A function that Python can call. Compiled code calls its twin, which needs no machine code."""

    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        super().__init__(function, targetoptions=options | {"nogil": True}, pipeline_class=KernelPipeline)
        self._callee = _Callee(function, targetoptions=options | {"no_cpython_wrapper": True})

    @property
    def _numba_type_(self) -> Any:
        return types.Dispatcher(self._callee)

    def compile(self, signature: Any) -> Any:
        if not self.overloads:
            # With no writable folder, every process compiles.
            with contextlib.suppress(RuntimeError, OSError):
                self._cache = ExpendableCache(self.py_func)
        with interrupts_kept():
            return super().compile(signature)


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` on first use, with IEEE arithmetic and without the GIL, and cache it on disk."""
    return function if numba.config.DISABLE_JIT else _Kernel(function, _OPTIONS | options)


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small function that LLVM folds into its callers, so that their loops vectorise."""
    return kernel(function, forceinline=True, fastmath=False)


def loose_kernel(function: Callable[..., Any]) -> Any:
    """Compile a `kernel` that may reorder sums and fuse multiplies. Do not use it where ties matter."""
    return kernel(function, fastmath={"reassoc", "contract"})


def bare_kernel(function: Callable[..., Any]) -> Any:
    """Compile a `kernel` that allocates nothing, and so needs no reference counts for its slices."""
    return kernel(function, _nrt=False)


def uncounted_kernel(function: Callable[..., Any]) -> Any:
    """Compile a `loose_kernel` that allocates nothing, and so needs no reference counts for its slices."""
    return kernel(function, fastmath={"reassoc", "contract"}, _nrt=False)


def loose_inline(function: Callable[..., Any]) -> Any:
    """Compile an `inline` function that may reorder sums and fuse multiplies. NaN still propagates."""
    return kernel(function, forceinline=True, fastmath={"reassoc", "contract"})


def fusing_inline(function: Callable[..., Any]) -> Any:
    """Compile an `inline` function that may fuse multiplies, but keeps the order of sums."""
    return kernel(function, forceinline=True, fastmath={"contract"})


@intrinsic
def prefetch(_: Any, values: Any, index: Any) -> Any:
    """Hint that `values[index]` will be needed. Nothing is read, so the index may be past the end."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
        word, address = ir.IntType(32), ir.IntType(8).as_pointer()
        hint = builder.module.declare_intrinsic(
            "llvm.prefetch", [address], ir.FunctionType(ir.VoidType(), [address, word, word, word])
        )
        for_reading, keep_close, is_data = word(0), word(3), word(1)
        builder.call(
            hint,
            [builder.bitcast(builder.gep(start, [arguments[1]]), address), for_reading, keep_close, is_data],
        )

    return numba.void(values, numba.intp), generate


@inline
def prefetch_span(values: Array, start: int, count: int) -> None:
    """Start loading `count` values. Under heavy arithmetic the processor's own prefetching falls behind."""
    for index in range(start, start + count, 64 // values.itemsize):
        prefetch(values, index)
