import dataclasses
import json

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from support.results import detection, perfect, write_labels

import anchorkit as ak
from anchorkit.data import ANY_CLASS

pytestmark = pytest.mark.filterwarnings("ignore:The results")


def crowded_case(folder):
    """Return a COCO file with masks' areas, crowds and an unused class; and noisy detections."""
    rng = np.random.default_rng(0)
    annotations, rows = [], []
    for image, count in enumerate([0, 5, 30, 400]):
        for _ in range(count):
            box = np.concatenate([rng.integers(0, 300, 2), rng.integers(8, 160, 2)]).astype(float)
            label, crowd = int(rng.integers(2)), int(rng.random() < 0.03)
            record = {
                "bbox": box.tolist(),
                "area": box[2] * box[3] * rng.uniform(0.3, 1),
                "iscrowd": crowd,
                "category_id": label,
            }
            annotations.append({"id": len(annotations) + 1, "image_id": image, **record})
            for _ in range(rng.integers(3)):
                moved = box + rng.normal(0, 0.07, 4) * np.tile(box[2:], 2)
                rows.append([image, *moved, rng.random(), label if rng.random() < 0.9 else 2])
    images = [{"id": image, "file_name": f"{image}.jpg", "height": 500, "width": 500} for image in range(4)]
    categories = [{"id": label, "name": name} for label, name in enumerate("abc")]
    file = folder / "truth.json"
    file.write_text(
        json.dumps({"info": {}, "images": images, "annotations": annotations, "categories": categories})
    )
    return file, np.array([*rows, [0, 5, 5, 50, 50, 0.99, 0]])


@pytest.mark.slow
@pytest.mark.parametrize("cap", [100, 300])
def test_ap_is_that_of_pycocotools(cap, tmp_path):
    file, rows = crowded_case(tmp_path)
    results = [detection(int(image), int(label), *rest) for image, *rest, label in rows.tolist()]
    ours = ak.evaluate(results, file, max_detections=cap).metrics

    truth = COCO(file)
    peer = COCOeval(truth, truth.loadRes(rows), "bbox")
    peer.params.maxDets = [1, 10, cap]
    peer.evaluate()
    peer.accumulate()
    peer.summarize()
    precision = peer.eval["precision"][:, :, :, 0, 2]
    # Its summary's first figure exists only at a cap of 100.
    expected = [peer.stats[0] if cap == 100 else precision[:, :, :2].mean(), *peer.stats[[1, 2, 3, 4, 5, 8]]]
    keys = "AP", "AP50", "AP75", "AP_small", "AP_medium", "AP_large", "AR"
    assert [ours[key] for key in keys] == pytest.approx(expected, abs=1e-9)
    assert min(expected) > 0.05
    assert ours["per_class"]["b"]["AP"] == pytest.approx(precision[:, :, 1].mean(), abs=1e-9)
    assert ours["per_class"]["c"] == {"AP": None, "AP50": None, "AP75": None}


@pytest.mark.parametrize(
    ("given", "cap", "ap"), [(None, 300, 1), (100, 100, 45 / 101), (10**12, 10**12, 1), (10**30, 10**30, 1)]
)
def test_the_cap_rises_to_hold_the_most_crowded_image(given, cap, ap, tmp_path):
    images = {1: [(1, 20 * x, 20 * y, 15, 15) for x in range(15) for y in range(15)]}
    evaluation = ak.evaluate(
        perfect(images), write_labels(tmp_path / "labels.json", images), max_detections=given
    )
    assert (evaluation.to_dict()["max_detections"], evaluation.metrics["AP"]) == (cap, pytest.approx(ap))
    assert f"up to {cap:,} detections" in str(evaluation)


@pytest.mark.parametrize(("region_label", "ap"), [(ANY_CLASS, 1), (0, 0.75)])
def test_a_region_with_no_class_excuses_every_class(region_label, ap):
    boxes = [[10, 10, 50, 50], [100, 10, 140, 50], [200, 100, 300, 200]]
    dataset = ak.Dataset.from_arrays([boxes], (300, 400), [[0, 1, 0]], iscrowd=[[0, 0, 1]], image_names=["a"])
    dataset = dataclasses.replace(dataset, crowd_labels=np.array([region_label]))
    results = [detection("a", 0, 10, 10, 40, 40, 0.8), detection("a", 1, 100, 10, 40, 40, 0.8)]
    results += [detection("a", label, 220, 120, 30, 30, 0.9) for label in (0, 1)]
    assert ak.evaluate(results, dataset).metrics["AP"] == pytest.approx(ap)


def test_a_difficult_box_counts_neither_way():
    dataset = ak.Dataset.from_arrays([[[10, 10, 50, 50], [100, 10, 140, 50]]], (300, 400), image_names=["a"])
    dataset = dataclasses.replace(dataset, difficult=np.array([False, True]))
    easy = detection("a", 0, 10, 10, 40, 40, 0.8)
    difficult = detection("a", 0, 100, 10, 40, 40, 0.9)
    inside_it = detection("a", 0, 110, 20, 10, 10, 0.9)
    cases = [easy], [easy, difficult, difficult], [difficult], [easy, inside_it]
    evaluations = [ak.evaluate(results, dataset).to_dict() for results in cases]
    assert [data["AP"] for data in evaluations] == pytest.approx([1, 1, 0, 0.5])
    assert {data["boxes"] for data in evaluations} == {1}
