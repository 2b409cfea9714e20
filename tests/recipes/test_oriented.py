"""The oriented presets and their parts, on cases that can be worked by hand."""

import math

import numpy as np
import pytest
import torch
from point_peers import predictions_of
from support.oriented_scenes import PRESETS, scene
from support.point_scenes import CLASSES, assert_same_training, gradients_of, outputs_for
from support.scenes import ONE_GRAPH, as_maps

import anchorkit as ak
from anchorkit.geometry.grid import Anchors

SIZE = 64, 128
# It covers the centres (12, 12) to (52, 52) of the finest cells, on the diagonal alone.
DIAGONAL = [32, 32, 60, 4, math.pi / 4]


def one_image(*boxes, **more):
    return [
        {"boxes": torch.tensor(boxes).float(), "labels": torch.zeros(len(boxes), dtype=torch.int64), **more}
    ]


def one_level(**keywords):
    recipe = ak.preset("yolov8-obb", num_classes=CLASSES, strides=[8], min_side=0, **keywords)
    return recipe, recipe.anchors((64, 64))


def training(recipe, targets, predictions_of=predictions_of):
    anchors = recipe.anchors(SIZE)
    outputs = outputs_for(recipe, anchors)
    terms = recipe.loss(predictions_of(outputs), anchors, targets)
    return terms, gradients_of(terms, outputs)


def test_the_coder_measures_along_the_boxs_own_axes():
    # At a right angle the box's width points down the screen. Its centre is 8 pixels below the anchor's.
    anchors, box = (
        Anchors.plain(torch.tensor([[16.0, 16, 24, 24]])),
        torch.tensor([[20, 28, 48, 16, math.pi / 2]]),
    )
    deltas = torch.tensor([[2, 1, 4, 1, math.pi / 2]])
    torch.testing.assert_close(ak.OrientedCoder().encode(box, anchors), deltas)
    torch.testing.assert_close(ak.OrientedCoder().decode(deltas, anchors), box)


@pytest.mark.parametrize(("angle", "decoded"), [(0.3, 0.3), (2.0, 2.0), (-1.0, math.pi - 1)])
def test_decoding_undoes_encoding_under_a_sigmoid(angle, decoded):
    coder, anchors = ak.OrientedCoder(16, "sigmoid"), Anchors.plain(torch.tensor([[16.0, 16, 24, 24]]))
    found = coder.decode(coder.encode(torch.tensor([[23, 18, 48, 16, angle]]), anchors), anchors)
    torch.testing.assert_close(found, torch.tensor([[23, 18, 48, 16, decoded]]), rtol=0, atol=1e-4)


def test_distances_that_sum_to_less_than_0_are_detected_as_the_rectangle_that_they_were_trained_as():
    recipe = ak.preset("yolo26-obb", num_classes=1, strides=[8])
    predictions = ak.Predictions(torch.ones(1, 1, 1), torch.tensor([[[-1.0, 1, -2, 1, 0]]]))
    [found] = recipe.detect(predictions, recipe.anchors((8, 8)))
    assert found["boxes"].tolist() == [[0, 4, 24, 16, 0]]


def test_a_thin_diagonal_box_holds_far_fewer_centres_than_its_window():
    recipe, anchors = one_level()
    targets = recipe.pack(anchors, one_image(DIAGONAL))
    windows = recipe.assigner.candidates(anchors, targets)
    diagonal = [9 * cell for cell in range(1, 7)]
    assert (windows.counts.item(), ak.Windows(windows.cells).counts.item()) == (6, 36)
    assert windows.marked(anchors, targets)[0].nonzero()[:, 0].tolist() == diagonal
    assert recipe.assign(anchors, targets).pairs[:, 1].tolist() == diagonal
    widened = ak.Windows.of_centres(anchors, targets, min_side=16)
    assert widened.counts.item() == 6 + 2 * 5  # with the two diagonals beside it
    assert (widened & windows).counts.item() == (ak.Windows(widened.cells) & windows).counts.item() == 6


def test_a_crowd_region_hides_only_the_anchors_whose_centres_it_holds():
    recipe, anchors = one_level()
    matched = recipe.assign(anchors, one_image(DIAGONAL, iscrowd=torch.tensor([1]))).matched[0]
    assert (matched == -2).nonzero()[:, 0].tolist() == [9 * cell for cell in range(1, 7)]
    assert matched.max() == -1


def test_the_account_goes_by_a_boxs_own_size_and_counts_one_that_is_dropped():
    recipe, anchors = one_level()
    account, targets = ak.Account(), one_image(DIAGONAL, [28, 28, 40, 1.9, 0])
    outputs = {key: output[:1] for key, output in outputs_for(recipe, anchors).items()}
    recipe.loss(predictions_of(outputs), anchors, targets, account=account)
    assert list(account.by_size) == ["8-16"]
    assert (account.overall.boxes, account.overall.without_positive, account.overall.positives) == (2, 1, 6)


@pytest.mark.parametrize("half_turns", [-1, 1, 2])
def test_half_turns_of_a_target_change_nothing(half_turns):
    recipe, targets = ak.preset("yolov8-obb", num_classes=CLASSES), scene("typical", SIZE)
    turn = torch.tensor([0, 0, 0, 0, half_turns * math.pi])
    turned = [target | {"boxes": target["boxes"] + turn} for target in targets]
    assert_same_training(*training(recipe, turned), *training(recipe, targets))


class OwnCoder(ak.OrientedCoder):
    """A subclass takes no fused kernel."""


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_a_users_own_coder_trains_as_the_fused_kernels_do(name):
    recipe, targets = ak.preset(name, num_classes=CLASSES), scene("typical", SIZE)
    own = recipe.replace(coder=OwnCoder(recipe.coder.bins, recipe.coder.angle))
    assert_same_training(*training(own, targets), *training(recipe, targets))


