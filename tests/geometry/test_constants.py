from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake

from anchorkit.geometry import constants
from anchorkit.geometry.constants import constant

LIKE = torch.zeros(1)


def test_a_constant_is_made_once_for_each_device_and_dtype():
    assert constant((1, 2), LIKE) is constant((1, 2), LIKE)
    assert constant((1, 2), LIKE, torch.int64).dtype == torch.int64
    assert constant((1, 2), LIKE.to("meta")).is_meta


def test_one_made_in_inference_mode_can_be_saved_for_a_backward_pass():
    with torch.inference_mode():
        constant((3.5,), LIKE)
    leaf = torch.ones(1, requires_grad=True)
    (leaf * constant((3.5,), LIKE)).backward()
    assert leaf.grad.tolist() == [3.5]


def test_tracing_neither_fills_the_cache_nor_reads_it():
    class Scaled(torch.nn.Module):
        def forward(self, values):
            return values * constant((4.5,), values)

    for _ in range(2):
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert is_fake(constant((4.5,), torch.zeros(1)))
            constant((4.5,), LIKE)
        assert torch.export.export(Scaled(), (LIKE,)).module()(LIKE + 2).tolist() == [9]
        assert constant((4.5,), LIKE).tolist() == [4.5]


def test_one_that_a_graph_captured_outlives_the_cache(monkeypatch):
    warm = constant((5.5,), LIKE)
    monkeypatch.setattr(constants, "_captured", {})
    monkeypatch.setattr(constants, "is_capturing", lambda _: True)
    assert constant((5.5,), LIKE) is warm
    constants._slot.cache_clear()
    assert list(constants._captured.values()) == [warm]


def test_an_expanded_tensor_goes_to_a_gpu(monkeypatch):
    def pin_memory(values):  # PyTorch's keeps the strides, and so refuses those that overlap.
        return torch.empty_strided(values.shape, values.stride()).copy_(values)

    monkeypatch.setattr(constants, "is_capturing", lambda _: False)
    with mock.patch.multiple(torch.Tensor, pin_memory=pin_memory, to=lambda values, *_, **__: values):
        sizes = constants.to_device(torch.tensor([480.0, 640]).expand(2, 2), torch.device("cuda"))
    assert sizes.tolist() == [[480, 640], [480, 640]]
