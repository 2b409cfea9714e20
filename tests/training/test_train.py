import json
import os
import signal
import subprocess
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file
from support.scenes import POINT_PRESETS
from support.shapes import STILL, TINY, small_recipe, write_shapes

import anchorkit as ak
from anchorkit.training import loop
from anchorkit.training.train import train

pytestmark = pytest.mark.filterwarnings("ignore:These anchors suit the data badly")


def weights(folder):
    return load_file(folder / "weights.safetensors")


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def stop_at_the_first_step(stage, *_):
    if stage.startswith("Epoch"):
        raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["retinanet", "faster-rcnn", "ssd300", "yolov3", "yolov4", "yolov5", *POINT_PRESETS]
)
def test_each_family_overfits(name, shapes, tmp_path, monkeypatch):
    # An epoch is one step here, so writing its files would take most of the time.
    for writer in ("save_checkpoint", "write_metrics"):
        monkeypatch.setattr(loop.RunFolder, writer, lambda *_: None)
    monkeypatch.setattr(loop.monitor, "log_epoch", lambda *_: None)
    settings = TINY | STILL | {"epochs": 50, "learning_rate": 1e-2, "validate_every": 50}
    history = train(shapes, small_recipe(name), out=tmp_path / "run", **settings)
    assert history[-1]["AP50"] > 0.9
    assert ak.load_run(tmp_path / "run", device="cpu").evaluate(shapes)["AP"] == history[-1]["AP"]


