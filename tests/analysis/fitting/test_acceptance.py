import numpy as np
import pytest

from anchorkit.analysis.fitting.acceptance import Coverage, is_better


def test_a_gain_on_one_crowded_image_is_noise():
    images = np.repeat(np.arange(10), 100)
    rows, nothing = np.arange(1000), np.zeros(1000)
    before = Coverage(rows, nothing, nothing)
    assert not is_better(before, Coverage(rows, 1.0 * (images == 0), nothing), images)
    assert is_better(before, Coverage(rows, 1.0 * (rows % 10 == 0), nothing), images)


@pytest.mark.parametrize(
    ("coverage", "quality", "better"),
    [(0.1, -0.05, True), (0, 0.05, True), (-0.1, 0.05, False), (0.001, 0.001, False), (0, 0, False)],
)
def test_coverage_comes_first_and_a_gain_must_be_worth_having(coverage, quality, better):
    rows, half = np.arange(100), np.full(100, 0.5)
    assert (
        is_better(Coverage(rows, half, half), Coverage(rows, half + coverage, half + quality), rows) == better
    )
