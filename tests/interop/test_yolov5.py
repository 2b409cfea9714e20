"""`interop.yolov5` against recordings of YOLOv5, and against the live code where it is installed."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import anchorkit as ak
from anchorkit.interop.yolov5 import ComputeLoss, non_max_suppression

ROOT = Path(__file__).parents[2]
LOADER = runpy.run_path(str(ROOT / "benchmarks/yolov5_peer.py"))
stand_in_model, SHAPES = LOADER["stand_in_model"], LOADER["SHAPES"]
RECORDINGS = sorted((ROOT / "tests/vectors").glob("yolov5-*.npz"))
P6_SHAPES = (*SHAPES, ((200.5, 90.25), (301.7, 250.1), (420, 400)))


@pytest.fixture(scope="module")
def peer():
    try:
        return LOADER["load_peer"]()
    except ModuleNotFoundError as error:
        pytest.skip(str(error))


def recordings(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def load(path):
    with np.load(path, allow_pickle=False) as arrays:
        return {key: torch.from_numpy(arrays[key]) for key in arrays if key != "config"}


def as_maps(recorded, prefix=""):
    """Return recorded (B, A, ...) arrays as YOLOv5's (B, 3, H, W, 5 + C) maps."""
    deltas, objectness, logits = (recorded[prefix + key] for key in ("deltas", "objectness", "logits"))
    grids = recorded["grid_sizes"].tolist()
    levels = torch.cat([deltas, objectness[..., None], logits], dim=2).split([3 * h * w for h, w in grids], 1)
    return [
        level.unflatten(1, (*grid, 3)).permute(0, 3, 1, 2, 4).contiguous()
        for level, grid in zip(levels, grids, strict=True)
    ]


def assert_gradients(found, expected):
    largest = max(float(level.abs().max()) for level in expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-5 * largest)


@recordings([path for path in RECORDINGS if "nooverlap" not in path.stem])
def test_the_recorded_losses_and_gradients(path):
    recorded = load(path)
    maps, rows = [level.requires_grad_() for level in as_maps(recorded)], []
    for image in range(2):
        near, far = recorded[f"boxes_{image}"].split(2, dim=1)
        boxes = torch.cat([(near + far) / 2, far - near], dim=1) / recorded["image_size"].flip(0).repeat(2)
        labels = recorded[f"labels_{image}"][:, None]
        rows.append(torch.cat([torch.full_like(labels, image), labels, boxes], dim=1))

    total, terms = ComputeLoss(stand_in_model(3))(maps, torch.cat(rows))
    expected = torch.stack([recorded[f"loss_{name}"] for name in ("box", "obj", "cls")])
    torch.testing.assert_close(terms, expected / 2, rtol=1e-5, atol=0)
    torch.testing.assert_close(total, expected.sum()[None], rtol=1e-5, atol=0)
    assert not terms.requires_grad
    assert_gradients(list(torch.autograd.grad(total, maps)), as_maps(recorded, "grad_"))


@recordings(RECORDINGS)
def test_the_recorded_detections(path):
    recorded = load(path)
    near, far = recorded["anchors"].split(2, dim=1)
    strides = torch.tensor([8, 16, 32]).repeat_interleave(3 * recorded["grid_sizes"].prod(dim=1))[:, None]
    shift, scale = (2 * recorded["deltas"].sigmoid()).split(2, dim=2)
    scores = torch.cat([recorded["objectness"][..., None], recorded["logits"]], dim=2).sigmoid()
    decoded = torch.cat([(near + far) / 2 + (shift - 1) * strides, scale**2 * (far - near), scores], dim=2)

    for image, found in enumerate(non_max_suppression(decoded)):
        torch.testing.assert_close(found[:, :4], recorded[f"det_boxes_{image}"], rtol=0, atol=1e-3)
        torch.testing.assert_close(found[:, 4], recorded[f"det_scores_{image}"], rtol=0, atol=1e-6)
        assert torch.equal(found[:, 5], recorded[f"det_labels_{image}"].float())


def random_step(seed=0, classes=3, levels=3, count=60):
    """Return the maps of three 128 × 192 images, and targets for two of them, in no order."""
    torch.manual_seed(seed)
    shapes = [(3, 3, 16 >> level, 24 >> level, 5 + classes) for level in range(levels)]
    columns = torch.randint(2, (count, 1)) * 2, torch.randint(classes, (count, 1)), torch.rand(count, 2)
    targets = torch.cat([*columns, torch.rand(count, 2) ** 2], dim=1)
    return [torch.randn(shape, requires_grad=True) for shape in shapes], targets


def assert_same_loss(ours, theirs, maps, targets):
    found, expected = ours(maps, targets), theirs(maps, targets)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=0)
    assert_gradients(*(torch.autograd.grad(total, maps) for total, _ in (found, expected)))


