import json
import runpy
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from support.audits import one_image, scattered

import anchorkit as ak
from anchorkit.analysis.audit import batches
from anchorkit.data.oriented import boxes_for

SIZES = [(120, 200), (200, 120), (120, 200), (90, 90)]


@dataclass(frozen=True)
class FirstAnchorToLastBox:
    def assign(self, anchors, targets, predictions, coder):
        matched = torch.full((targets.batch_size, len(anchors)), -1)
        matched[:, 0] = targets.offsets.diff() - 1
        return ak.Assignment(matched)


VARIANTS = {
    "atss": {"assigner": ak.ATSSAssigner()},
    "wasserstein": {"assigner": ak.WassersteinAssigner()},
    "own": {"assigner": FirstAnchorToLastBox()},
    "guarantee": {"guarantee": True},
    "border-before": {"border": ak.Border(before_matching=True)},
    "border-after": {"border": ak.Border(margin=4)},
    "plus-one": {"plus_one": True, "promotion": "claim-ties"},
}


def turned(dataset):
    """The same boxes, each at a random angle."""
    boxes = boxes_for(dataset, oriented=True)
    boxes[:, 4] = np.random.default_rng(0).uniform(-3, 3, len(boxes))
    images = dataset.offsets[1:-1]
    return ak.Dataset.from_arrays(
        np.split(boxes, images), dataset.image_sizes, np.split(dataset.labels, images)
    )


def by_definition(dataset, recipe):
    """Each image alone, through the public `assign` on the dense backend, judged as the manual words it."""
    verdicts, positives, best = [], [], []
    edge = torch.tensor([0, 0, 1, 1]) * recipe.plus_one
    for size, (start, stop) in zip(dataset.image_sizes, pairwise(dataset.offsets), strict=True):
        placed = recipe.resize.place([size])
        boxes, anchors = (
            torch.tensor(placed.to_input(boxes_for(dataset, recipe.oriented)[start:stop])),
            recipe.anchors(placed.padded[0].tolist()),
        )
        target = {"boxes": boxes, "labels": torch.tensor(dataset.labels[start:stop])}
        if recipe.border:
            target["image_size"] = placed.resized[0].tolist()
        with ak.backend("reference"):
            assignment = recipe.assign(anchors, [target])
        upright = boxes
        if recipe.oriented:
            upright = torch.cat([boxes[:, :2] - boxes[:, 2:4] / 2, boxes[:, :2] + boxes[:, 2:4] / 2], dim=1)
        iou = ak.box_iou(upright + edge, anchors.boxes + edge)
        best += iou.amax(dim=1).tolist()
        for box in range(len(boxes)):
            owned = (assignment.matched[0] == box).nonzero()[:, 0]
            if assignment.shares_anchors:
                owned = assignment.pairs[assignment.pairs[:, 2] == box, 1]
            passes = torch.ones(len(owned), dtype=torch.bool)
            if isinstance(recipe.assigner, ak.IoUAssigner):
                passes = iou[box, owned] >= recipe.assigner.positive_iou
            elif isinstance(recipe.assigner, ak.ShapeAssigner):
                at_origin = [b - b[:, [0, 1, 0, 1]] for b in (boxes[box, None], anchors.boxes[owned])]
                passes = ak.box_iou(*at_origin) >= 0.5
            elif recipe.rule.test == "centre":
                centres = (anchors.boxes[owned, :2] + anchors.boxes[owned, 2:]) / 2
                if recipe.oriented:  # Turning the centres back sets the box upright.
                    offsets = torch.view_as_complex(centres - boxes[box, :2]) * torch.exp(-1j * boxes[box, 4])
                    centres = boxes[box, :2] + torch.view_as_real(offsets)
                passes = ((centres > upright[box, :2]) & (centres < upright[box, 2:])).all(dim=1)
            verdicts.append("covered" if passes.any() else "fallback" if len(owned) else "missed")
            positives.append(len(owned))
    return verdicts, positives, best


@pytest.mark.slow
@pytest.mark.parametrize("name", [*ak.presets(), *VARIANTS])
def test_verdicts_follow_the_recipes_own_assignment(name):
    recipe = ak.preset("retinanet", **VARIANTS[name]) if name in VARIANTS else ak.preset(name)
    recipe = recipe.replace(image_size=300 if "ssd300" in name else 512 if name == "ssd512" else 256)
    dataset = turned(scattered(SIZES)) if recipe.oriented else scattered(SIZES)
    audit = ak.audit(dataset, recipe, advice=False)
    verdicts, positives, best = by_definition(dataset, recipe)

    assert audit.verdicts.tolist() == verdicts
    assert audit.positives.tolist() == positives
    if not recipe.border:
        assert audit.best_iou.tolist() == pytest.approx(best, abs=1e-6)
    assert ((audit.causes == "") == (audit.verdicts == "covered")).all()
    assert ((audit.causes == "neighbour") == (audit.neighbours >= 0)).all()
    losers = np.flatnonzero(audit.neighbours >= 0)
    assert (dataset.box_images[losers] == dataset.box_images[audit.neighbours[losers]]).all()
    assert sum(level.positives for level in audit.level_use) == sum(positives)
    for table in (audit.by_class, audit.by_size, audit.by_level):
        for verdict in ("covered", "fallback", "missed"):
            assert sum(getattr(row, verdict) for row in table.values()) == verdicts.count(verdict)


