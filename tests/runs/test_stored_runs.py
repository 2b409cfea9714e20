"""Run folders of every released format, and runs with a user's own parts."""

import csv
import dataclasses
import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.shapes import STILL, TINY, register_micro_backbone, small_recipe, write_shapes

import anchorkit as ak
from anchorkit.runs.folder import RunFolder
from anchorkit.runs.manifest import FORMAT_VERSION

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests" / "fixtures"
UNFINISHED = FIXTURES / "run-unfinished"
HELD_OUT = {"6.png", "7.png"}  # as every release has drawn them under seed 3

pytestmark = pytest.mark.filterwarnings("ignore:These anchors suit the data badly|The model was trained on")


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


@pytest.fixture(scope="module")
def fourteen(tmp_path_factory):
    """The dataset of the unfinished runs."""
    register_micro_backbone()
    return ak.read_dataset(write_shapes(tmp_path_factory.mktemp("shapes"), 14))


@pytest.fixture
def one_thread():
    """Batch norm's sums depend on the thread count, far more than on the processor."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("one_thread")
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_unfinished_run_resumes_to_the_weights_that_its_release_gives(version, fourteen, tmp_path):
    out = shutil.copytree(UNFINISHED / f"v{version}", tmp_path / "run")
    with pytest.warns(UserWarning, match="has done 3 of 4 epochs"):
        before = ak.load_run(out, device="cpu").detector.state_dict()
    ak.train(fourteen, out=out, resume=True, device="cpu")
    expected = load_file(UNFINISHED / f"v{version}-resumed.safetensors")
    torch.testing.assert_close(load_file(out / "weights.safetensors"), expected, rtol=0, atol=1e-5)
    # The step is far larger than the tolerance, so a lost optimiser state would show.
    assert (before["neck.outputs.0.0.weight"] - expected["neck.outputs.0.0.weight"]).abs().max() > 2e-4

    folder = RunFolder(out)
    assert folder.read_manifest().anchorkit_run == FORMAT_VERSION
    assert folder.read_manifest().settings.max_detections == (100 if version < 4 else None)
    assert held_out(folder, fourteen) == HELD_OUT


def held_out(folder, dataset, split="all"):
    names = np.array(dataset.split(split).image_names if split != "all" else dataset.image_names)
    return set(names[~folder.read_images().trained_on(dataset, split)].tolist())


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_run_of_any_format_knows_its_training_images(version, fourteen, tmp_path):
    folder = RunFolder(UNFINISHED / f"v{version}")
    assert held_out(folder, fourteen) == HELD_OUT
    renamed = dataclasses.replace(
        fourteen, image_names=tuple(f"x/new{name}" for name in fourteen.image_names)
    )
    assert held_out(folder, renamed) == {f"x/new{name}" for name in HELD_OUT}
    split_later = dataclasses.replace(fourteen, image_listings=(("train",), ("val",)) * 7)
    assert held_out(folder, split_later, "val") == HELD_OUT & set(fourteen.image_names[1::2])
    unrelated = ak.read_dataset(write_shapes(tmp_path, 9, seed=1))
    assert len(held_out(folder, unrelated)) == 9
    if version > 1:  # Format 1 lists no images.
        assert held_out(folder, fourteen.subset(np.arange(13, 0, -1))) == HELD_OUT


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_a_stored_runs_held_out_images_stay_so_when_its_data_changes(version, fourteen, tmp_path):
    out = shutil.copytree(UNFINISHED / f"v{version}", tmp_path / "run")
    more = ak.read_dataset(write_shapes(tmp_path / "more", 17)).subset(np.arange(1, 17))
    with pytest.raises(ak.AnchorkitError, match=r"1 image gone.*'1.png'.*; 3 images new [^;]*Add accept"):
        ak.train(more, out=out, resume=True, device="cpu")
    ak.train(more, out=out, resume=True, accept_changes=True, device="cpu")
    assert held_out(RunFolder(out), more) == held_out(RunFolder(out), fourteen) == HELD_OUT


def test_an_older_run_also_counts_the_training_images_of_the_run_that_it_started_from(fourteen, tmp_path):
    folder = RunFolder(shutil.copytree(UNFINISHED / "v3", tmp_path / "run"))
    manifest = json.loads(folder.manifest_file.read_text())

    def held_out_with(**settings):
        folder.manifest_file.write_text(json.dumps(manifest | {"settings": manifest["settings"] | settings}))
        return held_out(folder, fourteen)

    alone = held_out_with(seed=0)
    assert held_out_with(seed=0, weights=str(UNFINISHED / "v2")) == alone & HELD_OUT != alone
    assert held_out_with(seed=0, weights=str(folder.path)) == held_out_with(seed=0, weights="gone") == alone


def test_a_stored_run_with_a_darknet_network_opens(shapes):
    run = ak.load_run(FIXTURES / "run-v2-darknet", device="cpu")
    metrics = csv.DictReader((FIXTURES / "run-v2-darknet" / "metrics.csv").read_text().splitlines())
    assert run.evaluate(shapes)["AP50"] == pytest.approx(float(list(metrics)[-1]["AP50"]), abs=1e-3)


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_run_detects_without_the_own_parts_that_only_training_needs(shapes, tmp_path):
    recipe = runpy.run_path(str(ROOT / "examples" / "own_parts.py"))["recipe"]
    recipe = recipe.replace(image_size=(48, 64), coder=ak.DistanceCoder())
    history = ak.train(shapes, recipe, out=tmp_path / "run", **TINY, epochs=2)
    run = ak.load_run(tmp_path / "run", device="cpu")
    assert run.evaluate(shapes)["AP"] == history[-1]["AP"]
    with pytest.raises(ak.AnchorkitError, match="needs your own BestOverlapAssigner"):
        ak.audit(shapes, run.recipe)
