"""Ignore regions, difficult boxes, areas and ids, before and after `convert`."""

import json
import shlex

import pytest
import yaml
from support.commands import run

from anchorkit.data import ANY_CLASS, read_dataset
from anchorkit.data.write import write_yolo

SIZE = (100, 200)
VISDRONE = {
    "set/images/a.png": SIZE,
    "set/annotations/a.txt": "10,10,40,40,1,1,0,0\n60,10,40,40,1,4,0,0\n100,50,100,50,0,0,0,0\n"
    "5,60,20,20,0,4,0,0",
}
DOTA = {
    "set/images/a.png": SIZE,
    "set/labelTxt/a.txt": "10 10 50 10 50 50 10 50 plane 0\n100 10 140 10 140 50 100 50 plane 1\n",
}
CORNERS = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"


def coco(*annotations, names=("cat", "Ignored regions")):
    return {
        "images": [{"id": 1, "file_name": "a.png", "height": 100, "width": 200}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(names, 1)],
        "annotations": [
            {"image_id": 1, "category_id": 1, "bbox": [10, 10, 20, 30]} | one for one in annotations
        ],
    }


def converted(root, to, *options):
    result = run("convert", root / "set", "--to", to, "--out", root / "out", *options)
    assert result.code == 0, result.err
    return read_dataset(root / "out"), result


@pytest.mark.parametrize(
    "files",
    [
        {"label_2/a.txt": "DontCare -1 -1 -10 1 1 9 9" + " 1" * 7},
        {"a.json": {"imagePath": "a.png", "shapes": [{"label": "__ignore__", "points": [[1, 1], [9, 9]]}]}},
        {"a.odgt": {"ID": "a", "gtboxes": [{"tag": "mask", "fbox": [1, 1, 8, 8]}]}},
        {"a.json": coco({"category_id": -1, "iscrowd": 1})},
        {"a.json": coco({"category_id": 2, "ignore": 1})},
        {"a.csv": "filename,class,xmin,ymin,xmax,ymax,ignore\na.png,,1,1,9,9,1"},
        {"data.yaml": "names: [cat, junk]\nignore: junk", "a.txt": "1 .5 .5 .2 .2"},
    ],
    ids=["kitti", "labelme", "crowdhuman", "coco id", "coco name", "csv", "yolo"],
)
def test_a_region_without_a_class_applies_to_every_class(tree, files):
    dataset = read_dataset(tree(files | {"a.png": SIZE}))
    assert (dataset.crowd_labels.tolist(), len(dataset.boxes)) == ([ANY_CLASS], 0)


@pytest.mark.parametrize("to", ["coco", "yolo"])
def test_regions_keep_their_class_or_its_absence_through_convert(tree, to):
    dataset, _ = converted(tree(VISDRONE), to)
    assert dataset.crowd_boxes.tolist() == [[100, 50, 200, 100], [5, 60, 25, 80]]
    assert (dataset.crowd_labels.tolist(), dataset.labels.tolist()) == ([ANY_CLASS, 3], [0, 3])


def test_pycocotools_excuses_every_class_in_a_converted_region(tree):
    coco_module = pytest.importorskip("pycocotools.coco")
    from pycocotools.cocoeval import COCOeval

    root = tree(VISDRONE)
    converted(root, "coco")
    truth = coco_module.COCO(root / "out/annotations.json")
    found = [(1, [10, 10, 40, 40], 0.8), (4, [60, 10, 40, 40], 0.8)]
    inside = [(category, [120, 60, 20, 20], 0.9) for category in (1, 4)]
    results = [{"image_id": 1, "category_id": c, "bbox": box, "score": s} for c, box, s in found + inside]
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    assert evaluation.stats[0] == pytest.approx(1)


def test_regions_become_a_class_of_their_own_on_request(tree):
    root = tree(VISDRONE)
    dataset, result = converted(root, "yolo", "--ignore-class", "no go")
    rows = (root / "out/labels/train/a.txt").read_text().splitlines()
    assert rows[2:] == ["10 0.75 0.75 0.5 0.5", "10 0.075 0.7 0.1 0.2"]
    assert yaml.safe_load((root / "out/data.yaml").read_text())["names"][10] == "no go"
    assert shlex.split(result.out.splitlines()[-1])[-2:] == [f"data={root / 'out/data.yaml'}", "ignore=no go"]
    assert (dataset.labels.tolist(), dataset.crowd_labels.tolist()) == ([0, 3], [ANY_CLASS] * 2)


