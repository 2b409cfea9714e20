"""What a patched model goes through: copies, files, casts, autocast, DDP, export, and `unpatch`."""

import copy
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from support import hosts
from support.hosts import MAIN_FAMILIES, assert_same, batch, build, twins
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import _utils, retinanet, roi_heads
from torchvision.models.detection.anchor_utils import AnchorGenerator

import anchorkit as ak

every_family = pytest.mark.parametrize("family", MAIN_FAMILIES)


def snapshot(model):
    """Each module's class, and the identity of each of its attributes."""
    return [
        (type(module), {key: id(value) for key, value in vars(module).items()}) for module in model.modules()
    ]


def classes(model):
    return [type(module) for module in model.modules()]


@every_family
def test_unpatch_restores_exactly_and_no_other_model_changes(family):
    model, other = build(family), build(family)
    before, others, keys = snapshot(model), snapshot(other), list(model.state_dict())
    definitions = [dict(vars(cls)) for cls in classes(model)]

    ak.patch(model)
    assert snapshot(model) != before
    assert snapshot(other) == others
    assert [dict(vars(cls)) for cls in classes(other)] == definitions
    assert list(model.state_dict()) == keys
    assert isinstance(model, type(other))
    ak.unpatch(model)
    assert snapshot(model) == before
    ak.unpatch(model)
    assert snapshot(model) == before


def test_the_report_and_patching_twice():
    model = nn.ModuleDict({"detector": build("mask-rcnn")})
    first, second = ak.patch(model).splitlines()
    assert first.startswith("model.detector.rpn (RegionProposalNetwork) patched: anchors, assignment")
    assert second.startswith("model.detector.roi_heads (RoIHeads) patched")
    once = snapshot(model)
    assert ak.patch(model).count("already patched") == 2
    assert snapshot(model) == once
    ak.unpatch(model)
    assert classes(model.detector) == classes(build("mask-rcnn"))


@every_family
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_patched_and_on_its_own(family, duplicate):
    stock, patched = twins(family)
    duplicated = duplicate(patched)
    assert classes(duplicated) == classes(patched)
    ak.unpatch(patched)
    for weight in patched.parameters():
        nn.init.zeros_(weight)
    assert classes(duplicated) != classes(stock)
    assert_same(stock, duplicated)


def test_a_subclass_that_changes_nothing_of_ours_keeps_its_class():
    class Named(detection.RetinaNet):
        def greet(self):
            return "hello"

    stock, patched = twins("retinanet", cls=Named)
    assert copy.deepcopy(patched).greet() == "hello"
    assert_same(stock, patched)
    ak.unpatch(patched)
    assert type(patched) is Named


@every_family
def test_casts(family):
    stock, patched = (
        model.to("cpu", torch.float64, memory_format=torch.channels_last) for model in twins(family)
    )
    images, targets = batch()
    images = [image.double() for image in images]
    targets = [target | {"boxes": target["boxes"].double()} for target in targets]
    found, expected = (sum(hosts.step(model, images, targets)[0].values()) for model in (patched, stock))
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    hosts.assert_same_detections(stock, patched, images)

    with torch.inference_mode():
        found = patched.half().eval()([image.half() for image in images])
    assert (found[0]["boxes"].dtype, found[0]["scores"].dtype) == (torch.float16, torch.float16)
    assert all(loss.isfinite() for loss in hosts.step(patched.float(), *batch())[0].values())


@every_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_gradient_scaler(family, dtype):
    stock, patched = twins(family)
    images, targets = batch(counts=(5, 3))
    losses, gradients = hosts.step(stock, images, targets)
    scaler, optimiser = torch.amp.GradScaler("cpu", init_scale=256), torch.optim.SGD(patched.parameters())
    with torch.autocast("cpu", dtype):
        ours = patched(images, targets)
    scaler.scale(sum(ours.values())).backward()
    scaler.step(optimiser)
    scaler.update()

    assert scaler.get_scale() == 256  # nothing overflowed, so the step was taken
    torch.testing.assert_close(sum(ours.values()), sum(losses.values()), rtol=0.03, atol=0)
    unscaled = torch.cat([patched.get_parameter(name).grad.flatten() for name in gradients])
    expected = torch.cat([gradient.flatten() for gradient in gradients.values()])
    assert (unscaled - expected).norm() < 0.2 * expected.norm()
    with torch.autocast("cpu", dtype), torch.no_grad():
        assert patched.eval()(images)[0]["boxes"].dtype == torch.float32


