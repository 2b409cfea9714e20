"""The exports of labelling tools and video benchmarks, in the forms that their documentation describes."""

import json
import math

import numpy as np
import pytest
from support.labels import BOX, FORMAT_SAMPLES, table

from anchorkit.data import read_dataset
from anchorkit.errors import AnchorkitError

SIZE = (100, 200)


def region(id, x=10, size=(200, 100), **fields):
    """Return a Label Studio result, whose box is a tenth of the image wide and a fifth high."""
    value = {"x": x, "y": 10, "width": 10, "height": 20} | fields.pop("value", {"rectanglelabels": ["cat"]})
    sizes = {"original_width": size[0], "original_height": size[1]}
    return {"id": id, "from_name": "box", "to_name": "image", "value": value, **sizes, **fields}


def task(data, *results):
    return {"data": data, "annotations": [{"result": results}]}


@pytest.mark.parametrize(
    ("data", "first", "second"),
    [
        ({"left": "a.png", "right": "b.png"}, {"to_name": "left"}, {"to_name": "right"}),
        ({"img2": "b.png", "img1": "a.png", "logo": "c.png"}, {"to_name": "image-1"}, {"to_name": "image-2"}),
        ({"pages": ["a.png", "b.png"]}, {"item_index": 0}, {"item_index": 1}),
    ],
    ids=["by name", "by number", "pages"],
)
def test_label_studio_gives_each_image_of_a_task_its_own_boxes(tree, records, data, first, second):
    export = [task(data, region("a", **first), region("b", 60, (400, 400), **second))]
    assert records(read_dataset(tree({"export.json": export}))) == [
        ("a.png", "cat", [20, 10, 40, 30]),
        ("b.png", "cat", [240, 40, 280, 120]),
    ]


def test_label_studio_refuses_regions_that_could_be_on_either_image(tree):
    export = [task({"rgb": "a.png", "depth": "b.png"}, region("a", to_name="x"), region("b", to_name="y"))]
    with pytest.raises(AnchorkitError, match="task number 1: has the images 'rgb', 'depth'"):
        read_dataset(tree({"export.json": export}))


def test_label_studio_takes_a_regions_choice_as_its_class(tree, records):
    results = [
        region("a", value={}),
        region("a", from_name="blurred", value={"choices": ["yes"]}),
        region("a", from_name="animal", value={"choices": ["cat"]}),
        region("b", value={}),
        {"id": "b", "from_name": "animal", "to_name": "image", "value": {"taxonomy": [["pet", "dog"]]}},
        {"id": "whole", "from_name": "weather", "to_name": "image", "value": {"choices": ["rain"]}},
        region("c", value={"rectanglelabels": ["hen"]}),
        region("c", from_name="animal", value={"choices": ["cat"]}),
    ]
    dataset = read_dataset(tree({"export.json": [task({"image": "a.png"}, *results)]}))
    assert [name for _, name, _ in records(dataset)] == ["cat", "dog", "hen"]


def test_label_studio_csv_with_a_long_cell_two_annotators_and_an_untouched_task(tree):
    value = region("a")["value"] | {"original_width": 200, "original_height": 100}
    rows = [
        [1, 7, "a.png", [value] * 2000],
        [2, 7, "a.png", [value]],
        ["", 8, "b.png", ""],
        [3, 9, "c.png", ""],
    ]
    root = tree({"project.csv": table(["annotation_id", "id", "image", "label"], *rows), "c.png": SIZE})
    dataset = read_dataset(root)
    assert (dataset.image_names, dataset.offsets.tolist()) == (("a.png", "c.png"), [0, 2000, 2000])
    assert dataset.box_location(1) == "project.csv, line 2, region 2"


def test_label_studio_csv_never_takes_a_damaged_cell_for_an_empty_image(tree):
    file, text = FORMAT_SAMPLES["labelstudio csv"]
    damaged = text.splitlines()[1].replace("1,a.png", "2,b.png").replace("[{", "{", 1)
    dataset = read_dataset(tree({file: f"{text}{damaged}\nTotal,,"}), default_image_size=SIZE)
    assert (dataset.image_names, dataset.skipped_counts) == (("a.png",), {"malformed": 2})


