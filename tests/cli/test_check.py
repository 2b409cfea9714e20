import json
import re

import pytest
import torch
from support.commands import run

import anchorkit as ak
from anchorkit.analysis import selfcheck
from anchorkit.kernels import dispatch
from anchorkit.kernels.cases import SMALL, Scale
from anchorkit.kernels.cpu import focal, matching


@pytest.fixture(autouse=True)
def small_and_timed_once(monkeypatch):
    monkeypatch.setattr(selfcheck, "REALISTIC", SMALL)
    monkeypatch.setattr(selfcheck, "_PRESET_SCALE", Scale((96, 128), (5, 2), 3, 0))
    monkeypatch.setattr(selfcheck, "_MAX_RUNS", 1)


@pytest.fixture
def two_presets(monkeypatch):
    monkeypatch.setattr(selfcheck, "presets", lambda: ["retinanet", "ssd300"])


@pytest.mark.slow
def test_every_operator_and_preset_passes():
    result = run("check", "--device", "cpu", "--json")
    found = json.loads(result.out)
    assert (result.code, found["ok"], found["anchorkit_check"], found["backend"]) == (0, True, 1, "numba")
    assert found["versions"]["torch"] == torch.__version__
    assert [verdict["name"] for verdict in found["operators"]] == list(dispatch.REFERENCES)
    assert [verdict["name"] for verdict in found["presets"]] == list(ak.presets())
    for verdict in found["operators"] + found["presets"]:
        assert verdict["ok"] and verdict["problem"] is None
        assert verdict["speed_up"] == verdict["reference_milliseconds"] / verdict["milliseconds"]


@pytest.fixture
def broken_kernels(monkeypatch, two_presets):
    def no_compiler(*_):
        raise RuntimeError("Failed to find [bold]C compiler")

    sound = focal.focal_loss_backward
    monkeypatch.setattr(
        focal, "focal_loss_backward", lambda *given, **_: [1.001 * level for level in sound(*given)]
    )
    monkeypatch.setattr(matching, "best_anchors", no_compiler)


def test_broken_kernels_are_caught(broken_kernels):
    result = run("check", "--device", "cpu", "--json")
    found = json.loads(result.out)
    problems = {v["name"]: v["problem"] for v in found["operators"] + found["presets"] if not v["ok"]}
    assert (result.code, found["ok"]) == (1, False)
    assert list(problems) == ["best_anchors", "focal_loss_backward", "retinanet"]
    assert re.match("gradients: .* values differ", problems["retinanet"])


def test_the_table_has_what_a_bug_report_needs(broken_kernels):
    result = run("check", "--device", "cpu")
    for line in (
        rf"torch +{re.escape(torch.__version__)}",
        r"nms +ok +[\d.]+ +[\d.,]+ +[\d.,]+×",
        r"retinanet +FAILED.*",
        r"best_anchors: RuntimeError: Failed to find \[bold\]C compiler\.",
        rf"{len(dispatch.REFERENCES) - 1} of {len(dispatch.REFERENCES) + 2} checks passed\.",
    ):
        assert re.search(f"^{line}$", result.out, re.M), line
    assert result.code == 1 and "error: The check failed for best_anchors" in result.err


def test_a_device_without_kernels_is_checked_on_the_reference(monkeypatch, two_presets):
    monkeypatch.delitem(dispatch._BY_DEVICE, "cpu")
    found = json.loads(run("check", "--device", "cpu", "--json").out)
    assert found["ok"] and found["backend"] == "reference" and "NVIDIA" in found["note"]
    assert {verdict["speed_up"] for verdict in found["operators"] + found["presets"]} == {None}


def test_a_device_that_is_not_there():
    assert "no device 'abacus'" in run("check", "--device", "abacus").error