DEGENERATE = torch.tensor(
    [
        [0, 1, 0.3, 0.4, 0.0, 0.2],
        [0, 2, 1.0, 1.0, 0.0, 0.0],
        [1, 0, 0.7, 0.2, 1e-9, 0.3],
        [1, 0, torch.nan, 0.2, torch.nan, 0.3],
    ]
)


@pytest.mark.parametrize(
    ("hyperparameters", "attributes"),
    [
        ({}, {}),
        ({"box": 0.1, "obj": 0.7, "cls": 0.3, "anchor_t": 2.91}, {}),
        ({"cls_pw": 0.63, "obj_pw": 1.9, "label_smoothing": 0.1}, {}),
        ({"fl_gamma": 1.5, "cls_pw": 2.0, "label_smoothing": 0.2}, {}),
        ({}, {"gr": 0.4}),
        ({}, {"sort_obj_iou": True}),
        ({"fl_gamma": 0.5}, {"sort_obj_iou": True, "gr": 0.0, "balance": [1.0, 2.0, 3.0]}),
    ],
    ids=str,
)
def test_the_loss_under_each_option(peer, hyperparameters, attributes):
    losses = [make(stand_in_model(3, **hyperparameters)) for make in (ComputeLoss, peer.ComputeLoss)]
    for loss in losses:
        vars(loss).update(attributes)
    assert_same_loss(*losses, *random_step())


@pytest.mark.parametrize(("classes", "shapes"), [(3, SHAPES), (1, SHAPES), (3, P6_SHAPES), (3, SHAPES[:2])])
def test_autobalance_and_other_heads(peer, classes, shapes):
    model = stand_in_model(classes, shapes)
    ours, theirs = ComputeLoss(model, autobalance=True), peer.ComputeLoss(model, autobalance=True)
    for seed, count in enumerate([40, 0, 1]):
        assert_same_loss(ours, theirs, *random_step(seed, classes, len(shapes), count))
        assert ours.balance == pytest.approx(theirs.balance, rel=1e-8)


def test_centres_on_the_edges_of_cells_and_of_the_image(peer):
    maps, targets = random_step(count=400)
    half_cells = torch.tensor([48, 32])
    targets[:, 2:4] = (targets[:, 2:4] * half_cells).round() / half_cells
    targets[:, 4:] = torch.minimum(targets[:, 4:], 2 * targets[:, 2:4]).clamp(min=0.02)
    model = stand_in_model(3)
    with pytest.warns(RuntimeWarning, match="has no area"):
        assert_same_loss(ComputeLoss(model), peer.ComputeLoss(model), maps, torch.cat([targets, DEGENERATE]))


@pytest.mark.parametrize("name", ["BCEcls", "BCEobj", "cp", "build_targets"])
def test_a_replaced_member_of_yolov5s_class_is_refused(name):
    changed = ComputeLoss(stand_in_model(3))
    setattr(changed, name, print)
    subclass = type("Own", (ComputeLoss,), {name: print})
    for loss in changed, subclass(stand_in_model(3)):
        with pytest.raises(ak.AnchorkitError, match=f"{name} has been set"):
            loss(*random_step())


def test_anchors_that_change_after_the_loss_was_made_are_followed(peer):
    model = stand_in_model(3)
    losses = ComputeLoss(model), peer.ComputeLoss(model)
    model.model[-1].anchors[:] *= 1.7  # as AutoAnchor writes them
    assert_same_loss(*losses, *random_step())
    for loss in losses:
        loss.anchors = loss.anchors / 3
    assert_same_loss(*losses, *random_step())


def test_degenerate_labels_match_nothing_and_give_one_warning(recwarn):
    loss, (maps, targets) = ComputeLoss(stand_in_model(3)), random_step()
    torch.testing.assert_close(loss(maps, torch.cat([DEGENERATE, targets])), loss(maps, targets))
    torch.testing.assert_close(loss(maps, DEGENERATE), loss(maps, targets[:0]))
    [warning] = recwarn
    assert warning.message.args[0].startswith("Image 0, box 0: ")


def test_the_best_iou_and_the_iou_share_set_the_objectness_target():
    """One anchor, whose zero outputs decode to itself, and two concentric boxes of IoU 1 and ¼."""
    loss = ComputeLoss(stand_in_model(1, [[(8, 8)]]))
    maps = [torch.zeros(1, 1, 1, 1, 6, requires_grad=True)]
    targets = torch.tensor([[0, 0, 0.5, 0.5, 1, 1], [0, 0, 0.5, 0.5, 0.5, 0.5]])
    for loss.sort_obj_iou, loss.gr, target in [(False, 1, 0.25), (True, 1, 1), (False, 0.5, 0.625)]:
        gradient = torch.autograd.grad(loss(maps, targets)[0], maps)[0][..., 4]
        assert float(gradient) == pytest.approx(4 * (0.5 - target), abs=1e-5)


