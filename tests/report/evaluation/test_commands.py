"""Every kind of finding has a command that runs as printed, and every measured gain comes true."""

import dataclasses
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import run as command
from support.results import detection, perfect, scattered, write_labels
from support.shapes import write_shapes
from support.ultralytics_models import TINY_OBB, build, save

import anchorkit as ak
from anchorkit.analysis.evaluation.split_detections import Setting
from anchorkit.geometry import oriented
from anchorkit.report.evaluation.commands import _change_setting

RUN = Path(__file__).parents[2] / "fixtures" / "run-v1"
CAT, DOG = 1, 2
BOX = CAT, 100, 100, 100, 100


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def evaluated(*words):
    result = command("eval", *words, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def finding_of(kind, data):
    [finding] = (one for one in data["findings"] if one["kind"] == kind)
    return finding


def follow(finding, *more):
    """Run a finding's command, and return the files that it made."""
    before = set(Path().iterdir())
    result = command(*shlex.split(finding["command"])[1:], *more)
    assert result.code == 0, result.err
    return {path.name for path in set(Path().iterdir()) - before}


def assert_comes_true(kind, data):
    finding = finding_of(kind, data)
    after = evaluated(*shlex.split(finding["command"])[2:])
    assert after["AP50"] - data["AP50"] == pytest.approx(finding["measured"], abs=1e-4)
    assert kind not in [one["kind"] for one in after["findings"] if one["measured"] is not None]
    return finding["measured"]


def write_results(results):
    Path("my results.json").write_text(json.dumps(results))
    return "my results.json"


def label_with_detections(run, labels, count, nms_threshold):
    """Make the ground truth the model's best detections under this NMS threshold, which is then the best."""
    document = json.loads(labels.read_text())
    document["annotations"] = []
    for image in document["images"]:
        [found] = run.predict(labels.parent / image["file_name"], nms_threshold=nms_threshold)
        for (x1, y1, x2, y2), label in zip(found["boxes"][:count].tolist(), found["labels"], strict=False):
            box = detection(image["id"], run.category_ids[label], x1, y1, x2 - x1, y2 - y1)
            document["annotations"].append({key: box[key] for key in ("image_id", "category_id", "bbox")})
    labels.write_text(json.dumps(document))


@pytest.mark.parametrize(
    ("kind", "options", "labelled_at"),
    [
        ("capped", ["--max-detections", 1], None),
        ("input-size", ["--image-size", 16, "--max-detections", 20], None),
        ("merged", ["--nms-threshold", 0.1], 0.8),
        ("duplicate", ["--nms-threshold", 0.95], 0.3),
    ],
)
def test_a_models_measured_gain_comes_true(kind, options, labelled_at, run):
    labels = write_shapes(Path("my shapes"), count=6, seed=5)
    if labelled_at:
        label_with_detections(run, labels, 4, labelled_at)
    assert assert_comes_true(kind, evaluated(RUN, labels, *options)) > 0.02


@pytest.mark.parametrize(
    ("kind", "options"), [("capped", ["--max-detections", 2]), ("threshold", ["--score-threshold", 1])]
)
def test_a_results_files_measured_gain_comes_true(kind, options):
    images = scattered()
    labels = write_labels(Path("labels.json"), images)
    gain = assert_comes_true(kind, evaluated(write_results(perfect(images)), labels, *options))
    assert (gain > 0) == (kind == "capped")


# Each is the boxes and the detections of an image that has one kind of error.
ERRORS = {
    "nothing": ([BOX], []),
    "low-score": ([BOX], [(*BOX, 0.1), *[(CAT, 500, 500, 50, 50, 0.2)] * 3]),
    "wrong-class": ([BOX], [(DOG, *BOX[1:], 0.9)]),
    "misplaced": ([BOX], [(CAT, 150, 100, 100, 100, 0.9)]),
    "merged": ([BOX, (CAT, 110, 100, 100, 100)], [(*BOX, 0.9)]),
    "duplicate": ([BOX], [(*BOX, 0.99), (*BOX, 0.98)]),
    "background": ([BOX], [(*BOX, 0.9), (CAT, 500, 500, 50, 50, 0.99)]),
    "tiny": ([(CAT, 401, 401, 6, 6)], []),
    "anchors": ([(CAT, 100, 500, 640, 16)], []),
}
RECIPES = {"tiny": ["--recipe", "yolov8", "--image-size", 992], "anchors": ["--recipe", "retinanet"]}


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=pytest.mark.slow) if kind in RECIPES else kind for kind in ERRORS]
)
def test_a_finding_on_results_has_a_command_that_makes_a_new_file(kind, quick_fits):
    cases = [ERRORS[kind], ([BOX], [(*BOX, 0.9)]), ([BOX], [(*BOX, 0.9)])] * 8
    labels = write_labels(Path("labels.json"), {image: boxes for image, (boxes, _) in enumerate(cases)})
    results = [detection(image, *one) for image, (_, found) in enumerate(cases) for one in found]
    Path("eval.html").write_text("Someone else's file.")
    finding = finding_of(kind, evaluated(write_results(results), labels, *RECIPES.get(kind, ())))
    assert finding["measured"] is None and "anchorkit train" not in finding["command"]
    assert follow(finding)


