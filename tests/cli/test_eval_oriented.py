"""`eval` on oriented labels and results, and on each kind beside an upright one."""

import csv
import json
import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.commands import run

from anchorkit.geometry import oriented

# Ships at 45° and at -30°, in each of six images.
SHIPS = np.array([[100, 100, 100, 10, math.pi / 4], [300, 200, 80, 20, -math.pi / 6]])
IMAGES = [f"P{number}" for number in range(6)]


def corners(box):
    return " ".join(map(str, oriented.corners(box).ravel()))


def coco(key, boxes):
    return json.dumps(
        [
            {"image_id": name, "category_id": "ship", key: box, "score": 0.9}
            for name in IMAGES
            for box in boxes
        ]
    )


@pytest.fixture
def folder(tmp_path, monkeypatch):
    enclosing = oriented.enclosing(SHIPS)
    crossed = SHIPS.copy()
    crossed[0, 4] *= -1  # It has the same enclosing box.
    files = {
        "crossed/Task1_ship.txt": "\n".join(
            f"{name} 0.9 {corners(box)}" for name in IMAGES for box in crossed
        ),
        "right.json": coco("rbox", SHIPS.tolist()),
        "upright.json": coco(
            "bbox", np.hstack([enclosing[:, :2], enclosing[:, 2:] - enclosing[:, :2]]).tolist()
        ),
        "upright/labels.csv": "image,width,height,class,xmin,ymin,xmax,ymax\n"
        + "\n".join(
            f"{name}.png,400,300,ship,{','.join(map(str, box))}" for name in IMAGES for box in enclosing
        ),
    }
    for name in IMAGES:
        files[f"dota/labelTxt/{name}.txt"] = "\n".join(f"{corners(box)} ship 0" for box in SHIPS)
    monkeypatch.chdir(tmp_path)
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("dota/images").mkdir()
    for name in IMAGES:
        Image.new("L", (400, 300)).save(f"dota/images/{name}.png")


def read_csv(name):
    with Path(name).open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_dotas_results_are_scored_explained_and_drawn_with_their_angles(folder):
    outputs = "--report", "eval.html", "--boxes", "boxes.csv"
    data = json.loads(run("eval", "crossed", "dota", "--json", "--against", "right.json", *outputs).out)
    assert (data["oriented"], data["found"], data["undetected"]["wrong-angle"]) == (True, 6, 6)
    assert (data["against"]["AP"], data["against"]["AP_probiou"]) == pytest.approx((1, 0.995))
    assert (data["against"]["lost"], data["findings"][0]["kind"]) == (6, "wrong-angle")
    assert float(read_csv("boxes.csv")[0]["oriented_angle"]) == pytest.approx(math.pi / 4, abs=1e-4)
    assert "rotate(45.0 " in Path("eval.html").read_text()
    assert "By ProbIoU" in run("eval", "crossed", "dota").out


def test_counter_clockwise_angles_are_named_as_such_and_poor_ones_are_not(folder):
    Path("mirrored.json").write_text(coco("rbox", (SHIPS * (1, 1, 1, 1, -1)).tolist()))
    result = run("eval", "mirrored.json", "dota", "--json")
    assert "mirrored.json: its angles mirror those of the labels" in result.err
    assert "change their sign" in json.loads(result.out)["findings"][0]["text"]
    assert "mirror" not in run("eval", "crossed", "dota").err


def test_one_of_dotas_files_says_that_the_other_classes_score_nothing(folder):
    assert not run("eval", "crossed/Task1_ship.txt", "dota").err
    Path("dota/labelTxt/P0.txt").write_text(f"{corners(SHIPS[0])} plane 0")
    assert "has no detection of 'plane'" in run("eval", "crossed/Task1_ship.txt", "dota").err


def test_a_missing_label_is_listed_with_its_angle(folder):
    extra = {"image_id": "P0", "category_id": "ship", "rbox": [100, 100, 100, 10, -0.8], "score": 0.99}
    Path("more.json").write_text(json.dumps([*json.loads(Path("right.json").read_text()), extra]))
    run("eval", "more.json", "dota", "--suspects", "suspects.csv")
    [row] = read_csv("suspects.csv")
    assert (row["kind"], row["oriented_angle"], row["detected_width"]) == ("missing", "-0.8", "100.0")


@pytest.mark.parametrize(
    ("arguments", "notice"),
    [
        (["upright.json", "dota"], "The results file has no angles"),
        (["crossed", "upright/labels.csv"], "The labels have no angles"),
        (["crossed", "dota", "--against", "upright.json"], "upright.json has no angles, so both"),
    ],
)
def test_enclosing_boxes_are_scored_and_announced_where_a_side_has_no_angles(folder, arguments, notice):
    result = run("eval", *arguments, "--json")
    data = json.loads(result.out)
    assert (data["AP"], data["oriented"], "AP_probiou" in data) == (1, False, False)
    assert notice in result.err
