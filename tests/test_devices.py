import pytest
import torch

import anchorkit as ak
from anchorkit.devices import choose_device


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
