import numpy as np
import pytest

from anchorkit.data import read_dataset
from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_CLASSES, MAX_LABEL_BYTES

ROW, BOX, SIZE = "1 0.5 0.25 0.25 0.5\n", [75, 0, 125, 50], (100, 200)
NAMES = "\nnames: [cat, no]"


def pairs(images, labels):
    """Return one labelled image in each of two splits, under the folders that the patterns give."""
    return {
        name.format(split): content
        for split in ("train", "val")
        for name, content in ((f"{images}/a.JPG", SIZE), (f"{labels}/a.TXT", ROW))
    }


ULTRALYTICS, ROBOFLOW = pairs("images/{}", "labels/{}"), pairs("{}/images", "{}/labels")
LAYOUTS = {
    "ultralytics": {**ULTRALYTICS, "data.yaml": "train: images/train\nval: [images/val]\ntest:" + NAMES},
    "roboflow": {**ROBOFLOW, "data.yaml": "train: ../train/images\nval: ../val/images" + NAMES},
    "other machine": {
        **pairs("data/{}/images", "data/{}/labels"),
        "set.YML": "\ufeffPath: C:\\me\\data\r\ntrain: train\\images\r\nval: val\r\nnames: {1: no, 0: cat}",
    },
    "image lists": {
        **ULTRALYTICS,
        "data.yaml": "train: train.txt\nval: val.txt" + NAMES,
        "train.txt": "./images/train/a.jpg \r\n\r\n",
        "val.txt": "/content/set/images/val/a.JPG",
    },
    "darknet": {
        **pairs("data/{}", "data/{}"),
        "data/obj.data": "classes= 2\rtrain  = data/1.txt\rvalid = data/2.txt\rnames = data/obj.names",
        "data/1.txt": "data/train/a.JPG",
        "data/2.txt": "data\\val\\a.JPG",
        "data/obj.names": "cat\r\n\r\nno \r\n",
    },
    "classes.txt": {**ULTRALYTICS, "labels/train/classes.txt": "cat\nno", "README.txt": "Hello"},
    "names only": {**ROBOFLOW, "data.yaml": NAMES, "runs/plot.png": SIZE},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(tree, records, layout):
    root = tree(LAYOUTS[layout])
    configs = [root / name for name in LAYOUTS[layout] if name.endswith(("yaml", "YML", "data"))]
    for path in (root, *configs):
        dataset = read_dataset(path)
        assert [record[1:] for record in records(dataset)] == [("no", BOX)] * 2
        assert (dataset.image_splits, dataset.skipped, dataset.warnings) == (("train", "val"), (), ())
        assert "val" in read_dataset(path, split="valid").image_paths[0].parts


@pytest.mark.parametrize("part", ["val", "val/images", "val/labels", "val/labels/a.TXT"])
def test_a_part_of_a_dataset_finds_its_images_and_classes(tree, records, part):
    dataset = read_dataset(tree(LAYOUTS["roboflow"]) / part)
    assert ([record[1:] for record in records(dataset)], dataset.splits) == ([("no", BOX)], ("val",))


@pytest.mark.parametrize(
    "row",
    [
        "\ufeff\r\n1\t.5  2.5e-1 0.25 0.5 \r\n\r\n",
        "1.0 0,5 0,25 0,25 0,5",
        "1,0.5,0.25,0.25,0.5",
        "1, 0.5, 0.25, 0.25, 0.5",
        "# class x y w h\n" + ROW,
        "1 0.375 0 0.625 0.25 0.5 0.5",
    ],
)
def test_rows_read_the_same(tree, records, row):
    assert records(read_dataset(tree({"a.txt": row, "a.png": SIZE}))) == [("a.png", "1", BOX)]


def test_keypoints_are_not_taken_for_a_polygon(tree):
    root = tree({"data.yaml": "kpt_shape: [1, 2]" + NAMES, "a.txt": ROW.strip() + " 0.9 0.9", "a.png": SIZE})
    assert read_dataset(root).boxes.tolist() == [BOX]


def test_bad_rows_are_skipped_counted_and_located(tree):
    bad = {
        "1 0.5 0.5 0.1": "malformed",
        "cat 0.5 0.5 0.1 0.1": "malformed",
        "1 0.5 0.5 0.1 0.1 0.9": "prediction",
        "2 0.5 0.5 0.1 0.1": "unknown class",
        "1 50 50 20 20": "pixel values",
        "1 0.1 0.1 nan 0.2 0.3 0.3": "non-finite",
        "1 0.5 0.5 0 0.1": "zero size",
        "1 0.5 0.5 -0.1 0.1": "reversed",
        "1 1.5 0.5 0.1 0.1": "outside image",
    }
    dataset = read_dataset(tree({"a.txt": ROW + "\n".join(bad), "a.png": SIZE, "classes.txt": "a\nb"}))
    assert (dataset.boxes.tolist(), dataset.box_location(0)) == ([BOX], "a.txt, line 1")
    expected = [(reason, f"a.txt, line {line}") for line, reason in enumerate(bad.values(), 2)]
    assert [record[:2] for record in dataset.skipped] == expected


def test_undeclared_classes_are_bounded(tree):
    dataset = read_dataset(tree({"a.txt": ROW + f"{MAX_CLASSES} 0.5 0.5 0.1 0.1", "a.png": SIZE}))
    assert (dataset.class_names, dataset.skipped_counts) == (("0", "1"), {"unknown class": 1})


def test_one_folder_as_two_splits_counts_once(tree):
    config = "train: images/train\nval: images/train\ntest: images/test\nnc: 5" + NAMES
    root = tree({**ULTRALYTICS, "data.yaml": config})
    dataset = read_dataset(root)
    assert (len(dataset), len(dataset.boxes), dataset.skipped) == (1, 1, ())
    assert len(dataset.split("val").boxes) == len(read_dataset(root, split="val").boxes) == 1
    for finding in ("says 5", "not found: test", "not read: labels/val/a.TXT", "counted once"):
        assert finding in " ".join(dataset.warnings)


def test_unpaired_files(tree):
    files = {"images/a.png": SIZE, "images/empty.png": SIZE, "images/broken.png": "x"}
    root = tree(files | {f"labels/{name}.txt": ROW for name in ("a", "broken", "lost")})
    dataset = read_dataset(root)
    assert dataset.image_names == ("images/a.png", "images/empty.png")
    assert dataset.skipped_counts == {"no image size": 2}
    assert "images/broken.png" in dataset.warnings[0]
    assert read_dataset(root, default_image_size=SIZE).boxes.tolist() == [BOX] * 3


def test_images_kept_elsewhere(tree):
    root = tree({"set/labels/a.b.txt": ROW, "photos/2024/a.b.webp": SIZE})
    assert read_dataset(root / "set", images=root / "photos").boxes.tolist() == [BOX]
    assert read_dataset(root).image_names == ("photos/2024/a.b.webp",)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.txt": "0 50 60 20 20"}, "a.txt, line 1: .* in pixels"),
        ({"a.txt": "0 0.5 0.5 0.1 0.1 0.93"}, "results"),
        ({"a.txt": ROW + " " * MAX_LABEL_BYTES}, "limit of 32 MiB"),
        ({"data.yaml": "train: gone" + NAMES}, "gone was not found"),
        ({"data.yaml": "names: {cat: 0}"}, "'cat' is not a class number"),
        ({"data.yaml": "names: {999999999: cat}"}, "limit of 100,000"),
        ({"data.yaml": "names: [[cat]]"}, "not a list of names"),
        ({"one.yaml": NAMES, "two.yaml": NAMES}, "could each be the config"),
        ({"a.txt": ROW, "classes.txt": "a\nb", "obj.names": "b\na"}, "disagree"),
    ],
)
def test_datasets_that_cannot_be_used(tree, files, message):
    with pytest.raises(AnchorkitError, match=message):
        read_dataset(tree({"a.png": SIZE, **files}))


