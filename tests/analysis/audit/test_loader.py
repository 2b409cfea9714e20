"""The audit under Ultralytics' trainer, whose loader deletes some boxes before any assigner sees them."""

import json
import shlex

import numpy as np
import pytest
from support.audits import one_image, write_coco
from support.commands import run

import anchorkit as ak

# At half their size these are 2 × 20, 2.5 × 20, 300 × 3, 297 × 3 and 40 × 40 px.
BOXES = [[4, 4, 8, 44], [104, 4, 109, 44], [0, 100, 600, 106], [0, 200, 594, 206], [400, 400, 480, 480]]


def test_the_boxes_that_ultralytics_deletes_are_unassigned():
    from ultralytics.data.augment import RandomPerspective

    audit = ak.audit(one_image(*BOXES, size=(1280, 1280)), "yolov8", advice=False)
    scaled = np.transpose(BOXES) / 2
    kept = RandomPerspective.box_candidates(scaled, scaled)
    assert kept.tolist() == [False, True, False, True, True]
    assert ((audit.causes == "loader") == ~kept).all()
    assert ((audit.verdicts == "missed") == ~kept).all()
    assert not audit.positives[~kept].any()


def test_anchorkits_own_trainer_keeps_them():
    assert (
        ak.audit(one_image(*BOXES, size=(1280, 1280)), "yolov8", advice=False, trainer="anchorkit").missed
        == 0
    )


@pytest.fixture
def specks(tmp_path, monkeypatch):
    """Labels whose 5 px boxes lie between the stride-8 centres, and hold a stride-4 one."""
    monkeypatch.chdir(tmp_path)
    boxes = [[x + 5, 29, x + 10, 34] for x in range(0, 128, 16)]
    return write_coco(tmp_path / "labels.json", [boxes] * 2, size=(128, 128)).name


def test_the_advice_is_in_ultralytics_terms_and_runs_as_printed(specks):
    shown = run("audit", specks, "--recipe", "yolov8", "--image-size", 128).out
    assert "100% of the boxes are too small for the stride-8 grid." in shown
    assert "imgsz=192" in shown and "a P2 level" in shown
    assert "anchorkit train" not in shown
    [printed] = [line for line in shown.splitlines() if line.startswith("  anchorkit ")]
    assert run(*shlex.split(printed)[1:]).code == 0
    assert ak.audit(specks, shlex.split(printed)[-1], advice=False).covered == 16


def test_the_size_is_rounded_up_as_ultralytics_does(specks):
    result = run("audit", specks, "--recipe", "yolov8", "--image-size", 100, "--json", "--no-advice")
    assert json.loads(result.out)["input_size"] == [128, 128]
