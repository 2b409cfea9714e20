import numpy as np
import pytest

import anchorkit as ak
from anchorkit.analysis.anchor_search.objective import size_weights


def squares(sizes):
    rng = np.random.default_rng(0)
    sides = np.float64(sizes)[:, None] * rng.lognormal(0, 0.05, (40, len(sizes), 2))
    corners = rng.uniform(0, 700, sides.shape)
    return ak.Dataset.from_arrays(np.concatenate([corners, corners + sides], axis=2), (800, 800))


def test_a_box_is_tiny_by_its_area():
    widths_and_heights = np.float32([[7, 8, 2, 2], [7, 8, 31, 32]])
    np.testing.assert_allclose(size_weights(widths_and_heights, 8), [0.05, 1, 0.05, 1])


@pytest.mark.usefixtures("quick_fits")
def test_no_size_is_spent_on_boxes_smaller_than_a_cell_while_larger_ones_need_it():
    result = ak.fit(squares([5, 5, 5, 12, 19, 30]), "retinanet")
    assert min(result.recipe.generator.sizes[0]) > 8


@pytest.mark.usefixtures("quick_fits")
def test_a_dataset_of_nothing_but_tiny_boxes_is_still_fitted():
    result = ak.fit(squares([5, 6, 7]), "retinanet")
    assert min(result.recipe.generator.sizes[0]) < 8
