"""AP of oriented boxes, beside a plain evaluator on shapely's IoU and beside Ultralytics' own validator."""

import dataclasses

import numpy as np
import pytest
import torch
from shapely import affinity, box

import anchorkit as ak
from anchorkit.analysis.evaluation.ground_truth import GroundTruth
from anchorkit.analysis.evaluation.matching import match
from anchorkit.analysis.evaluation.precision import coco_metrics
from anchorkit.analysis.evaluation.probiou import probiou_metrics
from anchorkit.detections import Detections

CLASSES = 3


@pytest.fixture(scope="module")
def harbour():
    """Return crowded labels from squares to slivers, some of them difficult, and noisy detections."""
    random = np.random.default_rng(0)
    boxes, labels, parts = [], [], []
    for image, count in enumerate([0, 3, 25, 60]):
        long = random.uniform(15, 110, count)
        short = long / random.choice([1, 2, 4, 12], count)
        own = np.column_stack(
            [random.uniform(80, 200, (count, 2)), long, short, random.uniform(-4, 4, count)]
        )
        own[1::4] = own[0::4][: len(own[1::4])] + np.array(
            [2, 1, 0, 0, 0.05]
        )  # These compete for detections.
        boxes.append(own.astype(np.float32))
        labels.append(np.repeat(random.integers(CLASSES, size=count), 2)[:count])
        rows = np.repeat(np.arange(count), random.integers(4, size=count))
        found = own[rows] + random.normal(0, 0.06, (len(rows), 5)) * np.where(
            [1, 1, 1, 1, 0], own[rows, 3:4], 1
        )
        found[::3] = found[::3, [0, 1, 3, 2, 4]] + np.array([0, 0, 0, 0, np.pi / 2])  # the same rectangles
        found[::7, 4] += 0.8
        classes = np.where(random.random(len(rows)) < 0.9, labels[-1][rows], 0)
        parts.append(Detections.from_arrays(image, found, random.random(len(rows)), classes))
    parts.append(Detections.from_arrays(0, [[50, 50, 30, 10, 1]], [0.99], [1]))
    dataset = ak.Dataset.from_arrays(boxes, (300, 300), labels)
    difficult = random.random(len(dataset.boxes)) < 0.15
    return dataclasses.replace(dataset, difficult=difficult), Detections.concatenate(parts)


def polygon(x, y, width, height, angle):
    upright = box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return affinity.rotate(upright, angle, use_radians=True)


def plain_ap(dataset, detections, label):
    """Return one class's AP at each of COCO's thresholds. A detection on a difficult box does not count."""
    rows = np.flatnonzero(dataset.labels == label).tolist()
    labelled = {row: polygon(*dataset.oriented_boxes[row].tolist()) for row in rows}
    own = detections[detections.labels == label]
    overlaps = []
    for index in np.argsort(-own.scores):
        shape = polygon(*own.oriented_boxes[index])
        near = (row for row in rows if dataset.box_images[row] == own.images[index])
        overlaps.append({row: (shape & labelled[row]).area / (shape | labelled[row]).area for row in near})

    aps = []
    for threshold in np.linspace(0.5, 0.95, 10):
        free = {row for row in rows if not dataset.difficult[row]}
        total = len(free)
        hits = []
        for ious in overlaps:
            close = [row for row in ious if ious[row] >= threshold]
            if free.intersection(close):
                free.remove(max(free.intersection(close), key=ious.get))
                hits.append(1)
            elif not dataset.difficult[close].any():
                hits.append(0)
        recall, precision = np.cumsum(hits) / total, np.cumsum(hits) / np.arange(1, len(hits) + 1)
        aps.append(np.mean([precision[recall >= level].max(initial=0) for level in np.linspace(0, 1, 101)]))
    return aps


def test_ap_is_that_of_a_plain_evaluator_on_shapelys_iou(harbour):
    dataset, detections = harbour
    truth = GroundTruth.of(dataset)
    ours = coco_metrics(truth.dataset, match(truth, detections, 1000), np.arange(CLASSES))
    expected = np.array([plain_ap(dataset, detections, label) for label in range(CLASSES)])
    assert 0.1 < expected.mean() < 0.6
    assert ours["AP"] == pytest.approx(expected.mean(), abs=1e-9)
    assert ours["AP50"] == pytest.approx(expected[:, 0].mean(), abs=1e-9)
    assert [each["AP"] for each in ours["per_class"].values()] == pytest.approx(
        expected.mean(axis=1), abs=1e-9
    )


@pytest.mark.slow
def test_the_probiou_figures_are_those_of_ultralytics_validator(harbour, tmp_path):
    obb = pytest.importorskip("ultralytics.models.yolo.obb")
    from ultralytics.utils.metrics import ap_per_class

    dataset, detections = harbour
    validator = obb.OBBValidator(save_dir=tmp_path)
    ranked = detections.top(1000)
    hits = []
    for image in range(len(dataset)):
        own, rows = ranked[ranked.images == image], dataset.box_images == image
        found = {"bboxes": torch.tensor(own.oriented_boxes).float(), "cls": torch.tensor(own.labels)}
        labels = {
            "bboxes": torch.tensor(dataset.oriented_boxes[rows]),
            "cls": torch.tensor(dataset.labels[rows]),
        }
        hits.append(validator._process_batch(found, labels)["tp"])
    expected = ap_per_class(np.concatenate(hits), ranked.scores, ranked.labels, dataset.labels)[5]
    assert probiou_metrics(dataset, detections) == pytest.approx(
        {"AP_probiou": expected.mean(), "AP50_probiou": expected[:, 0].mean()}, abs=1e-6
    )


def test_a_square_turned_by_45_degrees_is_perfect_only_by_probiou():
    dataset = ak.Dataset.from_arrays([[[50, 50, 40, 40, 0]]], (100, 100))
    turned = Detections.from_arrays(0, [[50, 50, 40, 40, np.pi / 4]], [0.9], [0])
    metrics = coco_metrics(dataset, match(GroundTruth.of(dataset), turned, 100), np.arange(1))
    assert metrics["AP"] == pytest.approx(0.5)  # An IoU of 0.707 passes five of the ten thresholds.
    assert probiou_metrics(dataset, turned) == pytest.approx({"AP_probiou": 0.995, "AP50_probiou": 0.995})
    assert probiou_metrics(dataset, turned.upright()) == {}


def test_an_ignore_region_excuses_by_the_share_of_the_oriented_box():
    dataset = ak.Dataset.from_arrays(
        [[[20, 20, 20, 10, 0], [150, 150, 60, 60, 0]]], (300, 300), iscrowd=[[0, 1]]
    )
    # The region holds 85 px of the first diagonal's 140, though only 36% of its enclosing box.
    found = [[150, 150, 140, 2, np.pi / 4], [150, 150, 180, 2, np.pi / 4]]
    matched = match(GroundTruth.of(dataset), Detections.from_arrays(0, found, [0.9, 0.8], [0, 0]), 100)
    assert matched.states_at_50.tolist() == [-1, 0]
