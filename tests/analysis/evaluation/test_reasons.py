import math

import pytest
from support.results import detection, write_labels

import anchorkit as ak

CAT, DOG = 1, 2
BOX = CAT, 100, 100, 100, 100


def far_away(count, score):
    return [(CAT, 500 + 20 * (n % 20), 500 + 20 * (n // 20), 10, 10, score) for n in range(count)]


# Each is an image's boxes and detections, and then what should come of them at a threshold of 0.5.
PLANTED = {
    "found": ([BOX], [(*BOX, 0.9)], ["found"], []),
    "at the threshold and at IoU 0.5": ([BOX], [(CAT, 100, 100, 100, 50, 0.5)], ["found"], []),
    "low-score": ([BOX], [(*BOX, 0.2)], ["low-score"], []),
    "wrong-class": ([BOX], [(DOG, *BOX[1:], 0.9)], ["wrong-class"], ["wrong-class"]),
    "misplaced": ([BOX], [(CAT, 150, 100, 100, 100, 0.9)], ["misplaced"], ["misplaced"]),  # IoU 1/3
    "merged": ([BOX, (CAT, 110, 100, 100, 100)], [(*BOX, 0.9)], ["found", "merged"], []),
    "capped": ([BOX], [*far_away(4, 0.9), (*BOX, 0.8)], ["capped"], ["background"] * 4),
    "full of unconfident detections": ([BOX], far_away(4, 0.1), ["nothing"], []),
    "what the cap cut off is elsewhere": ([BOX], far_away(5, 0.9), ["nothing"], ["background"] * 4),
    "nothing": ([BOX], [], ["nothing"], []),
    "duplicate": ([BOX], [(*BOX, 0.9), (*BOX, 0.8)], ["found"], ["duplicate"]),
    "background": ([BOX], [(CAT, 195, 100, 100, 100, 0.9)], ["nothing"], ["background"]),  # IoU 0.03
    "in a crowd": ([BOX, (CAT, 400, 400, 300, 300, 1)], [(CAT, 450, 450, 30, 30, 0.9)], ["nothing"], []),
    "unconfident and right comes before confident and wrong": (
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


@pytest.mark.parametrize(
    ("score", "threshold", "reason"),
    [(0.9, 0.5, "capped"), (0.2, 0.5, "nothing"), (0.001, 0, "nothing")],
    ids=["all confident", "a DETR's spare queries", "noise"],
)
def test_a_full_image_is_capped_only_if_its_weakest_detection_is_confident(
    score, threshold, reason, tmp_path
):
    labels = write_labels(tmp_path / "labels.json", {1: [BOX, (CAT, 300, 100, 100, 100)]})
    results = [detection(1, *one) for one in [(*BOX, 0.95), *far_away(99, score)]]
    evaluation = ak.evaluate(results, labels, score_threshold=threshold)
    assert evaluation.table()["outcome"].tolist() == ["found", reason]
    assert ("capped" in [finding.kind for finding in evaluation.findings]) == (reason == "capped")


@pytest.mark.parametrize(("lowest", "wrong"), [(0.001, 0), (0.25, 1)], ids=["validation", "in use"])
def test_runner_up_classes_that_a_validator_saved_are_not_errors(lowest, wrong, tmp_path):
    labels = write_labels(tmp_path / "labels.json", {1: [BOX]})
    results = [detection(1, *one) for one in [(*BOX, 0.9), (DOG, *BOX[1:], 0.8), *far_away(1, lowest)]]
    evaluation = ak.evaluate(results, labels, score_threshold=0.5)
    assert (evaluation.found, evaluation.false_detections["wrong-class"]) == (1, wrong)


SHIP = 200, 200, 120, 10, 0.5
# Each is a detection of the one ship, and then its outcome and its kind.
TURNED = {
    "the same rectangle, written another way": ((200, 200, 10, 120, 0.5 + 3 * math.pi / 2), "found", None),
    "a little askew": ((200, 200, 120, 10, 0.7), "wrong-angle", "wrong-angle"),  # IoU 0.26
    "across it": ((203, 201, 120, 10, 0.5 + math.pi / 2), "wrong-angle", "wrong-angle"),  # IoU 0.04
    "along it": (
        (200 + 60 * math.cos(0.5), 200 + 60 * math.sin(0.5), 120, 10, 0.5),
        "misplaced",
        "misplaced",
    ),
    "askew, and too short in any case": ((200, 200, 50, 10, 0.7), "misplaced", "misplaced"),
    "beside it, in its enclosing box": ((190, 218, 120, 10, 0.5), "nothing", "background"),
}


@pytest.mark.filterwarnings("ignore:The results")
@pytest.mark.parametrize("name", TURNED)
def test_a_detection_that_only_needs_turning_has_the_wrong_angle(name):
    box, outcome, kind = TURNED[name]
    dataset = ak.Dataset.from_arrays([[SHIP]], (400, 400), image_names=["a"])
    results = [{"image_id": "a", "category_id": 0, "rbox": box, "score": 0.9}]
    evaluation = ak.evaluate(results, dataset, score_threshold=0.5)
    assert evaluation.table()["outcome"].tolist() == [outcome]
    assert [name for name, count in evaluation.false_detections.items() if count] == ([kind] if kind else [])
    if outcome == "wrong-angle":
        assert [(finding.kind, finding.at_stake) for finding in evaluation.findings] == [("wrong-angle", 1)]