def test_by_default_trainers_see_no_region_and_the_option_is_named(tree):
    root = tree(VISDRONE)
    assert "--ignore-class" in converted(root, "yolo")[1].out
    assert len((root / "out/labels/train/a.txt").read_text().splitlines()) == 2


@pytest.mark.parametrize(
    ("to", "name", "message"),
    [
        ("yolo", "car", "has boxes of the class 'car'"),
        ("yolo", " ", "Give a name"),
        ("coco", "x", "of its own"),
    ],
)
def test_an_ignore_class_that_cannot_be_used(tree, to, name, message):
    root = tree(VISDRONE)
    assert (
        message
        in run("convert", root / "set", "--to", to, "--out", root / "out", "--ignore-class", name).error
    )
    assert not (root / "out").exists()


@pytest.mark.parametrize("to", ["coco", "yolo"])
def test_difficult_boxes_stay_boxes_and_stay_marked(tree, to):
    root = tree(DOTA)
    for dataset in (read_dataset(root / "set"), converted(root, to)[0]):
        assert (dataset.boxes[:, 0].tolist(), dataset.difficult.tolist()) == ([10, 100], [False, True])


def test_vocs_difficult_flag(tree):
    flags = ("<difficult>1</difficult>", "<difficult/>", "<Difficult>0</Difficult>")
    objects = "".join(f"<object><name>cat</name>{flag}{CORNERS}</object>" for flag in flags)
    dataset = read_dataset(tree({"a.xml": f"<annotation>{objects}</annotation>", "a.png": SIZE}))
    assert dataset.difficult.tolist() == [True, False, False]


def test_a_stated_area_is_kept_and_a_placeholder_is_not(tree):
    areas = [{"area": 123.5}, {"area": "77"}, {"area": 0}, {"area": None}, {"area": [1]}, {}]
    root = tree({"set/a.json": coco({"bbox": [1, 1, 0, 0], "area": 5}, *areas)})
    for dataset in (read_dataset(root / "set"), converted(root, "coco")[0]):
        assert dataset.areas.tolist() == [123.5, 77, 600, 600, 600, 600]


@pytest.mark.parametrize(
    "files",
    [
        {
            "set/metadata.jsonl": {
                "file_name": "a.png",
                "objects": {"bbox": [[50, 50, 9, 9]] * 3, "category": [10, 0, 3]},
            }
        },
        {"set/a.csv": "a.png,1,1,9,9,10\na.png,1,1,9,9,0\na.png,1,1,9,9,3"},
        {
            "set/a.csv": "a.png,1,1,9,9,c\na.png,1,1,9,9,a\na.png,1,1,9,9,b",
            "set/classes.csv": "a,0\nb,3\nc,10",
        },
    ],
    ids=["huggingface", "csv", "classes.csv"],
)
def test_category_numbers_stay_the_ids(tree, files):
    root = tree(files | {"set/a.png": SIZE})
    for dataset in (read_dataset(root / "set"), converted(root, "coco")[0]):
        assert [dataset.category_ids[label] for label in dataset.labels] == [10, 0, 3]


def test_classes_without_ids_are_numbered_from_one_in_coco(tree):
    root = tree(DOTA)
    converted(root, "coco")
    assert json.loads((root / "out/annotations.json").read_text())["categories"] == [
        {"id": 1, "name": "plane"}
    ]


def test_an_image_that_ultralytics_would_repair_is_copied_and_not_linked(tree):
    root = tree({"set/a.csv": "a.jpg,1,1,9,9,cat\nb.jpg,1,1,9,9,cat", "set/a.jpg": SIZE, "set/b.jpg": SIZE})
    (root / "set/b.jpg").write_bytes((root / "set/b.jpg").read_bytes()[:-2])
    write_yolo(read_dataset(root / "set"), root, link_images=True)
    assert [(root / "images/train" / name).is_symlink() for name in ("a.jpg", "b.jpg")] == [True, False]