_KILLED = """
import json, os, signal, sys
from anchorkit.training.train import train

def progress(stage, done, total):
    if stage.startswith("Epoch 2"):
        os.kill(os.getpid(), signal.SIGKILL)

train(sys.argv[1], sys.argv[2], out=sys.argv[3], progress=progress, **json.loads(sys.argv[4]))
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(shapes, tmp_path):
    ak.save_recipe(small_recipe("retinanet"), recipe := tmp_path / "recipe.yaml")
    settings = TINY | {"epochs": 3, "batch_size": 2}
    arguments = [shapes, recipe, tmp_path / "killed", json.dumps(settings)]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    killed = subprocess.run([sys.executable, "-c", _KILLED, *arguments], env=environment, check=False)
    assert killed.returncode == -signal.SIGKILL
    with pytest.warns(UserWarning, match="unfinished: it has done 1 of 3 epochs"):
        ak.load_run(tmp_path / "killed")

    resumed = train(shapes, out=tmp_path / "killed", resume=True, device="cpu")
    whole = train(shapes, recipe, out=tmp_path / "whole", **settings)
    assert_same_weights(tmp_path / "killed", tmp_path / "whole")
    assert weights(tmp_path / "killed")["recipe.running_positives"] != 100
    assert [row | {"seconds": 0} for row in resumed] == [row | {"seconds": 0} for row in whole]
    killed, unbroken = ({file.name for file in (tmp_path / name).iterdir()} for name in ("killed", "whole"))
    assert (
        killed == unbroken > {"run.json", "recipe.yaml", "weights.safetensors", "metrics.csv", "training.png"}
    )
    assert "checkpoint.safetensors" not in killed


def test_self_adversarial_training_hides_objects(shapes, tmp_path, monkeypatch):
    real, seen = loop.Loop._adversarial, []

    def watched(self, images):
        disguised = real(self, images)
        with torch.no_grad():
            seen.extend(self.detector.eval()(x, [{"boxes": []}] * 4)["obj"] for x in (images, disguised))
        assert (disguised - images / 255).abs().max() == pytest.approx(4 / 255, abs=1e-6)
        raise KeyboardInterrupt

    monkeypatch.setattr(loop.Loop, "_adversarial", watched)
    with pytest.raises(KeyboardInterrupt):
        train(
            shapes,
            small_recipe("yolov4"),
            out=tmp_path / "run",
            self_adversarial=True,
            validate_every=30,
            **TINY,
        )
    assert seen[1] < seen[0]


def test_a_corrupt_image_is_named_once_and_skipped(shapes, tmp_path):
    image = shapes.with_name("3.png")
    image.write_bytes(image.read_bytes()[:200])
    with pytest.warns(UserWarning) as caught:
        history = train(shapes, small_recipe("retinanet"), out=tmp_path / "run", epochs=2, **TINY)
    assert len(history) == 2
    assert sum("3.png: cannot be opened" in str(warning.message) for warning in caught) == 1


def test_a_run_without_any_image_leaves_its_folder_free(shapes, tmp_path):
    for image in shapes.parent.glob("*.png"):
        image.unlink()
    with pytest.raises(ak.AnchorkitError, match=r"No training image can be read.*images"):
        train(shapes, small_recipe("retinanet"), out=tmp_path / "run", **TINY)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("factor", "message"), [(torch.nan, "cls loss became nan"), (None, "weights stopped")]
)
def test_divergence_stops_the_run_and_keeps_the_checkpoint(factor, message, shapes, tmp_path, monkeypatch):
    real, checkpoint, saved = ak.Recipe.loss, tmp_path / "run" / "checkpoint.safetensors", []

    def poisoned(*arguments, **keywords):
        losses = real(*arguments, **keywords)
        if not checkpoint.exists():
            return losses
        saved.append(checkpoint.read_bytes())
        # The root of 0 is finite, and its gradient is not.
        return losses | {"cls": losses["cls"] * factor if factor else (losses["cls"] * 0).sqrt()}

    monkeypatch.setattr(ak.Recipe, "loss", poisoned)
    with pytest.raises(loop.Diverged, match=f"{message}.* in epoch 2.*last good checkpoint"):
        train(shapes, small_recipe("retinanet"), out=tmp_path / "run", epochs=3, validate_every=3, **TINY)
    assert [checkpoint.read_bytes()] == saved


def test_nothing_is_overwritten_or_resumed_as_something_else(shapes, tmp_path):
    recipe, out = small_recipe("retinanet"), tmp_path / "run"
    train(shapes, recipe, out=out, epochs=2, **TINY)
    before = {file: file.read_bytes() for file in out.rglob("*.*")}
    for message, arguments, keywords in [
        ("already holds a run", (shapes, recipe), {}),
        ("not an empty folder", (shapes, recipe), {"out": shapes.parent}),
        ("with epochs=2, not epochs=1", (shapes,), {"resume": True, "epochs": 1}),
        ("another recipe", (shapes, "ssd300"), {"resume": True}),
        ("other boxes", (write_shapes(tmp_path / "other", seed=1),), {"resume": True}),
        ("without weights", (shapes,), {"resume": True, "weights": "missing.pt"}),
        ("Did you mean 'epochs'", (shapes,), {"resume": True, "epoch": 1}),
    ]:
        with pytest.raises(ak.AnchorkitError, match=message):
            train(*arguments, **{"out": out} | keywords)
    assert len(train(shapes, out=out, resume=True)) == 2
    assert {file: file.read_bytes() for file in out.rglob("*.*")} == before


@pytest.mark.usefixtures("quick_fits")
@pytest.mark.slow
def test_bad_anchors_are_warned_of_or_fitted(tmp_path):
    data, recipe = write_shapes(tmp_path / "shapes", 12), small_recipe("yolov5", shapes=[[(200, 200)]] * 3)
    with (
        pytest.warns(UserWarning, match="100% of the boxes get no anchor.*fit_anchors=True"),
        pytest.raises(KeyboardInterrupt),
    ):
        train(data, recipe, out=tmp_path / "plain", progress=stop_at_the_first_step, **TINY)
    with pytest.raises(KeyboardInterrupt), warnings.catch_warnings(action="ignore"):
        train(
            data, recipe, out=tmp_path / "fitted", fit_anchors=True, progress=stop_at_the_first_step, **TINY
        )
    assert ak.audit(data, tmp_path / "fitted" / "recipe.yaml", advice=False).missed == 0
