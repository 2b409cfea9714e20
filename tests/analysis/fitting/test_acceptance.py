import numpy as np
import pytest
from support.fit_data import lognormal_sides, scattered

from anchorkit.analysis.fitting.acceptance import Matches, is_better
from anchorkit.analysis.fitting.holdout import divide
from anchorkit.analysis.statistics import paired_gain


def test_one_box_an_image_gives_students_paired_interval():
    # Student's sleep data: a mean difference of 1.58, with the 95% interval 0.700 to 2.460.
    differences = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])
    assert paired_gain(np.zeros(10), differences, np.arange(10)) == pytest.approx((1.58, 0.880), abs=2e-3)


def test_a_gain_on_one_crowded_image_is_noise():
    images = np.repeat(np.arange(10), 100)
    rows, nothing = np.arange(1000), np.zeros(1000)
    before = Matches(rows, nothing, nothing)
    assert not is_better(before, Matches(rows, 1.0 * (images == 0), nothing), images)
    assert is_better(before, Matches(rows, 1.0 * (rows % 10 == 0), nothing), images)


@pytest.mark.parametrize(
    ("coverage", "quality", "better"),
    [(0.1, -0.05, True), (0, 0.05, True), (-0.1, 0.05, False), (0.001, 0.001, False), (0, 0, False)],
)
def test_coverage_comes_first_and_a_gain_must_be_worth_having(coverage, quality, better):
    rows, half = np.arange(100), np.full(100, 0.5)
    assert (
        is_better(Matches(rows, half, half), Matches(rows, half + coverage, half + quality), rows) == better
    )


@pytest.mark.parametrize(("share", "held"), [(None, 25), (0.5, 50), (0.001, 5), (0.999, 99)])
def test_held_out_images_are_not_fitted_to(share, held):
    _, fitting, judging, held_out, *_ = divide(
        scattered(lognormal_sides(100, 30), per_image=1), share, seed=0
    )
    assert held_out and (len(fitting), len(judging)) == (100 - held, held)
    assert not set(fitting.image_names) & set(judging.image_names)


def test_the_datasets_own_validation_split_judges_and_its_test_split_is_left_alone():
    splits = ["train"] * 30 + ["valid"] * 6 + ["test"] * 14
    division = divide(scattered(lognormal_sides(50, 30), per_image=1, image_splits=splits), None, seed=0)
    assert (division.fitting.image_splits, division.judging.image_splits) == (("train",) * 30, ("val",) * 6)
