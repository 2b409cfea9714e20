"""The labels and results in tests/fixtures, which are modelled on users' files. Each has its right result."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support.commands import run

import anchorkit as ak
from anchorkit.data import read_dataset
from anchorkit.errors import AnchorkitError

FOLDER = Path(__file__).parents[1] / "fixtures" / "labels"
EXPECTED = {path.parent.name: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*/expected.json"))}
CASES = [name for name, expected in EXPECTED.items() if "boxes" in expected]
RESULTS = sorted(FOLDER.with_name("results").iterdir())


def check(dataset, expected):
    found = {
        "boxes": dataset.boxes.round(3).tolist(),
        "ignore_regions": dataset.crowd_boxes.tolist(),
        "images_count": len(dataset),
        "image_sizes": dataset.image_sizes.tolist(),
        "classes": [dataset.class_names[label] for label in dataset.labels],
        "boxes_by_class": Counter(dataset.class_names[label] for label in dataset.labels),
        "splits": list(dataset.splits),
    }
    wanted = {"ignore_regions": []} | {key: expected[key] for key in found if key in expected}
    assert {key: found[key] for key in wanted} == wanted
    assert {record.reason for record in dataset.skipped} <= {"crowd", "repeated image"}


@pytest.mark.parametrize("name", CASES)
def test_in_python(name, monkeypatch):
    monkeypatch.chdir(FOLDER / name)
    check(read_dataset(EXPECTED[name]["data"], **EXPECTED[name].get("options", {})), EXPECTED[name])


@pytest.mark.parametrize("name", CASES)
def test_on_the_command_line(name, monkeypatch, tmp_path):
    monkeypatch.chdir(FOLDER / name)
    flags = [
        f"--{key.replace('_', '-')}={'x'.join(map(str, value)) if isinstance(value, list) else value}"
        for key, value in EXPECTED[name].get("options", {}).items()
    ]
    assert run("convert", EXPECTED[name]["data"], "--to", "coco", "--out", tmp_path, *flags).code == 0
    check(read_dataset(tmp_path), EXPECTED[name])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", RESULTS, ids=lambda path: path.name)
def test_results_score_as_in_pycocotools(case):
    expected = json.loads((case / "expected.json").read_text())
    figures = ak.evaluate(case / expected["results"], case / expected["labels"]).to_dict()
    assert {key: figures[key] for key in expected["figures"]} == pytest.approx(expected["figures"], abs=1e-3)


def test_a_corner_or_a_centre_needs_the_option():
    with pytest.raises(AnchorkitError, match=r"box_format='xywh' .* or box_format='cxcywh'"):
        read_dataset(FOLDER / "csv_xywh/labels.csv", default_image_size=(1024, 1024))


def test_a_missing_folder_is_not_taken_for_another():
    dataset = read_dataset(FOLDER / "yolo_missing_folder/data.yaml")
    assert dataset.warnings == ("These splits of data.yaml were not found: train (extra/images/train).",)
    assert np.allclose(dataset.boxes, [[80, 80, 120, 120]])


@pytest.mark.slow
def test_the_audit_names_the_line_that_costs_an_image(monkeypatch):
    monkeypatch.chdir(FOLDER / "yolov5_label_past_one")
    command = [*EXPECTED["yolov5_label_past_one"]["command"].split()[1:], "--no-advice"]
    text = " ".join(run(*command).out.split())
    assert "never sees 3 of 4 boxes and trains on 1" in text
    assert "labels/a.txt, line 3 (images/a.jpg): its width is 1.04" in text
    printed = json.loads(run(*command, "--json").out)
    assert (printed["dropped_boxes"], printed["dropped_images"][0]["location"]) == (3, "labels/a.txt, line 3")
