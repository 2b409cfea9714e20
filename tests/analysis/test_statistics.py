import numpy as np
import pytest

from anchorkit.analysis.statistics import paired_gain, unpaired_gain


def test_one_box_an_image_gives_students_paired_interval():
    # Student's sleep data: a mean difference of 1.58, with the 95% interval 0.700 to 2.460.
    differences = np.array([1.2, 2.4, 1.3, 1.3, 0.0, 1.0, 1.8, 0.8, 4.6, 1.4])
    assert paired_gain(np.zeros(10), differences, np.arange(10)) == pytest.approx((1.58, 0.880), abs=2e-3)


def test_two_seeds_each_take_students_t_with_two_degrees_of_freedom():
    # Tables give t = 4.303. The pooled variance is 2, so the standard error is √2.
    assert unpaired_gain([1, 3], [5, 7]) == pytest.approx((4, 4.303 * 2**0.5), abs=1e-3)
