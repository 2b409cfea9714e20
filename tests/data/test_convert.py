import os

import numpy as np
import pytest
from support.commands import run

from anchorkit.data import read_dataset
from anchorkit.data.dropped import dropped_images

SIZE = (100, 200)
HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax,iscrowd\n"
FILES = {
    "set/train.csv": HEADER + "one/1.png,200,100,no,10.1,20,30.7,40,0\none/1.png,200,100,no,0,0,90,90,1\n"
    "two/1.png,200,100,细胞,-5,20,30,40,0\ntwo/1.png,200,100,no,9,9,9,9,0\n../../absent.png,50,60,no,1,2,3,4,0\n",
    "set/val.csv": HEADER + "empty.png,200,100,,,,,,\nb.png,200,100,no,0,0,200,100,0\n",
    **{f"set/{name}.png": SIZE for name in ("one/1", "two/1", "empty", "b")},
}


@pytest.fixture
def ultralytics(monkeypatch):
    """Ultralytics' data utilities, kept from going online."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")
    utils = pytest.importorskip("ultralytics.data.utils")
    monkeypatch.setattr(utils, "check_font", lambda *_: None)
    return utils


def content(dataset):
    """Return what a conversion must keep of each image, in an order that does not depend on names."""
    return sorted(
        (
            dataset.image_listings[image],
            dataset.image_sizes[image].tolist(),
            dataset.boxes[dataset.box_images == image].round(4).tolist(),
            [dataset.class_names[label] for label in dataset.labels[dataset.box_images == image]],
            dataset.image_paths[image] is not None,
        )
        for image in range(len(dataset))
    )


@pytest.mark.parametrize(("to", "skipped"), [("coco", ["zero size"]), ("yolo", ["crowd", "zero size"])])
def test_a_round_trip_keeps_the_boxes_and_lists_the_rest(tree, to, skipped):
    root = tree(FILES)
    result = run("convert", root / "set", "--to", to, "--out", root / "out")
    assert (
        result.code == 0 and "Wrote 5 images, 4 boxes" in result.out and "not found or copied" in result.err
    )
    assert content(read_dataset(root / "out")) == content(read_dataset(root / "set"))
    assert read_dataset(root / "out").crowd_boxes.tolist() == [[0, 0, 90, 90]]
    lines = (root / "out/skipped.log").read_text(encoding="utf-8").splitlines()
    assert [line.split(": ")[1] for line in lines] == skipped and lines[-1] in result.out
    assert sorted(path.name for path in root.iterdir()) == ["out", "set"]


@pytest.mark.parametrize("to", ["coco", "yolo"])
def test_an_image_of_two_splits_stays_in_both(tree, to):
    config = "train: images\nval: images\nnames: [a]"
    root = tree({"set/data.yaml": config, "set/images/a.png": SIZE, "set/labels/a.txt": "0 .5 .5 .5 .5"})
    run("convert", root / "set", "--to", to, "--out", root / "out")
    assert content(read_dataset(root / "out")) == [
        (("train", "val"), [100, 200], [[50, 25, 150, 75]], ["a"], True)
    ]


def test_a_box_that_would_cost_its_image_is_clipped(tree):
    root = tree({"a.csv": HEADER + "a.png,200,100,cat,190,0,300,50,0"})
    assert (
        "clipped to their image" in run("convert", root / "a.csv", "--to", "yolo", "--out", root / "out").err
    )
    assert read_dataset(root / "out").boxes.tolist() == [[190, 0, 200, 50]]


def test_nothing_is_overwritten(tree):
    root = tree(FILES)
    assert "not an empty folder" in run("convert", root / "set", "--to", "coco", "--out", root / "set").error


def test_pycocotools_reads_the_output(tree):
    coco, root = pytest.importorskip("pycocotools.coco"), tree(FILES)
    run("convert", root / "set", "--to", "coco", "--out", root / "out")
    truth = coco.COCO(root / "out/train.json")
    [box, crowd] = truth.loadAnns(truth.getAnnIds(imgIds=1))
    assert (box["bbox"], box["area"], crowd["iscrowd"]) == ([10.1, 20, 20.6, 20], 412, 1)
    assert truth.cats[box["category_id"]]["name"] == "no"
    assert (root / "out/images" / truth.imgs[1]["file_name"]).is_file()
    assert len(truth.loadRes([{**box, "score": 1}]).anns) == 1


def test_ultralytics_reads_the_output(tree, ultralytics):
    from ultralytics.data.dataset import YOLODataset

    root = tree(FILES)
    run("convert", root / "set", "--to", "yolo", "--out", root / "out")
    config = ultralytics.check_det_dataset(str(root / "out/data.yaml"), autodownload=False)
    labels = YOLODataset(config["train"], data=config, augment=False).labels
    assert config["names"] == {0: "no", 1: "细胞"}
    centred = np.concatenate([label["bboxes"] for label in labels]) * [200, 100, 200, 100]
    assert np.allclose(centred, [[20.4, 30, 20.6, 20], [12.5, 30, 35, 20]])


GOOD, POLYGON = "0 0.5 0.5 0.2 0.2\n", "0 0.1 0.1 0.5 0.1 0.5 0.5\n"
LABELS = [  # A file, and the line at fault for YOLOv5 7.0 and for Ultralytics.
    (GOOD + "\n" + GOOD + " \n", None, None),
    (GOOD + "0 0.95 0.5 0.3 0.2", None, None),
    (GOOD + "0 0.5 0.5 1.00000001 0.2", None, None),
    (GOOD + "0 0.5 0.5 1.005 0.2", 2, None),
    (GOOD + "0 -0.005 0.5 0.2 0.2", 2, None),
    (GOOD + "0 0.5 0.5 1.01 0.2\n0 0.5 1.02 0.2 0.2", 2, 3),
    (GOOD + "0 0.5 0.5 -0.005 0.2", 2, 2),
    (GOOD + "0 0.5 0.5 nan 0.2", 2, 2),
    (GOOD + "0 0.5 0.5 0.2 0.2 0.9", 2, 2),
    (GOOD + "0 0,5 0,5 0,2 0,2", 2, 2),
    (GOOD + "# a remark", 2, 2),
    (GOOD + " \n" + GOOD, 2, None),
    ("\ufeff" + GOOD, 1, None),
    (GOOD + "-1 0.5 0.5 0.2 0.2", 2, 2),
    (GOOD + "1 0.5 0.5 0.2 0.2", None, 2),
    (GOOD + "0.5 0.5 0.5 0.2 0.2", None, 2),
    (POLYGON + GOOD, None, 2),
    (POLYGON + "0 0.8 0.1 1.1 0.1 0.9 0.5", None, None),
    (POLYGON + "0 -0.1 0.1 1.1 0.1 0.9 0.5", 2, 2),
    (POLYGON + "0 0.1 0.1 0.5 0.1 0.5 0.5 0.3", 2, 2),
]


@pytest.fixture
def faulty(tree):
    labels = {f"labels/{n:02}.txt": text for n, (text, *_) in enumerate(LABELS)}
    return tree(labels | {f"images/{n:02}.png": SIZE for n in range(len(LABELS))} | {"classes.txt": "cat"})


@pytest.mark.parametrize(("framework", "column"), [("yolov5", 1), ("ultralytics", 2)])
def test_the_lines_for_which_trainers_drop_an_image(faulty, framework, column):
    dataset = read_dataset(faulty)
    expected = [f"labels/{n:02}.txt, line {case[column]}" for n, case in enumerate(LABELS) if case[column]]
    assert [image.location for image in dropped_images(dataset, framework)] == expected
    assert [image.location for image in dropped_images(dataset.subset([0, 6]), framework)] == [
        "labels/06.txt, line 2"
    ]
    assert dropped_images(dataset, "darknet") == []


def test_ultralytics_drops_those_images(faulty, ultralytics):
    for n, (text, _, line) in enumerate(LABELS):
        files = str(faulty / f"images/{n:02}.png"), str(faulty / f"labels/{n:02}.txt")
        image, *_ = ultralytics.verify_image_label((*files, "", False, 1, 0, 0, False))
        assert (image is None) == (line is not None), text
