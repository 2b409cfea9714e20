"""Starting from trained weights, and going on from a run."""

import json
import sys
from pathlib import Path

import pytest
import torch
from support import darknet_files
from support.commands import run as command
from support.shapes import TINY, small_recipe

import anchorkit as ak
from anchorkit.runs.folder import RunFolder
from anchorkit.training import loop

pytestmark = pytest.mark.filterwarnings("ignore:.*(suit the data|anchors)")
STORED_RUN = Path(__file__).parents[1] / "fixtures" / "run-v1"
BARELY = {"epochs": 1, "learning_rate": 1e-12, "batch_size": 4}


def renamed(shapes, **names):
    content = json.loads(shapes.read_text())
    for category in content["categories"]:
        category["name"] = names[category["name"]]
    shapes.write_text(json.dumps(content))
    return shapes


def test_a_runs_classes_keep_their_rows_by_name(run, shapes, tmp_path):
    lines = []
    ak.train(
        renamed(shapes, red="Blue", blue="green"),
        weights=STORED_RUN,
        out=tmp_path / "new",
        log=lines.append,
        **BARELY,
    )
    assert "weights for 1 class: 'Blue'. The head starts afresh for 1 class: 'green'." in lines[1]
    new = ak.load_run(tmp_path / "new")
    assert (new.recipe, new.settings.backbone) == (run.recipe, run.settings.backbone)
    old_rows, new_rows = (one.detector.head.logits[0].weight.unflatten(0, (-1, 2)) for one in (run, new))
    torch.testing.assert_close(new_rows[:, 0], old_rows[:, 1])
    assert not torch.allclose(new_rows[:, 1], old_rows[:, 0], atol=1e-3)
    torch.testing.assert_close(list(new.detector.neck.parameters()), list(run.detector.neck.parameters()))
    with pytest.raises(ak.AnchorkitError, match="leave width out"):
        ak.train(shapes, weights=STORED_RUN, out=tmp_path / "other", width=64)


@pytest.mark.slow
@pytest.mark.usefixtures("quick_fits")
def test_darknets_weights_become_an_ordinary_run(shapes, tmp_path):
    (tmp_path / "net").mkdir()
    weights = darknet_files.write_model(tmp_path / "net", darknet_files.cfg(""))
    source, out = ak.load_model(weights).detector.network, tmp_path / "run"
    options = "--weights", weights, "--out", out, "--fit-anchors", "--learning-rate", 1e-12, "--batch-size", 4
    assert "keeps its weights for 1 class: 'blue'" in command("train", shapes, *options, "--epochs", 1).err
    weights.unlink()
    assert command("train", shapes, *options, "--epochs", 2, "--resume").code == 0

    tuned = ak.load_model(out).detector.network
    torch.testing.assert_close(list(tuned.trunk.parameters()), list(source.trunk.parameters()))
    old_rows, new_rows = (one.heads[0][0].bias.view(3, 7) for one in (source, tuned))
    torch.testing.assert_close(new_rows[:, [0, 1, 2, 3, 4, 6]], old_rows[:, :6])
    assert (
        command("eval", out, shapes).code
        == command("audit", shapes, "--recipe", out, "--no-advice").code
        == 0
    )
    assert (
        "does not train"
        in command("train", shapes, "--weights", out, "--recipe", "fcos", "--out", tmp_path / "b").err
    )


def test_a_backbone_alone_serves_to_train_but_not_to_predict(shapes, tmp_path):
    weights = darknet_files.write_model(tmp_path, darknet_files.cfg(""))
    first = tmp_path / "net.conv.1"
    first.write_bytes(weights.read_bytes()[: 20 + 4 * (4 * 8 + 8 * 27)])
    with pytest.raises(ak.AnchorkitError, match="cut short"):
        ak.load_model(first)
    with pytest.warns(UserWarning, match="the first 1 of 4 convolutions"):
        ak.train(shapes, weights=first, out=tmp_path / "run", **BARELY)


