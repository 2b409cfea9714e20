"""Time, peak memory and memory bandwidth, on the CPU or a GPU."""

import ctypes
import os
import platform
import re
import statistics
import time
from pathlib import Path

import torch

from anchorkit.kernels.cpu import memory


def wait(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def now(device):
    wait(device)
    return time.perf_counter()


def median_ms(call, new_input, device, seconds=1.0, least=3):
    """Time `call(new_input())` until `seconds` have passed: at least `least` times, unless that takes 5 s."""
    times, deadline = [], time.perf_counter() + seconds
    while time.perf_counter() < deadline or (len(times) < least and sum(times) < 5):
        argument = new_input()
        wait(device)
        start = time.perf_counter()
        call(argument)
        wait(device)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def with_peak_mb(call, argument, device):
    """Return the call's result, and the most memory it held beyond its inputs. On the CPU, needs Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        return call(argument), (torch.cuda.max_memory_allocated(device) - before) / 1e6
    _give_back()  # or freed memory would be used again unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's high-water mark
    before = _resident("VmRSS")
    return call(argument), (_resident("VmHWM") - before) / 1e6


def data_bytes():
    """Return what RLIMIT_DATA counts, once freed memory is given back."""
    _give_back()
    return _resident("VmData")


def _give_back():
    memory.release()
    ctypes.CDLL("libc.so.6").malloc_trim(0)


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def total_memory(device):
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def bandwidth(device):
    """Return the bytes a millisecond that the device reads, and that it writes to memory already mapped."""
    block = torch.ones(2**27, device=device)
    return tuple(
        block.nbytes / median_ms(call, lambda: block, device, 0.5) for call in (torch.sum, torch.Tensor.zero_)
    )


def hardware(device):
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = name[1] if name else platform.machine()
    return f"{processor}, {torch.get_num_threads()} threads, torch {torch.__version__}"
