import numpy as np
import pytest
from support.results import detection, perfect, scattered, write_labels

import anchorkit as ak

CAT, DOG = 1, 2
BOX = CAT, 100, 100, 100, 100

# Each is an image's boxes and detections, and then what should come of them at a threshold of 0.5.
PLANTED = {
    "found": ([BOX], [(*BOX, 0.9)], ["found"], []),
    "at the threshold and at IoU 0.5": ([BOX], [(CAT, 100, 100, 100, 50, 0.5)], ["found"], []),
    "low-score": ([BOX], [(*BOX, 0.2)], ["low-score"], []),
    "wrong-class": ([BOX], [(DOG, *BOX[1:], 0.9)], ["wrong-class"], ["wrong-class"]),
    "misplaced": ([BOX], [(CAT, 150, 100, 100, 100, 0.9)], ["misplaced"], ["misplaced"]),  # IoU 1/3
    "merged": ([BOX, (CAT, 110, 100, 100, 100)], [(*BOX, 0.9)], ["found", "merged"], []),
    "capped": ([BOX], [(CAT, 500 + 50 * n, 500, 20, 20, 0.1) for n in range(4)], ["capped"], []),
    "nothing": ([BOX], [], ["nothing"], []),
    "duplicate": ([BOX], [(*BOX, 0.9), (*BOX, 0.8)], ["found"], ["duplicate"]),
    "background": ([BOX], [(CAT, 195, 100, 100, 100, 0.9)], ["nothing"], ["background"]),  # IoU 0.03
    "in a crowd": ([BOX, (CAT, 400, 400, 300, 300, 1)], [(CAT, 450, 450, 30, 30, 0.9)], ["nothing"], []),
    "faint and right, before sure and wrong": (
        [BOX],
        [(DOG, *BOX[1:], 0.9), (*BOX, 0.2)],
        ["low-score"],
        ["wrong-class"],
    ),
    "a neighbour's own detection is no attempt": (
        [BOX, (CAT, 160, 100, 100, 100)],
        [(*BOX, 0.9)],
        ["found", "nothing"],
        [],
    ),
}


def evaluated(tmp_path, cases):
    images = {image: boxes for image, (boxes, *_) in enumerate(cases)}
    results = [detection(image, *one) for image, (_, found, *_) in enumerate(cases) for one in found]
    labels = write_labels(tmp_path / "labels.json", images)
    return ak.evaluate(results, labels, score_threshold=0.5, max_detections=4)


@pytest.mark.filterwarnings("ignore:The results")
@pytest.mark.parametrize("name", PLANTED)
def test_a_planted_error_gets_its_reason(name, tmp_path):
    *_, outcomes, kinds = PLANTED[name]
    result = evaluated(tmp_path, [PLANTED[name]])
    assert result.table()["outcome"].tolist() == outcomes
    assert [kind for kind, count in result.false_detections.items() for _ in range(count)] == kinds


def test_many_planted_errors_are_counted_exactly(tmp_path):
    cases = [case for times, case in enumerate(PLANTED.values(), 1) for _ in range(times)]
    data = evaluated(tmp_path, cases).to_dict()
    outcomes, kinds = ([word for case in cases for word in case[part]] for part in (2, 3))
    assert data["found"] == outcomes.count("found")
    assert data["undetected"] == {reason: outcomes.count(reason) for reason in set(outcomes) - {"found"}}
    assert data["false_detections"] == {kind: kinds.count(kind) for kind in set(kinds)}
    assert data["recall"] == outcomes.count("found") / len(outcomes)
    assert data["confusions"] == [{"class": "cat", "taken_for": "dog", "count": kinds.count("wrong-class")}]


def test_the_threshold_is_that_of_best_f1(tmp_path):
    labels = write_labels(tmp_path / "labels.json", {image: [BOX] for image in range(4)})
    right = [detection(image, *BOX, score) for image, score in enumerate([0.9, 0.8, 0.6, 0.1])]
    wrong = [detection(0, CAT, 500, 500, 9, 9, score) for score in (0.7, 0.5, 0.4, 0.3)]
    data = ak.evaluate(right + wrong, labels).to_dict()
    # F1 is 2/5, 4/6, 4/7, 6/8, 6/9, 6/10, 6/11 and 8/12 as the threshold passes each.
    best = {"score_threshold": 0.6, "precision": 0.75, "recall": 0.75, "F1": 0.75}
    assert data["best_F1"] == data["by_class"]["cat"]["best_F1"] == best
    assert (data["found"], data["undetected"]["low-score"]) == (3, 1)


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
    assert (result.findings[0].kind == "anchors") == blamed == ("not the trouble" not in result.anchors)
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
    assert "not the trouble" in result.anchors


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
