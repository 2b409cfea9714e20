"""Whatever a user changes in Ultralytics' loss, a patched model trains as the unpatched one does."""

import copy
import functools
import inspect
import types

import pytest
import torch
from interop.patching.ultralytics.tiny_yolo import assert_same_step, batch_of, needs_yolo26, step, tiny_model
from torch import nn
from ultralytics.nn.tasks import BaseModel, DetectionModel
from ultralytics.utils import loss, tal

import anchorkit as ak
from anchorkit.interop.patching.ultralytics import plan
from anchorkit.interop.patching.ultralytics.model import current_plan
from anchorkit.interop.patching.ultralytics.plan import Share

BATCH = batch_of("typical")


def scaled(function, factor=0.9):
    """Return a replacement that passes for the original, with its first result scaled."""

    @functools.wraps(function)
    def replacement(*arguments, **keywords):
        result = function(*arguments, **keywords)
        return (factor * result[0], *result[1:]) if isinstance(result, tuple) else factor * result

    return replacement


def setting(path, value):
    def change(model, monkeypatch):
        *owners, name = path.split(".")
        setattr(functools.reduce(getattr, owners, model.criterion), name, copy.deepcopy(value))

    return change


def on_class(owner, name):
    return lambda model, monkeypatch: monkeypatch.setattr(owner, name, scaled(getattr(owner, name)))


def on_instance(part, name):
    def change(model, monkeypatch):
        owner = getattr(model.criterion, part) if part else model.criterion
        setattr(owner, name, scaled(getattr(owner, name)))

    return change


def by_subclass(part, name):
    def change(model, monkeypatch):
        owner = getattr(model.criterion, part) if part else model.criterion
        owner.__class__ = type("Own", (type(owner),), {name: scaled(getattr(type(owner), name))})

    return change


def in_source(owner, name, old, new):
    """Edit a method as a fork of Ultralytics would, so that its code still seems to be in the same file."""

    def change(model, monkeypatch):
        method = getattr(owner, name)
        source = "if True:\n" + inspect.getsource(method)
        assert old in source
        made = {}
        exec(compile(source.replace(old, new), method.__code__.co_filename, "exec"), method.__globals__, made)
        monkeypatch.setattr(owner, name, made[name])
        monkeypatch.setattr(plan, "_verdicts", {})  # An edit takes effect in a new process.

    return change


def class_weights(model, monkeypatch):
    if not hasattr(model.criterion, "class_weights"):
        pytest.skip("This release has no class weights")
    model.class_weights = torch.tensor([0.5, 1, 2])
    model.criterion = model.init_criterion()


def wider_boxes(model, monkeypatch):
    if "< self.stride_val" not in inspect.getsource(tal.TaskAlignedAssigner):
        pytest.skip("This release widens none of these boxes")
    model.criterion.assigner.stride_val = 64


def hook_on_bce(model, monkeypatch):
    model.criterion.bce.register_forward_hook(lambda module, inputs, output: 3 * output)


def hook_on_assigner(model, monkeypatch):
    model.criterion.assigner.register_forward_hook(lambda _, __, out: (*out[:2], out[2].sqrt(), *out[3:]))


def bins_in_place(model, monkeypatch):
    model.criterion.proj.mul_(1.2)


def shifted_points(model, monkeypatch):
    monkeypatch.setattr(
        loss, "make_anchors", lambda maps, strides, offset: tal.make_anchors(maps, strides, 0.25)
    )


def wrapped_criterion(model, monkeypatch):
    model.criterion = scaled(model.criterion.__call__)


