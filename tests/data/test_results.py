"""The readers of detections. Every sample holds the xywh box [20, 10, 40, 30] of a 200 × 100 image."""

import gzip
import json
import random

import numpy as np
import pytest

from anchorkit.data.results import coco, darknet, dota, is_results, read_results, table, text_files
from anchorkit.errors import AnchorkitError

BOX = [20, 10, 40, 30]
CENTRE = {"center_x": 0.2, "center_y": 0.25, "width": 0.2, "height": 0.3}
DARKNET = {"class_id": 1, "name": "cat", "relative_coordinates": CENTRE, "confidence": 0.9}
SAMPLES = {
    "coco.json": json.dumps(
        [{"image_id": "a", "category_id": 1, "category_name": "cat", "bbox": BOX, "score": 0.9}]
    ),
    "darknet.json": json.dumps([{"frame_id": 1, "filename": "a", "objects": [DARKNET]}]),
    "deepforest.csv": "image_path,xmin,ymin,xmax,ymax,label,score\na,20,10,60,40,cat,0.9\n",
    "yolov5.csv": "xmin,ymin,xmax,ymax,confidence,class,name,file\n20,10,60,40,0.9,1.0,cat,a\n",
    "openimages.csv": "ImageID,LabelName,Score,XMin,XMax,YMin,YMax\na,cat,0.9,0.1,0.3,0.1,0.4\n",
    "titled.tsv": "Run\nImg\tClass\tConf\tcx\tcy\tw\th\na\tcat\t0,9\t40\t25\t40\t30\nTotal\t\t1\t2\t3\n",
    "ultralytics/a.txt": "1 0.2 0.25 0.2 0.3 0.9\n",
    "tracked/a.txt": "1 0.2 0.25 0.2 0.3 0.9 17\n",
    "segment/a.txt": "1 0.1 0.1 0.3 0.2 0.2 0.4 0.9\n",
    "pose/a.txt": "1 0.2 0.25 0.2 0.3" + " 0.2 0.2 0.8" * 17 + " 0.9\n",
    "named/a.txt": "cat 0.9 20 10 60 40\n",
    "score last/a.txt": "1.0,20,10,60,40,0.9\n",
    "score second/a.txt": "1 0.9 0.2 0.25 0.2 0.3\n",
    "dota/Task1_cat.txt": "a 0.9 20 10 60 10 60 40 20 40\n",
    "dota upright/Task2_cat.txt": "a 0.9 20 10 60 40\n",
    "rbox.json": json.dumps([{"image_id": "a", "category_id": 1, "rbox": [40, 25, 40, 30, 0], "score": 0.9}]),
    "kitti/a.txt": "cat -1 -1 0 20 10 60 40 1 1 1 1 1 1 1 0.9\n",
}


def in_pixels(results, boxes):
    return boxes * [200, 100, 200, 100] if results.normalised else boxes


@pytest.mark.parametrize("name", SAMPLES)
def test_each_format_as_it_is_written_and_as_windows_saves_it(tree, name):
    for text in (SAMPLES[name], "\ufeff" + SAMPLES[name].replace("\n", " \r\n\r\n")):
        root = tree({name: text})
        path = root / name.split("/")[0]
        assert is_results(path)
        results = read_results(path)
        assert np.allclose(in_pixels(results, results.boxes), [BOX])
        assert (results.image_ids, results.scores.tolist(), results.files) == (["a"], [0.9], (root / name,))
        assert (*results.category_ids, *results.category_names) in [("1", "cat"), ("cat", "cat"), ("1", "")]
        assert results.category_names == ["cat" if "cat" in (name + text).replace("category", "") else ""]


# A 50 × 10 box whose long side runs 4 to the right for each 3 down.
TURNED = [100, 50, 50, 10, np.arctan2(3, 4)]
CORNERS = [83, 31, 123, 61, 117, 69, 77, 39]
ROW = " ".join(map(str, CORNERS))
FRACTIONS = " ".join(map(str, np.divide(CORNERS, [200, 100] * 4)))
RECORD = {"image_id": 7, "file_name": "007.jpg", "category_id": 1, "score": 0.9}
ORIENTED = {
    "predictions.json": json.dumps([RECORD | {"rbox": np.round(TURNED, 3).tolist(), "poly": CORNERS}]),
    "rbox.json": json.dumps([RECORD | {"rbox": TURNED, "bbox": [77, 31, 46, 38]}]),
    "dota/Task1_small-vehicle.txt": f"P0007 0.9 {ROW}",
    "titled/TASK1_ship.TXT": f"Run 2\nimage score x1 y1 x2 y2 x3 y3 x4 y4\n\nmy photo 0,9 {ROW}",
    "save_txt/a.txt": f"0 {FRACTIONS} 0.9",
    "an image's own/task1_007.txt": f"0 {FRACTIONS} 0.9 12",
    "corners.csv": f"image,x1,y1,x2,y2,x3,y3,x4,y4,score\na,{ROW.replace(' ', ',')},0.9",
}


