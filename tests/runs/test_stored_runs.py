"""Run folders of every released format, and runs with a user's own parts."""

import csv
import runpy
import shutil
from pathlib import Path

import pytest
from support.shapes import STILL, TINY, small_recipe

import anchorkit as ak

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"

pytestmark = pytest.mark.filterwarnings("ignore:These anchors suit the data badly")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_stored_run_opens_and_resumes_with_the_recipe_that_began_it(version, shapes, tmp_path):
    folder = shutil.copytree(FIXTURES / "run-v1", tmp_path / "run")
    # Later formats changed only run.json.
    shutil.copytree(FIXTURES / f"run-v{version}", folder, dirs_exist_ok=True)
    run = ak.load_run(folder, device="cpu")
    assert run.settings.architecture == "retinanet"
    assert (run.settings.optimizer, run.settings.clip_gradients) == (
        ("muon", 1) if version > 2 else ("adamw", 0)
    )
    assert run.evaluate(shapes)["AP50"] == 1
    history = ak.train(
        shapes, small_recipe("retinanet"), out=folder, resume=True, architecture="retinanet", device="cpu"
    )
    assert len(history) == 100


def test_a_stored_run_with_a_darknet_network_opens(shapes):
    run = ak.load_run(FIXTURES / "run-v2-darknet", device="cpu")
    metrics = csv.DictReader((FIXTURES / "run-v2-darknet" / "metrics.csv").read_text().splitlines())
    assert run.evaluate(shapes)["AP50"] == pytest.approx(float(list(metrics)[-1]["AP50"]), abs=1e-3)


def test_a_users_own_parts_train_and_detect(shapes, tmp_path):
    recipe = runpy.run_path(str(ROOT / "examples" / "own_parts.py"))["recipe"].replace(
        image_size=(48, 64), picks=3
    )
    settings = TINY | STILL | {"epochs": 50, "learning_rate": 1e-2, "validate_every": 50}
    history = ak.train(shapes, recipe, out=tmp_path / "run", **settings)
    assert history[-1]["AP50"] > 0.9

    run = ak.load_run(tmp_path / "run", recipe=recipe, device="cpu")
    assert run.recipe == recipe
    assert run.evaluate(shapes)["AP"] == history[-1]["AP"]
    assert ak.train(shapes, recipe, out=tmp_path / "run", resume=True, device="cpu") == history
    with pytest.raises(ak.AnchorkitError, match=r"needs your own RootCoder.*load_run\(folder, recipe="):
        ak.load_run(tmp_path / "run")
    with pytest.raises(ak.AnchorkitError, match="was your own BestOverlapAssigner, not TaskAlignedAssigner"):
        ak.load_run(tmp_path / "run", recipe=ak.preset("yolov8"))


def test_a_run_detects_without_the_own_parts_that_only_training_needs(shapes, tmp_path):
    recipe = runpy.run_path(str(ROOT / "examples" / "own_parts.py"))["recipe"]
    recipe = recipe.replace(image_size=(48, 64), coder=ak.DistanceCoder())
    history = ak.train(shapes, recipe, out=tmp_path / "run", **TINY, epochs=2)
    run = ak.load_run(tmp_path / "run", device="cpu")
    assert run.evaluate(shapes)["AP"] == history[-1]["AP"]
    with pytest.raises(ak.AnchorkitError, match="needs your own BestOverlapAssigner"):
        ak.audit(shapes, run.recipe)
