"""Patched torchvision models beside stock ones."""

import copy
import math

import pytest
import torch
from support import hosts
from support.hosts import CLASSES, FAMILIES, MAIN_FAMILIES, WIDTH, assert_same, batch, twins
from torch import nn
from torchvision.models.detection import (
    _utils,
    faster_rcnn,
    retinanet,
    roi_heads,
    ssdlite320_mobilenet_v3_large,
)
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

import anchorkit as ak


@pytest.mark.parametrize("family", FAMILIES)
def test_losses_gradients_and_detections_on_a_padded_batch(family):
    assert_same(*twins(family))


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_the_reference_backend_agrees_too(family):
    with ak.backend("reference"):
        assert_same(*twins(family))


@pytest.mark.parametrize("family", MAIN_FAMILIES)
@pytest.mark.slow
def test_twenty_optimiser_steps_stay_together(family):
    batches = [batch(seed % 2, counts=(4, 2)) for seed in range(20)]
    expected, found = (hosts.train(model, batches) for model in twins(family))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    assert expected[-2] < 0.9 * expected[0]


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_a_batch_without_boxes(family):
    hosts.assert_same_step(*twins(family), *batch(counts=(0, 0)))


@pytest.mark.parametrize("family", ["retinanet", "fcos", "faster-rcnn"])
def test_crowded_images(family):
    hosts.assert_same_step(*twins(family), *batch(counts=(150, 40)))


@pytest.mark.parametrize(
    ("family", "operators"),
    [
        ("retinanet", {"focal_loss", "select_top"}),
        ("ssd", {"softmax_loss"}),
        ("faster-rcnn", {"subsample", "best_boxes"}),
    ],
)
def test_the_work_moves_to_the_fused_operators(family, operators, monkeypatch):
    _, patched = twins(family)
    monkeypatch.setattr("torchvision.ops.boxes.batched_nms", None)
    monkeypatch.setattr("torchvision.ops.boxes._box_inter_union", None)
    images, targets = batch()
    with torch.autograd.profiler.profile() as profile:
        patched.train()(images, targets)
        patched.eval()(images)
    names = {event.name for event in profile.function_events}
    assert {f"anchorkit::{name}" for name in {"match_iou", "box_loss", "nms", *operators}} <= names
    assert "aten::meshgrid" not in names  # torchvision's anchors


def assign(model, changes):
    for path, value in changes.items():
        *parents, name = path.split(".")
        setattr(model.get_submodule(".".join(parents)), name, copy.deepcopy(value))


def moved_anchors(*shapes):
    generator = hosts.anchor_generator(*shapes)
    generator.cell_anchors = [
        1.13 * level + torch.tensor([3.5, -2, 3.5, -2]) for level in generator.cell_anchors
    ]
    return generator


