import os

import pytest
import torch

import anchorkit as ak
from anchorkit.devices import Team, choose_device


@pytest.mark.parametrize(
    "cause",
    ["CUDA error: out of memory", "The NVIDIA driver on your system is too old (found version 11040)"],
)
def test_a_gpu_that_cannot_start_is_named_with_the_cause(monkeypatch, cause):
    def fail(*_, **__):
        raise RuntimeError(f"{cause}\nFor debugging consider passing CUDA_LAUNCH_BLOCKING=1")

    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch, "zeros", fail)
    with pytest.raises(ak.AnchorkitError) as caught:
        choose_device(None)
    assert str(caught.value) == f"The device cuda:3 cannot be used: {cause}. Give another, such as cpu."


@pytest.mark.parametrize(("size", "local", "cores"), [(1, None, 32), (4, None, 8), (64, "8", 4)])
def test_cores_are_shared_within_a_machine(monkeypatch, size, local, cores):
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    if local:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", local)
    assert Team(torch.device("cpu"), 0, size).cores == cores