@pytest.mark.parametrize(
    "points",
    [
        "0.45 0.2 0.55 0.2 0.5 0.3 0.45 0.4 0.55 0.4",
        "0.45 0.2 2 0.55 0.2 1 0 0 0",
        "0.45 0.2 1 0.55 0.2 1",
        "-1 -1 -1 -1",
    ],
    ids=["landmarks", "visibilities", "flags of one", "absent"],
)
def test_keypoints_are_recognised_without_a_config(tree, points):
    dataset = read_dataset(tree({"a.txt": f"{ROW.strip()} {points}", "a.png": SIZE}))
    assert dataset.boxes.tolist() == [BOX] and "box and its keypoints" in dataset.warnings[0]


def test_small_polygons_and_turned_boxes_are_not_taken_for_keypoints(tree):
    rng = np.random.default_rng(0)
    for vertices in rng.choice([3, 4, 8], 60):
        angles = rng.uniform(0, 7) + np.arange(vertices) * 2 * np.pi / vertices
        points = rng.uniform(0.3, 0.7, 2) + rng.uniform(0.01, 0.2, 2) * np.c_[np.cos(angles), np.sin(angles)]
        root = tree({"a.txt": "0 " + " ".join(map(str, points.ravel())), "a.png": (10, 10)})
        assert np.allclose(read_dataset(root).boxes, 10 * np.r_[points.min(0), points.max(0)])


