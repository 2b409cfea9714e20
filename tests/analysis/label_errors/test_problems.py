import csv
import json
import math

from PIL import Image
from support.audits import one_image, write_coco
from support.commands import run

import anchorkit as ak

BOX, NEARLY, NEIGHBOUR = [10, 10, 110, 110], [11, 10, 111, 110], [30, 10, 130, 110]


def test_each_problem_is_counted_once_and_names_the_other_box():
    boxes = BOX, BOX, NEARLY, NEIGHBOUR, BOX, BOX, [-5, 3, 900, 800], [0, 0, 800, 700]
    dataset = one_image(*boxes, labels=[[0, 0, 0, 0, 1, 1, 0, 1]])
    problems = ak.audit(dataset, advice=False).label_problems
    assert problems.counts == {
        "duplicate-box": 3,
        "conflicting-class": 1,
        "whole-image-box": 1,
        "leaked-image": 0,
    }
    rows = {dataset.box_location(row): row for row in range(len(boxes))}
    assert [(one.kind, rows[one.location], rows.get(one.other)) for one in problems.examples(10)] == [
        ("duplicate-box", 1, 0),
        ("duplicate-box", 2, 0),
        ("duplicate-box", 5, 4),
        ("conflicting-class", 4, 0),
        ("whole-image-box", 6, None),
    ]


def test_equal_boxes_in_two_images_are_no_duplicates():
    dataset = ak.Dataset.from_arrays([[BOX], [], [BOX]], (800, 800))
    assert not any(ak.audit(dataset, advice=False).label_problems.counts.values())


def test_a_training_image_leaks_under_any_name(tmp_path):
    colours = {"train": ["red", "blue", "blue"], "val": ["green", "red"], "test": ["blue", "green"]}
    for split, names in colours.items():
        (tmp_path / split).mkdir()
        files = [f"{split}{number}.bmp" for number in range(len(names))]
        for file, colour in zip(files, names, strict=True):
            Image.new("RGB", (200, 200), colour).save(tmp_path / split / file)
        write_coco(tmp_path / split / "labels.json", [[BOX]] * len(files), size=(200, 200), file_names=files)

    result = run("audit", tmp_path, "--json", "--no-advice", "--boxes", tmp_path / "boxes.csv")
    assert json.loads(result.out)["label_problems"]["leaked-image"] == 2
    with (tmp_path / "boxes.csv").open(encoding="utf-8-sig") as file:
        leaks = {row["location"]: row["neighbour"] for row in csv.DictReader(file) if row["label_problem"]}
    assert leaks == {
        str(tmp_path / "val/val1.bmp"): str(tmp_path / "train/train0.bmp"),
        str(tmp_path / "test/test0.bmp"): str(tmp_path / "train/train1.bmp"),
    }
    assert "val1.bmp: it is also a training image" in run("audit", tmp_path, "--no-advice").out


def test_oriented_boxes_are_compared_by_their_true_iou():
    cross = [320, 320, 900, 20, math.pi / 4], [320, 320, 900, 20, -math.pi / 4]
    same_as_the_second = [320, 320, 20, 900, math.pi / 4]
    dataset = ak.Dataset.from_arrays([[*cross, same_as_the_second, [320, 320, 640, 640, 0]]], (640, 640))
    problems = ak.audit(dataset, "yolov8-obb", advice=False).label_problems
    assert problems.by_box.tolist() == ["", "", "duplicate-box", "whole-image-box"]
    assert next(problems.examples(1)).other == "boxes[0], row 1"