@pytest.mark.slow
def test_maps_and_separate_angles_give_what_flat_outputs_give():
    recipe, targets = ak.preset("yolov8-obb", num_classes=CLASSES), scene("crowded", SIZE)
    anchors = recipe.anchors(SIZE)

    def maps(outputs):
        return ak.Predictions.from_maps(
            *(as_maps(flat, anchors) for flat in outputs.values()), box_channels=65
        )

    def apart(outputs):
        return ak.Predictions(
            outputs["logits"], outputs["deltas"][..., :64], angles=outputs["deltas"][..., 64]
        )

    outputs = outputs_for(recipe, anchors)
    for layout in (maps, apart):
        assert_same_training(*training(recipe, targets, layout), *training(recipe, targets))
        found = recipe.detect(layout(outputs), anchors)
        torch.testing.assert_close(found, recipe.detect(predictions_of(outputs), anchors))


@pytest.mark.slow
def test_a_step_compiles_to_one_graph():
    recipe, targets = ak.preset("yolov8-obb", num_classes=CLASSES), scene("typical", SIZE)
    anchors = recipe.anchors(SIZE)
    outputs = outputs_for(recipe, anchors)
    loss = torch.compile(recipe.loss, fullgraph=ONE_GRAPH, backend="aot_eager")
    terms = loss(predictions_of(outputs), anchors, targets)
    assert_same_training(terms, gradients_of(terms, outputs), *training(recipe, targets))


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_free_outputs_trained_under_loss_come_back_from_detect(name):
    recipe, wanted = ak.preset(name, num_classes=CLASSES), torch.tensor([[60, 30, 56, 24, 0.6]])
    anchors = recipe.anchors(SIZE)
    logits = torch.full((1, len(anchors), CLASSES), -4.0, requires_grad=True)
    deltas = torch.tensor(recipe.coder.initial_deltas).repeat(1, len(anchors), 1).requires_grad_()
    second = ak.Predictions(logits, deltas) if recipe.one_to_one else None
    predictions = ak.Predictions(logits, deltas, one_to_one=second)
    optimiser = torch.optim.Adam([logits, deltas], lr=0.3, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 120)
    for _ in range(120):
        optimiser.zero_grad()
        sum(recipe.loss(predictions, anchors, one_image(*wanted.tolist()), progress=1).values()).backward()
        optimiser.step()
        schedule.step()
    found = recipe.detect(predictions, anchors)[0]
    assert ak.box_iou(found["boxes"][:1], wanted) > 0.95
    assert found["labels"][0] == 0


@pytest.mark.parametrize(
    ("box", "complaint"),
    [
        ([9, 9, 0, 9, 0], r"\[9.0, 9.0, 0.0, 9.0, 0.0\] has no area. Oriented boxes are"),
        ([9, 9, 9, -9, 1], "has no area"),
        ([9, 9, 9, 9, math.nan], "is not a finite box"),
        ([9, 9, 9, 9, math.inf], "is not a finite box"),
    ],
)
def test_a_bad_box_is_named(box, complaint):
    recipe, anchors = one_level()
    with pytest.raises(ak.AnchorkitError, match=f"Image 1, box 1: .*{complaint}"):
        recipe.assign(anchors, one_image(DIAGONAL) + one_image(DIAGONAL, box))


@pytest.mark.slow
@pytest.mark.parametrize("fast_device", ["triton"], indirect=True)
def test_bad_boxes_are_left_out_on_a_gpu(fast_device, monkeypatch):
    # As when the targets are on the device already, and the error comes at a later step.
    monkeypatch.setattr("anchorkit.assign.targets.check_targets", lambda *arguments: arguments[3])
    recipe, _ = one_level()
    anchors = recipe.anchors((64, 64), device=fast_device)
    outputs = {key: output[:1].to(fast_device) for key, output in outputs_for(recipe, anchors).items()}
    bad = one_image(DIAGONAL, [9, 9, 0, 9, 0], [30, 30, 30, 30, math.nan])
    terms, expected = (recipe.loss(predictions_of(outputs), anchors, t) for t in (bad, one_image(DIAGONAL)))
    torch.testing.assert_close(terms, expected)


def test_mixing_four_and_five_columns_says_which_is_which():
    (oriented, anchors), upright = one_level(), ak.preset("yolov8", strides=[8])
    with pytest.raises(ak.AnchorkitError, match=r"Image 1: .* Four columns are upright boxes"):
        oriented.pack(anchors, one_image(DIAGONAL) + one_image([1, 1, 9, 9]))
    with pytest.raises(ak.AnchorkitError, match=r"Image 0: .* Five columns are oriented .*yolov8-obb"):
        upright.pack(anchors, one_image(DIAGONAL))
    with pytest.raises(ak.AnchorkitError, match="upright boxes, but these packed targets are oriented"):
        upright.assign(anchors, oriented.pack(anchors, one_image(DIAGONAL)))
    assert oriented.pack(anchors, [{"boxes": torch.zeros(0, 4)}]).oriented_boxes.shape == (0, 5)


def test_a_resize_moves_oriented_boxes_and_brings_them_back():
    placement = ak.Letterbox((64, 64)).place([(64, 128), (32, 32)])
    boxes, images = np.array([[40, 20, 30, 10, 0.5]] * 2, np.float32), [0, 1]
    moved = placement.to_input(boxes, images)
    np.testing.assert_allclose(moved, [[20, 26, 15, 5, 0.5], [80, 40, 60, 20, 0.5]], rtol=1e-6)
    np.testing.assert_allclose(placement.to_original(moved, images), boxes, rtol=1e-6)
