"""The formats that have distinctive content. Expected boxes are worked out from each one's description."""

import json
import sys

import numpy as np
import pytest
from support.labels import BOX, FORMAT_SAMPLES

from anchorkit.data import read_dataset
from anchorkit.errors import AnchorkitError

SIZE = (100, 200)
each_format = pytest.mark.parametrize("name", FORMAT_SAMPLES)


def faults(dataset):
    return [record[:2] for record in dataset.skipped]


def classes(dataset):
    return [dataset.class_names[label] for label in dataset.labels]


@each_format
def test_a_file_its_folder_and_the_dataset_are_recognised_as_windows_saves_them(tree, name):
    file, text = FORMAT_SAMPLES[name]
    root = tree(
        {file: "\ufeff" + text.replace("\n", " \r\n\r\n"), "images/a.png": SIZE, "README.txt": "Hello"}
    )
    for path in (root, root / file, (root / file).parent):
        for dataset in (read_dataset(path), read_dataset(path, format=name.split()[0].upper())):
            assert (dataset.boxes.tolist(), dataset.skipped, dataset.warnings) == ([BOX] * 2, (), ())
            assert (dataset.image_paths[0], tuple(dataset.image_sizes[0])) == (root / "images/a.png", SIZE)


@each_format
def test_splits_come_from_folders(tree, name):
    file, text = FORMAT_SAMPLES[name]
    files = {file: text, "images/a.png": SIZE}
    root = tree(
        {f"{split}/{path}": content for split in ("train", "valid") for path, content in files.items()}
    )
    assert (read_dataset(root).splits, len(read_dataset(root).boxes)) == (("train", "val"), 4)
    assert read_dataset(root, split="val").image_paths[0] == root / "valid/images/a.png"


@pytest.mark.parametrize(
    "name", sorted(FORMAT_SAMPLES.keys() - {"cvat", "labelme", "labelstudio", "labelstudio csv", "ndjson"})
)
def test_without_sizes_or_images_the_options_are_named(tree, name):
    root = tree(dict([FORMAT_SAMPLES[name]]))
    with pytest.raises(AnchorkitError, match=r"images option .* default_image_size"):
        read_dataset(root)
    assert read_dataset(root, default_image_size=SIZE).boxes.tolist() == [BOX] * 2


@each_format
def test_limits(tree, monkeypatch, name):
    for module in [
        module for key, module in sys.modules.items() if key.startswith("anchorkit.data.readers.")
    ]:
        for limit in {"MAX_DATASET_BYTES", "MAX_EXPORT_BYTES", "MAX_LABEL_BYTES"} & vars(module).keys():
            monkeypatch.setattr(module, limit, 30)
    with pytest.raises(AnchorkitError, match="more than the limit"):
        read_dataset(tree(dict([FORMAT_SAMPLES[name]])), default_image_size=SIZE)


def test_two_formats_need_the_option(tree):
    root = tree({"images/a.png": SIZE} | dict([FORMAT_SAMPLES["dota"], FORMAT_SAMPLES["visdrone"]]))
    with pytest.raises(AnchorkitError, match=r"visdrone .* and dota .*Choose with the format option"):
        read_dataset(root)
    assert classes(read_dataset(root, format="dota")) == ["ship"] * 2


def test_a_conversion_beside_its_original_is_read_and_the_option_named(tree):
    root = tree({"images/a.png": SIZE, "labels/a.txt": "0 .5 .5 1 1"} | dict([FORMAT_SAMPLES["visdrone"]]))
    dataset = read_dataset(root)
    assert (dataset.boxes.tolist(), dataset.skipped) == ([[0, 0, 200, 100]], ())
    assert "format='visdrone'" in dataset.warnings[0]
    assert read_dataset(root, format="visdrone").boxes.tolist() == [BOX] * 2


