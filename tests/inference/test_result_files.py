import json
import math

import numpy as np
import pytest
from PIL import Image
from support.videos import write_video

import anchorkit as ak
from anchorkit.inference.detect import DetectOptions
from anchorkit.inference.write import PredictInputs, write_results

UPRIGHT = [[10, 20, 50, 40], [70, 5, 90, 45]]
ORIENTED = [[30, 30, 40, 8, math.pi / 4], [95, 30, 36, 10, -0.3]]  # The second reaches past the image.


def write(boxes, files, out):
    output = {"boxes": boxes, "scores": [0.9, 0.8], "labels": [0, 1]}
    model = ak.load_model(lambda images: [output] * len(images), names=["ship", "pier"])
    write_results(model, DetectOptions(), PredictInputs(files), out, 0, print, ["csv", "yolo"])


def predicted(folder, boxes, names=("a.png",)):
    """Write what a perfect model finds into out/, and return the dataset."""
    files = [folder / "images" / name for name in names]
    files[0].parent.mkdir()
    for file in files:
        Image.new("RGB", (100, 60)).save(file)
    write(boxes, files, folder / "out")
    return ak.Dataset.from_arrays(
        [boxes], (60, 100), labels=[[0, 1]], class_names=["ship", "pier"], image_paths=files
    )


@pytest.mark.parametrize("boxes", [UPRIGHT, ORIENTED])
def test_eval_reads_every_file_back(boxes, tmp_path):
    dataset = predicted(tmp_path, boxes)
    for name in ("results.json", "results.csv", "labels"):
        scores = ak.evaluate(tmp_path / "out" / name, dataset).to_dict()
        assert scores["AP"] == pytest.approx(1)
        assert ("AP_probiou" in scores) == (boxes is ORIENTED)


def test_an_oriented_box_is_written_and_drawn_at_its_angle(tmp_path):
    predicted(tmp_path, ORIENTED)
    first, _ = json.loads((tmp_path / "out" / "results.json").read_text())
    near, far = 30 - 24 / math.sqrt(2), 30 - 16 / math.sqrt(2)
    assert first["rbox"] == pytest.approx(ORIENTED[0])
    assert first["poly"][:2] == pytest.approx([far, near], abs=1e-3)
    assert first["bbox"] == pytest.approx([near, near, 60 - 2 * near, 60 - 2 * near], abs=1e-3)

    picture = np.asarray(Image.open(tmp_path / "out" / "a.png.jpg").convert("L"))  # It is enlarged six times.
    assert picture[194:200, 160:166].max() > 100  # the middle of the lower long side
    assert picture[270:290, 70:90].max() < 30  # a corner of the enclosing box


def test_images_that_would_share_a_yolo_file_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ak.AnchorkitError, match=r"A\.jpg: would share labels/A\.txt with a\.png"):
        predicted(tmp_path, UPRIGHT, ["a.png", "A.jpg"])
    assert not (tmp_path / "out").exists()


def test_each_frame_of_a_video_has_its_rows_and_its_file(tmp_path):
    write_video(tmp_path / "clip.mp4", [0, 40])
    write(ORIENTED, [tmp_path / "clip.mp4"], tmp_path / "out")
    _, *rows = (tmp_path / "out" / "results.csv").read_text().splitlines()
    assert [row.split(",")[:3] for row in rows[1:3]] == [["clip.mp4", "0", "pier"], ["clip.mp4", "1", "ship"]]
    lines = (tmp_path / "out" / "labels" / "clip.mp4" / "1.txt").read_text().splitlines()
    assert [len(line.split()) for line in lines] == [10, 10]
