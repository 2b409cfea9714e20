import math

import numpy as np
import pytest
import torch

import anchorkit as ak
from anchorkit.analysis.anchor_search.balance import expected_positives, imbalance
from anchorkit.analysis.anchor_search.objective import shapes_of


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0.35, 0.5, 0.7])
@pytest.mark.parametrize("sides", [(21, 28), (33, 31), (70, 24), (55, 90)])
def test_expected_positives_equal_the_mean_count_on_the_real_grid(sides, threshold):
    recipe = ak.preset("retinanet", strides=(8, 16), sizes=[(24, 32, 40), (50, 64, 80)])
    places = torch.quasirandom.SobolEngine(2, scramble=True, seed=0).draw(4096)
    centres, half = 64 + 16 * places, torch.tensor(sides) / 2
    ious = ak.box_iou(torch.cat([centres - half, centres + half], dim=1), recipe.anchors((144, 144)).boxes)
    counted = (ious >= threshold).sum(dim=1).float().mean().item()

    shapes, levels = shapes_of(recipe)
    strides, box = np.float32([8, 16])[levels], np.float32(sides)[:, None]
    expected = expected_positives(shapes[None], strides, box, np.float32(threshold))
    assert expected.item() == pytest.approx(counted, rel=0.02, abs=0.03)


def test_imbalance_counts_only_a_surplus():
    positives = np.float32([[30, 30], [0, 9], [10, 40], [2, 40]])
    np.testing.assert_allclose(imbalance(positives), [0, 0, math.log(25 / 20), math.log(25 / 20)], atol=1e-6)


@pytest.mark.slow
def test_rare_small_boxes_keep_their_share_of_the_positives_through_a_fit():
    rng = np.random.default_rng(0)
    rare = np.arange(12) == 0
    sides = np.where(rare[:, None], 26, 68) * rng.lognormal(0, 0.12, (60, 12, 2))
    corners = rng.uniform(0, 700, (60, 12, 2))
    dataset = ak.Dataset.from_arrays(np.concatenate([corners, corners + sides], axis=2), (800, 800))

    result = ak.fit(dataset, "retinanet", scale_jitter=0.2)
    before, after = (
        audit.positives.reshape(-1, 12)[:, rare].sum() / audit.positives.sum()
        for audit in (result.before, result.after)
    )
    assert not result.kept_current
    assert after >= before
