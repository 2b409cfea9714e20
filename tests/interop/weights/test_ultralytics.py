"""An Ultralytics model, live or from its files, predicts what `YOLO.predict` does."""

import copy

import numpy as np
import pytest
import torch
from support import ultralytics_models
from support.detections import assert_same_detections

import anchorkit as ak

YOLO = pytest.importorskip("ultralytics").YOLO
# It is enlarged twice, which every build of OpenCV rounds alike when the pixels are multiples of 16.
PHOTO = 16 * np.random.default_rng(0).integers(0, 16, (35, 64, 3), np.uint8)
TWO_HEADS = ultralytics_models.TINY | {"end2end": True, "reg_max": 1}


def assert_predicts_alike(model, theirs, **options):
    [result] = theirs.predict(PHOTO[..., ::-1], conf=1e-4, max_det=10, **options)
    boxes = result.boxes[(result.boxes.xywh[:, 2:] > 0).all(dim=1)]
    [found] = model.predict(PHOTO, score_threshold=1e-4, max_detections=10)
    assert len(boxes) > 3
    expected = {"boxes": boxes.xyxy, "scores": boxes.conf, "labels": boxes.cls}
    assert_same_detections(found, expected, pixels=0.05, score=1e-4, capped=True)


@pytest.mark.slow
@pytest.mark.parametrize(("config", "task"), [("yolo11n.yaml", "detect"), ("yolo26n-seg.yaml", "segment")])
def test_a_run_folder_predicts_as_yolo_does(config, task, tmp_path):
    network = ultralytics_models.build(config)
    for branch in network.model[-1].cv2:  # Otherwise every box would cover the whole photo.
        bins = branch[-1].bias.detach().view(4, -1)
        bins -= torch.arange(bins.shape[1])
    network.end2end = "26" in config  # Validation in training can leave this set. YOLO.predict ignores it.
    file = ultralytics_models.save(network, tmp_path / "train/weights/best.pt", imgsz=120, task=task)
    model = ak.load_model(tmp_path / "train")
    assert (model.trainer, model.source, model.class_names) == ("ultralytics", file, ("cat", "dog"))
    assert model.recipe.resize.input_size == (128, 128) and not model.merges_classes
    assert_predicts_alike(model, YOLO(file))
    with pytest.raises(ak.AnchorkitError, match="multiples of 32"):
        model.predict(PHOTO, image_size=200)


def test_a_checkpoint_with_only_its_one_to_one_head_needs_no_nms(tmp_path):
    network = ultralytics_models.build(TWO_HEADS)
    network.end2end = True
    file = ultralytics_models.save(network.fuse(verbose=False), tmp_path / "best.pt", imgsz=128)
    model = ak.load_model(file)
    assert model.recipe.nms is None
    assert_predicts_alike(model, YOLO(file))


@pytest.mark.slow
@pytest.mark.parametrize("nms", [None, False])
def test_a_live_model_predicts_with_the_head_that_it_is_set_to(nms, tmp_path):
    theirs = YOLO(
        ultralytics_models.save(ultralytics_models.build(TWO_HEADS), tmp_path / "best.pt", imgsz=128)
    )
    theirs.model.end2end = nms is False
    fused = copy.deepcopy(theirs)
    fused.fuse()
    for live in (theirs, fused):
        model = ak.load_model(live)
        assert (model.trainer, model.source) == ("ultralytics", None)
        assert_predicts_alike(model, theirs, nms=nms)


@pytest.mark.slow
def test_a_single_class_checkpoint_says_that_it_merges_classes(tmp_path):
    from ultralytics.nn.tasks import DetectionModel

    network = DetectionModel(copy.deepcopy(ultralytics_models.TINY), nc=1, verbose=False)
    assert ak.load_model(
        ultralytics_models.save(network, tmp_path / "best.pt", single_cls=True)
    ).merges_classes


@pytest.mark.parametrize(("config", "preset"), [(ultralytics_models.TINY, "yolov8"), (TWO_HEADS, "yolo26")])
def test_the_recipe_of_a_checkpoint(config, preset, tmp_path):
    file = ultralytics_models.save(ultralytics_models.build(config), tmp_path / "best.pt", imgsz=640)
    assert ak.load_recipe(file) == ak.preset(preset, num_classes=2)
