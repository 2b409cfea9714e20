"""Results files as frameworks write them, and as they go wrong."""

import gzip
import json

import numpy as np
import pytest
from PIL import Image
from support.results import perfect, scattered, write_labels

import anchorkit as ak

IMAGES = scattered()


@pytest.fixture
def labels(tmp_path):
    return write_labels(tmp_path / "labels.json", IMAGES)


def changed(**changes):
    return [one | {key: change(one) for key, change in changes.items()} for one in perfect(IMAGES)]


def ap(results, labels, **options):
    return ak.evaluate(results, labels, **options).to_dict()["AP"]


@pytest.mark.parametrize(
    "changes",
    [
        {"image_id": lambda one: str(one["image_id"]), "score": lambda _: "0.5"},
        {"image_id": lambda one: f"photo_{one['image_id']}"},
        {"image_id": lambda one: f"C:\\data\\photo_{one['image_id']}.jpg"},
        {
            "file_name": lambda one: f"photo_{one['image_id']}.jpg",
            "image_id": lambda one: 31 - one["image_id"],
        },
        {"bbox": lambda one: np.array(one["bbox"], np.float32), "score": lambda _: np.float32(0.5)},
    ],
    ids=["text", "stem", "path", "file name", "arrays"],
)
@pytest.mark.filterwarnings("error")
def test_images_are_known_by_id_or_by_name(changes, labels):
    assert ap(changed(**changes), labels) == 1


@pytest.mark.parametrize("form", ["bom", "gzip", "wrapped"])
def test_a_file_may_be_saved_in_any_usual_way(form, labels, tmp_path):
    text = json.dumps({"annotations": perfect(IMAGES)} if form == "wrapped" else perfect(IMAGES))
    file = tmp_path / ("RESULTS.JSON.gz" if form == "gzip" else "results.json")
    file.write_bytes(gzip.compress(text.encode()) if form == "gzip" else text.encode("utf-8-sig"))
    assert ap(file, labels) == 1


def test_ultralytics_predictions_fit_the_yolo_split_that_they_are_of(tmp_path):
    for image, boxes in IMAGES.items():
        split = "val" if image > 10 else "test"
        for kind in ("images", "labels"):
            (tmp_path / kind / split).mkdir(parents=True, exist_ok=True)
        Image.new("1", (1000, 1000)).save(tmp_path / "images" / split / f"{image:06}.png")
        rows = [(c - 1, (x + w / 2) / 1e3, (y + h / 2) / 1e3, w / 1e3, h / 1e3) for c, x, y, w, h in boxes]
        np.savetxt(tmp_path / "labels" / split / f"{image:06}.txt", rows, "%g")
    (tmp_path / "data.yaml").write_text("val: images/val\ntest: images/test\nnames: [cat, dog]\n")
    # It writes a numeric stem as a number, and counts classes from 1.
    results = [one for one in perfect(IMAGES) if one["image_id"] > 10]
    with pytest.warns(UserWarning, match="counts the classes from 1"):
        data = ak.evaluate(results, tmp_path / "data.yaml").to_dict()
    assert (data["split"], data["images"], data["AP"]) == ("val", 20, 1)
    with pytest.raises(ak.AnchorkitError, match="match no image's id or file name in the test split"):
        ak.evaluate(results, tmp_path / "data.yaml", split="test")


@pytest.mark.parametrize(
    ("category", "how"),
    [(lambda one: one["category_id"] - 1, "from 0"), (lambda one: " cd"[one["category_id"]], None)],
)
def test_classes_that_are_numbered_otherwise_are_read_by_the_boxes_or_refused(category, how, labels):
    if how:
        with pytest.warns(UserWarning, match=f"counts the classes {how}"):
            assert ap(changed(category_id=category), labels) == 1
    else:
        with pytest.raises(ak.AnchorkitError, match=r"has the category_id .*but the labels' ids are"):
            ap(changed(category_id=category), labels)


def test_swapped_classes_are_scored_as_stated_with_a_warning(labels):
    with pytest.warns(UserWarning, match="order of classes"):
        assert ap(changed(category_id=lambda one: 3 - one["category_id"]), labels) == 0


def corners(one):
    x, y, width, height = one["bbox"]
    return [x, y, x + width, y + height]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image_id": lambda one: one["image_id"] + 500}, "image_id .*501.* match no image"),
        ({"image_id": lambda one: one["image_id"] - 1}, "each image_id is one lower"),
        ({"bbox": corners}, r"its boxes are \[x1, y1, x2, y2\]\."),
        ({"bbox": lambda one: [side / 1000 for side in one["bbox"]]}, "as fractions of the image"),
        ({"bbox": lambda one: one["bbox"][:3]}, "detection 1: .*length 4"),
        ({"score": lambda _: float("nan")}, "detection 1: .*not finite"),
    ],
)
def test_a_mistake_in_the_results_is_named(changes, message, labels):
    with pytest.raises(ak.AnchorkitError, match=message):
        ap(changed(**changes), labels)


def test_labels_given_as_results_and_a_file_cut_short_are_named(labels, tmp_path):
    with pytest.raises(ak.AnchorkitError, match="holds labels, not detections"):
        ap(labels, labels)
    (tmp_path / "cut.json").write_text(json.dumps(perfect(IMAGES))[:-20])
    with pytest.raises(ak.AnchorkitError, match="cut short"):
        ap(tmp_path / "cut.json", labels)


def test_no_detections_score_nought_with_a_warning(labels):
    with pytest.warns(UserWarning, match="has no detection in 30 of the 30"):
        result = ak.evaluate([], labels)
    assert (result.to_dict()["AP"], result.undetected["nothing"]) == (0, 180)