@pytest.mark.parametrize("name", ORIENTED)
def test_oriented_detections_keep_their_angles(tree, name):
    results = read_results(tree({name: ORIENTED[name]}) / name.split("/")[0])
    assert np.allclose(results.oriented_boxes(np.array([[100, 200]])), [TURNED])
    assert np.allclose(in_pixels(results, results.boxes), [[77, 31, 46, 38]])
    assert results.scores.tolist() == [0.9]


def test_dotas_files_give_the_classes_and_the_oriented_task_comes_first(tree):
    files = {
        "Task1_ship.txt": f"b 0.5 {ROW}\na 0.4 {ROW}",
        "Task1_plane.txt": "",
        "Task2_car.txt": "a 1 1 1 9 9",
    }
    results = read_results(tree(files))
    assert (results.image_ids, results.category_names) == (["b", "a"], ["ship"])


def test_values_that_could_be_corners_or_a_size_have_several_readings(tree):
    root = tree({"open/a.txt": "traffic light 2 0.9 20 10 60 40", "size/a.txt": "cat 0.9 120 60 40 30"})
    results = read_results(root / "open")
    assert [boxes.tolist() for boxes in results.alternative_boxes] == [
        [[20, 10, 60, 40]],
        [[-10, -10, 60, 40]],
    ]
    assert results.category_names == ["traffic light 2"]
    assert read_results(root / "size").boxes.tolist() == [[120, 60, 40, 30]]


def test_ultralytics_output_folder_lists_images_by_stem(tree):
    rows = {"007.txt": "0 .5 .5 .2 .2 1", "a.rf.1.txt": "", "classes.txt": "cat"}
    root = tree({f"predict/labels/{name}": text for name, text in rows.items()} | {"predict/007.jpg": (9, 9)})
    results = read_results(root / "predict")
    assert (results.image_ids, results.scores.tolist()) == (["007", "a.rf.1"], [1])
    assert results.normalised and results.images_by_name and results.classes_by_index


def test_darknets_unescaped_windows_paths(tree):
    text = SAMPLES["darknet.json"].replace('"a"', r'"data\test\\new\u00e9.jpg"')
    assert read_results(tree({"result.json": text}) / "result.json").file_names == ["data/test/newé.jpg"]


def test_an_id_that_has_two_names_is_two_categories(tree):
    [one] = json.loads(SAMPLES["coco.json"])
    text = gzip.compress(json.dumps([one, one | {"category_name": "dog"}]).encode())
    results = read_results(tree({"a.json.gz": text}) / "a.json.gz")
    assert (results.category_ids, results.category_names) == (["1", "1"], ["cat", "dog"])


