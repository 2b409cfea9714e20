"""The NMS of a patched validator, beside Ultralytics' own."""

import itertools
from types import SimpleNamespace

import pytest
import torch
import torchvision
from interop.patching.ultralytics.tiny_yolo import TRAINING, write_checkpoint, write_dataset
from ultralytics import YOLO
from ultralytics.models.yolo.detect import DetectionValidator
from ultralytics.models.yolo.obb import OBBValidator
from ultralytics.utils import nms

import anchorkit as ak
from anchorkit.interop.patching.ultralytics import fast_nms, suppression

CLASSES = 5


@pytest.fixture
def our_calls(monkeypatch):
    """A list that gains the batch size whenever our NMS runs on more than its one-image test scene."""
    calls, suppress = [], suppression.suppress

    def counted(outputs, settings):
        calls.extend([len(outputs)] * (len(outputs) > 1))
        return suppress(outputs, settings)

    monkeypatch.setattr(suppression, "suppress", counted)
    return calls


def crowd(extras=0):
    """Return three images' outputs: clusters of boxes, nothing, and more clusters."""
    random = torch.Generator().manual_seed(0)
    objects = torch.rand(3, 4 + extras, 12, generator=random).repeat(1, 1, 20)
    objects += 0.02 * torch.randn(objects.shape, generator=random)
    scores = (torch.rand(3, CLASSES, 240, generator=random) ** 8 * 64).round() / 64
    if extras:  # Ultralytics leaves the order of oriented boxes with equal scores open. These are float16s.
        bits = 3000 + 3 * torch.randperm(scores.numel(), generator=random)
        scores = bits.short().view(torch.float16).view(scores.shape).float()
    scores[1] = 0
    sides = 4 + 80 * objects[:, 2:4].abs()
    return torch.cat([200 * objects[:, :2], sides, scores, 3 * objects[:, 4:]], dim=1)


def validators(tmp_path, kind=DetectionValidator, **arguments):
    """Return a stock validator and a patched one."""
    pair = [kind(save_dir=tmp_path, args={"conf": 0.001} | arguments) for _ in range(2)]
    for validator in pair:
        validator.nc, validator.end2end = CLASSES, False
    return pair[0], suppression.with_our_nms(pair[1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"single_cls": True},
        {"max_det": 7},
        {"conf": 0.25, "iou": 0.2},
        {"conf": 1.0},
        {"iou": 0.0},
        {"iou": 1.0},
    ],
    ids=str,
)
@pytest.mark.parametrize(("kind", "extras"), [(DetectionValidator, 0), (OBBValidator, 1)])
def test_the_detections_are_the_stock_ones(tmp_path, our_calls, monkeypatch, kind, extras, arguments, dtype):
    monkeypatch.setitem(fast_nms._PAIRS_AT_A_TIME, "cpu", 3000)
    stock, patched = validators(tmp_path, kind, **arguments)
    outputs = crowd(extras).to(dtype)
    found = patched.postprocess((outputs, None))
    torch.testing.assert_close(found, stock.postprocess(outputs), rtol=0, atol=0)
    assert our_calls == [3]


def test_extra_channels_and_the_limit_on_candidates():
    settings = suppression.Suppression(0.01, 0.6, False, 300, CLASSES, 50, 7680, False)
    outputs = crowd(extras=3)
    found = suppression.suppress(outputs, settings)
    expected = nms.non_max_suppression(outputs, multi_label=True, **settings._asdict())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_suppressed_oriented_box_still_suppresses():
    # Neighbours have a ProbIoU of 0.76, and the outer two of 0.54.
    boxes = torch.tensor([[50.0 + shift, 50, 40, 10, 0] for shift in (0, 8, 16)])
    assert fast_nms.fast_nms(boxes, torch.tensor([0, 0, 0]), 0.7).tolist() == [True, False, False]
    assert fast_nms.fast_nms(boxes, torch.tensor([0, 1, 0]), 0.7).tolist() == [True, True, True]


@pytest.mark.parametrize("has_kernels", [True, False])
def test_no_time_limit_leaves_an_image_empty(tmp_path, monkeypatch, has_kernels):
    monkeypatch.setattr("anchorkit.interop.patching.swap.has_fast_kernels", lambda _: has_kernels)
    stock, patched = validators(tmp_path)
    expected = stock.postprocess(crowd())
    monkeypatch.setattr(nms, "time", SimpleNamespace(time=itertools.count(step=60).__next__))
    torch.testing.assert_close(patched.postprocess(crowd()), expected, rtol=0, atol=0)
    assert len(stock.postprocess(crowd())[2]["cls"]) == 0 < len(expected[2]["cls"])


@pytest.mark.parametrize("changed", ["non_max_suppression", "fast_nms", "torchvision"])
def test_a_users_own_nms_is_kept(tmp_path, monkeypatch, our_calls, changed):
    def best_two(boxes, scores, *_, **__):
        return scores.topk(2).indices

    if changed == "non_max_suppression":
        monkeypatch.setattr(nms, changed, lambda *_, **__: [torch.ones(2, 7)])
    elif changed == "fast_nms":
        monkeypatch.setattr(nms.TorchNMS, changed, best_two)
    else:
        monkeypatch.setattr(torchvision.ops, "nms", best_two)
    _, patched = validators(tmp_path, OBBValidator if changed == "fast_nms" else DetectionValidator)
    assert len(patched.postprocess(crowd(extras=1))[0]["cls"]) == 2
    assert not our_calls


@pytest.mark.slow
def test_it_runs_in_every_validation_of_a_patched_model_and_in_no_other(tmp_path, monkeypatch, our_calls):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)
    settings = TRAINING | {"data": write_dataset(tmp_path / "data"), "project": tmp_path}
    model = YOLO(write_checkpoint(tmp_path / "base.pt"))
    ak.patch(model)
    model.train(epochs=1, **settings)
    assert our_calls == [4, 4]  # after the epoch, and for best.pt
    patched = model.val(**settings).results_dict
    assert our_calls == [4, 4, 4]
    YOLO(tmp_path / "base.pt").val(**settings)
    ak.unpatch(model)
    assert model.val(**settings).results_dict == patched
    assert our_calls == [4, 4, 4]
