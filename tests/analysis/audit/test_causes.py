import numpy as np
import pytest
from support.audits import one_image

import anchorkit as ak


def causes(dataset, name="retinanet", **keywords):
    return ak.audit(dataset, ak.preset(name, **keywords), advice=False).causes.tolist()


@pytest.mark.parametrize(
    ("name", "width", "height", "cause"),
    [
        ("retinanet", 10, 10, "too-small"),
        ("retinanet", 8, 240, "aspect"),
        ("retinanet", 64, 64, ""),
        ("faster-rcnn", 91, 91, "between-sizes"),  # twice the area of 64², and half that of 128²
        ("faster-rcnn", 780, 780, "too-large"),
        ("ssd300", 20, 20, "too-small"),
        ("yolov3", 4, 4, "too-small"),
        ("yolov4", 400, 8, "aspect"),
        ("yolov5", 2, 2, "too-small"),
        ("yolov5", 500, 6, "aspect"),
    ],
)
def test_causes_in_a_boxs_own_shape(name, width, height, cause):
    assert causes(one_image([10, 10, 10 + width, 10 + height]), name) == [cause]


def test_anchors_that_fit_every_shape_lose_to_the_stride():
    corners = np.random.default_rng(0).uniform(0, 790, (200, 2))
    recipe = ak.preset("retinanet", sizes=[6], ratios=[1], strides=[8])
    audit = ak.audit(one_image(*np.hstack([corners, corners + 6])), recipe, advice=False)

    # IoU ≥ 0.5 needs (6 − |dx|)(6 − |dy|) ≥ 24, which holds on 4 · (12 − 24 ln 1.5) / 64 = 14% of a cell.
    assert audit.covered / 200 == pytest.approx(0.14, abs=0.05)
    assert audit.shape_iou.min() > 0.999
    assert (audit.causes == "stride").sum() >= 0.98 * (200 - audit.covered)


@pytest.mark.parametrize("name", ["retinanet", "retinanet-torchvision"])
def test_a_small_box_inside_a_larger_one_is_missed_unless_guaranteed(name):
    dataset = one_image([112, 112, 120, 120], [100, 100, 132, 132])
    audit = ak.audit(dataset, name, advice=False)
    assert audit.verdicts.tolist() == ["missed", "covered"]
    assert (audit.causes[0], audit.neighbours[0]) == ("neighbour", 1)
    assert audit.to_dict()["missed_examples"][0]["neighbour"] == "boxes[0], row 1"

    guaranteed = ak.audit(dataset, ak.preset(name, guarantee=True), advice=False)
    assert (guaranteed.verdicts[0], guaranteed.causes[0]) == ("fallback", "too-small")


def test_a_neighbour_is_not_blamed_for_an_anchor_that_the_box_could_never_have():
    dataset = one_image([112, 112, 120, 120], [100, 100, 132, 132])
    assert causes(dataset, promotion="none") == ["too-small", ""]


@pytest.mark.parametrize("assigner", [ak.IoUAssigner(), ak.ATSSAssigner(), ak.WassersteinAssigner()])
def test_the_second_of_two_identical_boxes_loses_to_the_first(assigner):
    dataset = one_image([400, 400, 500, 500], [100, 100, 164, 164], [100, 100, 164, 164])
    audit = ak.audit(dataset, ak.preset("retinanet", assigner=assigner), advice=False)
    assert audit.verdicts.tolist() == ["covered", "covered", "missed"]
    assert audit.neighbours.tolist() == [-1, -1, 1]


def test_atss_misses_a_box_that_holds_no_anchors_centre():
    assert causes(one_image([97, 97, 103, 103]), assigner=ak.ATSSAssigner()) == ["too-small"]


@pytest.mark.parametrize(("before_matching", "verdict"), [(True, "fallback"), (False, "missed")])
def test_the_border_rule(before_matching, verdict):
    # Half of the corner's 128 × 128 anchor is outside the image, and this box is that anchor.
    dataset = one_image([-64, 256, 64, 384])
    recipe = ak.preset("faster-rcnn", border=ak.Border(before_matching=before_matching))
    audit = ak.audit(dataset, recipe, advice=False)
    assert (audit.verdicts[0], audit.causes[0]) == (verdict, "border")
    assert audit.best_iou[0] < 0.7
    assert causes(dataset, "faster-rcnn") == [""]