@pytest.mark.parametrize("trap", ["", "}, {"], ids=["plain", "a name that looks like a cut"])
def test_a_large_file_is_read_in_parts(tree, monkeypatch, trap):
    monkeypatch.setattr(coco, "_PART_BYTES", 150)
    records = [RECORD | {"image_id": n // 3, "file_name": trap, "bbox": [n, 1, 2, 3]} for n in range(20)]
    results = read_results(tree({"a.json": json.dumps(records, indent=1)}) / "a.json")
    assert (results.boxes[:, 0].tolist(), results.images.tolist()) == (
        [*range(20)],
        [n // 3 for n in range(20)],
    )
    for change, message in [
        ({"score": "x"}, "detection 18: "),
        ({"rbox": TURNED}, 'detection 1: has no "rbox"'),
    ]:
        faulty = [*records[:17], records[17] | change, *records[18:]]
        with pytest.raises(AnchorkitError, match=message):
            read_results(tree({"b.json": json.dumps(faulty)}) / "b.json")


def test_models_are_not_results(tree):
    root = tree(
        {
            "ours/run.json": "{}",
            "ours/log.txt": "",
            "theirs/weights/best.pt": "",
            "theirs/predictions.json": "[]",
        }
    )
    assert not any(map(is_results, [root / "ours", root / "theirs", root / "theirs/weights/best.pt", print]))
    assert is_results([])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x/a.txt", "0 .5 .5 .2 .2", "a.txt, line 1: has no score.*save_conf=True"),
        ("x/a.txt", "0 .5 .5 .2 .2 1\n0 .5 .5 .2 .2 2", "has no score"),
        ("x/a.txt", "0 .1 .1 .3 .1 .3 .4 .1 .4", "save_conf=True"),
        ("x/a.txt", ("0 .5 .5 .2 .2" + " .5 .5 .9" * 17 + "\n") * 3, "save_conf=True"),
        ("x/a.txt", "0 .5 .5 .2 .2 .9\n0 .5 .5 .2 .2", "line 2: it has another number of values"),
        ("x/a.txt", "0 .5 .5 .2 .2 .9\n0 .5 nan .2 .2 .9", "line 2: .*not finite"),
        ("x/a.txt", "cat 90 20 10 60 40", "unclear which value is the score"),
        ("x/a.txt", "cat 0.9 20 ten 60 40", "line 1: 'ten' is not a number"),
        ("a.csv", "image,xmin,ymin,xmax,ymax,label\na,1,1,9,9,cat", "holds labels"),
        ("a.csv", "a.jpg,1,1,9,9,cat,0.9", "has no header"),
        ("a.csv", SAMPLES["deepforest.csv"] + "b.jpg,1,1,9,9,cat,high", "line 3: 'high' is not a number"),
        ("a.json", SAMPLES["darknet.json"][:-5], "not darknet's result.json"),
        ("x/a.png", (4, 4), "holds no results"),
        ("x/Task1_a.txt", f"a 0.9 {ROW}\na 0.9 1 2 3", "line 2: it has only 5 values"),
        ("x/Task1_a.txt", f"a 0.9 {ROW}\na {ROW} 0.9", "line 2: its score would be 83"),
        ("x/Task1_a.txt", f"a 0.9 {ROW}\na 0.9 nan 1 2 3 4 5 6 7", "line 2: .*not finite"),
        ("a.json", json.dumps([RECORD | {"rbox": [9, 9, 5, 2, 37]}]), "look like degrees"),
        ("a.json", json.dumps([RECORD | {"angle": 0}, RECORD | {"angle": 30}]), "detection 2: has an angle"),
        ("a.json", json.dumps([RECORD | {"rbox": [9, 9, 5, 2, "nan"]}]), "detection 1: .*not finite"),
        ("a.json", json.dumps([RECORD | {"bbox": TURNED}]), 'length 4.*for an oriented box, "rbox"'),
        (
            "a.json",
            json.dumps([RECORD | {"rbox": TURNED}, RECORD | {"bbox": BOX}]),
            '2: has no "rbox", as others',
        ),
        ("a.csv", "image,cx,cy,w,h,angle,score\na,9,9,5,2,0.5,0.9", "line 2: has an angle"),
    ],
    ids=range(22),
)
def test_files_that_cannot_be_used(tree, name, text, message):
    with pytest.raises(AnchorkitError, match=message):
        read_results(tree({name: text}) / name.split("/")[0])


@pytest.mark.parametrize(
    "name", ["coco.json", "darknet.json", "deepforest.csv", "ultralytics/a.txt", "dota/Task1_cat.txt"]
)
def test_limits(tree, monkeypatch, name):
    for module in (coco, darknet, dota, table, text_files):
        monkeypatch.setattr(module, "MAX_RESULTS_BYTES", 10)
    with pytest.raises(AnchorkitError, match="more than the limit"):
        read_results(tree({name: SAMPLES[name]}) / name.split("/")[0])


@pytest.mark.parametrize("name", SAMPLES)
def test_mangled_files_give_finite_detections_or_one_clear_line(tree, name):
    rng = random.Random(name)
    splinters = [*'-.,;:"[]{}#\\ \t\r\n\0é²', "NaN", "inf", "1e999", "null", "9" * 30, " 1 "]
    for _ in range(60):
        text = SAMPLES[name] * (1 if name.endswith("json") else 2)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(splinters) + text[at + rng.randrange(4) :]
        try:
            results = read_results(tree({name: text}) / name)
        except AnchorkitError as error:
            assert "\n" not in str(error), text
        else:
            assert np.isfinite(results.boxes).all() and np.isfinite(results.scores).all(), text
