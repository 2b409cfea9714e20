from dataclasses import replace

import numpy as np
import pytest
import torch

from anchorkit.detections import Detections, by_confidence
from anchorkit.errors import AnchorkitError

FOUR = Detections.from_arrays([1, 0, 1, 1], np.arange(16), [0.2, 0.5, 0.9, 0.7], [0, 0, 1, 1])


def test_top_keeps_the_most_confident_of_each_image_or_class():
    assert FOUR.top(2).scores.tolist() == [0.5, 0.9, 0.7]
    assert FOUR.top(1, per_class=True).scores.tolist() == [0.5, 0.2, 0.9]


def test_renumbering_drops_what_maps_to_nothing():
    kept = FOUR.renumbered(images=np.array([-1, 5]), labels=np.array([-1, 0]))
    assert (kept.images.tolist(), kept.labels.tolist(), kept.boxes[:, 0].tolist()) == (
        [5, 5],
        [0, 0],
        [8, 12],
    )


def test_angles_follow_their_detections():
    oriented = replace(FOUR, oriented_boxes=np.arange(20.0).reshape(4, 5))
    assert Detections.concatenate([oriented, oriented[:1]]).top(1).oriented_boxes[:, 4].tolist() == [9, 14]


def test_a_models_dict_comes_back_from_its_image():
    columns = {"boxes": torch.ones(2, 4), "scores": torch.tensor([0.5, 0.25]), "labels": torch.tensor([3, 1])}
    back = Detections.concatenate([FOUR, Detections.from_image(7, columns)]).in_image(7)
    assert all(back[name].tolist() == values.tolist() for name, values in columns.items())


def test_five_columns_come_back_and_are_enclosed():
    columns = {"boxes": [[10, 20, 8, 2, np.pi / 2]], "scores": [0.5], "labels": [3]}
    nothing = Detections.from_arrays(0, [], [], [])
    joined = Detections.concatenate([nothing, Detections.from_image(7, columns)])
    assert joined.in_image(7)["boxes"].tolist() == columns["boxes"]
    assert joined.in_image(0)["boxes"].shape == (0, 5)
    np.testing.assert_allclose(joined.upright().own_boxes, [[9, 16, 11, 24]])


def test_upright_and_oriented_detections_are_not_joined():
    oriented = Detections.from_arrays(0, [[10, 20, 8, 2, 1]], [0.5], [0])
    assert Detections.concatenate([FOUR, oriented[:0]]).oriented_boxes is None
    with pytest.raises(AnchorkitError, match="five columns"):
        Detections.concatenate([FOUR, oriented])


@pytest.mark.parametrize("largest_group", [3, 2**60])
def test_the_order_by_confidence_is_that_of_a_stable_sort(largest_group):
    random = np.random.default_rng(0)
    scores = random.choice([-1, -0.0, 0.0, 0.5, 0.5 + 1e-16, 1], 500)
    groups, ties = random.choice([0, largest_group - 1, largest_group], 500), random.integers(4, size=500)
    assert by_confidence(scores, groups).tolist() == np.lexsort([-scores, groups]).tolist()
    assert by_confidence(scores, groups, ties).tolist() == np.lexsort([ties, -scores, groups]).tolist()
