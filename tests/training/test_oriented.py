"""Training when the recipe, the labels or both have angles."""

import dataclasses

import numpy as np
import pytest
from PIL import Image, ImageDraw
from support.shapes import STILL, TINY, micro_settings, skip_plots, small_recipe

import anchorkit as ak
from anchorkit.geometry import oriented
from anchorkit.runs.folder import RunFolder
from anchorkit.training import loop
from anchorkit.training.train import train_until

pytestmark = pytest.mark.filterwarnings("ignore:These anchors suit the data badly|The model was trained on")


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    """Four images of a slanting red bar and a blue one, which cover under half of their enclosing boxes."""
    folder = tmp_path_factory.mktemp("bars")
    boxes = [[[34, 40 + 5 * n, 64, 22, 0.5 + 0.2 * n], [96, 55 - 5 * n, 64, 22, 2.2]] for n in range(4)]
    for number, pair in enumerate(boxes):
        image = Image.new("RGB", (128, 96))
        for outline, colour in zip(oriented.corners(pair), ["red", "blue"], strict=True):
            ImageDraw.Draw(image).polygon(outline.ravel().tolist(), colour)
        image.save(folder / f"{number}.png")
    return ak.Dataset.from_arrays(boxes, (96, 128), labels=[[0, 1]] * 4, image_paths=sorted(folder.iterdir()))


def begin(data, recipe, out, **settings):
    """Set a run up without taking a step, and return its settings."""
    train_until(loop.Pause(epoch=0), data, small_recipe(recipe), out=out, **micro_settings(**settings))
    return RunFolder(out).read_manifest().settings


@pytest.mark.slow
def test_an_oriented_recipe_overfits_by_the_true_iou(bars, tmp_path, monkeypatch):
    skip_plots(monkeypatch)
    monkeypatch.setattr(loop.RunFolder, "save_checkpoint", lambda *_: None)
    monkeypatch.setattr(loop.monitor, "log_epoch", lambda *_: None)
    settings = TINY | STILL | {"epochs": 50, "learning_rate": 1e-2, "validate_every": 50, "rotation": 0}
    *_, last = ak.train(bars, small_recipe("yolov8-obb"), out=tmp_path / "run", **settings)
    assert last["AP50"] > 0.9 and last["AP_probiou"] >= last["AP"]

    run = ak.load_run(tmp_path / "run", device="cpu")
    assert run.evaluate(bars)["AP"] == last["AP"]
    [found] = run.predict(bars.image_paths[0], score_threshold=0.01)
    assert (oriented.iou(bars.oriented_boxes[:2, None], found["boxes"]).max(axis=1) > 0.5).all()


def test_a_recipe_and_labels_of_different_kinds_are_named(bars, shapes, tmp_path):
    with pytest.warns(UserWarning, match="enclosing upright box was taken for 8 rotated boxes.*yolov8-obb"):
        assert begin(bars, "yolov8", tmp_path / "upright").rotation is None
    with pytest.warns(UserWarning, match="labels have no angles"):
        assert begin(shapes, "yolov8-obb", tmp_path / "oriented").rotation == 0
    with pytest.raises(ak.AnchorkitError, match="rotation needs an oriented recipe"):
        begin(shapes, "yolov8", tmp_path / "rotated", rotation=30)


def test_a_resumed_run_notices_an_angle_that_has_changed(bars, tmp_path):
    assert begin(bars, "yolov8-obb", tmp_path / "run").rotation == 10
    mirrored = bars.oriented_boxes * np.float32([1, 1, 1, 1, -1])  # The enclosing boxes are the same.
    with pytest.raises(ak.AnchorkitError, match="The data has changed"):
        begin(dataclasses.replace(bars, oriented_boxes=mirrored), "yolov8-obb", tmp_path / "run", resume=True)
