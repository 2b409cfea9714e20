import numpy as np
import pytest
from support.results import perfect, scattered, write_labels

import anchorkit as ak
from anchorkit.analysis.evaluation import bootstrap
from anchorkit.analysis.evaluation.ground_truth import GroundTruth
from anchorkit.analysis.evaluation.matching import match
from anchorkit.analysis.evaluation.precision import mean_ap
from anchorkit.detections import Detections

CAT = 1
BOX = CAT, 100, 100, 100, 100


@pytest.mark.slow
def test_against_counts_the_boxes_gained_and_lost(tmp_path):
    images = scattered()
    labels, every = write_labels(tmp_path / "labels.json", images), perfect(images)
    better, worse = every[3:], [one for number, one in enumerate(every) if number < 3 or number % 2]
    result = ak.evaluate(better, labels, against=worse)
    change = result.to_dict()["against"]
    assert (change["gained"], change["lost"]) == (88, 3)
    assert sum(row["gained"] for row in change["by_class"].values()) == 88
    aps = [ak.evaluate(results, labels).to_dict()["AP"] for results in (better, worse)]
    assert change["change"] == aps[0] - aps[1]
    assert 0 < change["interval"][0] < change["change"] < change["interval"][1]
    assert not change["within_noise"] and "seeds" in change["note"]


def test_a_difference_in_one_image_is_within_noise(tmp_path):
    images = scattered()
    every = perfect(images)
    change = ak.evaluate(every, write_labels(tmp_path / "labels.json", images), against=every[6:]).to_dict()
    assert change["against"]["within_noise"] and "within noise" in change["against"]["verdict"]


def test_the_interval_is_that_of_a_share_of_the_images(tmp_path):
    images = {image: [BOX] for image in range(400)}
    every = perfect(images)
    result = ak.evaluate(every, write_labels(tmp_path / "labels.json", images), against=every[:240])
    # AP is the recall here, and so binomial.
    expected = 0.4 + 1.96 * np.sqrt(0.4 * 0.6 / 400) * np.array([-1, 1])
    assert result.to_dict()["against"]["interval"] == pytest.approx(expected, abs=0.015)


def test_a_resampled_ap_is_that_of_the_repeated_images():
    random = np.random.default_rng(0)
    corners = random.uniform(0, 60, (12, 5, 2))
    boxes = np.concatenate([corners, corners + random.uniform(20, 40, corners.shape)], axis=2)
    labels = random.integers(3, size=(12, 5))
    found = np.repeat(boxes, 2, axis=1) + random.normal(0, 3, (12, 10, 4))
    scores = random.random((12, 10))

    def matched(images):
        truth = GroundTruth.of(ak.Dataset.from_arrays(boxes[images], (100, 100), labels[images]))
        columns = found[images], scores[images].ravel(), np.repeat(labels[images], 2)
        return truth.dataset, match(truth, Detections.from_arrays(np.repeat(range(12), 10), *columns), 100)

    dataset, once = matched(np.arange(12))
    drawn = random.integers(12, size=12)
    repeats = np.bincount(drawn, minlength=12)
    box_counts = np.bincount(dataset.labels, repeats[dataset.box_images])
    resampled = bootstrap._resampled_ap(bootstrap._ranked(dataset, once), repeats, box_counts)
    assert 0.1 < resampled == pytest.approx(mean_ap(*matched(drawn)).AP)