def test_a_wrapped_model_and_half_precision():
    model = nn.DataParallel(stand_in_model(3))
    model.hyp = vars(model.module).pop("hyp")  # train.py sets it on the wrapper
    loss, (maps, targets) = ComputeLoss(model), random_step()
    halves = [level.half() for level in maps]
    torch.testing.assert_close(loss(halves, targets), loss([level.float() for level in halves], targets))


def test_bad_input_to_the_loss():
    with pytest.raises(ak.AnchorkitError, match=r"model\.hyp lacks anchor_t"):
        ComputeLoss(nn.Linear(1, 1))
    loss, (maps, _) = ComputeLoss(stand_in_model(3)), random_step()
    for row, reason in [
        ([0, 0.5, 0.5, 0.2, 0.2], r"must be \(N, 6\)"),
        ([3, 0, 0.5, 0.5, 0.2, 0.2], "image 3 of a batch of 3"),
        ([2, 3, 0.5, 0.5, 0.2, 0.2], "Image 2, box 0: label 3"),
    ]:
        with pytest.raises(ak.AnchorkitError, match=reason):
            loss(maps, torch.tensor([row]))


def random_outputs(classes=4, coefficients=0):
    torch.manual_seed(0)
    outputs = torch.rand(3, 500, 5 + classes + coefficients)
    outputs[..., :4] = outputs[..., :4] * torch.tensor([200, 200, 60, 60]) + 10
    outputs[1, :, 4] = 0
    return outputs


KNOWN = [torch.tensor([[2, 50.0, 60, 30, 20]]), torch.tensor([[1, 90.0, 80, 25, 40]]), torch.zeros(0, 5)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"conf_thres": 0.001, "iou_thres": 0.6, "multi_label": True},
        {"classes": [0, 3], "max_det": 7},
        {"classes": 2, "multi_label": True},
        {"agnostic": True, "iou_thres": 0.2},
        {"labels": KNOWN, "multi_label": True},
        {"nm": 3, "labels": KNOWN},
        {"nm": 3, "multi_label": True, "agnostic": True},
        {"conf_thres": 1},
    ],
    ids=lambda options: "-".join(options),
)
def test_nms_under_each_option(peer, options):
    outputs = random_outputs(coefficients=options.get("nm", 0))
    before = outputs.clone()
    found = non_max_suppression((outputs, None), **options)
    assert torch.equal(outputs, before)
    torch.testing.assert_close(found, peer.non_max_suppression(outputs, **options), rtol=0, atol=0)


def test_nms_by_hand():
    rows = [
        [20, 20, 10, 10, 0.5, 0.9, 0.6, 8],
        [21, 20, 10, 10, 1.0, 0.1, 0.8, 4],
        [20, 21, 10, 10, 0.2, 1.0, 1.0, 2],
    ]
    first, second = [16, 15, 26, 25, 0.8, 1, 4], [15, 15, 25, 25, 0.45, 0, 4]
    for options, expected in [
        ({}, [first, second]),
        ({"agnostic": True}, [first]),
        ({"classes": [0]}, [second]),
        ({"multi_label": True, "iou_thres": 0.9}, [first, second, [15, 15, 25, 25, 0.3, 1, 4]]),
        ({"labels": [torch.tensor([[1, 21, 20, 10, 10]])]}, [[16, 15, 26, 25, 1, 1, 0], second]),
    ]:
        found = non_max_suppression(torch.tensor([rows]), nm=1, **options)
        torch.testing.assert_close(found, [torch.tensor(expected)])


def test_only_each_images_best_30000_candidates_reach_nms():
    outputs = torch.tensor([50.0, 50, 10, 10, 0.9, 1]).repeat(2, 30_001, 1)
    outputs[0, 7] = outputs[1, 9] = torch.tensor([200, 200, 10, 10, 0.5, 1])
    outputs[1, 0, 4] = 0
    assert [len(rows) for rows in non_max_suppression(outputs)] == [1, 2]


def test_nms_gives_float32_rows_that_callers_may_scale_in_place():
    found = non_max_suppression(random_outputs().half().requires_grad_())
    assert [(rows.dtype, rows.shape[1], len(rows) > 0) for rows in found] == [
        (torch.float32, 6, filled) for filled in (True, False, True)
    ]
    last = found[2].clone()
    found[0][:, :4] *= 2
    assert torch.equal(found[2], last)


def test_bad_input_to_nms():
    with pytest.raises(ak.AnchorkitError, match="score_threshold cannot be 25"):
        non_max_suppression(random_outputs(), conf_thres=25)
    with pytest.raises(ak.AnchorkitError, match=r"\(B, A, 5 \+ classes \+ 32\)"):
        non_max_suppression(random_outputs(), nm=32)
