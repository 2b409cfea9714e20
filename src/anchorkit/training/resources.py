"""What training takes from the machine: cores, bfloat16 instructions, and memory that stays mapped."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from torch import nn

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")

_FEWEST_WEIGHTS_TO_GAIN = 2_000_000  # In a smaller network, the conversions cost what bfloat16 saves.
_NARROWEST_SAFE = 96  # With AMX, torch 2.14's strided convolution gives NaN on a map two cells wide.

# The parameters of glibc's mallopt.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4
_WHILE_TRAINING = {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1}
# Any call stops glibc from raising the two thresholds by itself, so they are left where that would end.
_AFTERWARDS = {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26}


def usable_cores() -> int:
    """Return how many cores this process may keep busy, under its affinity and its container's quota."""
    if platform.system() != "Linux":
        return os.cpu_count() or 1
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _cpu_quotas())])


def _cpu_quotas() -> Iterator[float]:
    """Yield the quota, in cores, of each control group that holds this process and has one."""
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            # Version 2 names no controllers, and has both numbers in one file.
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            own = Path(path.lstrip("/"))
            for group in (own, *own.parents):
                folder = _CGROUP_ROOT / controllers / group
                with suppress(OSError):
                    quota, period = " ".join((folder / name).read_text() for name in names).split()
                    if quota.isdigit():
                        yield int(quota) / int(period)


def gains_from_cpu_bfloat16(network: nn.Module, narrowest_input: int) -> bool:
    """Tell whether this CPU trains the network faster in bfloat16, and safely at this width in pixels."""
    # oneDNN's depthwise convolutions are slower in bfloat16: a MobileNet's step takes half as long again.
    has_groups = any(isinstance(layer, nn.Conv2d) and layer.groups > 1 for layer in network.modules())
    is_small = sum(weight.numel() for weight in network.parameters()) < _FEWEST_WEIGHTS_TO_GAIN
    if has_groups or is_small or narrowest_input < _NARROWEST_SAFE:
        return False
    return bool(torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported())


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Make glibc keep the memory that a step frees, which the next step would have to map and clear again.

    The caller bounds what is kept, with `release_freed_memory`. A user's own tuning of malloc is left alone.
    """
    is_tuned = any(re.match(r"MALLOC_(MMAP|TRIM)_", name) for name in os.environ)
    if is_tuned or "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or not _has_glibc():
        yield
        return
    _set_malloc(_WHILE_TRAINING)
    try:
        yield
    finally:
        _set_malloc(_AFTERWARDS)
        release_freed_memory()


def release_freed_memory() -> None:
    """Give the heap's free pages back to the system."""
    if _has_glibc():
        ctypes.CDLL(None).malloc_trim(0)


def _set_malloc(values: dict[int, int]) -> None:
    for parameter, value in values.items():
        ctypes.CDLL(None).mallopt(parameter, value)


def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
