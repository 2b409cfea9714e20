import pytest
from support.results import detection, perfect, scattered, write_labels

import anchorkit as ak

CAT = 1
BOX = CAT, 100, 100, 100, 100


def test_findings_are_ranked_by_the_ap_at_stake(tmp_path):
    images = {image: [BOX] for image in range(100)}
    results = [detection(image, *BOX) for image in range(60)]
    results += [detection(image, CAT, 150, 100, 100, 100, 0.8) for image in range(60, 70)]
    findings = ak.evaluate(results, write_labels(tmp_path / "labels.json", images)).findings
    assert [finding.kind for finding in findings] == ["nothing", "misplaced"]
    assert [finding.at_stake for finding in findings] == pytest.approx([30 / 101, 10 / 101], abs=0.011)
    assert all(finding.command.startswith("anchorkit ") for finding in findings)


def thin_and_square():
    """Boxes of one area: RetinaNet's anchors cover the squares, and not the thin ones."""
    return {image: [(CAT, 100, 100, 64, 64), (CAT, 300, 500, 256, 16)] for image in range(40)}


@pytest.mark.parametrize(("missed", "blamed"), [("thin", True), ("both", False), ("square", False)])
def test_anchors_are_blamed_only_where_covered_boxes_of_the_size_fare_better(missed, blamed, tmp_path):
    lost = {"thin": lambda n: n % 2 and n > 20, "both": lambda n: n > 40, "square": lambda n: not n % 2}[
        missed
    ]
    results = [one for number, one in enumerate(perfect(thin_and_square())) if not lost(number)]
    labels = write_labels(tmp_path / "labels.json", thin_and_square())
    result = ak.evaluate(results, labels, recipe="retinanet", image_size=1000)
    assert (result.findings[0].kind == "anchors") == blamed == ("not the cause" not in result.anchors)
    assert result.to_dict()["by_verdict"]["covered"]["boxes"] == 40


def test_small_boxes_that_are_found_as_seldom_when_covered_do_not_blame_the_anchors(tmp_path):
    boxes = [(CAT, 100, 100, 32, 32), (CAT, 300, 100, 128, 8), (CAT, 500, 500, 256, 256)]
    images = dict.fromkeys(range(40), boxes)
    results = [one for one in perfect(images) if one["bbox"][3] > 32 or one["image_id"] < 10]
    result = ak.evaluate(
        results, write_labels(tmp_path / "labels.json", images), recipe="retinanet", image_size=1000
    )
    recalls = {name: row["recall"] for name, row in result.to_dict()["by_verdict"].items()}
    assert recalls == {"covered": 50 / 80, "fallback": 10 / 40}
    assert "not the cause" in result.anchors


def test_a_report_that_asks_for_a_finer_level_does_not_clear_the_anchor_points(tmp_path):
    images = {image: [BOX, (CAT, 401, 401, 6, 6)] for image in range(20)}
    results = [detection(image, *BOX) for image in images]
    labels = write_labels(tmp_path / "labels.json", images)
    evaluation = ak.evaluate(results, labels, recipe="yolov8", image_size=992)
    [finding] = evaluation.findings
    assert (finding.kind, finding.measured) == ("tiny", None)
    assert "not the cause" not in str(evaluation)
    assert "P2 level" in str(evaluation) and "evaluation.save_report(" in str(evaluation)


def test_the_gain_of_a_higher_cap_is_measured_and_not_its_upper_bound(tmp_path):
    boxes = [(CAT, 30 * x, 30 * y, 20, 20) for x in range(15) for y in range(15)]
    labels = write_labels(tmp_path / "labels.json", {1: boxes})
    results = [detection(1, *box, 0.9) for box in boxes[:135]]
    [finding] = (one for one in ak.evaluate(results, labels, max_detections=100).findings if one.measured)
    # Recall goes from 100 / 225 to 135 / 225, which is from 45 to 61 of COCO's 101 points.
    assert (finding.kind, finding.measured) == ("capped", pytest.approx(16 / 101))
    assert not any(one.measured for one in ak.evaluate(results, labels, max_detections=300).findings)


def test_advice_on_the_threshold_is_about_f1_and_ends_after_one_step(tmp_path):
    images = scattered()
    labels = write_labels(tmp_path / "labels.json", images)
    results = [one | {"score": 0.3 + number / 400} for number, one in enumerate(perfect(images))]
    evaluation = ak.evaluate(results, labels, score_threshold=0.6)
    [finding] = evaluation.findings
    assert (finding.kind, finding.at_stake, finding.measured) == ("threshold", 0, 0)
    assert "ak.evaluate(results, data, score_threshold=0.3)" in str(evaluation)
    assert ak.evaluate(results, labels, score_threshold=0.3).findings == []


def test_results_get_one_direction_for_nms_and_no_guess_about_their_input_size(tmp_path):
    images = {image: [BOX, (CAT, 110, 100, 100, 100), (CAT, 500, 500, 50, 50)] for image in range(20)}
    results = [detection(image, *BOX, 0.5) for image in images]
    results += [detection(image, CAT, 500, 500, 50, 50, score) for image in range(10) for score in (0.9, 0.8)]
    results += [detection(image, CAT, 525, 500, 50, 50) for image in range(10, 20)]
    evaluation = ak.evaluate(results, write_labels(tmp_path / "labels.json", images))
    assert {"merged", "duplicate", "misplaced"} <= {finding.kind for finding in evaluation.findings}
    text = str(evaluation)
    assert "higher IoU threshold" in text and "lower IoU threshold" not in text
    assert not any(word in text for word in ("input", "pixels", "stride", "resize"))
