import json

import pytest
from support.commands import run
from support.shapes import TINY, small_recipe, write_shapes

import anchorkit as ak
from anchorkit.analysis.fitting.comparison import Arm, Comparison
from anchorkit.tuning.trial import GIVEN, _survivors

SETTINGS = {name: value for name, value in TINY.items() if name != "device"} | {"devices": "cpu"}
OPTIONS = "--backbone", "test_efficientnet", "--no-pretrained", "--width", 16, "--batch-size", 4


@pytest.fixture
def shapes(tmp_path):
    return write_shapes(tmp_path / "shapes", count=10)


def arm(name, *ap):
    return Arm(name, None, 1.0, 10, ap, ap, (), ())


@pytest.mark.parametrize(
    ("other", "winner", "words"),
    [
        # Student's t for 4 degrees is 2.776, and the difference's standard error is 0.01 × √(2 / 3).
        ((0.26, 0.27, 0.28), "a", "a is best: it leads b by 3.0 AP, where seeds alone explain up to 2.3."),
        (
            (0.27, 0.28, 0.29),
            None,
            "No difference: a leads b by 2.0 AP, where seeds alone explain up to 2.3.",
        ),
    ],
)
def test_a_lead_must_pass_the_noise_of_seeds(other, winner, words):
    comparison = Comparison((arm("b", *other), arm("a", 0.29, 0.30, 0.31)), ())
    assert (comparison.to_dict()["winner"], comparison.verdict) == (winner, words)


def test_one_seed_decides_nothing():
    comparison = Comparison((arm("a", 0.9), arm("b", 0.1)), ())
    assert comparison.winner is None and comparison.verdict.startswith("Undecided")


def test_the_weak_are_dropped_but_the_given_recipe_stays_while_it_is_close():
    arms = [arm(GIVEN, 0.27), arm("a", 0.30), arm("b", 0.29), arm("c", 0.28), arm("d", 0.1)]
    assert _survivors(arms, 2, 0.5) == [GIVEN, "a", "b"]
    assert _survivors([arm(GIVEN, 0.1), *arms[1:]], 5, 0.5) == ["a", "b", "c"]
    assert _survivors([arm(GIVEN, 0.005), arm("a", 0.02)], 2, 0.5) == [GIVEN, "a"]


@pytest.mark.filterwarnings("ignore:These anchors suit the data badly")
def test_compare_gives_each_runs_own_ap_and_repeats_nothing(shapes, tmp_path):
    recipes = "--recipe", "retinanet", "--recipe", "retinanet assigner=atss", "--image-size", 48
    command = (
        "compare",
        shapes,
        *recipes,
        *OPTIONS,
        "--epochs",
        2,
        "--device",
        "cpu",
        "--out",
        tmp_path / "runs",
    )
    first = run(*command, "--seeds", 1)
    assert first.code == 0 and "Undecided" in first.out
    again = run(*command, "--seeds", 2, "--json")
    assert "seed 0" not in again.err and again.err.count("seed 1: AP") == 2
    arms = json.loads(again.out)["arms"]
    assert isinstance(ak.load_run(arms[1]["runs"][1]).recipe.assigner, ak.ATSSAssigner)
    assert [ak.load_run(folder).settings.seed for folder in arms[0]["runs"]] == [0, 1]
    assert "--learning-rate 0.005, not 0.1" in run(*command, "--learning-rate", 0.1).error


def test_runs_on_several_devices_give_what_one_gives(shapes, tmp_path):
    recipes = {name: small_recipe(name) for name in ("retinanet", "fcos")}
    folders = [
        ak.compare(
            shapes,
            recipes,
            out=tmp_path / str(count),
            seeds=1,
            epochs=2,
            **SETTINGS | {"devices": ["cpu"] * count},
        )
        .arms[1]
        .runs[0]
        for count in (1, 2)
    ]
    alone, shared = (ak.load_run(folder).detector.state_dict() for folder in folders)
    assert all(alone[name].allclose(shared[name], atol=1e-3) for name in alone)


@pytest.mark.usefixtures("quick_fits")
def test_a_trial_stops_at_its_limit_continues_and_writes_the_winner(shapes, tmp_path):
    out = tmp_path / "fitted.yaml"
    command = (
        "fit",
        shapes,
        "--image-size",
        64,
        "--trial",
        *OPTIONS,
        "--epochs",
        4,
        "--seeds",
        1,
        "--out",
        out,
    )
    stopped = run(*command, "--minutes", 1e-6)
    assert stopped.code == 0 and "time limit" in stopped.err and out.exists()

    finished = run(*command, "--report", tmp_path / "fit.html")
    assert finished.code == 0 and "time limit" not in finished.err and "In training" in finished.out
    arms = json.loads((tmp_path / "fitted-trial" / "compare.json").read_text())["arms"]
    assert any("ATSS" in one["name"] for one in arms) and arms[0]["name"] == GIVEN
    best = max(arms, key=lambda one: (one["epochs"], one["AP"]))
    assert best["epochs"] == 4 and ak.load_run(best["runs"][0]).recipe == ak.load_recipe(out)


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