def cvat(tasks, tracks):
    """Return a project from each task's extra XML, and each track's task and (frame, outside) pairs."""
    size = "<original_size><width>200</width><height>100</height></original_size>"
    meta = "".join(f"<task><id>{n}</id>{size}{extra}</task>" for n, extra in enumerate(tasks, 1))
    box = '<box frame="{}" outside="{}" xtl="20" ytl="10" xbr="60" ybr="40"/>'
    body = "".join(
        f'<track label="car" task_id="{number}">{"".join(box.format(*shape) for shape in shapes)}</track>'
        for number, shapes in tracks
    )
    return f"<annotations><meta><project><tasks>{meta}</tasks></project></meta>{body}</annotations>"


def frames(dataset):
    return dict(zip(dataset.image_names, np.diff(dataset.offsets).tolist(), strict=True))


def test_cvat_keeps_the_frames_that_have_no_box(tree):
    stepping = "<size>4</size><start_frame>10</start_frame><frame_filter>step=5</frame_filter>"
    root = tree({"annotations.xml": cvat([stepping], [(1, [(15, 0), (20, 1)])])})
    assert frames(read_dataset(root)) == {
        "frame_000010": 0,
        "frame_000015": 1,
        "frame_000020": 0,
        "frame_000025": 0,
    }
    tree({"images/frame_000010.PNG": SIZE, "images/frame_000015.PNG": SIZE})  # The others were deleted.
    assert frames(read_dataset(root)) == {"frame_000010": 0, "frame_000015": 1}


def test_cvat_does_not_take_the_frames_between_keyframes_for_empty(tree):
    dataset = read_dataset(tree({"a.xml": cvat(["<size>6</size>"], [(1, [(1, 0), (4, 1)])])}))
    assert frames(dataset) == {"frame_000000": 0, "frame_000001": 1, "frame_000004": 0, "frame_000005": 0}


def test_cvat_numbers_a_projects_frames_one_task_after_another(tree):
    dataset = read_dataset(tree({"a.xml": cvat(["<size>2</size>"] * 3, [(1, [(0, 0)]), (3, [(5, 0)])])}))
    assert frames(dataset) == {"frame_000000": 1, "frame_000001": 0, "frame_000004": 0, "frame_000005": 1}
    assert "no tracks, and are left out: 2 in a.xml" in dataset.warnings[0]


def test_cvat_never_gives_one_file_to_two_videos(tree):
    tasks = [f"<name>{name}</name><size>1</size>" for name in ("day", "night")]
    root = tree({"a.xml": cvat(tasks, [(1, [(0, 0)]), (2, [(0, 0)])]), "images/frame_000000.PNG": SIZE})
    dataset = read_dataset(root)
    assert frames(dataset) == {"day/frame_000000": 1, "night/frame_000000": 1}
    assert list(dataset.image_paths) == [None, None] and "several videos" in dataset.warnings[0]
    (root / "images").rename(root / "night")
    assert list(read_dataset(root).image_paths) == [None, root / "night/frame_000000.PNG"]


def test_cvat_exports_in_two_folders_keep_their_own_frames(tree):
    text = cvat(["<size>1</size>"], [(1, [(0, 0)])])
    root = tree({"day/a.xml": text, "night/a.xml": text, "day/images/frame_000000.PNG": SIZE})
    assert list(read_dataset(root).image_paths) == [root / "day/images/frame_000000.PNG", None]


@pytest.mark.parametrize(
    "files",
    [
        {"a.xml": cvat(["<size>999999999</size>"], [(1, [(0, 0)])])},
        {"gt/gt.txt": "1,1,20,10,40,30,1,1,1", "seqinfo.ini": "seqLength=999999999"},
    ],
    ids=["cvat", "mot"],
)
def test_the_limit_on_frames(tree, files):
    with pytest.raises(AnchorkitError, match="limit of 1,000,000"):
        read_dataset(tree(files))


