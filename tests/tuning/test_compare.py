"""Comparisons and trials in anchorkit's own trainer."""

import json
import os
import shutil
from pathlib import Path

import pytest
from support.commands import run
from support.shapes import TINY, small_recipe, write_shapes

import anchorkit as ak
from anchorkit.tuning.trial import GIVEN

SETTINGS = {name: value for name, value in TINY.items() if name != "device"} | {"devices": "cpu"}
OPTIONS = "--backbone", "test_efficientnet", "--no-pretrained", "--width", 16, "--batch-size", 4
ARMS = "--recipe", "retinanet", "--recipe", "retinanet assigner=atss", "--image-size", 48

pytestmark = pytest.mark.filterwarnings("ignore:These anchors suit the data badly")


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    return write_shapes(tmp_path_factory.mktemp("shapes"), count=10)


@pytest.fixture(scope="module")
def compared(shapes, tmp_path_factory):
    """The folder of a finished comparison with one seed, which no test may change."""
    folder = tmp_path_factory.mktemp("compared")
    first = run("compare", shapes, *ARMS, *OPTIONS, "--epochs", 1, "--seeds", 1, "--out", folder)
    assert first.code == 0 and "Undecided" in first.out and "test_efficientnet" in first.out
    return folder


@pytest.fixture
def command(shapes, compared, tmp_path):
    """The command that continues a copy of that comparison."""
    folder = shutil.copytree(compared, tmp_path / "runs")
    return "compare", shapes, *ARMS, *OPTIONS, "--epochs", 1, "--out", folder


@pytest.mark.slow
def test_compare_gives_each_runs_own_ap_and_repeats_nothing(command):
    again = run(*command, "--seeds", 2, "--json")
    assert "seed 0:" not in again.err and again.err.count("seed 1: mAP50-95") == 2
    arms = json.loads(again.out)["arms"]
    assert [arm["trainer"] for arm in arms] == ["anchorkit"] * 2
    assert isinstance(ak.load_run(arms[1]["runs"][1]).recipe.assigner, ak.ATSSAssigner)
    assert [ak.load_run(folder).settings.seed for folder in arms[0]["runs"]] == [0, 1]
    assert "learning_rate 0.005, not 0.1" in run(*command, "--learning-rate", 0.1).error
    assert "another recipe" in run(*command, "--set", "offset=0.5").error


@pytest.mark.slow
def test_a_folder_with_no_record_continues_only_with_the_same_settings(command, tmp_path):
    for name in ("runs.json", ".anchorkit-files"):  # Release 0.1 wrote neither.
        (tmp_path / "runs" / name).unlink()
    assert "not known to be a run with the same" in run(*command, "--flip", "none").error
    weights = sorted(tmp_path.glob("runs/*/weights.safetensors"))
    written = [file.stat().st_mtime_ns for file in weights]
    assert run(*command, "--seeds", 1).code == 0
    assert [file.stat().st_mtime_ns for file in weights] == written != []


@pytest.mark.slow
def test_other_weights_at_the_same_path_are_refused(shapes, compared, tmp_path):
    first, second = sorted(compared.glob("*-seed0"))
    start = shutil.copytree(first, tmp_path / "start")
    command = (
        "compare",
        shapes,
        *ARMS,
        "--epochs",
        1,
        "--seeds",
        1,
        "--weights",
        start,
        "--out",
        tmp_path / "runs",
    )
    assert run(*command).code == 0
    shutil.copytree(second, start, dirs_exist_ok=True)
    assert "other starting weights" in run(*command).error


@pytest.mark.slow
def test_runs_on_several_devices_give_what_one_gives(shapes, tmp_path):
    recipes = {name: small_recipe(name) for name in ("retinanet", "fcos")}

    def weights(devices):
        settings = SETTINGS | {"devices": ["cpu"] * devices, "epochs": 1}
        comparison = ak.compare(shapes, recipes, out=tmp_path / str(devices), seeds=1, **settings)
        return ak.load_run(comparison.arms[1].runs[0]).detector.state_dict()

    alone, shared = weights(1), weights(2)
    assert all(alone[name].allclose(shared[name], atol=1e-3) for name in alone)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_fits")
def test_a_trial_survives_its_time_limit_and_an_interruption_and_writes_the_winner(
    shapes, tmp_path, monkeypatch
):
    out = tmp_path / "fitted.yaml"
    command = (
        "fit",
        shapes,
        "--image-size",
        64,
        "--trial",
        *OPTIONS,
        "--epochs",
        2,
        "--seeds",
        1,
        "--out",
        out,
    )
    stopped = run(*command, "--minutes", 1e-9)
    assert stopped.code == 0 and "time limit" in stopped.err and out.exists()

    def interrupt_before_metrics(source, target, replace=os.replace):
        if Path(target).name == "metrics.csv":
            raise KeyboardInterrupt
        replace(source, target)

    with monkeypatch.context() as patches:
        patches.setattr(os, "replace", interrupt_before_metrics)
        assert run(*command).code == 130

    finished = run(*command, "--report", tmp_path / "fit.html")
    assert finished.code == 0 and "time limit" not in finished.err and "After training" in finished.out
    arms = json.loads((tmp_path / "fitted-trial" / "compare.json").read_text())["arms"]
    assert any("ATSS" in one["name"] for one in arms) and arms[0]["name"] == GIVEN
    best = max(arms, key=lambda one: (one["epochs"], one["AP"]))
    assert best["epochs"] == 2 and ak.load_run(best["runs"][0]).recipe == ak.load_recipe(out)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--recipe", "retinanet"], "two or more"),
        (["--recipe", "fcos", "--recipe", "fcos"], "given twice"),
        (["--recipe", "fcos", "--recipe", "yolox", "--seeds", 0], "--seeds is a count"),
        (["--recipe", "fcos", "--recipe", "yolox", "--seed", 3], "as --seeds"),
        (["--recipe", "fcos", "--recipe", "yolox ofset=1"], "offset"),
    ],
)
def test_bad_options_are_refused_before_any_training(options, message, shapes, tmp_path):
    assert message in run("compare", shapes, "--out", tmp_path / "runs", *options).error
    assert not list(tmp_path.glob("runs/*"))
