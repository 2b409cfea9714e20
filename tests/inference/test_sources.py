"""What `predict` takes."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import run as command

import anchorkit as ak
from anchorkit.inference import video

STORED_RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"


def results(folder):
    return json.loads((folder / "results.json").read_text())


def test_arrays_tensors_and_globs_give_what_the_file_does(run, shapes):
    [expected] = run.predict(shapes.with_name("1.png"))
    array = np.array(Image.open(shapes.with_name("1.png")))
    tensor = torch.from_numpy(array).permute(2, 0, 1)
    for source in (
        array,
        array / 255,
        tensor,
        tensor / 255,
        tensor[None],
        [array],
        f"{shapes.parent}/**/1.*",
    ):
        [found] = run.predict(source)
        assert torch.equal(found["boxes"], expected["boxes"])
    for source, complaint in (
        (array * 1.0, "from 0 to 1"),
        (array[0, 0], "not"),
        ("*.nothing", "matches no image"),
    ):
        with pytest.raises(ak.AnchorkitError, match=complaint):
            run.predict(source)


def test_a_video_is_detected_frame_by_frame_and_drawn(run, shapes, tmp_path):
    with video.writing(tmp_path / "clip.mp4") as add:
        for number in (1, 2, 3):
            add(video.Frame(Image.open(shapes.with_name(f"{number}.png")), number / 5))
    found = run.predict(tmp_path / "clip.mp4")
    assert [one["frame"] for one in found] == [0, 1, 2] and found[2].draw().size == (640, 480)
    still = run.predict(shapes.with_name("3.png"))[0]
    assert ak.box_iou(found[2]["boxes"][:1], still["boxes"][:2]).max() > 0.8

    assert (
        "Wrote 1 video"
        in command("predict", STORED_RUN, tmp_path / "clip.mp4", "--out", tmp_path / "out").out
    )
    assert len(list(video.frames(tmp_path / "out/clip.mp4"))) == 3
    assert {row["frame"] for row in results(tmp_path / "out")} == {0, 1, 2}
    (tmp_path / "clip.mp4").write_text("#EXTM3U\n")
    assert (
        "not a video" in command("predict", STORED_RUN, tmp_path / "clip.mp4", "--out", tmp_path / "b").error
    )


@pytest.mark.parametrize("by_folder", [False, True])
def test_a_datasets_results_have_its_ids(by_folder, shapes, tmp_path):
    content = json.loads(shapes.read_text())
    for record in content["images"] + content["categories"]:
        record["id"] = 10 - record["id"]
    for record in content["annotations"]:
        record.update(image_id=10 - record["image_id"], category_id=10 - record["category_id"])
    shapes.write_text(json.dumps(content))
    command("predict", STORED_RUN, shapes.parent if by_folder else shapes, "--out", tmp_path / "out")
    rows = results(tmp_path / "out")
    assert {(row["file_name"], row["image_id"]) for row in rows} == {
        (f"{n}.png", 10 - n) for n in (1, 2, 3, 4)
    }
    truth = next(one for one in content["annotations"] if one["image_id"] == 9)
    nearest = min(
        (row for row in rows if row["image_id"] == 9 and row["score"] > 0.3),
        key=lambda row: abs(row["bbox"][0] - truth["bbox"][0]),
    )
    assert nearest["category_id"] == truth["category_id"]


def test_when_nothing_is_drawn_it_says_what_to_lower(run, shapes, tmp_path):
    image = shapes.with_name("1.png")
    best = f"{run.predict(image)[0]['scores'][0]:.3f}"
    for option in ("--draw-above", "--score-threshold"):
        assert (
            f"is {best}. Lower {option}."
            in command("predict", STORED_RUN, image, "--out", tmp_path / "out", option, 1).err
        )


def test_bad_images_are_explained(run, tmp_path):
    for message, images in [
        ("no such file", tmp_path / "a.jpg"),
        ("no images", tmp_path),
        ("RGB array", np.zeros((5, 5, 5))),
    ]:
        with pytest.raises(ak.AnchorkitError, match=message):
            run.predict(images)