@pytest.mark.slow
def test_the_best_epoch_early_stopping_and_more_epochs(shapes, tmp_path, monkeypatch):
    scores = iter([0.1, 0.4, 0.3, 0.2, 0.35, 0.5])
    monkeypatch.setattr(
        loop, "validation_metrics", lambda *_: dict.fromkeys(["AP", "AP50", "AP75"], next(scores))
    )
    out, lines = tmp_path / "run", []
    history = ak.train(
        shapes, small_recipe("yolov5"), out=out, epochs=5, patience=2, log=lines.append, **TINY
    )
    assert len(history) == 4 and "Epoch 2 was the best" in lines[-1]

    def epochs_behind(path):
        return len(RunFolder(out).restore(ak.load_run(out).detector, path)[1].history)

    assert (epochs_behind(out / "best.safetensors"), epochs_behind(out / "weights.safetensors")) == (2, 4)
    opened, best, last = (
        ak.load_model(out / name).detector.head.levels[0][1].bias
        for name in ("", "best.safetensors", "weights.safetensors")
    )
    assert torch.equal(opened, best) and not torch.equal(opened, last)

    assert len(ak.train(shapes, out=out, resume=True)) == 4
    history = ak.train(shapes, out=out, resume=True, epochs=6)
    assert [row["epoch"] for row in history] == [1, 2, 3, 4, 5, 6]
    assert history[4]["learning_rate"] == 5e-3  # The schedule starts again.
    assert not (out / "best.safetensors").exists() and epochs_behind(None) == 6
    assert {"batch.jpg", "validation.jpg"} < {path.name for path in out.iterdir()}
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    logged = events.EventAccumulator(str(out / "tensorboard")).Reload().Scalars("validation/AP")
    by_epoch = {event.step: round(event.value, 2) for event in logged}
    assert by_epoch == {1: 0.1, 2: 0.4, 3: 0.3, 4: 0.2, 5: 0.35, 6: 0.5}


def test_changed_data_is_named_and_can_be_accepted(shapes, tmp_path):
    data, out = tmp_path / "yolo", tmp_path / "run"
    command("convert", shapes, "--to", "yolo", "--out", data)

    def interrupt(line):
        if line.startswith("Epoch 1"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ak.train(data, "yolov5", out=out, image_size=64, format="yolo", epochs=2, log=interrupt, **TINY)
    (data / "images/train/1.png").unlink()
    (data / "labels/train/2.txt").write_text("")
    with pytest.raises(
        ak.AnchorkitError, match=r"1 image gone.*1\.png.*1 image with other boxes.*accept_changes=True"
    ):
        ak.train(data, out=out, resume=True)
    assert len(ak.train(data, out=out, resume=True, accept_changes=True)) == 2


def test_a_second_training_in_the_folder_is_refused(shapes, tmp_path):
    out, refusals = tmp_path / "run", []
    out.mkdir()
    (out / ".anchorkit-0123.tmp").write_text("left by a kill")

    def start_another(line):
        if line.startswith("Training on"):
            refusals.extend(
                command("train", shapes, "--out", out, *more).error for more in ([], ["--resume"])
            )

    ak.train(shapes, small_recipe("yolov5"), out=out, epochs=1, log=start_another, **TINY)
    assert len(refusals) == 2 and all("another training is running" in line for line in refusals)
    assert not list(out.glob("*.tmp"))


def test_running_out_of_memory_gets_advice_and_frees_the_folder(shapes, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ak.Recipe, "loss", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
        with pytest.raises(ak.AnchorkitError, match=r"ran out of memory.*batch_size"):
            ak.train(shapes, small_recipe("yolov5"), out=tmp_path / "run", **TINY)
    assert RunFolder(tmp_path / "run").stage == "none"

    with monkeypatch.context() as patch:  # as when the system kills the process instead
        patch.setattr(ak.Recipe, "loss", lambda *_, **__: sys.exit())
        with pytest.raises(SystemExit):
            ak.train(shapes, small_recipe("yolov5"), out=tmp_path / "run", **TINY)
    assert len(ak.train(shapes, small_recipe("yolov3"), out=tmp_path / "run", epochs=1, **TINY)) == 1