@pytest.mark.slow
def test_tiles_for_results_are_in_the_format_of_the_recipes_trainer():
    images = {image: [BOX, (CAT, 401, 401, 12, 12)] for image in range(8)}
    labels = write_labels(Path("labels.json"), images, size=4000)
    results = write_results([detection(image, *BOX, 0.9) for image in range(8)])
    findings = evaluated(results, labels, "--recipe", "yolov8")["findings"]
    assert any("--to yolo --ignore-class" in finding["command"] for finding in findings)


def test_no_finding_asks_for_a_file_that_was_just_written():
    images = scattered()
    words = write_results(perfect(images)[40:]), write_labels(Path("labels.json"), images)
    assert "--report" in finding_of("nothing", evaluated(*words))["command"]
    assert "--boxes" in finding_of("nothing", evaluated(*words, "--report", "a.html"))["command"]
    assert finding_of("nothing", evaluated(*words, "--report", "a.html", "--boxes", "a.csv"))["command"] == ""


@pytest.mark.slow
def test_a_run_is_trained_further_into_a_new_folder_and_never_on_test_images():
    labels = write_shapes(Path("shapes"), count=6, seed=5)
    document = json.loads(labels.read_text())
    for annotation in document["annotations"][::2]:
        annotation["bbox"] = [0, 0, 128, 96]
    labels.write_text(json.dumps(document))
    Path("longer").mkdir()
    [finding] = (one for one in evaluated(RUN, labels)["findings"] if "anchorkit train" in one["command"])
    assert follow(finding, "--epochs", 1) == {"longer-2"}
    Path("shapes").rename("test")
    assert "anchorkit train" not in str(evaluated(RUN, "test")["findings"])


def test_an_ultralytics_user_is_led_to_a_trial_in_their_own_terms(run):
    Path("better.pt").touch()
    model = dataclasses.replace(run, trainer="ultralytics", source=Path("best.pt"))
    text = str(ak.evaluate(model, write_shapes(Path("shapes"), count=6, seed=5), max_detections=1))
    assert text.count("anchorkit fit shapes/shapes.json --recipe best.pt --trial --out better-2.pt") == 1
    assert "max_det=100" in text and "Ultralytics prints a different mAP" in text
    assert "anchorkit train" not in text


@pytest.mark.slow
def test_wrong_angles_lead_to_rotation_with_the_checkpoints_own_arguments():
    network = build(TINY_OBB)
    with torch.no_grad():  # Every box is 9 cells long and 1 wide, and lies at 45°.
        for box_branch, angle_branch in zip(network.model[-1].cv2, network.model[-1].cv4, strict=True):
            box_branch[-1].weight.zero_()
            box_branch[-1].bias.fill_(-30).view(4, 16)[[0, 0, 1, 1, 2, 2, 3, 3], [4, 5, 0, 1] * 2] = 0
            angle_branch[-1].weight.zero_()
            angle_branch[-1].bias.zero_()
        network.model[-1].cv3[0][-1].bias.fill_(0)
    checkpoint = save(network, Path("best.pt"), mosaic=0.5, data="old.yaml")
    photo = Image.new("RGB", (64, 64))
    [found] = ak.load_model(checkpoint).predict(photo, max_detections=1)
    across = oriented.corners(np.asarray(found["boxes"][0]) * [1, 1, 1, 1, -1]) / 64
    for split in ("train", "val"):
        for folder in ("images", "labels"):
            Path(folder, split).mkdir(parents=True)
        photo.save(f"images/{split}/a.png")
        Path(f"labels/{split}/a.txt").write_text(
            " ".join(map(str, [int(found["labels"][0]), *across.ravel()]))
        )
    Path("data.yaml").write_text("train: images/train\nval: images/val\nnames: [cat, dog]")
    data = evaluated(checkpoint, "data.yaml")
    assert (data["oriented"], data["AP"], data["limits"]["current"]["nms_threshold"]) == (True, 0, 0.5)
    words = shlex.split(finding_of("wrong-angle", data)["command"])
    assert words[:3] == ["anchorkit", "yolo", "train"]
    assert set(words[3:]) == {"model=best.pt", "data=data.yaml", "imgsz=64", "mosaic=0.5", "degrees=180"}


@pytest.mark.parametrize(("recipe", "carries_over"), [("yolov8", True), ("yolov8-obb", False)])
def test_a_true_iou_is_not_offered_as_ultralytics_probiou(recipe, carries_over):
    evaluation = ak.evaluate([detection(1, *BOX)], write_labels(Path("labels.json"), {1: [BOX]}))
    source = dataclasses.replace(evaluation.scores.source, recipe=ak.preset(recipe))
    evaluation = dataclasses.replace(
        evaluation,
        scores=dataclasses.replace(evaluation.scores, source=source),
        request=dataclasses.replace(evaluation.request, trainer="ultralytics"),
    )
    assert ("iou=0.4" in _change_setting(Setting("nms_threshold", 0.4), evaluation).purpose) == carries_over
