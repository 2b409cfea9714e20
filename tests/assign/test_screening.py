"""Invalid targets on a GPU are reported late, to their own model. A stand-in plays CUDA's stream."""

import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from support.hosts import twins
from torch import nn

import anchorkit as ak
from anchorkit.assign import screening
from anchorkit.assign.screening import check_rows, check_targets, finish_target_checks
from anchorkit.interop.patching.settings import pack_for

GOOD = [1.0, 1, 9, 9]


@pytest.fixture(autouse=True)
def stream(monkeypatch):
    """A stream whose copies arrive when the test says so. It counts the waits for those that have not."""
    stream = SimpleNamespace(arrived=False, waits=0)

    def synchronize():
        stream.waits += not stream.arrived

    stream.record_event = lambda: SimpleNamespace(query=lambda: stream.arrived, synchronize=synchronize)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(screening, "_copies_in_background", lambda _: True)
    monkeypatch.setattr(screening, "_queues", {})
    return stream


def targets(box=GOOD, label=0):
    """Return a batch of three images, in which `box` is the second of the last."""
    return torch.tensor([GOOD, GOOD, box]), torch.tensor([0, 1, label]), None, torch.tensor([0, 1, 1, 3]), 3


def rows(box=GOOD, label=0, image=1):
    return torch.tensor([1, 0, image]), torch.tensor([0, 1, label]), torch.tensor([GOOD, GOOD, box]), 2, 3


@pytest.mark.parametrize(
    ("box", "label", "problem"),
    [
        (GOOD, 7, "label 7 is outside 0 to 2"),
        ([5, 5, 5, 9], 0, "no area"),
        ([0, torch.nan, 9, 9], 0, "finite"),
    ],
)
def test_an_invalid_target_raises_once_its_copy_has_arrived(stream, box, label, problem):
    model = nn.Identity()
    check_targets(*targets(box, label), model)
    check_targets(*targets(), model)
    stream.arrived = True
    with pytest.raises(ak.AnchorkitError, match=f"earlier batch, image 2, box 1: .*{problem}"):
        check_targets(*targets(), model)
    check_targets(*targets(), model)
    assert stream.waits == 0


def test_each_model_hears_only_of_its_own_labels(stream):
    first, second = nn.Identity(), nn.Identity()
    check_targets(*targets(label=7), first)
    check_targets(*targets(label=8), second)
    stream.arrived = True
    check_targets(*targets(), nn.Identity())
    for model, label in (second, 8), (first, 7):
        with pytest.raises(ak.AnchorkitError, match=f"label {label}"):
            check_targets(*targets(), model)


def test_the_last_batch_is_reported_when_training_finishes(stream):
    model = nn.Sequential(nn.Identity())
    check_targets(*targets(label=7), model[0])
    with pytest.raises(ak.AnchorkitError, match="label 7"):
        finish_target_checks(model)
    finish_target_checks(model)
    assert stream.waits == 1


@pytest.mark.parametrize("patched", [False, True])
def test_a_model_owns_its_checks_and_finishes_them_when_it_leaves_training(monkeypatch, patched):
    recipe = ak.preset("retinanet", num_classes=3)
    model = twins("retinanet")[1] if patched else recipe
    owners = []
    monkeypatch.setattr("anchorkit.assign.targets.check_targets", lambda *a: owners.append(a[5]) or a[3])
    pack = partial(pack_for, model, recipe) if patched else recipe.pack
    on_device = {
        "boxes": torch.empty(1, 4, device="meta"),
        "labels": torch.zeros(1, dtype=int, device="meta"),
    }
    pack(recipe.anchors(64, device="meta"), [on_device])
    assert owners[0] is model
    check_targets(*targets(label=7), model)
    with pytest.raises(ak.AnchorkitError, match="label 7"):
        model.eval()


def test_the_last_batch_of_a_deleted_model_gives_a_warning():
    model = nn.Identity()
    check_targets(*targets(label=7), model)
    with pytest.warns(RuntimeWarning, match="label 7 .* left out of the loss"):
        del model
    assert not screening._queues


def test_without_an_owner_the_error_comes_at_once():
    with pytest.raises(ak.AnchorkitError, match=r"^Image 2, box 1: label 7"):
        check_targets(*targets(label=7), None)


@pytest.mark.slow
def test_a_compiled_step_is_checked_too():
    model = nn.Identity()
    step = torch.compile(lambda *batch: check_targets(*batch, model) + 1, backend="aot_eager")
    step(*targets())
    step(*targets(label=7))
    with pytest.raises(ak.AnchorkitError, match="image 2, box 1: label 7"):
        finish_target_checks(model)


def test_nothing_is_copied_or_read_while_a_cuda_graph_is_captured(stream, monkeypatch):
    model = nn.Identity()
    check_targets(*targets(label=7), model)
    stream.arrived = True
    monkeypatch.setattr(screening, "is_capturing", lambda _: True)
    check_targets(*targets(label=9), model)
    with pytest.raises(ak.AnchorkitError, match="label 7"):
        finish_target_checks(model)
    finish_target_checks(model)


@pytest.mark.parametrize(
    ("change", "problem"),
    [({"label": 3}, "image 1, box 1: label 3"), ({"image": 2}, "target 2 is for image 2 of a batch of 2")],
)
def test_a_yolo_row_with_a_wrong_class_or_image_raises(change, problem):
    model = nn.Identity()
    check_rows(*rows(**change), model)
    with pytest.raises(ak.AnchorkitError, match=problem):
        finish_target_checks(model)


@pytest.mark.parametrize("box", [[5, 5, 5, 9], [0, torch.nan, 9, 9]])
def test_a_yolo_row_with_an_invalid_box_warns_each_model_once(recwarn, box):
    warnings.simplefilter("always")
    for model in nn.Identity(), nn.Identity():
        for batch in rows([0, 0, 0, 0]), rows(box), rows(box):
            check_rows(*batch, model)
        finish_target_checks(model)
    assert len(recwarn) == 2
    assert str(recwarn[0].message).startswith("In an earlier batch, image 1, box 1: [")
