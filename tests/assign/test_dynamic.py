"""Assigners that read predictions, by hand and on anchor boxes."""

import pytest
import torch
from support.scenes import awkward_targets, head_outputs, one_image, small_preset

import anchorkit as ak

SIZE = 16, 32  # two rows of four points, at x = 4, 12, 20, 28 and y = 4, 12


def predicting(recipe, boxes, device):
    """Return the anchors, and outputs that score 1/4 and decode to `boxes`, by anchor, or else to points."""
    anchors = recipe.anchors(SIZE, device=device)
    deltas = torch.zeros(1, len(anchors), 4, device=device)
    for anchor, box in boxes.items():
        chosen = anchors.take(torch.tensor([anchor], device=device))
        deltas[0, anchor] = recipe.coder.encode(torch.tensor([box], device=device).float(), chosen)
    return anchors, ak.Predictions(torch.full_like(deltas[..., :1], 0.25).logit(), deltas)


def test_a_contested_anchor_goes_to_the_best_box_that_holds_it_even_unpicked(device):
    assigner = ak.TaskAlignedAssigner(1, iou_kind="iou", iou_power=1, min_side=0)
    recipe = ak.preset("yolov8", num_classes=1, strides=[8], bins=1, assigner=assigner)
    # Boxes 0 and 1 hold only anchor 1, at IoU 1/4. Box 2 has 4/5 there, but picks anchor 2 for its IoU of 1.
    boxes = [8, 0, 12.1, 8], [11.9, 0, 16, 8], [8, 0, 28, 8]
    anchors, predictions = predicting(recipe, {1: [8, 0, 24, 8], 2: boxes[2]}, device)
    assignment = recipe.assign(anchors, one_image(*boxes), predictions)
    assert assignment.matched[0].tolist() == [-1, 2, 2, -1, -1, -1, -1, -1]
    assert assignment.quality[0, :3].tolist() == pytest.approx([0, 0.8, 1], abs=1e-6)


def test_simota_takes_as_many_anchors_as_its_ious_add_up_to(device):
    recipe = ak.preset("yolov8", num_classes=1, strides=[8], bins=1, assigner=ak.SimOTAAssigner())
    # IoUs of 1, 3/4 and 1/2 make k = 2.
    anchors, predictions = predicting(
        recipe, {0: [0, 0, 16, 8], 1: [0, 0, 16, 16], 5: [0, 0, 16, 12]}, device
    )
    assignment = recipe.assign(anchors, one_image([0, 0, 16, 16]), predictions)
    assert assignment.pairs[:, 1].tolist() == [1, 5]
    assert assignment.quality[0, [1, 5]].tolist() == [1, 0.75]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("retinanet", {"assigner": ak.TaskAlignedAssigner(13, 1, 6, "iou", 0), "criterion": ak.YoloV8Loss()}),
        ("yolov5", {"assigner": ak.SimOTAAssigner()}),
        ("yolov8", {"assigner": ak.ATSSAssigner(), "box_loss": ak.SquaredIoULoss()}),
        ("fcos", {"assigner": ak.SimOTAAssigner(), "border": ak.Border()}),
    ],
    ids=["tood", "yolov7", "atss-with-bins", "fcos-with-simota"],
)
def test_parts_swap_between_points_and_boxes(name, keywords, fast_device):
    recipe, size = small_preset(name, **keywords)
    anchors, targets = recipe.anchors(size, device=fast_device), awkward_targets((16, 0), size, 0)
    outputs = head_outputs(recipe, anchors, 2)

    def trained():
        terms = recipe.loss(ak.Predictions(**outputs), anchors, targets)
        matched = recipe.assign(anchors, targets, ak.Predictions(**outputs)).matched
        return matched, terms, torch.autograd.grad(sum(terms.values()), list(outputs.values()))

    found = trained()
    with ak.backend("reference"):
        expected = trained()
    assert (expected[0] >= 0).sum() > 3 and expected[1]["box"] > 0
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_a_subclass_that_overrides_assign_is_checked_again():
    class Careless(ak.IoUAssigner):
        def assign(self, anchors, targets, predictions, coder):
            return ak.Assignment(super().assign(anchors, targets, predictions, coder).matched + 5)

    recipe, size = small_preset("retinanet", assigner=Careless())
    with pytest.raises(ak.AnchorkitError, match="which that image does not have"):
        recipe.assign(recipe.anchors(size), one_image([10, 10, 50, 50]))


def test_two_heads_need_two_sets_of_predictions():
    recipe, size = small_preset("yolo26")
    anchors = recipe.anchors(size)
    with pytest.raises(ak.AnchorkitError, match="trains two heads"):
        recipe.loss(ak.Predictions(**head_outputs(recipe, anchors, 1)), anchors, one_image())
