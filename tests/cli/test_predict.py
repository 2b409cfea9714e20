import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.commands import run as command
from support.shapes import write_shapes
from support.videos import frame_times, write_video

from anchorkit.inference import drawing

RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"


@pytest.fixture(autouse=True)
def images(tmp_path, monkeypatch):
    """Work in a folder with four images and their labels in in/."""
    monkeypatch.chdir(tmp_path)
    write_shapes(Path("in"))


def predict(source="in", *options):
    return command("predict", RUN, source, "--out", "out", "--device", "cpu", *options)


def detected_files():
    return {result["file_name"] for result in json.loads(Path("out/results.json").read_text())}


@pytest.mark.parametrize("names", [["results.json"], ["results.json", "1.png.jpg"]])
def test_a_results_file_does_not_make_a_folder_ours(names):
    Path("out").mkdir()
    for name in names:
        Path("out", name).write_text("[]")
    assert "that predict did not write" in predict().error
    assert {file.name: file.read_text() for file in Path("out").iterdir()} == dict.fromkeys(names, "[]")


def test_a_picture_that_the_user_has_replaced_is_kept():
    assert predict().code == 0
    Path("out/2.png.jpg").write_text("mine")
    assert "2.png.jpg: is not the file that predict wrote" in predict().error
    assert Path("out/2.png.jpg").read_text() == "mine"


def test_the_same_command_works_after_an_interruption(monkeypatch):
    encode = drawing.as_jpeg

    def interrupted(picture):
        if Path("out/2.png.jpg").exists():
            raise KeyboardInterrupt
        return encode(picture)

    with monkeypatch.context() as patches:
        patches.setattr(drawing, "as_jpeg", interrupted)
        assert predict().code == 130
    assert not Path("out/results.json").exists()
    assert predict("in", "--draw-above", 1).code == 0
    assert detected_files() == {"1.png", "2.png", "3.png", "4.png"}


def test_a_folders_videos_are_drawn_and_a_damaged_one_is_skipped():
    clip = write_video(Path("in/clip.mkv"), [0, 40, 440, 840])
    Path("in/broken.mp4").write_bytes(clip.read_bytes()[:90])
    result = predict("in", "--score-threshold", 0)
    assert "Wrote 4 pictures and 1 video" in result.out
    assert "broken.mp4: is damaged" in result.err
    assert detected_files() == {"1.png", "2.png", "3.png", "4.png", "clip.mkv"}
    assert frame_times("out/clip.mkv.mp4") == pytest.approx([0, 0.04, 0.44, 0.84])


@pytest.mark.slow
def test_a_full_disk_while_writing_a_video_gets_one_line():
    write_video(Path("clip.mkv"), range(0, 800, 40))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        result = predict("clip.mkv")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot be written" in result.error
    assert list(Path("out").iterdir()) == []


def test_similar_names_get_pictures_of_their_own():
    Image.open("in/2.png").save("in/1.png.jpg")
    assert predict("in/1.*").code == 0
    assert sorted(file.name for file in Path("out").glob("*.jpg")) == ["1.png.jpg", "1.png.jpg.jpg"]


@pytest.mark.parametrize("source", ["in", "in/shapes.json"])
def test_results_are_in_the_pixels_that_the_labels_state(source):
    def boxes():
        shutil.rmtree("out", ignore_errors=True)
        assert predict(source, "--max-detections", 1).code == 0
        return np.array([result["bbox"] for result in json.loads(Path("out/results.json").read_text())])

    before = boxes()
    labels = json.loads(Path("in/shapes.json").read_text())
    for image in labels["images"]:
        image.update(height=2 * image["height"], width=2 * image["width"])
    for box in labels["annotations"]:
        box["bbox"] = [2 * value for value in box["bbox"]]
    Path("in/shapes.json").write_text(json.dumps(labels))
    assert len(before) == 4
    np.testing.assert_allclose(boxes(), 2 * before, atol=0.01)
