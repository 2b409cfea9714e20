"""Numba's cache is never fatal, and its compiler never swallows Ctrl-C."""

import ctypes
import errno
import gc
import runpy
import signal
import sys
import threading
import types

import numba
import numpy as np
import pytest
import torch
from numba.core import event
from numba.core.caching import IndexDataCacheFile

from anchorkit.kernels import compiling
from anchorkit.kernels.cpu import compiler, threads

SOURCE = """
from anchorkit.kernels.cpu.compiler import kernel

@kernel
def scaled(value):
    return value * {}
"""


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    """Returns a kernel as a new process would find it, with its cache in `tmp_path`."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "scaling", types.ModuleType("scaling"))
    path = tmp_path / "scaling.py"

    def load(factor=2):
        if not path.exists() or path.read_text() != SOURCE.format(factor):
            path.write_text(SOURCE.format(factor))
        return runpy.run_path(str(path), run_name="scaling")["scaled"]

    return load


def fill_the_disk(monkeypatch, method):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, method, refuse)


def zeroed_middle(data):
    return data[: len(data) // 4] + bytes(len(data) // 8) + data[len(data) // 4 + len(data) // 8 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-20], zeroed_middle], ids=["emptied", "cut", "zeroed"]
)
def test_a_damaged_cache_is_compiled_again_and_mended(fresh, tmp_path, suffix, damage):
    fresh()(1)
    [file] = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    for hits in (0, 1):
        kernel = fresh()
        assert (kernel(21), len(kernel.stats.cache_hits)) == (42, hits)


def test_a_full_disk(fresh, tmp_path, monkeypatch):
    fresh()(1)
    next(tmp_path.rglob("*.nbi")).write_bytes(b"")
    fill_the_disk(monkeypatch, "_open_for_write")
    assert fresh()(21) == 42


def test_a_disk_that_fills_between_the_index_and_the_code_leaves_no_stale_kernel(fresh, monkeypatch):
    fresh(2)(1)
    fill_the_disk(monkeypatch, "_save_data")
    assert [fresh(100)(3), fresh(100)(3)] == [300, 300]


def test_compiling_is_announced_once_and_loading_never(fresh, monkeypatch, capsys):
    for lines in (1, 0):
        monkeypatch.setattr(compiling, "_announced", set())
        kernel = fresh()
        kernel(1), kernel(1.0)
        assert capsys.readouterr().err.count("anchorkit is compiling its CPU kernels") == lines


@pytest.mark.slow
def test_the_programs_own_numba_and_collector_are_left_as_they_were(fresh):
    def clipped(count):
        values = np.zeros(count, np.int16)
        values[0] = min(count, 3)
        return values

    resolve = numba.types.Function.get_call_type
    theirs = numba.njit(clipped, error_model="numpy")  # With our flags, it shares Numba's own functions.
    assert compiler.kernel(clipped)(4).tolist() == theirs(4).tolist() == [3, 0, 0, 0]
    assert numba.types.Function.get_call_type is resolve
    assert gc.isenabled() and not gc.get_freeze_count()


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("package", ["llvmlite.binding", "elsewhere"])
def test_ctrl_c_in_a_callback_of_the_compiler_is_raised(fresh, package):
    callback = types.FunctionType(press_ctrl_c.__code__, {"__name__": package, "signal": signal})

    class Interrupter(event.Listener):
        def on_start(self, _):
            ctypes.CFUNCTYPE(None)(callback)()  # as LLVM calls back

        def on_end(self, _):
            pass

    kernel, previous = fresh(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with event.install_listener("numba:compile", Interrupter()), pytest.raises(KeyboardInterrupt):
            kernel(1)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert kernel(21) == 42


def test_ctrl_c_outranks_another_threads_failure(monkeypatch):
    monkeypatch.setattr(threads, "_openmp", None)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    failed = threading.Event()

    def work(*_):
        if threading.current_thread() is threading.main_thread():
            failed.wait(10)
            raise KeyboardInterrupt
        failed.set()
        raise RuntimeError

    with pytest.raises(KeyboardInterrupt):
        threads.run(threads.KernelJob(work, 100, 1e9, ()))
