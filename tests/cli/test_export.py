import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from support.commands import run
from support.ultralytics_models import TINY, build, save

import anchorkit as ak

FINER = "--set", "finer_level=true", "--to", "ultralytics"


def test_export_prints_only_the_config():
    result = run("export", "faster-rcnn", "--to", "detectron2")
    assert yaml.safe_load(result.out)["MODEL"]["ANCHOR_GENERATOR"]["SIZES"] == [
        [32],
        [64],
        [128],
        [256],
        [512],
    ]


def test_export_warns_on_stderr_and_refuses_in_one_line():
    result = run("export", "retinanet", "--to", "torchvision")
    assert result.code == 0 and result.err.startswith("warning: ") and "warning" not in result.out
    assert "darknet" in run("export", "retinanet", "--to", "darknet").error


@pytest.mark.parametrize("option", [["--no-nms"], ["--max-detections", "5"], ["--model", "yolo11n.yaml"]])
def test_an_option_for_another_format_is_refused(option):
    assert "Leave" in run("export", "retinanet", "--to", "detectron2", *option).error


@pytest.fixture
def trained(tmp_path, monkeypatch):
    """Make an Ultralytics run folder and its dataset in the working directory, and return the folder."""
    monkeypatch.chdir(tmp_path)
    for folder in ("my data/images", "my data/labels"):
        Path(folder).mkdir(parents=True)
    for number in range(2):
        pixels = np.random.default_rng(number).integers(256, size=(64, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(f"my data/images/{number}.png")
        Path(f"my data/labels/{number}.txt").write_text(f"{number} 0.5 0.5 0.15 0.15\n")
    Path("my data/data.yaml").write_text("train: images\nval: images\nnames: [cat, dog]\n")
    arguments = {"data": "my data/data.yaml", "epochs": 1, "amp": False, "plots": False, "pretrained": False}
    save(build(), Path("train/weights/best.pt"), **arguments)
    return Path("train")


def model_in(path):
    return torch.load(path, weights_only=False)["model"].float()


@pytest.mark.slow
@pytest.mark.parametrize("out", ["p2.pt", "p2.yaml"])
def test_the_printed_command_trains_the_new_model_from_the_old_weights(trained, monkeypatch, out):
    monkeypatch.setattr("ultralytics.data.utils.check_font", lambda *_: None)
    printed = run("export", trained, *FINER, "--image-size", "90", "--out", out).out.splitlines()[-1]
    program, *arguments = shlex.split(printed)
    assert program == "anchorkit" and "imgsz=96" in arguments
    quiet = "epochs=1", "amp=False", "plots=False", "device=cpu", "optimizer=SGD", "lr0=1e-9"
    assert run(*arguments, *quiet, f"project={Path.cwd()}", "name=next").code == 0
    before, after = model_in(trained / "weights/best.pt"), model_in("next/weights/best.pt")
    assert after.stride.tolist() == [4, 8, 16, 32]
    torch.testing.assert_close(after.model[3].cv1.conv.weight, before.model[3].cv1.conv.weight)


def test_a_grown_checkpoint_predicts_as_before_and_needs_nothing_of_ours(trained):
    from ultralytics import YOLO

    assert run("export", trained, *FINER, "--out", "p2.pt").code == 0
    needed = torch.serialization.get_unsafe_globals_in_checkpoint("p2.pt")
    assert {name.partition(".")[0] for name in needed} == {"torch", "ultralytics"}
    old, new = (
        YOLO(name)("my data/images/0.png", conf=0.001)[0] for name in ("train/weights/best.pt", "p2.pt")
    )
    assert len(old) and new.names == {0: "cat", 1: "dog"}
    torch.testing.assert_close(new.boxes.conf, old.boxes.conf)


def test_a_recipe_file_is_applied_to_the_model_that_is_named(trained):
    recipe = ak.load_recipe(trained).replace(strides=(8, 16), image_size=128)
    ak.save_recipe(recipe, "fitted.yaml")
    assert "--model best.pt" in run("export", "fitted.yaml", "--to", "ultralytics").error
    assert "--model" in run("export", "fitted.yaml", "--to", "ultralytics", "--out", "new.pt").error
    for out in ("new.pt", "new.yaml", "new.pt"):
        assert run("export", "fitted.yaml", "--to", "ultralytics", "--model", trained, "--out", out).code == 0
        assert ak.load_recipe(out) == recipe


def test_the_printed_command_keeps_the_classes_that_were_ignored(trained):
    model = build()
    model.yaml["anchorkit"] = {"resume": {"ignore": ["dog"], "steered_stride": None}}
    printed = run("export", save(model, Path("a.pt")), *FINER, "--out", "p2.pt").out.splitlines()[-1]
    assert "ignore=['dog']" in shlex.split(printed)


def test_a_missing_dataset_gets_a_placeholder(trained):
    Path("my data/data.yaml").unlink()
    assert "in place of YOUR_DATA.yaml" in run("export", trained, *FINER, "--out", "p2.pt").out


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["train", *FINER, "--out", "train/weights/best.pt"], "may hold trained weights"),
        (["train", *FINER, "--set", "num_classes=5", "--out", "a.pt"], "has nc=2"),
        (["yolo11n", *FINER, "--out", "a.pt"], "no Ultralytics weights"),
        (["yolo11s", *FINER, "--out", "yolo11n-p2.yaml"], "the model's scale is 's'"),
        (["train", "--to", "yolov5", "--out", "a.pt"], "only --to ultralytics"),
    ],
)
def test_a_refused_export_writes_nothing(trained, arguments, reason):
    before = {path: path.read_bytes() for path in Path().rglob("*.*") if path.is_file()}
    assert reason in run("export", *arguments).error
    assert {path: path.read_bytes() for path in Path().rglob("*.*") if path.is_file()} == before


@pytest.mark.parametrize(
    "change",
    [
        {"activation": "open('written', 'w') and nn.SiLU()"},
        {
            "backbone": [[-1, 1, "yaml_model_load", ["written"]], *TINY["backbone"][1:]],
            "strides": [8, 16, 32],
        },
    ],
)
def test_a_yaml_that_holds_code_is_not_passed_on(trained, change):
    model = build()
    model.yaml |= change
    save(model, Path("bad.pt"))
    Path("bad.yaml").write_text(yaml.safe_dump(model.yaml))
    for source, out in (("bad.pt", "a.pt"), ("bad.pt", "a.yaml"), ("bad.yaml", "a.yaml")):
        assert "as code" in run("export", source, *FINER, "--out", out).error
    assert not any(Path(name).exists() for name in ("written", "a.pt", "a.yaml"))
