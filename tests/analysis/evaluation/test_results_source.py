"""Results files as frameworks write them, and as they go wrong."""

import gzip
import json

import numpy as np
import pytest
from PIL import Image
from support.results import detection, perfect, scattered, write_labels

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
    with pytest.warns(UserWarning, match="count the classes from 1"):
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
        with pytest.warns(UserWarning, match=f"count the classes {how}"):
            assert ap(changed(category_id=category), labels) == 1
    else:
        with pytest.raises(ak.AnchorkitError, match=r"has the category_id .*but the labels' ids are"):
            ap(changed(category_id=category), labels)


def test_one_class_that_is_always_wrong_is_scored_as_stated_with_a_warning(labels):
    cats = [one | {"category_id": 2} for one in perfect(IMAGES) if one["category_id"] == 1]
    with pytest.warns(UserWarning, match="order of classes"):
        assert ap(cats, labels) == 0


def test_swapped_classes_are_refused_unless_they_are_named(labels):
    swapped = changed(category_id=lambda one: 3 - one["category_id"])
    with pytest.raises(ak.AnchorkitError, match="its 1 finds 'dog', and its 2 finds 'cat'"):
        ap(swapped, labels)
    assert (
        ap([one | {"category_name": ["cat", "dog"][one["category_id"] - 1]} for one in swapped], labels) == 0
    )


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


def test_no_detections_score_zero_with_a_warning(labels):
    with pytest.warns(UserWarning, match="has no detection in 30 of the 30"):
        result = ak.evaluate([], labels)
    assert (result.to_dict()["AP"], result.undetected["nothing"]) == (0, 180)


def test_a_category_name_outranks_its_id(labels):
    swapped = changed(
        category_id=lambda one: 3 - one["category_id"],
        category_name=lambda one: ["Cat", "dog"][one["category_id"] - 1],
    )
    assert ap(swapped[:4], write_labels(labels, {1: IMAGES[1][:4]})) == 1
    with pytest.warns(UserWarning, match="the labels have no class 'bird'"):
        assert ap([*swapped[:4], swapped[0] | {"category_name": "bird", "score": 1}], labels) == 1


@pytest.mark.parametrize("parent", ["animals", "cat"])
@pytest.mark.parametrize("shift", [-1, 0], ids=["from its YOLO export", "from its COCO export"])
@pytest.mark.filterwarnings("ignore:.*empty parent")
def test_roboflows_empty_parent_category_shifts_nothing(parent, shift, tmp_path):
    images = {1: IMAGES[1]}
    labels = write_labels(tmp_path / "labels.json", images, (parent, "cat", "dog"), (0, 1, 2))
    assert ap([one | {"category_id": one["category_id"] + shift} for one in perfect(images)], labels) == 1


@pytest.fixture
def camera(tmp_path):
    """Return a fixed camera's val and test splits, which share their ids and look alike; and val's boxes."""
    random = np.random.default_rng(0)
    for split in ("test", "val"):
        corners = random.normal([200, 150], 15, (30, 2)).round().tolist()
        images = {number: [(1, *corner, 200, 180)] for number, corner in enumerate(corners, 1)}
        (tmp_path / split).mkdir()
        write_labels(tmp_path / split / "_annotations.coco.json", images)
    return tmp_path, perfect(images)


def rename_images(file, prefix):
    file.write_text(file.read_text().replace("photo_", prefix))


@pytest.mark.parametrize("file_name", [None, "photo_{}.jpg", "/data/val/images/photo_{}.jpg", "val_{}.png"])
def test_results_for_val_are_scored_on_val(file_name, camera):
    folder, results = camera
    if file_name == "val_{}.png":
        rename_images(folder / "val" / "_annotations.coco.json", "val_")
    if file_name:
        results = [one | {"file_name": file_name.format(one["image_id"])} for one in results]
    data = ak.evaluate(results, folder).to_dict()
    assert (data["split"], data["AP"]) == ("val", 1)
    with pytest.raises(ak.AnchorkitError, match=r"fit the images of the val split|match no image's id"):
        ak.evaluate(results, folder, split="test")


def test_results_that_name_other_files_are_refused_though_their_ids_match(camera):
    folder, results = camera
    results = [one | {"file_name": f"val_{one['image_id']}.jpg"} for one in results]
    with pytest.raises(ak.AnchorkitError, match=r"has the file name 'val_1\.jpg'"):
        ak.evaluate(results, folder / "test" / "_annotations.coco.json")


@pytest.mark.filterwarnings("ignore:.*almost none")
def test_the_user_chooses_between_splits_that_the_boxes_cannot_tell_apart(camera):
    folder, _ = camera
    results = [detection(image, 1, 900, 900, 50, 50) for image in range(1, 31)]
    with pytest.raises(ak.AnchorkitError, match="fit both the test split and the val split"):
        ak.evaluate(results, folder)
    assert ak.evaluate(results, folder, split="valid").to_dict()["split"] == "val"


def numbered(category_ids):
    """Return results that give these numbers to the boxes of three classes, and the labels."""
    boxes = [[10, 10, 30, 30], [40, 40, 60, 60], [70, 70, 90, 90]]
    dataset = ak.Dataset.from_arrays([boxes] * 6, (100, 100), labels=[[0, 1, 2]] * 6)
    results = [
        {"image_id": name, "category_id": number, "bbox": [x, y, 20, 20], "score": 0.9}
        for name in dataset.image_names
        for number, (x, y, _, _) in zip(category_ids, boxes, strict=True)
    ]
    return results, dataset


@pytest.mark.parametrize("category_ids", [(0, 2, 1), (1, 3, 2)])
def test_class_numbers_in_another_order_are_refused(category_ids):
    with pytest.raises(ak.AnchorkitError, match="follow another order"):
        ap(*numbered(category_ids))


def test_a_model_that_takes_one_class_for_another_is_scored():
    assert ap(*numbered((0, 1, 1))) < 2 / 3
