"""Steering and ignore regions, against Ultralytics' dense loss with the same rule written in by hand."""

import copy

import pytest
import torch
from interop.patching.ultralytics.tiny_yolo import (
    SIZE,
    assert_same_step,
    batch_of,
    needs_yolo26,
    step,
    tiny_model,
)
from torch.utils._pytree import tree_leaves, tree_map_only

import anchorkit as ak
from anchorkit.interop.patching.ultralytics.model import current_plan, steer
from anchorkit.interop.patching.ultralytics.plan import Share
from anchorkit.interop.patching.ultralytics.reading import head_criteria, read_outputs

FOUR_LEVELS = 4, 8, 16, 32
REGION = 130.0, 10, 250, 110
OBJECTS = [
    {"boxes": torch.tensor([[10.0, 10, 60, 70], [70, 50, 110, 120]]), "labels": torch.tensor([0, 1])},
    {"boxes": torch.tensor([[150.0, 30, 200, 80]]), "labels": torch.tensor([1])},
]


def with_region(image):
    targets = copy.deepcopy(OBJECTS)
    targets[image]["boxes"] = torch.cat([torch.tensor([REGION]), targets[image]["boxes"]])
    targets[image]["labels"] = torch.cat([torch.tensor([2]), targets[image]["labels"]])
    return batch_of(targets)


