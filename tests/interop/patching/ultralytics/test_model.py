"""`patch` on Ultralytics' models, beside the stock ones. It passes on 8.3 and 8.4."""

import copy
import json
import pickle
import sys

import pytest
import torch
from interop.patching.ultralytics.tiny_yolo import (
    assert_same_step,
    batch_of,
    needs_yolo26,
    step,
    tiny_config,
    tiny_model,
)
from support.shapes import write_shapes
from ultralytics import YOLO
from ultralytics.nn import tasks
from ultralytics.nn.tasks import DetectionModel

import anchorkit as ak
from anchorkit.interop.patching.swap import outside_graphs

EVERYTHING, ASSIGNMENT = "patched: assignment and the class", "patched: assignment. "


@pytest.fixture
def model():
    return tiny_model()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "keywords", "case", "report"),
    [
        ("Detect", {}, "crowded", EVERYTHING),
        ("Detect", {"strides": (4, 8, 16, 32)}, "extreme", EVERYTHING),
        ("v10Detect", {}, "empty", EVERYTHING),
        ("Detect", {}, "nothing", EVERYTHING),
        ("Segment", {}, "typical", ASSIGNMENT),
        ("Segment", {}, "nothing", ASSIGNMENT),
        ("Pose", {}, "empty", ASSIGNMENT),
        pytest.param("Detect", {"yolo26": True}, "crowded", EVERYTHING, marks=needs_yolo26),
        pytest.param("Segment26", {}, "typical", "patched", marks=needs_yolo26),
        pytest.param("Pose26", {}, "typical", "patched", marks=needs_yolo26),
    ],
)
def test_a_step_is_the_same(head, keywords, case, report):
    stock, patched, batch = tiny_model(head, **keywords), tiny_model(head, **keywords), batch_of(case)
    assert report in ak.patch(patched)
    assert_same_step(step(patched, batch), step(stock, batch))
    assert ak.account(patched).overall.boxes == len(batch["cls"])


@pytest.mark.slow
def test_autocast_and_validation(model):
    batch, patched = batch_of("typical"), copy.deepcopy(model)
    ak.patch(patched)
    with torch.autocast("cpu", torch.bfloat16):
        preds = model(batch["img"])
        # Ultralytics decodes in bfloat16 here, and anchorkit in float32.
        torch.testing.assert_close(
            patched.loss(batch, preds)[0], model.loss(batch, preds)[0], rtol=0.05, atol=0
        )
    preds, seen = model.eval()(batch["img"]), ak.account(patched).overall
    torch.testing.assert_close(patched.eval().loss(batch, preds), model.loss(batch, preds), rtol=1e-4, atol=0)
    assert ak.account(patched).overall == seen


@pytest.mark.parametrize("has_kernels", [True, False])
def test_the_account_equals_the_stock_assigners_counts(model, monkeypatch, has_kernels):
    monkeypatch.setattr("anchorkit.interop.patching.swap.has_fast_kernels", lambda _: has_kernels)
    patched, positives, labels = copy.deepcopy(model), [], []
    assert ("no kernels on cpu" in ak.patch(patched)) != has_kernels
    model.criterion = model.init_criterion()

    def count(_, inputs, outputs):
        for present, scores, indices in zip(inputs[5][..., 0], outputs[2], outputs[4], strict=True):
            taken = indices[scores.sum(dim=1) > 0]
            positives.append(torch.bincount(taken, minlength=len(present))[present > 0])

    model.criterion.assigner.register_forward_hook(count)
    for case in ("crowded", "extreme"):
        batch = batch_of(case)
        model(batch), patched(batch)
        labels.append(batch["cls"][:, 0])
    positives, labels = torch.cat(positives), torch.cat(labels)
    assert (positives == 0).any()
    for label, row in enumerate(ak.account(patched).by_class.values()):
        own = positives[labels == label]
        assert (row.boxes, row.without_positive, row.positives) == (len(own), (own == 0).sum(), own.sum())
    assert ak.account(patched).overall.boxes == len(positives)


@pytest.mark.slow
def test_a_compiled_model_gives_the_same_step(model):
    batch = batch_of("typical")
    expected = step(copy.deepcopy(model), batch)
    ak.patch(model)
    assert_same_step(step(torch.compile(model, backend="eager"), batch), expected)


