import dataclasses
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support.shapes import write_shapes

import anchorkit as ak
from anchorkit.cli import main
from anchorkit.settings import Settings

RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"
TINY = ["--backbone=test_efficientnet", "--no-pretrained", "--width=8", "--image-size=48", "--epochs=1"]


@pytest.fixture
def call(capsys):
    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        return code, *capsys.readouterr()

    return run


@pytest.mark.slow
def test_train_says_what_it_does_and_keeps_its_run(call, tmp_path):
    command = "train", write_shapes(tmp_path / "shapes", 10), "--out", tmp_path / "run", *TINY
    code, out, err = call(*command)
    assert (code, out.startswith("Trained")) == (0, True)
    assert "Training on 8 images, and validating on 2 held out at random" in err
    run = ak.load_run(tmp_path / "run")
    assert (run.class_names, run.recipe.resize.short_side, run.settings.pretrained) == (
        ("red", "blue"),
        48,
        False,
    )
    assert Image.open(tmp_path / "run" / "training.png").format == "PNG"

    code, scores, err = call(*shlex.split(out.partition("Next: anchorkit")[2]), "--json")
    assert (code, json.loads(scores)["images"]) == (0, 2), err

    code, _, err = call(*command)
    assert (code, err.count("\n"), "--resume" in err) == (1, 1, True)
    code, _, err = call(*command, "--resume")
    assert (code, "already finished" in err) == (0, True)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--epochs=0", "epochs cannot be 0"),
        ("--learning-rate=nan", "learning_rate cannot be nan"),
        ("--backbone=resnett18", "Did you mean 'resnet18'"),
        ("--device=abacus", "no device 'abacus'"),
        ("--names=coco.names", "Give it as --weights"),
        ("--workers=-1", "--workers is -1"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(option, message, call, tmp_path):
    code, _, err = call("train", write_shapes(tmp_path / "shapes"), "--out", tmp_path / "run", option)
    assert (code, message in err.splitlines()[-1]) == (1, True)
    assert not (tmp_path / "run").exists()


def test_every_setting_is_an_option_whose_help_gives_its_default(call, monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    lines = call("train", "--help")[1].splitlines()
    for name, value in dataclasses.asdict(Settings()).items():
        flag = f"--{name.replace('_', '-')} "
        [line] = [line for line in lines if line.strip("│ ").startswith(flag)]
        assert "." in line
        if value is not None and value is not False:
            assert f"[default: {'on' if value is True else value}]" in line


@pytest.mark.slow
def test_eval_is_what_pycocotools_makes_of_predicts_results(call, tmp_path):
    data = write_shapes(tmp_path / "unseen", 6, seed=5)
    assert call("predict", RUN, data.parent, "--out", tmp_path / "out")[0] == 0
    code, out, err = call("eval", RUN, data, "--json")
    assert (code, json.loads(out)["images"]) == (0, 6), err

    truth = COCO(data)
    peer = COCOeval(truth, truth.loadRes(str(tmp_path / "out" / "results.json")), "bbox")
    peer.evaluate()
    peer.accumulate()
    peer.summarize()
    assert 0.05 < peer.stats[0] < 1
    assert [json.loads(out)[key] for key in ("AP", "AP50", "AP75")] == pytest.approx(peer.stats[:3], abs=1e-6)
    headline = f"mAP50-95 is {100 * peer.stats[0]:.1f} and mAP50 is {100 * peer.stats[1]:.1f}"
    assert headline in call("eval", RUN, data)[1]


def test_predict_draws_each_image_and_harms_none(call, tmp_path):
    images = write_shapes(tmp_path / "images", 2).parent
    Image.open(images / "1.png").save(images / "1.JPG")
    (images / "broken.jpg").write_text("no picture")
    for _ in range(2):  # The second call must not take the first's pictures for images.
        code, out, err = call("predict", RUN, images, "--out", images / "found")
        assert (code, "3 pictures" in out, "broken.jpg: cannot be opened" in err) == (0, True, True)
    assert {file.name for file in (images / "found").glob("[!.]*")} == {
        "1.JPG",
        "1.png.jpg",
        "2.png.jpg",
        "results.json",
    }
    results = json.loads((images / "found" / "results.json").read_text())
    assert {result["image_id"] for result in results} == {"1.JPG", 1, 2}  # The COCO file lists two.

    assert call("predict", RUN, images / "2.png", "--out", tmp_path / "bare", "--draw-above=1")[0] == 0
    assert (tmp_path / "bare" / "2.png.jpg").read_bytes() != (images / "found" / "2.png.jpg").read_bytes()
    for out, message in [(images, "holds the images"), (tmp_path, "did not write")]:
        code, _, err = call("predict", RUN, images, "--out", out)
        assert (code, message in err) == (1, True)


def test_without_the_extra_everything_says_what_to_install(call, shapes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    out = "--out", tmp_path / "out"
    for command in (["train", shapes, *out], ["eval", RUN, shapes], ["predict", RUN, shapes, *out]):
        code, _, err = call(*command)
        assert (code, err.count("\n"), 'pip install ".[train]"' in err) == (1, 1, True), err
    for entry in (ak.Detector, ak.load_run):
        with pytest.raises(ak.AnchorkitError, match="pip install"):
            entry("retinanet")


@pytest.mark.slow
def test_help_does_not_wait_for_torch():
    helps = "[main([name, '--help']) for name in ('train', 'eval', 'predict')]"
    script = f"import sys; from anchorkit.cli import main; {helps}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=False).returncode == 0
