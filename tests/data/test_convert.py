from collections import Counter

import numpy as np
import pytest
from support.commands import run

from anchorkit.data import read_dataset

SIZE = (100, 200)
HEADER = "filename,width,height,class,xmin,ymin,xmax,ymax,iscrowd\n"
FILES = {
    "set/train.csv": HEADER + "one/1.png,200,100,no,10.1,20,30.7,40,0\none/1.png,200,100,no,0,0,90,90,1\n"
    "two/1.png,200,100,细胞,-5,20,30,40,0\ntwo/1.png,200,100,no,9,9,9,9,0\n../../absent.png,50,60,no,1,2,3,4,0\n",
    "set/val.csv": HEADER + "empty.png,200,100,,,,,,\nb.png,200,100,no,0,0,200,100,0\n",
    **{f"set/{name}.png": SIZE for name in ("one/1", "two/1", "empty", "b")},
}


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


def test_yolo_trainers_do_not_validate_on_training_or_test_images(tree):
    rows = "".join(f"{number}.png,200,100,cat,1,1,9,9,0\n" for number in range(20))
    root = tree({"set/train.csv": HEADER + rows, "set/test.csv": HEADER + "t.png,200,100,cat,1,1,9,9,0"})
    assert "made of 3 images" in run("convert", root / "set", "--to", "yolo", "--out", root / "out").err
    assert Counter(read_dataset(root / "out").image_listings) == {("train",): 17, ("val",): 3, ("test",): 1}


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


@pytest.mark.slow
def test_ultralytics_reads_the_output(tree, ultralytics):
    from ultralytics.data.dataset import YOLODataset

    root = tree(FILES)
    run("convert", root / "set", "--to", "yolo", "--out", root / "out")
    config = ultralytics.check_det_dataset(str(root / "out/data.yaml"), autodownload=False)
    labels = YOLODataset(config["train"], data=config, augment=False).labels
    assert config["names"] == {0: "no", 1: "细胞"}
    centred = np.concatenate([label["bboxes"] for label in labels]) * [200, 100, 200, 100]
    assert np.allclose(centred, [[20.4, 30, 20.6, 20], [12.5, 30, 35, 20]])


def test_convert_says_when_it_loses_angles_or_has_none(tree):
    root = tree({"set/a.txt": "86 27 126 57 114 73 74 43 ship 0", "set/a.png": SIZE})
    kept = run("convert", root / "set", "--to", "yolo-obb", "--out", root / "obb")
    assert "1 oriented box" in kept.out and "angles" not in kept.err
    assert read_dataset(root / "obb").oriented_boxes[0] == pytest.approx([100, 50, 50, 20, 0.6435], abs=1e-4)

    lost = run("convert", root / "obb", "--to", "coco", "--out", root / "coco")
    assert lost.err.count("enclosing upright box was taken for 1 rotated box") == 1
    assert "no angles" in run("convert", root / "coco", "--to", "dota", "--out", root / "dota").err
    assert (root / "dota/train/labelTxt/a.txt").read_text().startswith("74.0 27.0 126.0 27.0 126.0 73.0")