def test_anchors_that_a_half_precision_call_rounded_are_made_again():
    generator = partial(hosts.anchor_generator, ((14, 20), (30, 44), (60, 777)))
    stock, patched = twins("retinanet", anchor_generator=generator())
    patched.anchor_generator.set_cell_anchors(torch.bfloat16, "cpu")
    assert not torch.equal(patched.anchor_generator.cell_anchors[2].float(), generator().cell_anchors[2])
    assert ak.recipe_from_model(patched) == ak.recipe_from_model(stock)


WORKER = """
import sys, torch
from torch import distributed
folder, rank = sys.argv[1], int(sys.argv[2])
models, batches = torch.load(f"{folder}/job.pt", weights_only=False)
distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
results = []
for model in models:
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for _ in range(2):  # the second step fails if the first left a weight without a gradient
        parallel.zero_grad()
        sum(parallel(*batches[rank]).values()).backward()
    names = [type(module).__name__ for module in model.modules()]
    results.append((names, [weight.grad for weight in model.parameters()]))
torch.save(results, f"{folder}/{rank}.pt")
distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_pickled_models_train_under_ddp_in_fresh_processes(tmp_path):
    pairs = [twins(family) for family in MAIN_FAMILIES]
    batches = [batch(counts=(4, 2)), batch(1, counts=(0, 0))]
    torch.save(([patched for _, patched in pairs], batches), tmp_path / "job.pt")
    path = os.pathsep.join([str(Path(hosts.__file__).parents[1]), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER, tmp_path, rank], env=environment) for rank in "01"
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()

    for (stock, patched), (names, gradients) in zip(pairs, torch.load(tmp_path / "1.pt"), strict=True):
        assert names == [cls.__name__ for cls in classes(patched)]
        first, second = (hosts.step(stock, *inputs)[1].values() for inputs in batches)
        expected = [(one + other) / 2 for one, other in zip(first, second, strict=True)]
        largest = max(float(gradient.abs().max()) for gradient in expected)
        torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-5 * largest)


def test_scripting_says_to_unpatch():
    with pytest.raises(ak.AnchorkitError, match="unpatch"):
        torch.jit.script(twins("faster-rcnn")[1])


@pytest.mark.filterwarnings("ignore")
@every_family
def test_tracing_records_the_frameworks_own_code(family):
    patched = twins(family)[1].eval().requires_grad_(False)
    traced = torch.jit.trace(lambda image: patched([image])[0]["boxes"], batch()[0][0], check_trace=False)
    assert "torchvision::nms" in str(traced.inlined_graph)
    assert "anchorkit::" not in str(traced.inlined_graph)


class OwnLoss(detection.RetinaNet):
    def compute_loss(self, *arguments):
        return {name: 2 * loss for name, loss in super().compute_loss(*arguments).items()}


class OwnForward(detection.RetinaNet):
    def forward(self, images, targets=None):
        return super().forward(images[:1], targets and targets[:1])


class OwnAnchors(AnchorGenerator):
    def grid_anchors(self, *arguments):
        return [level + 4 for level in super().grid_anchors(*arguments)]


class OwnMatcher(_utils.Matcher):
    def __call__(self, quality):
        return super().__call__(quality.sqrt())


class OwnCoder(_utils.BoxCoder):
    def decode_single(self, codes, boxes):
        return boxes


class OwnHeads(roi_heads.RoIHeads):
    def postprocess_detections(self, *arguments):
        return [column[:1] for column in super().postprocess_detections(*arguments)]


@pytest.mark.parametrize(
    ("family", "owner", "name", "value", "reason"),
    [
        ("retinanet", "", "__class__", OwnLoss, "OwnLoss.compute_loss is not torchvision's own"),
        ("retinanet", "", "__class__", OwnForward, "OwnForward.forward is not"),
        ("retinanet", "", "postprocess_detections", print, "RetinaNet.postprocess_detections is not"),
        ("retinanet", "head.classification_head", "compute_loss", print, "ClassificationHead.compute_loss"),
        ("retinanet", "head.regression_head", "_loss_type", "huber", "'huber' is none of"),
        ("retinanet", "", "anchor_generator", OwnAnchors(), "OwnAnchors.grid_anchors"),
        ("retinanet", "", "anchor_generator", AnchorGenerator((0.5,)), "level 0 has no area"),
        ("retinanet", "", "proposal_matcher", OwnMatcher(0.5, 0.4), "OwnMatcher.__call__"),
        (
            "retinanet",
            "",
            "proposal_matcher",
            partial(print),
            "partial in the place of torchvision's Matcher",
        ),
        ("retinanet", "", "box_coder", OwnCoder((1, 1, 1, 1)), "OwnCoder.decode_single"),
        ("fcos", "head", "compute_loss", print, "FCOSHead.compute_loss"),
        ("fcos", "head", "box_coder", _utils.BoxLinearCoder(False), "measures in pixels"),
        ("fcos", "", "anchor_generator", hosts.anchor_generator(), "one anchor per cell"),
        ("ssd", "anchor_generator", "scales", [0.1, 0.2, 0.3, 0.4], "build a new DefaultBoxGenerator"),
        ("ssd", "", "detections_per_img", 0, "max_detections cannot be 0"),
        ("faster-rcnn", "rpn", "box_similarity", print, "box_similarity"),
        (
            "faster-rcnn",
            "roi_heads",
            "__class__",
            OwnHeads,
            "model.roi_heads.*OwnHeads.postprocess_detections",
        ),
        ("faster-rcnn", "roi_heads", "proposal_matcher", _utils.Matcher(0.5, 0.5, True), "low-quality"),
    ],
)
def test_what_we_cannot_reproduce_is_refused_and_left_untouched(family, owner, name, value, reason):
    model = build(family)
    setattr(model.get_submodule(owner), name, value)
    before = snapshot(model)
    with pytest.raises(ak.AnchorkitError, match=reason):
        ak.patch(model)
    assert snapshot(model) == before


def test_replacements_within_torchvision_are_refused(monkeypatch):
    model = build("retinanet")
    with monkeypatch.context() as changes:
        changes.setattr(retinanet, "sigmoid_focal_loss", partial(retinanet.sigmoid_focal_loss, alpha=0.5))
        with pytest.raises(ak.AnchorkitError, match="sigmoid_focal_loss has been replaced"):
            ak.patch(model)
    monkeypatch.setattr(detection.RetinaNet, "compute_loss", OwnLoss.compute_loss)
    with pytest.raises(ak.AnchorkitError, match=r"RetinaNet\.compute_loss is not"):
        ak.patch(model)


def test_a_foreign_part_put_in_after_patching_is_refused_at_the_next_call():
    _, patched = twins("faster-rcnn")
    patched.rpn.proposal_matcher = OwnMatcher(0.7, 0.3)
    with pytest.raises(ak.AnchorkitError, match="OwnMatcher"):
        patched(*batch())


def test_the_rpn_alone_can_be_patched_under_foreign_heads():
    stock = build("faster-rcnn")
    stock.roi_heads.subsample = lambda labels: [torch.arange(len(image)) for image in labels]
    patched = copy.deepcopy(stock)
    assert ak.patch(patched.rpn).startswith("model (RegionProposalNetwork) patched")
    assert_same(stock, patched)


def test_ignore_regions_are_refused_outside_ultralytics():
    with pytest.raises(ak.AnchorkitError, match="ignore= works only for Ultralytics"):
        ak.patch(build("retinanet"), ignore=[1])


def test_leaving_training_mode_reports_the_last_batches(monkeypatch):
    finished, model = [], twins("retinanet")[1]
    monkeypatch.setattr("anchorkit.interop.patching.swap.finish_target_checks", finished.append)
    nn.Sequential(model).train().eval()
    assert finished == [model]


def test_things_that_are_no_detector():
    with pytest.raises(ak.AnchorkitError, match=r"Linear holds no detector.*interop\.yolov5"):
        ak.patch(nn.Linear(1, 1))
    with pytest.raises(ak.AnchorkitError, match="not a OrderedDict"):
        ak.patch(nn.Linear(1, 1).state_dict())