def points_in_region():
    levels = [
        torch.cartesian_prod(*((torch.arange(side // stride) + 0.5) * stride for side in SIZE))
        for stride in (8, 16, 32)
    ]
    y, x = torch.cat(levels).T
    return (x > REGION[0]) & (x < REGION[2]) & (y > REGION[1]) & (y < REGION[3])


def patched_model(share, options=None, **keywords):
    """Return a patched model of which our kernels run `share`, though its loss is the stock one."""
    model = tiny_model(**keywords)
    model.criterion = model.init_criterion()
    for head in head_criteria(model.criterion).values():
        if share is Share.ASSIGNMENT:
            head.bce.pos_weight = torch.ones(3)
        elif share is Share.NOTHING:
            head.assigner.iou_calculation = head.assigner.iou_calculation
    ak.patch(model, **options or {})
    assert current_plan(model).share is share
    return model


every_share = pytest.mark.parametrize("share", Share, ids=lambda share: share.name)
both_families = pytest.mark.parametrize("yolo26", [False, pytest.param(True, marks=needs_yolo26)])


@every_share
@both_families
@pytest.mark.parametrize("image", [0, 1], ids=["an empty region", "an object in the region"])
def test_with_a_region_the_loss_is_the_dense_one_without_its_background(share, yolo26, image):
    def leave_out_background(module, inputs, losses):
        left_out = torch.zeros(losses.shape[:2], dtype=torch.bool)
        left_out[image] = points_in_region() & (inputs[1][image].sum(dim=1) == 0)
        return losses * ~left_out[..., None]

    reference = tiny_model(yolo26=yolo26)
    reference.criterion = reference.init_criterion()
    for head in head_criteria(reference.criterion).values():
        head.bce.register_forward_hook(leave_out_background)
    model = patched_model(share, {"ignore": ["Ignored Region"]}, yolo26=yolo26)
    assert_same_step(step(model, with_region(image)), step(reference, batch_of(OBJECTS)))
    assert {name: count.boxes for name, count in ak.account(model).by_class.items()} == {"red": 1, "=blue": 2}


@every_share
@pytest.mark.parametrize("training", [True, False])
def test_the_gradient_inside_a_region_is_zero(share, training):
    model = copy.deepcopy(patched_model(share, {"ignore": [2]}))  # The EMA is such a copy.
    batch = with_region(0)
    preds = tree_map_only(torch.Tensor, lambda output: output.detach().requires_grad_(), model(batch["img"]))
    model.train(training).loss(batch, preds)[0].sum().backward()
    assert any(leaf.grad is not None for leaf in tree_leaves(preds))
    gradients = tree_map_only(torch.Tensor, lambda leaf: leaf if leaf.grad is None else leaf.grad, preds)
    gradients = read_outputs(gradients, 3, 16, False).predictions
    inside = points_in_region()
    assert not gradients.logits[0, inside].any()
    assert not gradients.deltas[0, inside].any()
    assert gradients.logits[0, ~inside].all()
    assert gradients.logits[1].all()


def test_a_loss_that_cannot_leave_regions_out_is_an_error():
    model = patched_model(Share.EVERYTHING, {"ignore": "ignored-region"})
    model.criterion.bce.reduction = "sum"
    with pytest.raises(ak.AnchorkitError, match=r"ignore= cannot be applied.*reduction='none'"):
        model(with_region(0))


@pytest.mark.parametrize(
    ("head", "options", "complaint"),
    [
        (
            "Detect",
            {"ignore": ["ignore-regions"]},
            "no class 'ignore-regions'.*Did you mean 'ignored-region'",
        ),
        ("Detect", {"ignore": [3]}, "no class 3"),
        ("Detect", {"ignore": [0, 1, 2]}, "names every class"),
        ("Detect", {"ignore": True}, "must be a list of class names"),
        ("Detect", {"steer": "no"}, "must be True or False"),
        ("Segment", {"ignore": [2]}, "trains masks or keypoints"),
    ],
)
def test_bad_options_are_refused(head, options, complaint):
    with pytest.raises(ak.AnchorkitError, match=complaint):
        ak.patch(tiny_model(head), **options)


def test_options_last_until_they_are_given_again():
    model, batch = patched_model(Share.EVERYTHING, {"ignore": [2]}), with_region(0)
    for options, boxes in (({}, 3), ({"ignore": []}, 4)):
        ak.patch(model, **options)
        ak.account(model).reset()
        model(batch)
        assert ak.account(model).overall.boxes == boxes


@every_share
@both_families
def test_steering_equals_the_dense_loss_with_small_boxes_kept_to_the_new_level(share, yolo26):
    finest = SIZE[0] * SIZE[1] // 16

    def keep_to_finest(select, points, boxes, *others):
        candidates = select(points, boxes, *others)
        for row, (left, top, right, bottom) in zip(
            candidates.flatten(0, 1), boxes.flatten(0, 1), strict=True
        ):
            if (right - left) * (bottom - top) < 16 * 16 and row[:finest].any():
                row[finest:] = 0
        return candidates

    reference, batch = tiny_model(strides=FOUR_LEVELS, yolo26=yolo26), batch_of("crowded")
    unsteered = step(reference, batch)
    for head in head_criteria(reference.criterion).values():
        select = head.assigner.select_candidates_in_gts
        head.assigner.select_candidates_in_gts = lambda *inputs, select=select: keep_to_finest(
            select, *inputs
        )
    expected = step(reference, batch)
    assert not torch.allclose(expected[0], unsteered[0], rtol=1e-3)

    model = patched_model(share, strides=FOUR_LEVELS, yolo26=yolo26)
    steer(model, 4)
    assert_same_step(step(model, batch), expected)
    steer(model, None)
    assert_same_step(step(model, batch), unsteered)


@every_share
def test_a_box_with_no_candidate_on_the_new_level_keeps_its_others(share):
    # This box holds the centre (12, 12) of stride 8, and none of stride 4's, which are at 10 and 14.
    box = {"boxes": torch.tensor([[10.25, 10.25, 13.75, 13.75]]), "labels": torch.tensor([0])}
    model = patched_model(share, strides=FOUR_LEVELS)
    model.criterion.assigner.stride = [1, 1, 1, 1]  # So that no release widens the box.
    model.criterion.assigner.stride_val = 1
    steer(model, 4)
    model(batch_of([box, box]))
    assert ak.account(model).overall.without_positive == 0
