import gzip
import json
import os
from math import inf, nan

import pytest

from anchorkit.data import read_dataset
from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_IMAGE_SIDE


def image(id=1, **fields):
    return {"id": id, "file_name": f"{id}.jpg", "height": 100, "width": 200, **fields}


def box(id=1, **fields):
    return {"id": id, "image_id": 1, "category_id": 7, "bbox": [10, 20, 30, 40], **fields}


def coco(annotations=None, images=None, categories=((7, "cat"), (3, "细胞"))):
    return {
        "images": images or [image()],
        "annotations": annotations or [box()],
        "categories": [{"id": id, "name": name} for id, name in categories],
    }


def test_boxes_are_grouped_by_image_in_file_order(tree, records):
    annotations = [box(5, image_id=2), box(6, category_id=3), box(4, image_id=2, bbox=[1, 2, 3, 4])]
    root = tree({"a.json": coco(annotations, [image(1), image(9), image(2)])})
    dataset = read_dataset(root)
    assert records(dataset) == [
        ("1.jpg", "细胞", [10, 20, 40, 60]),
        ("2.jpg", "cat", [10, 20, 40, 60]),
        ("2.jpg", "cat", [1, 2, 4, 6]),
    ]
    assert (dataset.image_ids, dataset.category_ids) == ((1, 9, 2), (3, 7))
    assert dataset.image_sizes.tolist() == [[100, 200]] * 3
    assert dataset.box_location(2) == "a.json, annotation id 4"
    assert (dataset.sources, dataset.warnings) == ((root / "a.json",), ())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.JSON", "\ufeff" + json.dumps(coco(), indent=1).replace("\n", " \r\n")),
        ("a.json.gz", gzip.compress(json.dumps(coco()).encode(), mtime=0)),
        ("a.json", coco([box(bbox=[10, "20", "30.0", 40], image_id="1", category_id="7", iscrowd="0")])),
        ("a.json", coco([box(image_id=1.0, iscrowd=0.0)], [image(height="100", width=200.0)])),
        ("a.json", coco([box(image_id="x1", iscrowd=False)], [image("x1", file_name="1.jpg")])),
        ("a.json", coco([box(bbox=[], segmentation=[[10, 20, 15, 30, 12, 22], [40, 60, 30, 50, 35, 55]])])),
        ("a.json", coco([box(area=nan, note='a, NaN, "Infinity')])),
    ],
    ids=["windows", "gzip", "strings", "floats", "text ids", "polygons only", "NaN elsewhere"],
)
def test_other_spellings_read_the_same(tree, records, name, content):
    root = tree({name: content})
    for path in (root, root / name):
        assert records(read_dataset(path)) == [("1.jpg", "cat", [10, 20, 40, 60])]