def test_cvat_shapes(tree):
    corners = 'xtl="20" ytl="40" xbr="60" ybr="50"'
    shapes = [
        f'box {corners} rotation="90"/',
        'polygon points="10,20;30,5.5;15,40"/',
        'ellipse cx="50" cy="50" rx="20" ry="10" rotation="270"/',
        'mask rle="1, 2" left="5" top="6" width="7" height="8"/',
        "tag/",
        'points points="1,2;3,4"/',
        'box xtl="1"/',
        f'box {corners}><attribute name="ignore">true</attribute></box',
    ]
    body = "".join(f"<{shape}>".replace(" ", ' label="cat" ', 1) for shape in shapes)
    labels = "<label><name>dog</name></label><label><name>cat</name></label>"
    text = (
        f"<annotations><meta><project><labels>{labels}</labels></project></meta>"
        f'<image name="a.png" subset="Validation" width="200" height="100">{body}</image></annotations>'
    )
    dataset = read_dataset(tree({"annotations.xml": text}), split="val")
    assert dataset.boxes.tolist() == [[35, 25, 45, 65], [10, 5.5, 30, 40], [40, 30, 60, 70], [5, 6, 12, 14]]
    assert (dataset.class_names, dataset.crowd_boxes.tolist()) == (("dog", "cat"), [[20, 40, 60, 50]])
    reasons = {6: "not a box", 7: "malformed", 8: "crowd"}
    assert faults(dataset) == [
        (why, f"annotations.xml, image number 1, shape {n}") for n, why in reasons.items()
    ]


def test_cvat_tracks_of_two_videos(tree):
    def track(task, *frames):
        boxes = (
            f'<box frame="{f}" outside="{out}" xtl="{f}" ytl="1" xbr="50" ybr="9"/>' for f, out in frames
        )
        return f'<track label="car" task_id="{task}">{"".join(boxes)}</track>'

    tasks = "".join(
        f"<task><id>{task}</id><original_size><width>{task}00</width><height>50</height></original_size></task>"
        for task in (1, 2)
    )
    tracks = track(1, (3, 0), (4, 0), (5, 1)) + track(1, (2, 0), (3, 0)) + track(2, (3, 0), (9, 1))
    text = f"<annotations><meta><project><tasks>{tasks}</tasks></project></meta>{tracks}</annotations>"
    dataset = read_dataset(tree({"a.xml": text}))
    assert dataset.image_names == (
        "task_1/frame_000002",
        "task_1/frame_000003",
        "task_1/frame_000004",
        "task_2/frame_000003",
    )
    assert (dataset.boxes[:, 0].tolist(), dataset.image_sizes[:, 1].tolist()) == (
        [2, 3, 3, 4, 3],
        [100] * 3 + [200],
    )
    assert dataset.box_location(2) == "a.xml, track number 2, frame 3"
    assert dataset.warnings == (
        "These tracks skip frames, which are not interpolated: a.xml, track number 3.",
    )


def test_labelme_shapes(tree):
    shapes = [
        {"label": "a", "shape_type": "circle", "points": [[50, 50], [53, 54]]},
        {"label": "a", "points": [[1, 1], [5, 1], [5, 5]], "group_id": 0},
        {"label": "b", "points": [[1, 1], [5, 1], [5, 5]], "group_id": 0},
        {"label": "a", "points": [[21, 1], [25, 1], [25, 9]], "group_id": 0},
        {"label": "__ignore__", "shape_type": "rectangle", "points": [[9, 9], [2, 2]]},
        {"label": "a", "shape_type": "line", "points": [[1, 1], [5, 5]]},
        {"label": "a", "points": "none"},
    ]
    root = tree({"new.json": {"shapes": shapes, "imagePath": "..\\old.png"}, "new.png": SIZE})
    dataset = read_dataset(tree({"cut.json": '{"shapes": [{'}))
    assert dataset.boxes.tolist() == [[45, 45, 55, 55], [1, 1, 25, 9], [1, 1, 5, 5]]
    assert (dataset.image_paths[0], dataset.crowd_boxes.tolist()) == (root / "new.png", [[2, 2, 9, 9]])
    assert [reason for reason, _ in faults(dataset)] == ["crowd", "not a box", "malformed"]
    assert "could not be read: cut.json, line 1" in dataset.warnings[0]


