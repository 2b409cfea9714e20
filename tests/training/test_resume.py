"""What a resumed or fine-tuned run keeps, and what it refuses."""

import json
import shutil

import numpy as np
import pytest
from support.shapes import micro_settings, small_recipe, write_shapes

import anchorkit as ak
from anchorkit.runs.folder import RunFolder
from anchorkit.training import loop
from anchorkit.training.resume import RunMismatch
from anchorkit.training.train import train_until

pytestmark = pytest.mark.filterwarnings("ignore:These anchors suit the data badly")
RECIPE = small_recipe("yolov5")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A dataset of 20 images with no split, and a run on it."""
    folder = tmp_path_factory.mktemp("first")
    data = write_shapes(folder / "photos", 20)
    ak.train(data, RECIPE, out=folder / "run", **micro_settings(batch_size=20))
    return data, folder / "run"


def held_out(run, data):
    dataset = ak.read_dataset(data)
    return set(np.array(dataset.image_names)[~ak.load_run(run).trained_on(dataset)].tolist())


@pytest.mark.slow
def test_fine_tuning_validates_on_no_image_that_its_source_trained_on(first, tmp_path):
    data, source = first
    ak.train(data, weights=source, out=tmp_path / "same", seed=1, epochs=1, batch_size=20)
    assert held_out(tmp_path / "same", data) == held_out(source, data) != set()
    other = write_shapes(tmp_path / "other", seed=1)
    ak.train(other, weights=source, out=tmp_path / "other-run", epochs=1)
    assert held_out(tmp_path / "other-run", data) == held_out(source, data)


def test_resuming_goes_by_the_content_of_the_starting_weights(first, tmp_path):
    data, source = first
    start = shutil.copytree(source, tmp_path / "start")
    out = tmp_path / "run"
    history = ak.train(data, weights=start, out=out, epochs=1, batch_size=20)
    assert ak.train(data, weights=source, out=out, resume=True) == history
    shutil.copy(out / "weights.safetensors", start)
    with pytest.raises(RunMismatch, match="holds other weights"):
        ak.train(data, weights=start, out=out, resume=True)
    with pytest.raises(RunMismatch, match=r"not from missing\.pt"):
        ak.train(data, weights="missing.pt", out=out, resume=True)


def test_a_moved_dataset_resumes_but_a_changed_image_is_named(first, tmp_path):
    data, source = first
    moved = shutil.copytree(data.parent, tmp_path / "moved")
    out = shutil.copytree(source, tmp_path / "run")
    assert len(ak.train(moved, out=out, resume=True)) == 1
    shutil.copy(write_shapes(tmp_path / "other", 1, seed=1).with_name("1.png"), moved)
    with pytest.raises(RunMismatch, match=r"started: 1 image whose file has changed \('1.png'\)"):
        ak.train(moved, out=out, resume=True)


def test_after_the_validation_labels_change_earlier_epochs_cannot_be_best(tmp_path, monkeypatch):
    scores = iter([0.9, 0.3, 0.2])
    monkeypatch.setattr(
        loop, "validation_metrics", lambda *_: dict.fromkeys(["AP", "AP50", "AP75"], next(scores))
    )
    data, folder = tmp_path / "data", RunFolder(tmp_path / "run")
    write_shapes(data / "train")
    labels = write_shapes(data / "val", 2, seed=1)
    steps = []
    settings = micro_settings(epochs=3, batch_size=2)
    train_until(
        loop.Pause(1), data, RECIPE, out=folder.path, on_step=lambda *both: steps.append(both), **settings
    )
    assert steps == [(1, 2), (2, 2)]

    document = json.loads(labels.read_text())
    document["annotations"][0]["bbox"] = [10, 10, 40, 40]
    labels.write_text(json.dumps(document))
    with pytest.raises(RunMismatch, match="1 image with other boxes"):
        ak.train(data, out=folder.path, resume=True)
    ak.train(data, out=folder.path, resume=True, accept_changes=True)
    assert len(folder.read_state(folder.default_weights()).history) == 2


@pytest.mark.parametrize(("given", "cap"), [({}, 300), ({"max_detections": 100}, 100)])
def test_validations_cap_holds_the_most_crowded_image(shapes, tmp_path, monkeypatch, given, cap):
    document = json.loads(shapes.read_text())
    crowd = {"image_id": 1, "category_id": 3}
    document["annotations"] += [
        crowd | {"id": 100 + n, "bbox": [8 * (n % 15), 6 * (n // 15), 5, 5]} for n in range(225)
    ]
    shapes.write_text(json.dumps(document))
    real, caps, lines = loop.detect_for_validation, [], []
    monkeypatch.setattr(
        loop, "detect_for_validation", lambda *all: caps.append(all[3].max_detections) or real(*all)
    )
    ak.train(shapes, RECIPE, out=tmp_path / "run", log=lines.append, **micro_settings(**given))
    assert caps == [cap]
    assert f"Validation keeps up to {cap} detections per image." in lines
