import json
import random
import subprocess
import sys

import numpy as np
import pytest
from support.labels import FORMAT_SAMPLES

from anchorkit.data import layout, read_dataset
from anchorkit.errors import AnchorkitError

XML = (
    "<annotation><size><width>64</width><height>48</height></size><object><name>cat</name><bndbox>"
    "<xmin>1</xmin><ymin>2</ymin><xmax>30</xmax><ymax>40</ymax></bndbox></object></annotation>"
)
ANNOTATION = {"id": 1, "image_id": 1, "category_id": 1, "bbox": [1, 2, 30, 40], "iscrowd": 0}
COCO = {
    "images": [{"id": 1, "file_name": "a.png", "width": 64, "height": 48}],
    "categories": [{"id": 1, "name": "cat"}],
    "annotations": [ANNOTATION] * 2,
}
SAMPLES = {
    "a.xml": XML,
    "a.json": json.dumps(COCO),
    "a.txt": "0 0.5 0.5 0.25 0.25\n1 0.1 0.1 0.5 0.2 0.3 0.9\n",
    "a.csv": "filename,width,height,class,xmin,ymin,xmax,ymax\n" + "a.png,64,48,cat,1,2,30,40\n" * 2,
    "keras.csv": "a.png,1,2,30,40,cat\n" * 2,
    "data.yaml": "path: set\ntrain: images\nval: [list.txt]\nnc: 1\nnames: {0: cat}\n",
    "obj.data": "classes = 1\ntrain = list.txt\nnames = obj.names\n",
    "list.txt": "images/b.png\nimages/c.png\n",
    "cells.csv": 'image,width,height,bbox\na,64,48,"[30, 20, 10, 5]"\n' + "b,64,48,40 30 4 4;9 9 2 2\n",
    "centres.csv": "file,cx,cy,w,h,iscrowd\n" + "a.png,20,20,10,10,0\n" * 2,
    "b.txt": "0 0.5 0.5 0.2 0.2 0.45 0.45 2 0.55 0.45 1\n" * 2,
    **{f"{name}/{file}": text for name, (file, text) in FORMAT_SAMPLES.items()},
}
SPLINTERS = [*'-.,;:"<>[]{}&*!#/\\ \t\r\n\0é²', "NaN", "1e999", "1e38", "null", "9" * 30, "x" * 300, "\udcff"]


def test_two_formats_in_one_folder_need_the_option(tree):
    root = tree({"a.xml": XML, "a.txt": SAMPLES["a.txt"], "a.png": (48, 64), "results.csv": "epoch\n1"})
    with pytest.raises(AnchorkitError, match=r"voc .* and yolo .*Choose with the format option"):
        read_dataset(root)
    assert [len(read_dataset(root, format=name).boxes) for name in ("VOC", "yolo")] == [1, 2]


def test_the_format_option_overrides_the_extension(tree):
    assert len(read_dataset(tree({"labels.dat": COCO}) / "labels.dat", format="coco").boxes) == 2


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("gone", {}, "no such file or folder"),
        ("x" * 300, {}, "cannot be read|no such file"),
        ("photos", {}, "no annotations recognised"),
        ("photos/a.png", {}, "no annotations recognised"),
        ("a.json", {"format": "cocoa"}, "Did you mean 'coco'"),
        ("a.json", {"split": "val"}, "no splits, so omit the split option"),
        ("a.json", {"images": "gone"}, "Check the images option"),
        ("a.json", {"default_image_size": (0, 5)}, "default_image_size is"),
        ("a.json", {"default_image_size": (10**6, 5)}, "200,000"),
    ],
    ids=range(9),
)
def test_bad_arguments(tree, path, options, message):
    with pytest.raises(AnchorkitError, match=message):
        read_dataset(tree({"a.json": COCO, "photos/a.png": (4, 4)}) / path, **options)


def test_hidden_files_and_looping_links_are_passed_over(tree):
    root = tree({"a.xml": XML, "._a.xml": "junk", ".ipynb_checkpoints/a.xml": XML, "__MACOSX/a.xml": XML})
    (root / "loop").symlink_to(root)
    assert len(read_dataset(root)) == 1


