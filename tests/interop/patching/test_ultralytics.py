"""`patch` on Ultralytics' models and trainer, beside the stock ones. It passes on 8.3 and 8.4."""

import copy
import csv
import io
import json
import pickle
import pickletools
import zipfile
from pathlib import Path

import point_peers  # noqa: F401 - keeps Ultralytics offline
import pytest
import torch
import ultralytics
from support.point_scenes import scene
from support.shapes import write_shapes
from ultralytics import YOLO
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils import loss as their_losses

import anchorkit as ak

SIZE = 128, 256
MODELS = Path(ultralytics.__file__).parent / "cfg" / "models"
needs_yolo26 = pytest.mark.skipif(not (MODELS / "26").exists(), reason="This release has no YOLO26")


def built(name):
    """A model whose boxes are a few strides wide, as a trained one's are."""
    torch.manual_seed(0)
    model = YOLO(name).model
    model.args = get_cfg()
    for branch in model.model[-1].cv2:
        if len(branch[-1].bias) > 4:
            branch[-1].bias.data = -0.4 * torch.arange(16.0).repeat(4)
    return model.train()


def batch_of(case):
    targets = scene(case, SIZE)
    boxes = torch.cat([target["boxes"] for target in targets])
    fractions = ak.convert_boxes(boxes, "xyxy", "cxcywh") / torch.tensor(SIZE[::-1] * 2)
    return {
        "img": torch.rand(2, 3, *SIZE),
        "batch_idx": torch.cat([torch.full((len(t["labels"]),), float(i)) for i, t in enumerate(targets)]),
        "cls": torch.cat([target["labels"] for target in targets])[:, None].float(),
        "bboxes": fractions,
        "masks": torch.randint(3, (2, SIZE[0] // 4, SIZE[1] // 4)).float(),
        "keypoints": torch.cat(
            [fractions[:, None, :2].expand(-1, 17, 2), torch.ones(len(boxes), 17, 1)], dim=2
        ),
    }


def step(model, batch):
    loss, logged = model(batch)
    weights = [weight for weight in model.model[-1].parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss.sum(), weights, materialize_grads=True)
    return loss, logged, torch.cat([gradient.flatten() for gradient in gradients])


def assert_same_step(model, batch):
    patched = copy.deepcopy(model)
    ak.patch(patched)
    (*ours, gradient), (*expected, expected_gradient) = step(patched, batch), step(model, batch)
    torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(
        gradient, expected_gradient, rtol=0, atol=1e-4 * float(expected_gradient.abs().max())
    )
    return patched


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("yolo11n.yaml", "crowded"),
        ("yolov8n-p2.yaml", "extreme"),
        ("yolov10n.yaml", "empty"),
        ("yolov8n.yaml", "nothing"),
        ("yolo11n-seg.yaml", "typical"),
        ("yolov8n-pose.yaml", "empty"),
        pytest.param("yolo26n.yaml", "crowded", marks=needs_yolo26),
    ],
)
def test_a_step_is_the_same(name, case):
    assert_same_step(built(name), batch_of(case))


@pytest.fixture(scope="module")
def stock():
    return built("yolov8n.yaml")


@pytest.fixture
def model(stock):
    return copy.deepcopy(stock)


def test_class_weights_keep_ultralytics_own_terms(model):
    model.class_weights = torch.linspace(0.5, 2, 80)
    assert_same_step(model, batch_of("typical"))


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


def test_the_account_equals_the_stock_assigners_counts(model):
    patched, positives, labels = copy.deepcopy(model), [], []
    ak.patch(patched)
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
    for label, row in ak.account(patched).by_class.items():
        own = positives[labels == int(label)]
        assert (row.boxes, row.without_positive, row.positives) == (len(own), (own == 0).sum(), own.sum())
    assert ak.account(patched).overall.boxes == len(positives)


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


class Doubled(their_losses.BboxLoss):
    def forward(self, *arguments):
        box, distance = super().forward(*arguments)
        return 2 * box, distance


class OwnBoxLoss(DetectionModel):
    def init_criterion(self):
        criterion = super().init_criterion()
        criterion.bbox_loss = Doubled(16)
        return criterion


class OwnLossLater(DetectionModel):
    def loss(self, batch, preds=None):
        loss, logged = super().loss(batch, preds)
        return loss * batch.get("boost", 1), logged


@pytest.mark.parametrize(
    ("cls", "complaint"),
    [(OwnBoxLoss, "its box loss is .* where anchorkit's is"), (OwnLossLater, "OwnLossLater.loss is not")],
)
def test_a_loss_of_its_own_is_refused(model, cls, complaint):
    model.__class__ = cls
    with pytest.raises(ak.AnchorkitError, match=f"nothing was changed.*{complaint}"):
        ak.patch(model)
    assert type(model) is cls