SAMPLER = _utils.BalancedPositiveNegativeSampler
CHANGES = [
    ("retinanet", {"score_thresh": 0.02, "nms_thresh": 0.3}),
    ("retinanet", {"score_thresh": -1, "topk_candidates": 9, "detections_per_img": 1000}),
    ("retinanet", {"proposal_matcher": _utils.Matcher(0.6, 0.2, allow_low_quality_matches=False)}),
    ("retinanet", {"box_coder": _utils.BoxCoder((2, 3, 1, 0.5), bbox_xform_clip=0.3)}),
    ("retinanet", {"head.regression_head.box_coder": _utils.BoxCoder((5, 4, 3, 2))}),
    *[("retinanet", {"head.regression_head._loss_type": kind}) for kind in ("smooth_l1", "diou", "ciou")],
    (
        "retinanet",
        {"anchor_generator": hosts.anchor_generator(((9, 15, 21), (33,) * 3, (50, 70, 90)), (0.3, 3))},
    ),
    ("retinanet", {"anchor_generator": moved_anchors()}),
    (
        "retinanet",
        {"head.classification_head": hosts.lively(retinanet.RetinaNetClassificationHead(WIDTH, 6, 7))},
    ),
    ("fcos", {"score_thresh": 0.5, "nms_thresh": 0.3, "center_sampling_radius": 0.8}),
    ("fcos", {"score_thresh": -1, "topk_candidates": 9, "center_sampling_radius": math.inf}),
    ("fcos", {"anchor_generator": hosts.anchor_generator(((4,), (7,), (13,)), (1.0,))}),
    ("fcos", {"anchor_generator": moved_anchors(((5,), (9,), (20,)), (2.0,))}),
    ("ssd", {"score_thresh": 0.4, "nms_thresh": 0.2, "topk_candidates": 7, "detections_per_img": 9}),
    ("ssd", {"neg_to_pos_ratio": 7 / 3, "proposal_matcher": _utils.SSDMatcher(0.4)}),
    ("ssd", {"proposal_matcher": _utils.Matcher(0.6, 0.3, allow_low_quality_matches=True)}),
    ("ssd", {"box_coder": _utils.BoxCoder((4, 4, 2, 2))}),
    ("ssd", {"anchor_generator": DefaultBoxGenerator([[3], [1.5, 4], [2]], 0.1, 0.95, clip=False)}),
    ("faster-rcnn", {"roi_heads.detections_per_img": 3}),
    ("faster-rcnn", {"roi_heads.score_thresh": 0.26, "roi_heads.nms_thresh": 0.1}),
    ("faster-rcnn", {"roi_heads.proposal_matcher": _utils.Matcher(0.4, 0.1)}),
    ("faster-rcnn", {"roi_heads.box_coder": _utils.BoxCoder((1, 2, 3, 4))}),
    ("faster-rcnn", {"roi_heads.box_predictor": faster_rcnn.FastRCNNPredictor(16, CLASSES + 3)}),
    ("faster-rcnn", {"rpn.score_thresh": 0.8, "rpn.nms_thresh": 0.4, "rpn.min_size": 9}),
    ("faster-rcnn", {"rpn._pre_nms_top_n": {"training": 5, "testing": 8}}),
    ("faster-rcnn", {"rpn.proposal_matcher": _utils.Matcher(0.5, 0.45, allow_low_quality_matches=True)}),
    (
        "faster-rcnn",
        {"rpn.anchor_generator": moved_anchors(), "rpn.box_coder": _utils.BoxCoder((2, 2, 4, 4))},
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "changes"), CHANGES, ids=[f"{f}-{'-'.join(c)}" for f, c in CHANGES])
def test_a_change_after_patching_takes_effect(family, changes):
    stock, patched = twins(family)
    images, targets = batch()

    @torch.no_grad()
    def results(model):
        model = copy.deepcopy(model)
        return str((model.eval()(images), model.train()(images, targets)))

    before = results(patched)
    for model in (stock, patched):
        assign(model, changes)
    assert results(patched) != before
    assert_same(stock, patched)


def test_sizes_that_the_host_ignores_are_ignored():
    stock, patched = twins("retinanet")
    for model in (stock, patched):
        model.anchor_generator.sizes = ((5, 6),) * 3
    assert_same(stock, patched)


def test_a_backbone_with_one_map_and_no_padding():
    stock = hosts.build("retinanet", anchor_generator=AnchorGenerator(((20, 50),)), size_divisible=1)
    stock.backbone = nn.Conv2d(3, WIDTH, 11, 11)
    stock.score_thresh = 0.01
    patched = copy.deepcopy(stock)
    ak.patch(patched)
    images, targets = batch(counts=(5,))
    hosts.assert_same_step(stock, patched, images, targets)
    hosts.assert_same_detections(stock, patched, images)


