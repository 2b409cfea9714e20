"""What `predict` takes, and how results show themselves."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import run as command

import anchorkit as ak
from anchorkit.inference import drawing, video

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


def test_the_input_size_and_the_nms_threshold(run, shapes):
    usual, lax, larger = (
        run.predict(shapes.with_name("1.png"), **options)[0]
        for options in ({}, {"nms_threshold": 0.95}, {"image_size": 96})
    )
    assert len(lax["boxes"]) > len(usual["boxes"]) and not torch.equal(larger["boxes"][0], usual["boxes"][0])
    assert run.evaluate(shapes, image_size=256)["AP"] < run.evaluate(shapes)["AP"]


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


def test_a_name_that_no_font_can_write_is_never_drawn_as_empty_boxes(monkeypatch):
    monkeypatch.setattr(drawing, "_installed_fonts", list)
    image, found = (
        Image.new("RGB", (640, 64)),
        {"boxes": torch.tensor([[9, 20, 99, 60]]), "labels": torch.tensor([0])},
    )
    with pytest.warns(UserWarning, match="No installed font can write '细胞'"):
        assert drawing.draw(image, found, ["细胞"]) == drawing.draw(image, found, ["class 0"])


def test_results_show_themselves_in_a_notebook(run, shapes, tmp_path, monkeypatch):
    updates = []
    handle = SimpleNamespace(update=lambda content, raw: updates.append(content["text/html"]))
    ipython = SimpleNamespace(
        get_ipython=lambda: SimpleNamespace(kernel=1),
        display=SimpleNamespace(display=lambda *_, **__: handle),
    )
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "IPython", ipython)
        run.evaluate(shapes)
    assert "<progress" in updates[0] and updates[-1] == ""

    found = run.predict(shapes.parent)
    assert "data:image/jpeg" in found._repr_html_() and found[0]._repr_jpeg_().startswith(b"\xff\xd8")
    assert [row["score"] for row in found.table() if row["image"] == 1] == found[1]["scores"].tolist()

    audit = ak.audit(shapes, run, advice=False)
    audit.save_report(tmp_path / "audit.html")
    assert "Anchor audit" in (tmp_path / "audit.html").read_text() and "<html" not in audit._repr_html_()
    assert {len(column) for column in audit.table().values()} == {8}
    assert (audit.table("class")["class"], audit.table("class")["boxes"]) == (["red", "blue"], [4, 4])
