"""What `train` may do to the folder that it is given."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
from support.commands import run as command
from support.shapes import micro_settings, register_micro_backbone, small_recipe, write_shapes

import anchorkit as ak
from anchorkit.runs.folder import RunFolder
from anchorkit.training import loop

pytestmark = pytest.mark.filterwarnings("ignore:These anchors suit the data badly")
RECIPE = small_recipe("yolov5")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"))


@pytest.fixture(scope="module")
def stored(data, tmp_path_factory):
    """A finished run whose first epoch was its best, and a run that was stopped before any checkpoint."""
    folder = tmp_path_factory.mktemp("runs")
    scores = iter([0.5, 0.1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            loop, "validation_metrics", lambda *_: dict.fromkeys(["AP", "AP50", "AP75"], next(scores))
        )
        ak.train(data, RECIPE, out=folder / "finished", **micro_settings(epochs=2))
        patch.setattr(ak.Recipe, "loss", lambda *_, **__: sys.exit())
        with pytest.raises(SystemExit):
            ak.train(data, RECIPE, out=folder / "begun", **micro_settings())
    return folder


@pytest.fixture
def finished(stored, tmp_path):
    return shutil.copytree(stored / "finished", tmp_path / "run")


@pytest.fixture
def begun(stored, tmp_path):
    return shutil.copytree(stored / "begun", tmp_path / "run")


def train(data, out, *options):
    micro = "--backbone", register_micro_backbone(), "--no-pretrained", "--width=8", "--image-size=48"
    return command("train", data, "--out", out, *micro, "--epochs=1", *options)


@pytest.mark.parametrize("resume", [[], ["--resume"]])
@pytest.mark.parametrize(
    "manifest", ['{"mine": 1}', "", "[", '{"note": "anchorkit_run"}', '{"anchorkit_run": 99}', None]
)
def test_another_programs_folder_is_left_alone(data, tmp_path, manifest, resume):
    (tmp_path / "recipe.yaml").write_text("mine")
    if manifest is not None:
        (tmp_path / "run.json").write_text(manifest)
    before = contents(tmp_path)
    assert train(data, tmp_path, *resume).code == 1
    assert contents(tmp_path) == before


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("removed", ["weights.*", "*.safetensors"])
def test_a_run_that_has_lost_weights_is_left_alone(data, finished, removed, resume):
    for file in finished.glob(removed):
        file.unlink()
    before = contents(finished)
    with pytest.raises(ak.AnchorkitError, match=r"already holds a run|only the weights of its best|removed"):
        ak.train(data, RECIPE, out=finished, resume=resume, **micro_settings(epochs=2))
    assert contents(finished) == before


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_text("cut short")])
def test_a_run_opens_with_its_best_weights_alone(finished, damage):
    expected = ak.load_run(finished / "best.safetensors").detector.state_dict()
    damage(finished / "weights.safetensors")
    torch.testing.assert_close(ak.load_run(finished).detector.state_dict(), expected)


def test_a_run_with_no_checkpoint_is_replaced_only_by_one_that_starts(data, begun):
    before = contents(begun)
    assert "Did you mean" in command("train", data, "--out", begun, "--backbone=test_resnte").err
    assert "already holds a run" in train(data, begun, "--recipe", begun / "recipe.yaml").err
    assert contents(begun) == before
    assert train(data, begun, "--recipe=yolov3").code == 0


@pytest.mark.parametrize("name", ["notes.txt", "start.safetensors"])
def test_a_users_file_keeps_a_run_with_no_checkpoint_from_being_replaced(data, begun, name):
    (begun / name).write_text("mine")
    assert "already holds a run" in train(data, begun).err
    assert len(ak.train(data, out=begun, resume=True, device="cpu")) == 1
    assert (begun / name).read_text() == "mine"


def test_a_failed_command_removes_only_what_it_created(data, begun, tmp_path, monkeypatch):
    monkeypatch.setattr(ak.Recipe, "loss", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden" / ".lock").write_text("mine")
    (tmp_path / "empty").mkdir()
    before = contents(tmp_path), set(tmp_path.rglob("*"))
    for out in ("new/deep/run", "hidden", "empty"):
        assert "out of memory" in train(data, tmp_path / out).err
    assert "out of memory" in command("train", data, "--out", begun, "--resume").err
    assert (contents(tmp_path), set(tmp_path.rglob("*"))) == before


@pytest.mark.parametrize(
    ("epochs", "name"), [(2, "best.safetensors"), (2, "metrics.csv"), (1, "metrics.csv")]
)
def test_files_that_an_interruption_kept_from_being_written_are_restored(
    data, tmp_path, monkeypatch, epochs, name
):
    scores = iter([0.5, 0.1])
    monkeypatch.setattr(
        loop, "validation_metrics", lambda *_: dict.fromkeys(["AP", "AP50", "AP75"], next(scores))
    )
    folder = RunFolder(tmp_path / "run")
    replace = os.replace

    def interrupted(source, target):
        if Path(target).name == name:
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupted)
        ak.train(data, RECIPE, out=folder.path, **micro_settings(epochs=epochs))
    assert [row["AP"] for row in folder.read_history()] == [0.5]
    ak.train(data, out=folder.path, resume=True, device="cpu")
    assert len(folder.metrics_file.read_text().splitlines()) == 1 + epochs
    assert len(folder.read_state(folder.default_weights()).history) == 1


def test_a_later_format_asks_for_an_upgrade(finished):
    manifest = finished / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"anchorkit_run": 99}))
    with pytest.raises(ak.AnchorkitError, match=r"format 99.*Upgrade"):
        ak.load_run(finished)
