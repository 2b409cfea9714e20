"""`patch` on Ultralytics' OBB models, beside the stock ones."""

import math

import pytest
import torch
from interop.patching.ultralytics.test_plan import in_source, on_class, setting
from interop.patching.ultralytics.tiny_yolo import (
    NO_AUGMENTATION,
    TRAINING,
    account_rows,
    assert_same_step,
    batch_of,
    oriented_batch_of,
    step,
    tiny_model,
    write_checkpoint,
    write_dataset,
)
from ultralytics import YOLO
from ultralytics.utils import loss, tal

import anchorkit as ak
from anchorkit.interop.patching.ultralytics.model import current_plan, steer
from anchorkit.interop.patching.ultralytics.plan import Share

pytestmark = pytest.mark.skipif(
    not hasattr(loss.RotatedBboxLoss, "floor"), reason="This release has an earlier loss for oriented boxes"
)


def one_image(*boxes, labels=None):
    labels = torch.tensor(labels or [0] * len(boxes))
    nothing = {"boxes": torch.zeros(0, 5), "labels": labels[:0]}
    return oriented_batch_of([{"boxes": torch.tensor(boxes), "labels": labels}, nothing])


@pytest.mark.slow
@pytest.mark.parametrize("head", ["OBB", "OBB26"])
def test_a_step_is_the_same(head):
    stock, patched = tiny_model(head), tiny_model(head)
    assert "patched: assignment and the class, box, distance and angle losses" in ak.patch(patched)
    boxes = 0
    for case in ("empty", "nothing", "crowded", "extreme", "squares", "range-ends"):
        batch = oriented_batch_of(case)
        assert_same_step(step(patched, batch), step(stock, batch))
        boxes += len(batch["cls"])
    assert ak.account(patched).overall.boxes == boxes


CHANGES = {
    "angle gain": (setting("hyp.angle", 30.0), Share.EVERYTHING),
    "floor": (lambda _, monkeypatch: monkeypatch.setattr(loss.RotatedBboxLoss, "floor", 1), Share.EVERYTHING),
    "angle loss": (on_class(loss.v8OBBLoss, "calculate_angle_loss"), Share.ASSIGNMENT),
    "thin boxes": (in_source(loss.v8OBBLoss, "loss", ">= 2", ">= 1"), Share.ASSIGNMENT),
    "overlap": (on_class(tal, "probiou"), Share.NOTHING),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_honoured(name, monkeypatch):
    change, share = CHANGES[name]
    batch = one_image((60.0, 60, 50, 30, 0.4), (150, 40, 40, 1.5, 1.0), (200, 90, 20, 18, 2.0))
    model = tiny_model("OBB")
    model.criterion = model.init_criterion()
    unchanged = step(model, batch)
    change(model, monkeypatch)
    expected = step(model, batch)
    assert not torch.allclose(expected[0], unchanged[0], rtol=1e-3)
    ak.patch(model)
    assert_same_step(step(model, batch), expected)
    assert current_plan(model).share is share
    assert ak.account(model).overall.positives > 0


def test_the_account_sizes_a_box_by_its_own_sides_and_counts_one_that_is_dropped():
    model = tiny_model("OBB")
    ak.patch(model)
    model(one_image((60.0, 60, 80, 5, math.pi / 4), (180, 60, 60, 1.5, 0.3)))
    by_size = {name: (row.boxes, row.without_positive) for name, row in ak.account(model).by_size.items()}
    assert by_size == {"8-16": (1, 1), "16-32": (1, 0)}


@pytest.mark.parametrize("class_weights", [None, torch.ones(3)], ids=["fused", "assignment only"])
def test_a_region_hides_only_the_anchors_inside_it_and_steering_goes_by_the_true_area(class_weights):
    model = tiny_model("OBB", strides=(4, 8, 16, 32))
    model.class_weights = class_weights
    ak.patch(model, ignore=["ignored-region"])
    steer(model, 4)
    batch = one_image((64.0, 64, 120, 20, math.pi / 4), (200, 64, 40, 5, math.pi / 4), labels=[2, 0])
    outputs = model(batch["img"])
    scores, angles = torch.autograd.grad(
        model.loss(batch, outputs)[0].sum(), [outputs["scores"], outputs["angle"]]
    )
    finest = scores[0, 0, : 32 * 64].view(32, 64)
    assert finest[22, 22] == 0 != finest[9, 22]  # on the region's diagonal, and in its enclosing box
    assert angles[0, 0, : 32 * 64].any() and not angles[0, 0, 32 * 64 :].any()


def test_upright_labels_are_refused():
    model = tiny_model("OBB")
    ak.patch(model)
    with pytest.raises(ak.AnchorkitError, match="is for oriented boxes, and these labels are upright"):
        model(batch_of("typical") | {"bboxes": torch.zeros(0, 5)})  # as Ultralytics' loader gives them


@pytest.mark.parametrize(("head", "preset"), [("OBB", "yolov8-obb"), ("OBB26", "yolo26-obb")])
def test_recipe_from_model(head, preset):
    assert ak.recipe_from_model(tiny_model(head)) == ak.preset(preset, num_classes=3)


@pytest.mark.slow
def test_a_run_trains_validates_and_writes_its_account(tmp_path, monkeypatch):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)
    settings = TRAINING | {"data": write_dataset(tmp_path / "data", oriented=True), "project": tmp_path}
    model = YOLO(write_checkpoint(tmp_path / "base.pt", oriented=True))
    ak.patch(model, ignore=["ignored-region"])
    model.train(epochs=1, name="run", **NO_AUGMENTATION, **settings)
    assert [row["boxes"] for row in account_rows(tmp_path / "run", "all")] == ["8"]
    assert model.metrics.nt_per_class.tolist() == [4, 4, 0]
    assert ak.load_recipe(tmp_path / "run").oriented


@pytest.mark.slow
def test_a_detection_model_says_that_it_takes_the_enclosing_boxes(tmp_path, monkeypatch):
    def stop(trainer):
        raise KeyboardInterrupt

    logged = []
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)
    monkeypatch.setattr("anchorkit.interop.patching.ultralytics.trainer._log", logged.append)
    model = YOLO(write_checkpoint(tmp_path / "base.pt"))
    ak.patch(model)
    model.add_callback("on_train_start", stop)
    with pytest.raises(KeyboardInterrupt):
        model.train(data=write_dataset(tmp_path / "data", oriented=True), project=tmp_path, **TRAINING)
    assert "takes the upright box around them" in logged[-1]