def test_label_studio_regions_and_annotators(tree):
    def region(id, **value):
        return {"id": id, "from_name": "x", "original_width": 200, "original_height": 100, "value": value}

    rectangle = {"x": 50, "y": 20, "width": 20, "height": 10}
    result = [
        region("a", **rectangle, rotation=90, rectanglelabels=["turned"]),  # 40 × 10 px, about (100, 20).
        region("b", **rectangle),
        region("b", **rectangle, labels=["word"]),
        region("b", **rectangle, text=["Hello"]),
        region("c", points=[[10, 10], [20, 50], [5, 30]], polygonlabels=["polygon"]),
        region("d", x=50, y=50, radiusX=10, radiusY=10, ellipselabels=["ellipse"]),
        region("e", x=5, y=5, width=0.3, keypointlabels=["nose"]),
        region("f", choices=["sunny"]),
        {"type": "relation", "from_id": "a", "to_id": "b"},
    ]
    annotations = [{"result": result, "ground_truth": True}, {"result": result[:1]}]
    tasks = [
        {"data": {"ocr": "/data/upload/3/0a1b2c3d-my%20page.png"}, "annotations": annotations},
        {"data": {"image": "b.png"}, "annotations": [{"was_cancelled": True}], "predictions": annotations},
    ]
    dataset = read_dataset(tree({"export.json": tasks, "my page.png": SIZE}))
    assert np.allclose(
        dataset.boxes, [[90, 20, 100, 60], [100, 20, 140, 30], [10, 10, 40, 50], [80, 40, 120, 60]]
    )
    assert (dataset.image_names, classes(dataset)) == (
        ("my page.png",),
        ["turned", "word", "polygon", "ellipse"],
    )
    assert faults(dataset) == [("not a box", "export.json, task number 1, region 5")]
    assert "several annotations" in dataset.warnings[0] and "left out: b.png" in dataset.warnings[1]


def test_label_studio_json_min(tree, records):
    region = {"x": 10, "y": 10, "width": 20, "height": 30, "rectanglelabels": ["cat"]}
    task = {"image": "/data/local-files/?d=set/a.png", "label": [region], "annotator": 1}
    assert records(read_dataset(tree({"a.json": [task], "set/a.png": SIZE}))) == [("set/a.png", "cat", BOX)]


def test_hugging_face_spellings_and_faults(tree):
    box = [20, 10, 40, 30]
    objects = [
        {"bbox": [box, box], "categories": ["cat", "dog"], "iscrowd": [0, 1]},
        [{"bbox": box, "label": "cat"}],
        {"bbox": [box, box], "category": ["cat"]},
        {"bbox": [box[:3]], "category": ["cat"]},
    ]
    lines = [json.dumps({"file_name": f"test/{n}.png", "objects": one}) for n, one in enumerate(objects)]
    root = tree({"metadata.jsonl": "\n".join([*lines, "{"])})
    dataset = read_dataset(root, default_image_size=SIZE)
    assert (dataset.boxes.tolist(), classes(dataset), dataset.splits) == ([BOX] * 2, ["cat"] * 2, ("test",))
    assert dataset.skipped_counts == {"malformed": 4, "crowd": 1}
    assert read_dataset(root, default_image_size=SIZE, box_format="xyxy").boxes[0].tolist() == box


def test_hugging_face_boxes_that_can_only_be_corners(tree):
    line = {"file_name": "a.png", "objects": {"bbox": [[120, 60, 190, 90]], "category": [0]}}
    with pytest.raises(AnchorkitError, match="box_format="):
        read_dataset(tree({"metadata.jsonl": line, "a.png": SIZE}))


def test_open_images_names_and_a_copy_in_pixels(tree, records):
    file, text = FORMAT_SAMPLES["openimages"]
    names = "/m/02,Dog\n/m/01,Cat\n"
    root = tree({file: text + "a,/m/02,0,1,0,1,-1\n", "oidv6-class-descriptions.csv": names, "a.png": SIZE})
    assert classes(read_dataset(root)) == ["Cat", "Cat", "Dog"]
    tree({file: text.replace("0.1,0.3,0.1,0.4", "20,60,10,40")})
    assert records(read_dataset(root / file)) == [("a", "/m/01", BOX)] * 2


