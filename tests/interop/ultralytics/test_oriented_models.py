"""Ultralytics' OBB models, loaded, grown and exported."""

import copy

import pytest
import torch
from support.commands import run
from support.ultralytics_models import TINY, TINY_OBB, TINY_OBB26, build, save

import anchorkit as ak

YOLO = pytest.importorskip("ultralytics").YOLO
IMAGES = torch.rand(2, 3, 64, 96, generator=torch.Generator().manual_seed(0))


def decoded(model):
    """Return a loaded model's boxes and probabilities before NMS, laid out as Ultralytics' are."""
    network = model.live_network()
    predictions = network.forward(IMAGES)
    predictions = predictions.one_to_one or predictions
    boxes = network.recipe.coder.decode(predictions.deltas, network.recipe.anchors((64, 96)).take())
    return torch.cat([boxes[..., :4], predictions.logits.sigmoid(), boxes[..., 4:]], dim=2).mT


@pytest.mark.parametrize(("config", "preset"), [(TINY_OBB, "yolov8-obb"), (TINY_OBB26, "yolo26-obb")])
@torch.no_grad()
def test_a_checkpoint_and_a_live_model_give_ultralytics_boxes(config, preset, tmp_path):
    network = build(config)
    for branch in network.model[-1].cv4:  # Some angles then reach the ends of their range.
        branch[-1].weight *= 32
    file = save(network, tmp_path / "train/weights/best.pt", imgsz=640, task="obb")
    assert ak.load_recipe(tmp_path / "train") == ak.preset(preset, num_classes=2)
    for source in (file, YOLO(file)):
        model = ak.load_model(source)
        assert model.recipe.nms == ak.preset("yolov8-obb").nms
        torch.testing.assert_close(decoded(model), network(IMAGES)[0], rtol=1e-4, atol=1e-3)


@torch.no_grad()
def test_a_model_that_is_fused_to_its_one_to_one_head_keeps_its_angles(tmp_path):
    network = build(TINY_OBB26)
    network.end2end = True
    file = save(copy.deepcopy(network).fuse(verbose=False), tmp_path / "best.pt", task="obb")
    model = ak.load_model(file)
    assert model.recipe.nms is None
    expected = network.model[-1]._inference(network(IMAGES)[1]["one2one"])
    torch.testing.assert_close(decoded(model), expected, rtol=0.02, atol=0.2)  # Fused weights are rounded.


@pytest.mark.parametrize("config", [TINY_OBB, TINY_OBB26])
def test_export_adds_a_level_and_keeps_the_angles(config, tmp_path):
    file = save(build(config), tmp_path / "best.pt", task="obb")
    for name in ("p2.pt", "p2.yaml"):
        result = run(
            "export", file, "--set", "finer_level=true", "--to", "ultralytics", "--out", tmp_path / name
        )
        assert result.code == 0, result.err
        grown = YOLO(tmp_path / name)
        assert (grown.task, grown.model.stride.tolist()) == ("obb", [4, 8, 16, 32])
    before, after = (YOLO(path).model(IMAGES)[0] for path in (file, tmp_path / "p2.pt"))
    torch.testing.assert_close(after[..., -before.shape[2] :], before)


@pytest.mark.parametrize("out", ["new.pt", "new.yaml"])
@pytest.mark.parametrize(("config", "recipe"), [(TINY, "yolov8-obb"), (TINY_OBB, "yolov8")])
def test_export_refuses_a_recipe_of_the_other_kind(config, recipe, out, tmp_path):
    file = save(build(config), tmp_path / "best.pt")
    result = run("export", recipe, "--model", file, "--to", "ultralytics", "--out", tmp_path / out)
    assert result.code == 1 and "Use the model's own recipe" in result.err
    assert not (tmp_path / out).exists()


@pytest.mark.parametrize("framework", ["detectron2", "torchvision", "mmdet", "yolov5", "darknet"])
def test_other_frameworks_refuse_an_oriented_recipe(framework):
    with pytest.raises(ak.AnchorkitError, match="is for oriented boxes"):
        ak.export_config("yolov8-obb", framework)