def test_every_bad_record_is_skipped_counted_and_located(tree):
    bad = {
        "annotation id 2": ("non-finite", box(2, bbox=[nan, 1, -inf, 3])),
        "annotation id 3": ("malformed", box(3, bbox=[1, 2, 3])),
        "annotation id 4": ("malformed", box(4, bbox=None)),
        "annotation number 5": ("malformed", None),
        "annotation id 6": ("unknown image", box(6, image_id=99)),
        "annotation number 7": ("unknown class", box("seven", category_id=1)),
        "annotation id 8": ("crowd", box(8, iscrowd=1)),
        "annotation id 9": ("reversed", box(9, bbox=[50, 50, -5, 5])),
        "annotation id 10": ("no image size", box(10, image_id=2)),
        "annotation id 11": ("no image size", box(11, image_id=3)),
    }
    images = [image(), image(2, width=0), image(3, width=MAX_IMAGE_SIDE + 1), image(), "junk"]
    root = tree({"val.json": coco([box(), *(record for _, record in bad.values())], images)})
    for dataset in (read_dataset(root), read_dataset(root, split="val")):
        assert (len(dataset), len(dataset.boxes), len(dataset.crowd_boxes)) == (1, 1, 1)
        assert sorted((record.location, record.reason) for record in dataset.skipped) == sorted(
            (f"val.json, {place}", reason) for place, (reason, _) in bad.items()
        )
    for finding in ("default_image_size", "limit of 200,000", "more than once", "image number 5"):
        assert finding in " ".join(dataset.warnings)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([{"image_id": 1, "bbox": [1, 2, 3, 4], "score": 0.5}], "results file"),
        (coco([box(bbox=[0.1, 0.2, 0.3, 0.4])]), "annotation id 1: .* normalised"),
        (coco(images=[image(width=None)]), "images option .* default_image_size"),
        (coco(categories=[]), "no categories"),
        (coco(categories=[(7, "cat"), (7, "dog")]), "two names"),
        ({"shapes": []}, "not COCO JSON"),
        ({"images": []}, "no images"),
        ('{"images": [\n{"id": 1},\n]}', "line 3"),
        (json.dumps(coco())[:-9], "truncated"),
        (json.dumps(coco()).encode("utf-16"), "UTF-8"),
        ('{"images": [' + "[" * 200_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_files_that_cannot_be_used(tree, content, message):
    with pytest.raises(AnchorkitError, match=f"a.json.*{message}"):
        read_dataset(tree({"a.json": content}) / "a.json")


def test_the_official_layout(tree):
    root = tree(
        {
            "annotations/instances_train2017.json": coco(),
            "annotations/instances_val2017.json": coco(),
            "annotations/captions_val2017.json": coco(),
            "train2017/1.jpg": (100, 200),
            "val2017/1.jpg": (100, 200),
        }
    )
    dataset = read_dataset(root)
    assert dataset.image_splits == ("train", "val")
    assert list(dataset.image_paths) == [root / "train2017/1.jpg", root / "val2017/1.jpg"]
    assert read_dataset(root / "annotations/instances_val2017.json").image_paths[0] == root / "val2017/1.jpg"


def test_splits_share_classes_by_name(tree, records):
    root = tree(
        {
            "train/_annotations.coco.json": coco(categories=[(0, "cat"), (7, "cat")]),
            "valid/_annotations.coco.json": coco(categories=[(0, "cat"), (7, "dog")]),
        }
    )
    dataset = read_dataset(root)
    assert (dataset.class_names, dataset.labels.tolist()) == (("cat", "cat", "dog"), [1, 2])
    assert dataset.category_ids == (1, 2, 3)
    assert records(read_dataset(root, split="val")) == [("1.jpg", "dog", [10, 20, 40, 60])]


def test_an_image_in_two_files_counts_once(tree):
    dataset = read_dataset(tree({"train.json": coco(), "test.json": coco(images=[image(), image(2)])}))
    assert (dataset.image_splits, len(dataset.boxes)) == (("train", "test"), 1)
    assert dataset.skipped_counts == {"repeated image": 1}
    assert dataset.split("test").offsets.tolist() == [0, 1, 1]


def test_two_versions_of_one_split_are_ambiguous(tree):
    with pytest.raises(AnchorkitError, match=r"new.json, old.json could each be the annotations"):
        read_dataset(tree({"old.json": coco(), "new.json": coco()}))


def test_a_damaged_split_is_not_passed_over_in_silence(tree):
    assert "val.json" in read_dataset(tree({"train.json": coco(), "val.json": ""})).warnings[0]


def test_reading_does_not_look_for_images(tree, monkeypatch):
    root, asked, stat = tree({"a.json": coco()}), [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: asked.append(str(path)) or stat(path, **options))
    dataset = read_dataset(root / "a.json")
    assert not any("1.jpg" in path for path in asked)
    assert dataset.image_paths[0] is None
    assert any("1.jpg" in path for path in asked)


def test_cvats_rotation_turns_only_rectangles(tree):
    turned = {"bbox": [40, 40, 20, 20], "attributes": {"rotation": 45}}
    annotations = [box(**turned, segmentation=[]), box(**turned, segmentation=[[40, 40, 60, 40, 60, 60]])]
    boxes = read_dataset(tree({"a.json": coco(annotations)})).boxes
    reach = 10 * 2**0.5
    assert boxes.ravel().tolist() == pytest.approx([*[50 - reach] * 2, *[50 + reach] * 2, 40, 40, 60, 60])


def test_ignored_records_are_crowd_regions(tree):
    dataset = read_dataset(
        tree({"a.json": coco([box(ignore=flag) for flag in (1, True, "1", 0, "0", None)])})
    )
    assert (len(dataset.boxes), len(dataset.crowd_boxes)) == (3, 3)