def test_missing_folders_are_named(tree):
    files = {name: content for name, content in ULTRALYTICS.items() if name != "labels/val/a.TXT"}
    root = tree({**files, "data.yaml": "train: images/train\nval: images/val\ntest: extra/images" + NAMES})
    assert read_dataset(root).splits == ("train", "val")
    for finding in ("not found: test (extra/images)", "labels folder may be missing: val (images/val)"):
        assert finding in " ".join(read_dataset(root).warnings)
    with pytest.raises(AnchorkitError, match="no label file was found for val"):
        read_dataset(tree({"data.yaml": "val: images/val" + NAMES}))


def test_a_lone_namesake_is_doubted(tree):
    root = tree({"labels/a.txt": ROW, "labels/b.txt": ROW, "icons/a.png": (8, 8)})
    assert "by name alone" in read_dataset(root, default_image_size=SIZE).warnings[0]


@pytest.mark.parametrize(
    ("config", "path", "working_folder"),
    [
        ("project/cfg/datasets/a.yaml", "datasets/owls", "."),
        ("project/a.yaml", "owls", "."),
        ("elsewhere/a.yaml", "../datasets/OWLS", "project/code"),
        ("elsewhere/a.yaml", ".", "project/datasets/owls"),
        ("elsewhere/a.yaml", "owls", "."),
    ],
    ids=["project", "its datasets", "working folder and case", "dot", "settings"],
)
def test_a_path_is_found_where_ultralytics_would_look(tree, monkeypatch, config, path, working_folder):
    root = tree({f"project/datasets/owls/{name}": content for name, content in ULTRALYTICS.items()})
    tree({config: f"path: {path}\ntrain: images/train\nval: images/val" + NAMES, "project/code/train.py": ""})
    if config.startswith("elsewhere") and path == "owls":
        tree({"Ultralytics/settings.json": {"datasets_dir": str(root / "project/datasets")}})
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(root))
    monkeypatch.chdir(root / working_folder)
    dataset = read_dataset(root / config)
    assert (dataset.boxes.tolist(), dataset.splits, dataset.warnings) == ([BOX] * 2, ("train", "val"), ())


def test_two_folders_that_differ_only_in_case_are_not_guessed_between(tree):
    files = {
        f"{folder}/a.{suffix}": content
        for folder in ("Set", "SET")
        for suffix, content in (("png", SIZE), ("txt", ROW))
    }
    with pytest.raises(AnchorkitError, match="set was not found"):
        read_dataset(tree(files | {"data.yaml": "train: set" + NAMES}) / "data.yaml")


def test_a_data_yaml_over_dotas_rows(tree, records):
    files = {"valid/images/a.png": SIZE, "valid/labelTxt/a.txt": "75 0 125 0 125 50 75 50 no 0"}
    dataset = read_dataset(
        tree(files | {"data.yaml": "val: ../valid/images\nnames: [no, cat]"}) / "data.yaml"
    )
    assert (records(dataset), dataset.class_names, dataset.splits) == (
        [("a.png", "no", BOX)],
        ("no", "cat"),
        ("val",),
    )
