import dataclasses
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import anchorkit as ak
from anchorkit.inference.validate import average_precision, match_classes, scoring_recipe


def crowded_case(folder):
    """Return a COCO file of boxes of every size, with crowds and an unused class; and noisy detections."""
    rng = np.random.default_rng(0)
    annotations, rows = [], []
    for image, count in enumerate([0, 5, 30, 400]):
        for _ in range(count):
            box = np.concatenate([rng.integers(0, 300, 2), rng.integers(8, 160, 2)]).astype(float)
            label, crowd = int(rng.integers(2)), int(rng.random() < 0.03)
            record = {"bbox": box.tolist(), "area": box[2] * box[3], "iscrowd": crowd, "category_id": label}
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


@pytest.mark.parametrize("cap", [100, 300])
def test_ap_is_that_of_pycocotools(cap, tmp_path):
    file, rows = crowded_case(tmp_path)
    ours = average_precision(ak.read_dataset(file), rows, np.arange(3), {}, cap)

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


def test_no_detections_score_nought(shapes):
    assert average_precision(ak.read_dataset(shapes), np.zeros((0, 7)), np.arange(2), {}, 100)["AP"] == 0


def test_classes_are_matched_by_name(run, shapes):
    dataset = ak.read_dataset(shapes)
    reordered = dataclasses.replace(dataset, class_names=("green", "Blue", "RED"), labels=2 - dataset.labels)
    assert run.evaluate(reordered)["AP"] == run.evaluate(dataset)["AP"] == 1
    # Under swapped names a class's four confident detections are all wrong, so precision is at most 4 / 8.
    assert run.evaluate(dataclasses.replace(dataset, class_names=("blue", "red")))["AP"] < 0.5
    with pytest.warns(UserWarning, match="does not know 'cyan'"):
        assert match_classes(
            ["red", "blue"], [3, 7], dataclasses.replace(dataset, class_names=("cyan", "red"))
        ).tolist() == [1, -1]
    with pytest.raises(ak.AnchorkitError, match="matched by name"):
        run.evaluate(dataclasses.replace(dataset, class_names=("cat", "dog")))
    with pytest.warns(UserWarning, match="matched by order"):
        assert match_classes(["0", "1"], [0, 1], dataset).tolist() == [0, 1]
    assert match_classes(
        ["sofa", "dining table"], [0, 1], dataclasses.replace(dataset, class_names=("diningtable", "couch"))
    ).tolist() == [1, 0]


def test_a_larger_copy_is_scored_in_the_annotations_pixels_and_a_corrupt_one_is_skipped(run, shapes):
    dataset = ak.read_dataset(shapes)
    for path in dataset.image_paths:
        Image.open(path).resize((256, 192), Image.Resampling.NEAREST).save(path)
    dataset.image_paths[1].write_bytes(b"not a picture")
    with pytest.warns(UserWarning, match="2.png: cannot be opened"):
        scores = run.evaluate(dataset)
    assert (scores["images"], scores["AP50"]) == (3, 1)


@pytest.mark.parametrize("name", ak.presets())
def test_raising_the_cap_raises_every_cap_before_it(name):
    recipe = scoring_recipe(ak.preset(name), 50_000)
    caps = getattr(recipe.selector, "top_k", None), recipe.postprocess.max_candidates
    assert {*caps, recipe.postprocess.max_detections} <= {None, 50_000}
    assert (recipe.box_head or recipe).postprocess.max_detections == 50_000
