"""The images that YOLOv5 and Ultralytics drop because of one line."""

import pytest

from anchorkit.data import read_dataset
from anchorkit.data.dropped import dropped_images

SIZE = (100, 200)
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


@pytest.mark.slow
def test_ultralytics_drops_those_images(faulty, ultralytics):
    for n, (text, _, line) in enumerate(LABELS):
        files = str(faulty / f"images/{n:02}.png"), str(faulty / f"labels/{n:02}.txt")
        image, *_ = ultralytics.verify_image_label((*files, "", False, 1, 0, 0, False))
        assert (image is None) == (line is not None), text
