import json

import pytest

from anchorkit.analysis.fitting.comparison import Arm, Comparison


def arm(name, *ap, diverged=()):
    return Arm(name, None, 1.0, 10, ap, ap, (), (), diverged=diverged)


@pytest.mark.parametrize(
    ("other", "winner", "words"),
    [
        # Student's t for 4 degrees is 2.776, and the difference's standard error is 0.01 × √(2 / 3).
        ((0.26, 0.27, 0.28), "a", 'a is best: it leads "b" by 3.0 mAP50-95'),
        ((0.27, 0.28, 0.29), None, 'No difference: a leads "b" by 2.0 mAP50-95'),
    ],
)
def test_a_lead_must_exceed_seed_noise(other, winner, words):
    comparison = Comparison((arm("b", *other), arm("a", 0.29, 0.30, 0.31)), ())
    assert comparison.to_dict()["winner"] == winner
    assert comparison.verdict == f"{words}, where seed noise explains up to 2.3."


def test_one_seed_decides_nothing():
    comparison = Comparison((arm("a", 0.9), arm("b", 0.1)), ())
    assert comparison.winner is None and comparison.verdict.startswith("Undecided")


def test_an_arm_that_diverged_with_any_seed_cannot_win():
    comparison = Comparison((arm("a", 0.9, diverged=(1,)), arm("b", diverged=(0, 1)), arm("c", 0.1, 0.2)), ())
    assert comparison.winner.name == "c" and comparison.verdict.endswith("Training diverged for a; b.")
    arms = json.loads(json.dumps(comparison.to_dict(), allow_nan=False))["arms"]
    assert [(one["AP"], one["diverged"]) for one in arms[:2]] == [(0.9, [1]), (None, [0, 1])]