def test_hugging_face_refuses_many_boxes_that_are_all_valid_as_corners_too(tree):
    boxes = [[number, 5, 30 + number, 40] for number in range(6)]
    line = {"file_name": "a.png", "objects": {"bbox": boxes, "category": [0] * 6}}
    root = tree({"metadata.jsonl": line, "a.png": SIZE})
    with pytest.raises(AnchorkitError, match="box_format='xyxy'"):
        read_dataset(root)
    assert read_dataset(root, box_format="xyxy").boxes.tolist() == boxes
    boxes[0] = [100, 50, 10, 10]
    assert read_dataset(tree({"metadata.jsonl": line})).boxes[0].tolist() == [100, 50, 110, 60]


def via(*regions):
    listed = [{"shape_attributes": shape, "region_attributes": attributes} for shape, attributes in regions]
    return {"filename": "a.png", "regions": listed, "file_attributes": {}}


RECT = {"name": "rect", "x": 20, "y": 10, "width": 40, "height": 30}


def test_via_shapes_in_a_project(tree, records):
    image = via(
        ({"name": "circle", "cx": 50, "cy": 50, "r": 5}, {"type": "a", "name": "Tom"}),
        (
            {"name": "ellipse", "cx": 50, "cy": 50, "rx": 20, "ry": 10, "theta": math.pi / 2},
            {"type": {"b": True}},
        ),
        ({"name": "point", "cx": 5, "cy": 5}, {"type": "a"}),
        (RECT, {"type": ""}),
        (RECT, {"type": {"a": True, "b": True}}),
        ({"name": "rect", "x": 1}, {"type": "a"}),
    )
    dataset = read_dataset(tree({"project.json": {"_via_img_metadata": {"a.png1": image}}, "a.png": SIZE}))
    assert records(dataset) == [("a.png", "a", [45, 45, 55, 55]), ("a.png", "b", [40, 30, 60, 70])]
    assert dataset.skipped_counts == {"unknown class": 2, "not a box": 1, "malformed": 1}
    assert "'type' is read as the class" in dataset.warnings[0]


def test_via_1_numbers_its_regions_and_may_have_no_attributes(tree, records):
    image = {"filename": "a.png", "regions": {"0": {"shape_attributes": RECT, "region_attributes": {}}}}
    root = tree(
        {"json/via.json": {"a.png1": image}, "json/a.png": SIZE, "csv/a.png": SIZE, "csv/b.png": SIZE}
    )
    tree({"csv/via.csv": table(["#filename", "region_shape_attributes"], ["a.png", RECT], ["b.png", {}])})
    assert (
        records(read_dataset(root / "json"))
        == records(read_dataset(root / "csv"))
        == [("a.png", "object", BOX)]
    )
    assert len(read_dataset(root / "csv")) == 2


def test_via_refuses_attributes_of_which_any_could_be_the_class(tree):
    with pytest.raises(AnchorkitError, match="'colour', 'make', and any could be the class"):
        read_dataset(tree({"a.json": {"a": via((RECT, {"colour": "red", "make": "VW", "parked": "yes"}))}}))


def test_create_ml_as_apple_and_labelimg_write_it(tree):
    [entry] = json.loads(FORMAT_SAMPLES["createml"][1])
    root = tree({"apple/train.json": [{"imagefilename": "a.png", "annotation": entry["annotations"]}]})
    assert read_dataset(root / "apple", default_image_size=SIZE).split("train").boxes.tolist() == [BOX] * 2
    files = {"test 1.json": [entry], "test 1.png": SIZE, "b.json": [{"image": "b.png", "annotations": []}]}
    tree({f"set/{name}": content for name, content in (files | {"b.png": SIZE}).items()})
    dataset = read_dataset(root / "set")
    assert (frames(dataset), dataset.splits) == ({"b.png": 0, "test 1.png": 2}, ())


@pytest.mark.parametrize("name", ["createml", "bdd100k"])
def test_two_versions_of_a_file_are_refused(tree, name):
    _, text = FORMAT_SAMPLES[name]
    with pytest.raises(AnchorkitError, match=r"both describe 'a\.png'"):
        read_dataset(tree({"old.json": text, "new.json": text, "a.png": SIZE}))


