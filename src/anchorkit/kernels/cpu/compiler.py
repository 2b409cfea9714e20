"""The decorators that compile the CPU kernels, and hints for prefetching."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray

from anchorkit.kernels.cpu.cache import ExpendableCache
from anchorkit.kernels.cpu.interrupts import interrupts_kept

Array = NDArray[Any]


def kernel(function: Callable[..., Any], **options: Any) -> Any:
    """Compile `function` on first use, with IEEE arithmetic and without the GIL, and cache it on disk."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", **options)
    if numba.config.DISABLE_JIT:
        return dispatcher
    dispatcher.compile = interrupts_kept()(dispatcher.compile)
    with contextlib.suppress(RuntimeError, OSError):  # With no writable folder, every process compiles.
        dispatcher._cache = ExpendableCache(function)
    return dispatcher


def inline(function: Callable[..., Any]) -> Any:
    """Compile a small function that LLVM folds into its callers, so that their loops vectorise."""
    return numba.njit(function, error_model="numpy", forceinline=True, fastmath=False)


def loose_kernel(function: Callable[..., Any]) -> Any:
    """Compile a `kernel` that may reorder sums and fuse multiplies. Do not use it where ties matter."""
    return kernel(function, fastmath={"reassoc", "contract"})


def uncounted_kernel(function: Callable[..., Any]) -> Any:
    """Compile a `loose_kernel` that allocates nothing, and so needs no reference counts for its slices."""
    return kernel(function, fastmath={"reassoc", "contract"}, _nrt=False)


def loose_inline(function: Callable[..., Any]) -> Any:
    """Compile an `inline` function that may reorder sums and fuse multiplies. NaN still propagates."""
    return numba.njit(function, error_model="numpy", forceinline=True, fastmath={"reassoc", "contract"})


def fusing_inline(function: Callable[..., Any]) -> Any:
    """Compile an `inline` function that may fuse multiplies, but keeps the order of sums."""
    return numba.njit(function, error_model="numpy", forceinline=True, fastmath={"contract"})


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