def test_a_folder_of_too_many_files(tree, monkeypatch):
    monkeypatch.setattr(layout, "MAX_FOLDER_FILES", 2)
    with pytest.raises(AnchorkitError, match="limit of 2 files"):
        read_dataset(tree({f"{name}.xml": XML for name in "abc"}))


def test_reading_needs_no_torch():
    code = "import sys, anchorkit.data; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", SAMPLES)
def test_mangled_files_give_sound_boxes_or_one_clear_line(tree, name):
    extras = {
        "a.png": (48, 64),
        "b.png": (48, 64),
        "images/b.png": (48, 64),
        "labels/b.txt": "0 .5 .5 .5 .5",
        "obj.names": "cat",
    }
    root, rng, read = tree(SAMPLES | extras), random.Random(name), 0
    options = {"default_image_size": (100, 200)} if "/" in name else {}
    for attempt in range(60):
        text = SAMPLES[name]
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text))
            text = text[:at] + rng.choice(SPLINTERS) + text[at + rng.randrange(4) :]
        (root / name).write_bytes(text.encode(errors="surrogateescape"))
        try:
            forced = name.partition("/")[0].split()[0] if options and attempt % 2 else None
            dataset = read_dataset(root / name, format=forced, **options)
        except AnchorkitError as error:
            assert "\n" not in str(error), text
            continue
        read += 1
        assert np.isfinite(dataset.boxes).all() and (dataset.boxes[:, 2:] > dataset.boxes[:, :2]).all(), text
        assert dataset.offsets[-1] == len(dataset.boxes) and (dataset.labels < len(dataset.class_names)).all()
    assert read


def test_no_record_vanishes_whatever_its_fields_hold(tree):
    rng = random.Random(0)
    values = [None, True, -1, 0, 1, 1.5, 1e39, 10**30, float("nan"), "1", "x", "", [], [[1]], {}]
    annotations = [
        {**ANNOTATION, "bbox": rng.choices([5, 20, rng.choice(values)], k=4), key: rng.choice(values)}
        for key in rng.choices([*ANNOTATION, "segmentation"], k=2000)
    ]
    rows = [rng.choices(["0", "0.5", "0.25", rng.choice(values)], k=rng.randint(3, 9)) for _ in range(2000)]
    root = tree(
        {
            "a.png": (48, 64),
            "a.json": COCO | {"annotations": annotations},
            "a.txt": "".join(f"0 {' '.join(map(str, row))}\n" for row in rows) + SAMPLES["a.txt"] * 500,
            "a.csv": "".join(
                f"a.png,{','.join(map(str, row))}\n" for row in [[1, 2, 9, 9, "a"]] * 999 + rows
            ),
        }
    )
    for name, count in {"a.json": 2000, "a.txt": 3000, "a.csv": 2999}.items():
        dataset = read_dataset(root / name)
        assert len(dataset.boxes) + len(dataset.skipped) == count, name


def test_a_stray_xml_file_does_not_hide_a_folder_of_json(tree):
    shape = {"label": "hen", "points": [[1, 1], [9, 9]], "shape_type": "rectangle"}
    root = tree({f"{name}.png": (48, 64) for name in "abc"} | {"a.xml": XML})
    tree({f"{name}.json": {"shapes": [shape], "imagePath": f"{name}.png"} for name in "bc"})
    dataset = read_dataset(root)
    assert dataset.class_names == ("hen",) and "format='voc' reads: a.xml" in dataset.warnings[0]
    assert read_dataset(root, format="voc").class_names == ("cat",)


def test_labels_of_an_unknown_format_beside_a_stray_file_are_named(tree):
    root = tree({"a.xml": XML, "a.png": (48, 64), "b.png": (48, 64), "b.json": {"things": []}})
    assert read_dataset(root).warnings == (
        "These files were not read, and their images have no boxes: b.json.",
    )


def test_a_run_that_was_saved_inside_the_dataset_is_not_read(tree):
    run = {"run/run.json": {"anchorkit_run": 3}, "run/a.xml": XML, "other/run.json": {}, "other/a.xml": XML}
    root = tree(run)
    assert read_dataset(root).sources == (root / "other/a.xml",)