def test_wider_invalid_faces_and_wrong_counts(tree):
    text = "a.png\n3\n20 10 40 30 0 0 0 1 0 0\n1 1 0 0 0 0 0 0 0 0\nb.png\n0\nc.png\n1\n20 10 40 30\n"
    dataset = read_dataset(tree({"wider_face_val_bbx_gt.txt": text}), default_image_size=SIZE)
    assert (dataset.offsets.tolist(), dataset.crowd_boxes.tolist()) == ([0, 0, 0, 1], [BOX])
    assert (dataset.splits, dataset.skipped_counts) == (("val",), {"crowd": 1, "zero size": 1})
    assert "differ from the rows after them: wider_face_val_bbx_gt.txt, line 2." in dataset.warnings[1]


def test_wider_as_retinaface_has_it(tree):
    text = "# 0--Parade/a.png\n20 10 40 30" + " 1.0" * 16
    assert read_dataset(tree({"label.txt": text, "images/0--Parade/a.png": SIZE})).boxes.tolist() == [BOX]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("visdrone", {"1,1,5,5,0,11,0,0,": "crowd", "1,1,5,5,0,4,0,0": "crowd", "1,1,5": "malformed"}),
        ("visdrone", {"1,1,5,5,0.9,4,-1,-1": "prediction", "1,1,5,5,1,12,0,0": "unknown class"}),
        ("visdrone", {"#N/A,1,5,5,1,4,0,0": "malformed", '"1","1","5","5","0","4","0","0"': "crowd"}),
        ("dota", {"1 1 5 1 5 5 1 5 ship 2": "crowd", "1 1 5 1 5 5 1 ship 0": "malformed"}),
        ("kitti", {"Car 0 0 0 1 1 5 5 0 0 0 0 0 0 0 0.9": "prediction", "Car 0 0 1 1 5 5": "malformed"}),
    ],
)
def test_rows_that_are_no_boxes(tree, name, rows):
    file, text = FORMAT_SAMPLES[name]
    dataset = read_dataset(tree({file: text + "\n".join(rows), "images/a.png": SIZE}))
    first = text.count("\n") + 1
    assert faults(dataset) == [(why, f"{file}, line {line}") for line, why in enumerate(rows.values(), first)]
    assert dataset.boxes.tolist() == [BOX] * 2


def test_kitti_takes_the_left_camera(tree):
    file, text = FORMAT_SAMPLES["kitti"]
    files = {file: text, "image_2/a.png": SIZE, "image_3/a.png": SIZE, "calib/a.txt": "P0:" + " 1.0" * 12}
    root = tree({f"training/{path}": content for path, content in files.items()})
    assert list(read_dataset(root).image_paths) == [root / "training/image_2/a.png"]


def test_two_versions_of_dotas_labels_are_ambiguous(tree):
    _, text = FORMAT_SAMPLES["dota"]
    root = tree({"labelTxt-v1.0/a.txt": text, "labelTxt-v1.5/a.txt": text, "images/a.png": SIZE})
    with pytest.raises(AnchorkitError, match=r"both describe a\.png"):
        read_dataset(root)
    assert len(read_dataset(root / "labelTxt-v1.5").boxes) == 2


def test_dotas_upright_copies_yield_to_the_oriented_labels(tree):
    files = {
        "train/labelTxt-v1.5/DOTA-v1.5_train/a.txt": "20 10 30 20 20 30 10 20 ship 0",
        "train/labelTxt-v1.5/DOTA-v1.5_train_hbb/a.txt": "10 10 30 10 30 30 10 30 ship 0",
        "train/images/a.png": SIZE,
    }
    [box] = read_dataset(tree(files)).oriented_boxes
    assert box[2] * box[3] == pytest.approx(200)


def test_the_choice_between_a_conversion_and_its_original_does_not_depend_on_the_split(tree):
    file, text = FORMAT_SAMPLES["visdrone"]
    files = {"images/a.png": SIZE, "labels/a.txt": "0 .5 .5 1 1", file: text}
    root = tree({f"{split}/{name}": files[name] for split in ("train", "val", "test") for name in files})
    assert read_dataset(root, split="val").boxes.tolist() == [[0, 0, 200, 100]]