@pytest.mark.slow
def test_counts_equal_torchvisions_own_transform_anchors_and_matcher():
    from torchvision.models.detection import RetinaNet

    peer = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/audit.py"))["torchvision_verdicts"]
    backbone = torch.nn.Identity()
    backbone.out_channels = 4
    dataset = scattered([(765, 1360), (1080, 1920), (427, 640), (500, 333), (1500, 1100)], per_image=40)
    verdicts, positives = peer(dataset, RetinaNet(backbone, num_classes=3))
    audit = ak.audit(dataset, "retinanet-torchvision", advice=False)

    assert set(verdicts) == {"covered", "fallback", "missed"}
    assert audit.verdicts.tolist() == verdicts
    assert audit.positives.tolist() == positives


@pytest.mark.parametrize("limit", ["_ANCHORS_PER_BATCH", "_BOXES_PER_BATCH"])
def test_batching_changes_nothing(monkeypatch, limit):
    dataset, recipe = scattered(SIZES * 2), ak.preset("retinanet", image_size=256, **VARIANTS["atss"])
    together = ak.audit(dataset, recipe, advice=False).to_dict()
    monkeypatch.setattr(batches, limit, 1)
    assert ak.audit(dataset, recipe, advice=False).to_dict() == together


def test_a_box_that_is_an_anchor_by_hand():
    # 400 × 400 doubles to 800 × 800, where this is the 64 × 64 anchor at (160, 160) on stride 16.
    audit = ak.audit(one_image([64, 64, 96, 96], size=(400, 400)), advice=False)
    assert (audit.best_iou[0], audit.levels[0], audit.sides[0].tolist()) == (1, 1, [64, 64])
    assert list(audit.by_size) == ["64-128"] and list(audit.by_level) == ["1 (stride 16)"]
    assert audit.anchors_per_image == 9 * (100**2 + 50**2 + 25**2 + 13**2 + 7**2)
    assert [level.level for level in audit.level_use if not level.positives] == [2, 3, 4]


def test_a_box_outside_the_image_is_listed_and_leaves_the_good_one_alone():
    good = [100, 100, 200, 200]
    audit = ak.audit(one_image(good, [3000, 3000, 3050, 3050]), advice=False)
    assert audit.positives.tolist() == ak.audit(one_image(good), advice=False).positives.tolist()
    assert (audit.boxes, audit.covered, audit.skipped) == (1, 1, {"outside image": 1})
    assert audit.to_dict()["skipped_examples"][0]["location"] == "boxes[0], row 1"


@pytest.mark.parametrize("name", ak.presets())
@pytest.mark.filterwarnings("ignore:The labels have no angles")
def test_coverage_is_the_same_across_a_wide_image(name):
    random = np.random.default_rng(0)
    centres, halves = random.uniform((-32, 250), (32, 470), (150, 1, 2)), random.uniform(30, 90, (150, 1, 2))
    audits = [
        ak.audit(
            ak.Dataset.from_arrays(np.dstack([at - halves, at + halves]), (720, 1280)), name, advice=False
        )
        for at in (centres + np.array([x, 0]) for x in (700, 1100))
    ]
    assert abs(audits[0].covered - audits[1].covered) <= 15
    if audits[0].rule.test != "centre":  # where IoU means something
        assert audits[0].mean_best_iou == pytest.approx(audits[1].mean_best_iou, abs=0.03)


def test_crowds_reach_the_assigner_and_count_as_skipped():
    boxes = [0, 0, 400, 400], [100, 100, 164, 164]
    dataset = one_image(*boxes, iscrowd=[[1, 0]])
    audit = ak.audit(dataset, advice=False)
    assert (audit.boxes, audit.covered, audit.skipped) == (1, 1, {"crowd": 1})
    # The crowd is packed last, so this rule gives its one anchor to no box.
    assert ak.audit(dataset, ak.preset("retinanet", **VARIANTS["own"]), advice=False).missed == 1


@pytest.mark.parametrize(
    ("name", "missed", "sharing"), [("yolov3", 1, 0), ("yolov4", 0, 2), ("yolov5", 0, 2)]
)
def test_two_boxes_on_one_yolo_anchor(name, missed, sharing):
    dataset = one_image([100, 100, 130, 161], [101, 101, 131, 162], [400, 400, 430, 461], size=(608, 608))
    audit = ak.audit(dataset, name, advice=False)
    assert (audit.missed, audit.covered, audit.sharing) == (missed, 3 - missed, sharing)
    assert audit.neighbours.tolist() == [1 if missed else -1, -1, -1]


def test_any_number_of_classes_and_repeated_names():
    names = ["cell"] * 200
    dataset = one_image([0, 0, 64, 64], [99, 99, 199, 199], labels=[[3, 199]], class_names=names)
    audit = ak.audit(dataset, advice=False)
    assert audit.recipe.num_classes == 200
    assert list(audit.by_class) == ["cell", "cell (199)"]


@pytest.mark.parametrize("name", ["retinanet", "faster-rcnn-original", "yolov3", "yolov5"])
@pytest.mark.filterwarnings("error")
def test_boxes_that_the_resize_ruins_are_no_crash(name):
    sliver = [5002, 10, float(np.nextafter(np.float32(5002), np.inf)), 50]
    audit = ak.audit(
        one_image(sliver, [0, 0, 1e19, 1e19], [10, 10, 900, 900], size=(6000, 6000)), name, advice=False
    )
    assert audit.boxes == 3 and audit.verdicts[1] == "missed" and audit.causes[1] == "too-large"
    json.dumps(audit.to_dict(), allow_nan=False)


def test_no_boxes():
    result = ak.audit(ak.Dataset.from_arrays([[], []], (100, 100))).to_dict()
    assert (result["images"], result["boxes"], result["mean_best_iou"], result["advice"]) == (2, 0, 0, None)


def test_progress_reaches_its_total():
    calls, dataset = [], scattered(SIZES)
    ak.audit(dataset, "ssd300", advice=False, progress=lambda *call: calls.append(call))
    assert calls[-1] == ("Auditing", len(dataset.boxes), len(dataset.boxes))
