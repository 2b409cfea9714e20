import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image
from support.shapes import TINY, small_recipe, write_shapes

import anchorkit as ak
from anchorkit.detections import Detections
from anchorkit.inference.detect import DetectOptions
from anchorkit.inference.validate import detect_for_validation, validation_metrics
from anchorkit.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:The model was trained on")


def test_validation_gives_the_ap_that_evaluate_gives(run, tmp_path):
    dataset = ak.read_dataset(write_shapes(tmp_path, count=6, seed=5))
    options = DetectOptions(max_detections=100, for_evaluation=True)
    detections, unreadable = detect_for_validation(run.detector, dataset, range(6), options, torch.float32)
    metrics = validation_metrics(dataset, detections, unreadable, 100)
    assert 0 < metrics["AP"] < 1
    assert metrics == ak.evaluate(run, dataset, advice=False).metrics == ak.evaluate(run, dataset).metrics
    assert validation_metrics(dataset, Detections.concatenate([]), {}, 100)["AP"] == 0


def test_classes_are_matched_by_name(run, shapes):
    dataset = ak.read_dataset(shapes)

    def ap(**changes):
        return ak.evaluate(run, dataclasses.replace(dataset, **changes), advice=False).metrics["AP"]

    assert ap(class_names=("green", "Blue", "RED"), labels=2 - dataset.labels) == ap() == 1
    # Under swapped names a class's four confident detections are all wrong, so precision is at most 4 / 8.
    assert ap(class_names=("blue", "red")) < 0.5
    with pytest.warns(UserWarning, match="does not know 'cyan'"):
        assert ap(class_names=("red", "cyan")) == 1
    with pytest.raises(ak.AnchorkitError, match="matched by name"):
        ap(class_names=("cat", "dog"))


def test_a_larger_copy_is_scored_in_the_annotations_pixels_and_a_corrupt_one_is_skipped(run, shapes):
    dataset = ak.read_dataset(shapes)
    for path in dataset.image_paths:
        Image.open(path).resize((256, 192), Image.Resampling.NEAREST).save(path)
    dataset.image_paths[1].write_bytes(b"not a picture")
    with pytest.warns(UserWarning, match="Skipping an image.*2.png"):
        scores = run.evaluate(dataset)
    assert (scores["images"], scores["AP50"]) == (3, 1)


def test_raising_the_cap_raises_every_cap_before_it():
    for name in ak.presets():
        recipe = DetectOptions(max_detections=50_000, for_evaluation=True).applied_to(ak.preset(name))
        caps = getattr(recipe.selector, "top_k", None), recipe.postprocess.max_candidates
        assert {*caps, recipe.postprocess.max_detections} <= {None, 50_000}
        assert (recipe.box_head or recipe).postprocess.max_detections == 50_000


