import os
import platform
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.shapes import micro_settings, skip_plots, small_recipe

import anchorkit as ak
from anchorkit.runs.folder import RunFolder
from anchorkit.training import loop, resources
from anchorkit.training.train import train_until

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="these are Linux's and glibc's")


@pytest.mark.parametrize(
    ("own", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/job/step", {"job/cpu.max": "400000 100000", "job/step/cpu.max": "max 100000"}, 4),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        # A container sees its own group at the root, under the name that it has outside.
        ("2:cpu:/docker/ab", {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cores_follow_the_affinity_and_the_quota(own, files, cores, tmp_path, monkeypatch):
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    assert resources.usable_cores() == cores


KEPT_OF_A_BLOCK = """
import ctypes, mmap
from anchorkit.training.resources import keeping_freed_memory

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * mmap.PAGESIZE

def free_a_block():
    ctypes.memset(ctypes.create_string_buffer(2**27), 1, 2**27)
    print(round((resident() - before) / 2**27))

before = resident()
free_a_block()
with keeping_freed_memory():
    free_a_block()
free_a_block()
"""


@pytest.mark.slow
def test_freed_memory_is_kept_only_while_training():
    # A new process, since after any failed allocation glibc uses an arena that keeps no large block.
    untuned = {name: value for name, value in os.environ.items() if not name.startswith(("MALLOC", "GLIBC"))}
    shares = subprocess.check_output([sys.executable, "-c", KEPT_OF_A_BLOCK], env=untuned, text=True)
    assert shares.split() == ["0", "1", "0"]


@pytest.mark.parametrize(
    ("channels", "groups", "width", "gains"),
    [(1024, 1, 96, True), (1024, 2, 96, False), (64, 1, 96, False), (1024, 1, 64, False)],
)
def test_bfloat16_is_for_large_dense_networks(channels, groups, width, gains, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    network = torch.nn.Conv2d(channels, channels, 3, groups=groups, device="meta")
    assert resources.gains_from_cpu_bfloat16(network, width) == gains


def test_a_run_that_began_in_float32_stays_in_it(shapes, tmp_path, monkeypatch):
    skip_plots(monkeypatch)
    recipe = small_recipe("retinanet")
    settings = micro_settings(epochs=2, validate_every=2)
    ak.train(shapes, recipe, out=tmp_path / "whole", **settings)
    train_until(loop.Pause(epoch=1), shapes, recipe, out=tmp_path / "run", **settings)
    monkeypatch.setattr(loop, "gains_from_cpu_bfloat16", lambda *_: True)
    ak.train(shapes, out=tmp_path / "run", resume=True, device="cpu")
    weights = [load_file(tmp_path / name / "weights.safetensors") for name in ("whole", "run")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)

    train_until(loop.Pause(epoch=0), shapes, recipe, out=tmp_path / "begun", **settings)
    types = []
    monkeypatch.setattr(loop, "autocast", lambda _, dtype: types.append(dtype) or torch.enable_grad())
    ak.train(shapes, out=tmp_path / "begun", resume=True, device="cpu")
    assert set(types) == {torch.bfloat16} and RunFolder(tmp_path / "begun").read_state().cpu_bfloat16