def test_bdd100ks_ignored_labels_lanes_and_sizes(tree, records):
    corners = {"box2d": {"x1": 20, "y1": 10, "x2": 60, "y2": 40}}
    labels = [
        {"category": "car", **corners},
        {"category": "car", "attributes": {"crowd": True}, **corners},
        {"category": "other person", **corners},
        {"category": "lane", "poly2d": []},
        {"category": "car", "score": 0.5, **corners},
    ]
    listed = [{"name": "1.jpg", "videoName": "v", "labels": labels}, {"name": "2.jpg", "labels": None}]
    dataset = read_dataset(
        tree({"a.json": {"frames": listed, "config": {"imageSize": {"width": 200, "height": 100}}}})
    )
    assert (records(dataset), len(dataset)) == ([("v/1.jpg", "car", BOX)], 2)
    assert [dataset.class_names[label] for label in dataset.crowd_labels] == ["car", "pedestrian"]
    assert dataset.skipped_counts == {"crowd": 2, "not a box": 1, "prediction": 1}
    one_image = tree({"val/a.json": {"name": "a", "frames": [{"objects": labels[:1]}]}, "val/a.jpg": SIZE})
    assert records(read_dataset(one_image / "val")) == [("a", "car", BOX)]


INFO = "[Sequence]\nimDir=img1\nseqLength=3\nimWidth=200\nimHeight=100\nimExt=.jpg"


def test_mot17s_distractors_empty_frames_detections_and_copies(tree, records):
    rows = "1,1,20,10,40,30,1,1,0.5\n1,2,1,1,9,9,0,7,1\n3,3,1,1,9,9,0,3,1\n3,4,1,1,9,9,1,99,1"
    files = {"gt/gt.txt": rows, "det/det.txt": "1,-1,5,5,9,9,0.9", "seqinfo.ini": INFO}
    root = tree({f"train/S-{copy}/{name}": text for copy in ("DPM", "SDP") for name, text in files.items()})
    dataset = read_dataset(root)
    assert (records(dataset), len(dataset)) == ([("S-DPM/img1/000001.jpg", "pedestrian", BOX)], 3)
    assert [dataset.class_names[label] for label in dataset.crowd_labels] == ["pedestrian", "car"]
    assert (dataset.splits, dataset.skipped_counts) == (("train",), {"crowd": 2, "unknown class": 1})


def test_mot15_has_no_classes_and_cvat_has_its_own(tree, records):
    root = tree({"15/gt/gt.txt": "2, 1, 20, 10, 40, 30, 1, 4.48, 5.5, 0", "15/seqinfo.ini": INFO})
    assert records(read_dataset(root / "15/gt/gt.txt")) == [("15/img1/000002.jpg", "pedestrian", BOX)]
    tree({"cvat/gt/gt.txt": "2,1,20,10,40,30,1,2,1.0", "cvat/gt/labels.txt": "dog\ncat"})
    tree({f"cvat/img1/frame_00000{number}.PNG": SIZE for number in (0, 1)})
    dataset = read_dataset(root / "cvat")
    assert (records(dataset), dataset.class_names) == (
        [("cvat/img1/frame_000001.PNG", "cat", BOX)],
        ("dog", "cat"),
    )


@pytest.mark.parametrize(
    ("task", "annotations"),
    [
        ("segment", {"segments": [[0, 0.1, 0.1, 0.3, 0.2, 0.2, 0.4]], "boxes": [[0, 0.2, 0.25, 0.2, 0.3]]}),
        ("obb", {"obb": [[0, 0.1, 0.2, 0.2, 0.1, 0.3, 0.3, 0.2, 0.4]]}),
        ("pose", {"pose": [[0, 0.2, 0.25, 0.2, 0.3, 0.9, 0.9]]}),
    ],
)
def test_ndjson_tasks(tree, records, task, annotations):
    header = {"type": "dataset", "task": task, "class_names": {"0": "cat"}, "path": "set"}
    image = {"type": "image", "file": "a.png", "split": "val", "annotations": annotations}
    files = {"set/images/val/a.png": SIZE, "set/images/train/a.png": (9, 9)}
    dataset = read_dataset(
        tree(files | {"a.ndjson": f"{json.dumps(header)}\n{json.dumps(image)}"}), split="val"
    )
    assert records(dataset) == [("a.png", "cat", BOX)]


def test_ndjson_of_a_task_without_boxes_is_refused(tree):
    with pytest.raises(AnchorkitError, match="its task is 'classify'"):
        read_dataset(tree({"a.ndjson": {"type": "dataset", "task": "classify"}}))