def test_a_release_that_assigns_otherwise_is_refused(model, monkeypatch):
    from ultralytics.utils import tal

    real = tal.bbox_iou
    monkeypatch.setattr(tal, "bbox_iou", lambda *boxes, **_: real(*boxes, xywh=False))
    with pytest.raises(ak.AnchorkitError, match="On a small scene its"):
        ak.patch(model)


@pytest.mark.parametrize(
    ("name", "complaint"),
    [("yolov8n-obb.yaml", "RotatedTaskAligned"), ("yolov8n-cls.yaml", "ClassificationModel")],
)
def test_other_tasks_are_refused(name, complaint):
    with pytest.raises(ak.AnchorkitError, match=complaint):
        ak.patch(YOLO(name))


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


@needs_yolo26
@pytest.mark.parametrize(("name", "preset"), [("yolo11n.yaml", "yolov8"), ("yolo26n.yaml", "yolo26")])
def test_recipe_from_model(name, preset):
    assert ak.recipe_from_model(YOLO(name)) == ak.preset(preset)


def test_an_audit_runs_the_model_and_counts_its_real_positives(model, tmp_path):
    dataset = ak.read_dataset(write_shapes(tmp_path))
    model.args.imgsz, model.names = 256, {0: "blue", 1: "cat"}
    with pytest.warns(UserWarning, match="does not know 1 of the dataset's classes, such as 'red'"):
        audit = ak.audit(dataset, model, advice=False)
    candidates = ak.audit(dataset, audit.recipe, advice=False)
    assert (audit.counted, candidates.counted, model.training) == ("positives", "candidates", True)
    assert audit.positives.tolist() == [10] * 8  # Each is far from the others, and has many more candidates.
    with pytest.warns(UserWarning, match="no images to run on"):
        assert ak.audit(ak.Dataset.from_arrays([[[9, 9, 50, 50]]], (99, 99)), model).counted == "candidates"


def test_its_trainer_writes_the_account_and_plain_checkpoints_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)
    dataset = ak.read_dataset(write_shapes(tmp_path / "images"))
    (tmp_path / "labels").mkdir()
    for image, name in enumerate(dataset.image_names):
        rows = dataset.box_images == image
        boxes = ak.convert_boxes(torch.tensor(dataset.boxes[rows]), "xyxy", "cxcywh") / torch.tensor(
            [128, 96] * 2
        )
        lines = (
            " ".join(map(str, [label, *box]))
            for label, box in zip(dataset.labels[rows], boxes.tolist(), strict=True)
        )
        (tmp_path / "labels" / name).with_suffix(".txt").write_text("\n".join(lines))
    (tmp_path / "data.yaml").write_text(
        f"path: {tmp_path}\ntrain: images\nval: images\nnames: [red, '=blue']\n"
    )
    settings = {
        "imgsz": 64,
        "batch": 4,
        "amp": False,
        "plots": False,
        "device": "cpu",
        "mosaic": 0,
        "scale": 0,
        "translate": 0,
    }

    def interrupt(trainer):
        if trainer.epoch == 1:
            raise KeyboardInterrupt

    model, run = YOLO("yolov8n.yaml"), tmp_path / "run"
    ak.patch(model)
    model.add_callback("on_train_epoch_start", interrupt)
    with pytest.raises(KeyboardInterrupt):
        model.train(data=tmp_path / "data.yaml", epochs=2, project=tmp_path, name="run", **settings)
    assert type(model.trainer.model) is type(model.trainer.ema.ema) is not DetectionModel
    with zipfile.ZipFile(run / "weights" / "last.pt") as archive:
        stored = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
    imported = {name for code, name, _ in pickletools.genops(stored) if code.name == "GLOBAL"}
    assert [name for name in imported if name.startswith(("anchorkit", "copy"))] == []

    trainer = pickle.loads(pickle.dumps(type(model.trainer)))  # as Ultralytics' DDP script finds it
    assert trainer is type(model.trainer)
    model = YOLO(run / "weights" / "last.pt")
    ak.patch(model)
    model.train(resume=True)
    rows = list(csv.DictReader(io.StringIO((run / "assignment.csv").read_text(encoding="utf-8-sig"))))
    assert [(row["epoch"], row["boxes"]) for row in rows if row["group"] == "all"] == [("1", "8"), ("2", "8")]
    assert {row["name"] for row in rows if row["group"] == "class"} == {"red", "'=blue"}
    assert ak.account(model).by_class["red"].boxes == 4
