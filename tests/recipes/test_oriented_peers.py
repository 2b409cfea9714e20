"""The oriented presets, beside the live criteria of Ultralytics' YOLO11n-obb and YOLO26n-obb."""

import functools

import pytest
import torch
from oriented_peer import UltralyticsObb
from point_peers import predictions_of
from support.oriented_scenes import CASES, PRESETS, scene
from support.point_scenes import CLASSES, assert_same_training, gradients_of, outputs_for

import anchorkit as ak

pytestmark = pytest.mark.slow
# Ultralytics takes boxes as fractions of the input, which only a power of two gives back exactly.
SIZE, LARGE = (128, 256), (512, 1024)


@functools.cache
def peer_of(name):
    return UltralyticsObb(name, CLASSES)


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize(("case", "size"), [*((case, SIZE) for case in CASES), ("extreme", LARGE)])
def test_losses_and_gradients(name, case, size):
    recipe, targets = ak.preset(name, num_classes=CLASSES), scene(case, size)
    anchors = recipe.anchors(size)
    outputs = outputs_for(recipe, anchors)
    terms = recipe.loss(predictions_of(outputs), anchors, targets)
    expected = peer_of(name).loss(outputs, targets, size)
    assert_same_training(terms, gradients_of(terms, outputs), expected, gradients_of(expected, outputs))


def test_a_whole_network_gets_the_same_gradients_from_its_separate_angles():
    peer, targets = peer_of("yolov8-obb"), scene("typical", SIZE)
    recipe = ak.preset("yolov8-obb", num_classes=CLASSES, angle="radians")
    head = peer.model.train()(torch.rand(2, 3, *SIZE, generator=torch.Generator().manual_seed(0)))
    predictions = ak.Predictions(head["scores"].mT, head["boxes"].mT, angles=head["angle"][:, 0])
    outputs = {key: head[key] for key in ("scores", "boxes", "angle")}
    terms = recipe.loss(predictions, recipe.anchors(SIZE), targets)
    expected = peer.loss_of_heads(head, targets, SIZE)
    assert_same_training(terms, gradients_of(terms, outputs), expected, gradients_of(expected, outputs))


@pytest.mark.parametrize("case", ["crowded", "extreme", "range-ends", "on-centres"])
def test_candidates_are_ultralytics_own(case):
    recipe, targets = ak.preset("yolov8-obb", num_classes=CLASSES, drop_below=0), scene(case, SIZE)
    anchors = recipe.anchors(SIZE)
    pairs, centres = recipe.assign(anchors, targets).pairs, (anchors.boxes[:, :2] + anchors.boxes[:, 2:]) / 2
    assigner = peer_of("yolov8-obb").criterion.assigner
    for image, target in enumerate(targets):
        boxes = target["boxes"][None]
        expected = assigner.select_candidates_in_gts(centres, boxes, torch.ones_like(boxes[..., :1]))[0]
        assert torch.equal(pairs[pairs[:, 0] == image][:, [2, 1]], expected.nonzero())