@pytest.mark.slow
def test_the_compiler_is_not_imported_for_the_patch_and_is_kept_out_once_it_is(monkeypatch):
    with monkeypatch.context() as context:
        context.delitem(sys.modules, "torch._dynamo", raising=False)
        is_traced = outside_graphs(lambda: torch.compiler.is_compiling())
        assert not is_traced() and "torch._dynamo" not in sys.modules
    assert torch.compile(lambda x: x + is_traced(), backend="eager")(torch.zeros(1)) == 0


def test_a_gradient_penalty_is_the_stock_one(model):
    def penalised_gradient(detector):
        weight = detector.model[-1].cv2[0][-1].weight
        loss = detector(batch_of("typical"))[0].sum()
        [gradient] = torch.autograd.grad(loss, weight, create_graph=True)
        return torch.autograd.grad(loss + 10 * gradient.square().sum(), weight)[0]

    expected = penalised_gradient(copy.deepcopy(model))
    ak.patch(model)
    assert (penalised_gradient(model) - expected).norm() < 1e-3 * expected.norm()


def test_patching_leaves_no_trace(model):
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert "DetectionModel" in ak.patch(model)
    assert torch.equal(torch.get_rng_state(), random)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model(batch_of("typical"))
    assert type(copy.deepcopy(model)) is type(model) is not DetectionModel
    assert b"anchorkit" not in pickle.dumps(model)
    assert type(pickle.loads(pickle.dumps(model))) is DetectionModel
    ak.unpatch(model)
    assert type(model) is DetectionModel


@pytest.mark.parametrize(
    ("kind", "head", "complaint"),
    [
        (tasks.ClassificationModel, [-1, 1, "Classify", ["nc"]], "ClassificationModel"),
        (
            tasks.RTDETRDetectionModel,
            [[2, 3, 4], 1, "RTDETRDecoder", ["nc", 32, 8]],
            "RT-DETR.*has no anchors",
        ),
    ],
)
def test_other_tasks_are_refused_for_their_real_cause(kind, head, complaint):
    with pytest.raises(ak.AnchorkitError, match=complaint):
        ak.patch(kind(tiny_config() | {"head": [head]}, verbose=False))


def test_the_report_says_that_it_is_not_the_model(model):
    report = ak.patch(model)
    for misuse in (
        lambda: report.train(data="data.yaml"),
        lambda: report(1),
        lambda: ak.audit([], report),
        lambda: ak.unpatch(report),
    ):
        with pytest.raises(ak.AnchorkitError, match=r"Write `ak.patch\(model\)`, without `model =`"):
            misuse()
    assert json.loads(json.dumps(copy.deepcopy(report))) == report


@pytest.mark.slow
@needs_yolo26
@pytest.mark.parametrize(("name", "preset"), [("yolo11n.yaml", "yolov8"), ("yolo26n.yaml", "yolo26")])
def test_recipe_from_model(name, preset):
    recipe = ak.recipe_from_model(YOLO(name))
    assert recipe.name == name.removesuffix(".yaml")
    if recipe.assigner.widen_below is not None:
        pytest.skip("This early release of 8.4 widens fewer boxes than the preset does")
    assert recipe == ak.preset(preset)


def test_an_audit_runs_the_model_and_counts_its_real_positives(model, tmp_path):
    dataset = ak.read_dataset(write_shapes(tmp_path))
    model.args.imgsz, model.names = 256, {0: "blue", 1: "cat", 2: "dog"}
    with pytest.warns(UserWarning, match="does not know 1 of the dataset's classes, such as 'red'"):
        audit = ak.audit(dataset, model, advice=False)
    candidates = ak.audit(dataset, audit.recipe, advice=False)
    assert (audit.counted, candidates.counted, model.training) == ("positives", "candidates", True)
    assert audit.positives.tolist() == [10] * 8  # Each is far from the others, and has many more candidates.
    with pytest.warns(UserWarning, match="no images to run on"):
        assert ak.audit(ak.Dataset.from_arrays([[[9, 9, 50, 50]]], (99, 99)), model).counted == "candidates"


def test_a_recipe_has_the_settings_of_the_models_own_criterion(model):
    model.criterion = model.init_criterion()
    model.criterion.assigner.alpha = 1.0
    assert ak.recipe_from_model(model).assigner.score_power == 1
    model.criterion.assigner.iou_calculation = lambda first, second: torch.ones(len(first))
    with pytest.raises(ak.AnchorkitError, match="iou_calculation is not Ultralytics' own"):
        ak.recipe_from_model(model)