CHANGES = {
    "gain": (setting("hyp.cls", 2.0), Share.EVERYTHING),
    "topk": (setting("assigner", tal.TaskAlignedAssigner(4, 3, 1.0, 4.0)), Share.EVERYTHING),
    "alpha": (setting("assigner.alpha", 2.0), Share.EVERYTHING),
    "widening": (wider_boxes, Share.EVERYTHING),
    "negative gain": (setting("hyp.dfl", -1.0), Share.ASSIGNMENT),
    "tensor gain": (setting("hyp.box", torch.tensor(2.0)), Share.ASSIGNMENT),
    "pos_weight": (setting("bce.pos_weight", torch.tensor([1.0, 20, 1])), Share.ASSIGNMENT),
    "bce weight": (setting("bce.weight", torch.tensor([1.0, 20, 1])), Share.ASSIGNMENT),
    "bce reduction": (setting("bce.reduction", "mean"), Share.ASSIGNMENT),
    "other bce": (setting("bce", nn.MSELoss(reduction="none")), Share.ASSIGNMENT),
    "bce hook": (hook_on_bce, Share.ASSIGNMENT),
    "bce class": (on_class(nn.BCEWithLogitsLoss, "forward"), Share.ASSIGNMENT),
    "class weights": (class_weights, Share.ASSIGNMENT),
    "bins": (bins_in_place, Share.ASSIGNMENT),
    "box loss instance": (on_instance("bbox_loss", "forward"), Share.ASSIGNMENT),
    "box loss subclass": (by_subclass("bbox_loss", "forward"), Share.ASSIGNMENT),
    "box loss class": (on_class(loss.BboxLoss, "forward"), Share.ASSIGNMENT),
    "box loss source": (in_source(loss.BboxLoss, "forward", "CIoU=True", "GIoU=True"), Share.ASSIGNMENT),
    "box loss function": (on_class(loss, "bbox_iou"), Share.ASSIGNMENT),
    "dfl class": (on_class(loss.DFLoss, "__call__"), Share.ASSIGNMENT),
    "decode instance": (on_instance("", "bbox_decode"), Share.ASSIGNMENT),
    "criterion subclass": (by_subclass("", "__call__"), Share.ASSIGNMENT),
    "criterion class": (on_class(loss.v8DetectionLoss, "bbox_decode"), Share.ASSIGNMENT),
    "points": (shifted_points, Share.ASSIGNMENT),
    "model class": (on_class(BaseModel, "loss"), Share.ASSIGNMENT),
    "assigner hook": (hook_on_assigner, Share.ASSIGNMENT),
    "eps": (setting("assigner.eps", 1e-3), Share.NOTHING),
    "beta": (setting("assigner.beta", 0.0), Share.NOTHING),
    "assigner instance": (on_instance("assigner", "iou_calculation"), Share.NOTHING),
    "assigner subclass": (by_subclass("assigner", "iou_calculation"), Share.NOTHING),
    "assigner class": (on_class(tal.TaskAlignedAssigner, "iou_calculation"), Share.NOTHING),
    "assigner source": (
        in_source(tal.TaskAlignedAssigner, "iou_calculation", "CIoU=True", "DIoU=False"),
        Share.NOTHING,
    ),
    "assigner function": (on_class(tal, "bbox_iou"), Share.NOTHING),
    "no criterion object": (wrapped_criterion, Share.NOTHING),
}


def with_criterion(**keywords):
    model = tiny_model(**keywords)
    model.criterion = model.init_criterion()
    return model


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_honoured_before_and_after_patching(name):
    change, share = CHANGES[name]
    with pytest.MonkeyPatch.context() as monkeypatch:
        stock = with_criterion()
        unchanged = step(stock, BATCH)
        change(stock, monkeypatch)
        expected = step(stock, BATCH)
        assert not torch.allclose(expected[0], unchanged[0], rtol=1e-3)
        if name != "no criterion object":  # `patch` refuses that, as it has nothing to speed up.
            ak.patch(stock)
            assert_same_step(step(stock, BATCH), expected)

    with pytest.MonkeyPatch.context() as monkeypatch:
        patched = with_criterion()
        ak.patch(patched)
        assert_same_step(step(patched, BATCH), unchanged)
        change(patched, monkeypatch)
        assert_same_step(step(patched, BATCH), expected)
        assert current_plan(patched).share is share


def test_a_criterion_keeps_its_state_and_may_change_its_assigner_during_a_call():
    class Scheduled(loss.v8DetectionLoss):
        calls = 0

        def __call__(self, preds, batch):
            self.calls += 1
            self.assigner.beta = [6.0, 2.0, 0.0][self.calls - 1]
            return super().__call__(preds, batch)

    stock, patched = tiny_model(), tiny_model()
    ak.patch(patched)
    stock.criterion, patched.criterion = Scheduled(stock), Scheduled(patched)
    for _ in range(3):
        assert_same_step(step(patched, BATCH), step(stock, BATCH))
    assert patched.criterion.calls == 3
    assert "forward" not in vars(patched.criterion.assigner)


def test_a_models_own_loss_method_runs_and_is_counted_from_its_first_step():
    class Boosted(DetectionModel):
        def loss(self, batch, preds=None):
            terms, logged = super().loss(batch, preds)
            return terms * batch["boost"], logged

    stock, patched, batch = tiny_model(), tiny_model(), BATCH | {"boost": 3}
    stock.__class__ = patched.__class__ = Boosted
    assert "Boosted.loss is not" in ak.patch(patched)
    assert_same_step(step(patched, batch), step(stock, batch))
    assert ak.account(patched).overall.boxes == len(batch["cls"])


def test_a_loss_method_on_the_instance_is_refused():
    model = tiny_model()
    model.loss = types.MethodType(scaled(BaseModel.loss), model)
    with pytest.raises(ak.AnchorkitError, match=r"nothing was changed.*replaced on the instance"):
        ak.patch(model)
    assert type(model) is DetectionModel


@needs_yolo26
def test_a_change_to_one_of_two_heads_is_honoured():
    stock, patched = with_criterion(yolo26=True), with_criterion(yolo26=True)
    ak.patch(patched)
    for model in (stock, patched):
        model.criterion.one2one.bce.pos_weight = torch.tensor([1.0, 20, 1])
        model.criterion.o2m = 0.3
    assert_same_step(step(patched, BATCH), step(stock, BATCH))
    assert type(patched.criterion.one2many) is loss.v8DetectionLoss