class OneAnchor(torch.nn.Module):
    """A YOLOv8 head whose first anchor covers a 64 px image, and is confident of both classes."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Parameter(torch.tensor([3.0, 2.0]))

    def forward(self, images):
        anchors = sum(images.shape[2] * images.shape[3] // stride**2 for stride in (8, 16, 32))
        logits = torch.full((len(images), anchors, 2), -20.0)
        logits[:, 0] = self.first
        return ak.Predictions(logits, torch.zeros(len(images), anchors, 64))


@pytest.fixture
def two_guesses(tmp_path):
    """Return that model, and two images whose one box is of its best and of its runner-up class."""
    detector = ak.Detector(ak.preset("yolov8", num_classes=2, image_size=64), network=OneAnchor())
    Image.new("RGB", (64, 64)).save(tmp_path / "a.png")
    dataset = ak.Dataset.from_arrays(
        [[[0, 0, 64, 64]]] * 2, (64, 64), [[0], [1]], class_names="ab", image_paths=[tmp_path / "a.png"] * 2
    )
    return ak.Run(detector.eval(), ("a", "b"), (0, 1), Settings()), dataset


def test_ap_counts_runner_up_classes_and_the_errors_do_not(two_guesses):
    evaluation = ak.evaluate(*two_guesses, score_threshold=0.5)
    assert evaluation.metrics["per_class"]["b"]["AP"] == 0.5
    assert evaluation.table()["outcome"].tolist() == ["found", "wrong-class"]
    assert evaluation.to_dict()["confusions"] == [{"class": "b", "taken_for": "a", "count": 1}]


def test_a_model_that_merges_classes_is_scored_on_all_boxes_and_so_is_its_rival(two_guesses):
    model, dataset = two_guesses
    detector = ak.Detector(ak.preset("yolov8", num_classes=1, image_size=64), network=OneAnchor())
    detector.network.forward = lambda images, both=detector.network.forward: ak.Predictions(
        both(images).logits[..., :1], both(images).deltas
    )
    merging = ak.Run(detector.eval(), ("item",), (0,), Settings(), merges_classes=True)
    data = ak.evaluate(merging, dataset, against=model).to_dict()
    assert (list(data["per_class"]), data["boxes"], data["AP"], data["against"]["AP"]) == (["item"], 2, 1, 1)


def test_a_gain_that_is_found_on_a_sample_is_measured_on_every_image(run, tmp_path, monkeypatch):
    monkeypatch.setattr("anchorkit.inference.nms_sweep._SAMPLE_IMAGES", 4)
    dataset = ak.read_dataset(write_shapes(tmp_path, count=12, seed=5))
    data = ak.evaluate(run, dataset, max_detections=1).to_dict()
    [finding] = (one for one in data["findings"] if one["kind"] == "capped")
    raised = ak.evaluate(run, dataset, max_detections=100, advice=False).metrics["AP50"]
    assert data["limits"]["images"] == 4
    assert finding["measured"] == pytest.approx(raised - data["AP50"], abs=1e-6)
    assert np.isclose(finding["at_stake"], finding["measured"])


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    """Return 20 images with no split, and a run that has trained on 17 of them."""
    folder = tmp_path_factory.mktemp("unsplit")
    labels = write_shapes(folder / "shapes", count=20)
    ak.train(labels, small_recipe("retinanet"), out=folder / "run", epochs=1, **TINY)
    return labels, folder / "run"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The results")
def test_a_run_is_scored_only_on_images_that_it_was_not_trained_on(unsplit, run):
    labels, folder = unsplit
    dataset = ak.read_dataset(labels)
    reversed_dataset = dataset.subset(np.arange(20)[::-1])
    for source, data, against in [
        (folder, labels, None),
        (folder, reversed_dataset, run),
        ([], labels, folder),
    ]:
        evaluation = ak.evaluate(source, data, against=against, advice=False)
        assert [evaluation.to_dict()[key] for key in ("images", "left_out", "trained_on")] == [3, 17, 0]
        assert "on 3 held-out images" in str(evaluation)
    with pytest.warns(UserWarning, match="trained on 17 of the 20"):
        assert "17 of which" in str(ak.evaluate(folder, labels, split="all", advice=False))
    without_record = ak.load_model(ak.load_run(folder).predict, names=dataset.class_names)
    assert "may include the model's training images" in str(ak.evaluate(without_record, labels))


def test_a_function_is_scored_like_results_and_nothing_asks_for_its_anchors(shapes):
    dataset = ak.read_dataset(shapes)
    answers = iter(np.split(np.arange(8), 4))

    def function(images):
        rows = [next(answers)[:1] for _ in images]
        return [{"boxes": dataset.boxes[row], "scores": [0.9], "labels": dataset.labels[row]} for row in rows]

    evaluation = ak.evaluate(ak.load_model(function, names=dataset.class_names), dataset)
    assert (evaluation.found, evaluation.undetected["nothing"], evaluation.anchors) == (4, 4, "")
    assert not any(
        word in evaluation._repr_html_() + str(evaluation) for word in ("recipe", "anchorkit train")
    )


def test_a_huge_cap_changes_nothing(run, shapes):
    assert run.evaluate(shapes, max_detections=10**12)["AP"] == 1
