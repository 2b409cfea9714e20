"""The families with anchor points, beside live torchvision, YOLOX and Ultralytics."""

import pytest
import torch
from point_peers import PEERS, Ultralytics, YoloX, predictions_of
from support.point_scenes import (
    CASES,
    CLASSES,
    assert_same_detections,
    assert_same_training,
    gradients_of,
    outputs_for,
    scene,
)

import anchorkit as ak

pytestmark = pytest.mark.filterwarnings("ignore:.*autocast.*:FutureWarning")
# Ultralytics takes boxes as fractions of the input, which only a power of two gives back exactly.
SIZE, LARGE = (128, 256), (512, 1024)


def compare(recipe, peer, case, size, **keywords):
    anchors, targets = recipe.anchors(size), scene(case, size)
    outputs = outputs_for(recipe, anchors)
    terms, expected = (
        recipe.loss(predictions_of(outputs), anchors, targets, **keywords),
        peer.loss(outputs, targets),
    )
    assert_same_training(terms, gradients_of(terms, outputs), expected, gradients_of(expected, outputs))


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize(
    ("case", "size"), [*((case, SIZE) for case in CASES), ("extreme", LARGE), ("crowded", (352, 224))]
)
def test_losses_and_gradients(name, case, size):
    compare(ak.preset(name, num_classes=CLASSES), PEERS[name](CLASSES, size), case, size)


@pytest.mark.parametrize("name", PEERS)
@pytest.mark.parametrize("size", [(160, 224), LARGE])
def test_detections(name, size):
    recipe = ak.preset(name, num_classes=CLASSES)
    anchors = recipe.anchors(size)
    outputs = {key: output.detach() for key, output in outputs_for(recipe, anchors).items()}
    with torch.no_grad():
        expected = PEERS[name](CLASSES, size).detect(outputs)
    assert_same_detections(recipe.detect(predictions_of(outputs), anchors), expected)


def test_yolox_with_l1():
    compare(ak.preset("yolox", num_classes=CLASSES, l1_weight=1), YoloX(CLASSES, SIZE, True), "typical", SIZE)


def test_yolov8_with_a_stride_4_level():
    strides = 4, 8, 16, 32
    recipe = ak.preset("yolov8", num_classes=CLASSES, strides=strides, min_side=8)
    compare(recipe, Ultralytics(CLASSES, SIZE, strides=strides), "extreme", SIZE)


@pytest.mark.parametrize("epoch", [1, 4])
def test_yolo26_moves_its_heads_weights_by_epoch(epoch):
    peer = PEERS["yolo26"](CLASSES, SIZE)
    for _ in range(epoch):
        peer.criterion.update()
    compare(ak.preset("yolo26", num_classes=CLASSES), peer, "typical", SIZE, progress=epoch / 4)


@pytest.mark.parametrize("case", ["crowded", "extreme"])
def test_candidates_are_ultralytics_own(case):
    recipe, targets = ak.preset("yolov8", num_classes=CLASSES), scene(case, SIZE)
    anchors = recipe.anchors(SIZE)
    pairs, centres = recipe.assign(anchors, targets).pairs, (anchors.boxes[:, :2] + anchors.boxes[:, 2:]) / 2
    assigner = Ultralytics(CLASSES, SIZE).criterion.assigner
    for image, target in enumerate(targets):
        boxes = target["boxes"][None]
        expected = assigner.select_candidates_in_gts(centres, boxes, torch.ones_like(boxes[..., :1]))[0]
        assert torch.equal(pairs[pairs[:, 0] == image][:, [2, 1]], expected.nonzero())