@pytest.mark.parametrize("size", [(200, 328), (416, 152)])
def test_fcos_on_tiny_huge_nested_and_equal_boxes(size):
    stock, patched = twins("fcos", _skip_resize=True)
    random, extent = torch.Generator().manual_seed(0), torch.tensor(size[::-1])
    centres = torch.rand(120, 2, generator=random) * extent
    sides = 2 ** (9 * torch.rand(120, 1, generator=random) + torch.rand(120, 2, generator=random))
    loose = torch.cat([(centres - sides / 2).clamp(min=0), (centres + sides / 2).minimum(extent)], dim=1)
    # Edges and centres on the grid put distances at the very ends of the ranges and the radius.
    snapped = torch.cat([loose[:, :2] // 8 * 8, loose[:, 2:] // 8 * 8 + 8], dim=1)
    nearly_equal = torch.tensor([[20, 20, 60, 60.1], [20, 20, 60, 60], [20, 20, 60, 60], [0, 0, *extent]])
    targets = [
        {"boxes": boxes, "labels": torch.arange(len(boxes)) % CLASSES}
        for boxes in (loose, snapped, nearly_equal, loose[:0])
    ]
    hosts.assert_same_step(stock, patched, list(torch.rand(4, 3, *size, generator=random)), targets)


@pytest.mark.parametrize(
    ("family", "owner", "generator", "advice"),
    [
        (
            "faster-rcnn",
            "rpn",
            hosts.anchor_generator(ratios=(1, 2)),
            r"\[4, 4, 4\].*\[6, 6, 6\].*RPNHead\(8, 4\)",
        ),
        ("faster-rcnn", "rpn", AnchorGenerator(((16, 32),)), "1 levels, but the backbone gives 3 maps"),
        ("retinanet", "", hosts.anchor_generator(ratios=(1,)), r"RetinaNetHead\(8, 2, num_classes\)"),
        ("ssd", "", DefaultBoxGenerator([[2]] * 3), r"SSDHead\(\[8, 8, 8\], \[4, 4, 4\], num_classes\)"),
    ],
)
def test_a_generator_swapped_without_its_head_says_how_to_rebuild_it(family, owner, generator, advice):
    _, patched = twins(family)
    patched.get_submodule(owner).anchor_generator = generator
    with pytest.raises(ak.AnchorkitError, match=advice):
        patched(*batch())


@pytest.mark.slow
def test_the_real_ssdlite():
    torch.manual_seed(0)
    stock = ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=CLASSES)
    patched = copy.deepcopy(stock)
    ak.patch(patched)
    with torch.no_grad():
        inputs = batch(counts=(5, 3))
        torch.testing.assert_close(patched(*inputs), stock(*inputs), rtol=1e-5, atol=0)


@pytest.mark.parametrize("family", ["retinanet", "fcos", "ssd"])
@pytest.mark.parametrize("hooked", ["head", "head.classification_head"])
def test_a_hook_on_the_head_still_runs(family, hooked):
    def halve(module, inputs, outputs):
        return {key: value / 2 for key, value in outputs.items()} if hooked == "head" else outputs / 2

    stock, patched = twins(family)
    for model in (stock, patched):
        model.get_submodule(hooked).register_forward_hook(halve)
    assert_same(stock, patched)


def test_a_head_with_its_own_forward_still_runs():
    class Warmer(retinanet.RetinaNetClassificationHead):
        def forward(self, x):
            return super().forward(x) + 2

    stock, patched = twins("retinanet")
    for model in (stock, patched):
        model.head.classification_head.__class__ = Warmer
    assert_same(stock, patched)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_label_zero_means_what_it_means_to_the_framework(family):
    images, targets = batch()
    targets[0]["labels"][:2] = 0
    hosts.assert_same_step(*twins(family), images, targets)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_bad_targets_get_the_frameworks_own_errors(family):
    _, patched = twins(family)
    images, targets = batch()
    with pytest.raises(AssertionError, match="targets should not be none"):
        patched(images)
    with pytest.raises(AssertionError, match=r"shape \[N, 4\]"):
        patched(images, [target | {"boxes": torch.zeros(0)} for target in targets])
    targets[2]["boxes"][1] = torch.tensor([10, 10, 10, 50])
    with pytest.raises(AssertionError, match=r"positive height and width.*index 2"):
        patched(images, targets)


@pytest.mark.parametrize("family", ["retinanet", "ssd"])
def test_a_label_past_the_head_is_refused(family):
    images, targets = batch()
    targets[0]["labels"][0] = CLASSES
    with pytest.raises(ak.AnchorkitError, match="label 4, but the head's labels end at 3"):
        twins(family)[1](images, targets)


def test_regions_are_the_frameworks_and_their_sample_fills_its_budget():
    stock, patched = twins("faster-rcnn")
    targets = batch(counts=(30, 0, 2))[1]
    proposals = [target["boxes"] for target in batch(1, counts=(200, 90, 0))[1]]
    expected = stock.roi_heads.select_training_samples(proposals, targets)
    found = patched.roi_heads.select_training_samples(proposals, targets)
    torch.testing.assert_close(found[:3], expected[:3], rtol=0, atol=0)
    positive = torch.cat(expected[2]) > 0
    torch.testing.assert_close(torch.cat(found[3])[positive], torch.cat(expected[3])[positive])

    for model in (stock, patched):
        model.roi_heads.fg_bg_sampler = SAMPLER(32, 0.25)
        labels = model.roi_heads.select_training_samples(proposals, targets)[2]
        assert [(len(image), int((image > 0).sum())) for image in labels] == [(32, 8), (32, 0), (2, 2)]


@pytest.mark.slow
def test_the_rpns_sample_is_the_frameworks_size_and_uniform():
    stock, patched = twins("faster-rcnn", rpn_batch_size_per_image=16, rpn_positive_fraction=0.25)
    images, targets = stock.transform(*batch(counts=(6,)))
    features = {name: level.detach() for name, level in stock.backbone(images.tensors).items()}

    def pushes(rpn, draws):
        """For each draw, which way the loss pushes each anchor's logit: up for positives."""
        maps = []
        rpn.head.register_forward_hook(lambda module, inputs, outputs: maps.append(outputs[0]))
        losses = [rpn(images, features, targets)[1]["loss_objectness"] for _ in range(draws)]
        gradients = map(torch.autograd.grad, losses, maps)
        return -torch.stack([torch.cat([level.flatten() for level in draw]) for draw in gradients]).sign()

    drawn, theirs = pushes(patched.rpn, 100), pushes(stock.rpn, 1)
    for sample in (drawn, theirs):
        assert (sample > 0).sum(dim=1).eq(4).all()
        assert (sample < 0).sum(dim=1).eq(12).all()
    stock.rpn.fg_bg_sampler = SAMPLER(hosts.EVERY_ANCHOR, 0.5)
    positives = pushes(stock.rpn, 1)[0] > 0
    counts = (drawn > 0).sum(dim=0)[positives].float()
    assert counts.sum() == 400
    assert len(counts) > 4
    chi_square = ((counts - counts.mean()).square() / counts.mean()).sum()
    assert chi_square < len(counts) + 4 * (2 * len(counts)) ** 0.5


def test_the_box_heads_own_loss_is_torchvisions():
    model = hosts.build("faster-rcnn", box_batch_size_per_image=hosts.EVERY_ANCHOR)
    targets = batch(counts=(9, 0, 2))[1]
    proposals = [target["boxes"] for target in batch(1, counts=(80, 20, 50))[1]]
    _, _, labels, wanted = model.roi_heads.select_training_samples(proposals, targets)
    count = sum(map(len, labels))
    outputs = torch.randn(count, CLASSES).requires_grad_(), torch.randn(count, 4 * CLASSES).requires_grad_()
    expected = roi_heads.fastrcnn_loss(*outputs, labels, wanted)

    box_head = ak.recipe_from_model(model).box_head
    regions = box_head.sample(proposals, [{"boxes": t["boxes"], "labels": t["labels"] - 1} for t in targets])
    found = tuple(box_head.loss(*outputs, regions).values())
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(sum(terms), outputs) for terms in (found, expected)))
