import pytest
import torch
from support.scenes import awkward_targets, one_image, seeded

import anchorkit as ak


def test_the_guarantee_gives_a_swallowed_box_an_anchor_and_changes_nothing_else(device):
    recipe = ak.preset("retinanet")
    anchors, targets = (
        recipe.anchors(256, device=device),
        one_image([100, 100, 132, 132], [112, 112, 120, 120]),
    )
    plain = recipe.assign(anchors, targets).matched
    guaranteed = recipe.replace(guarantee=True).assign(anchors, targets).matched
    assert not (plain == 1).any()
    assert guaranteed[guaranteed != plain].tolist() == [1]


@pytest.mark.parametrize("seed", range(5))
def test_the_guarantee_holds_in_a_crowd_of_duplicates(seed):
    recipe = ak.preset("retinanet", guarantee=True)
    anchors, targets = recipe.anchors(160), awkward_targets((300,), (160, 160), seed)
    owners = recipe.assign(anchors, targets).pairs[:, 2].unique()
    assert torch.equal(owners, recipe.pack(anchors, targets).usable.nonzero()[:, 0])


def test_a_box_between_the_anchors_takes_none(device):
    recipe = ak.preset("retinanet", sizes=(2,), strides=(16,), guarantee=True)
    assert recipe.assign(recipe.anchors(64, device=device), one_image([5, 5, 9, 9])).matched.max() == -1


def test_atss_by_hand(device):
    # Three of a row of 10 × 10 cells are candidates, at IoU 2 / 24, 10 / 16 and 4 / 22. Their mean is 0.297
    # and their standard deviation 0.289, so only the middle one passes.
    cells = ak.ShapeAnchors([[(10, 10)]], (10,))
    recipe = ak.preset("retinanet", generator=cells, assigner=ak.ATSSAssigner(3))
    matched = recipe.assign(recipe.anchors((10, 50), device=device), one_image([8, 0, 24, 10])).matched
    assert matched.tolist() == [[-1, 0, -1, -1, -1]]


def test_atss_on_a_level_with_fewer_anchors_than_candidates(device):
    recipe = ak.preset(
        "retinanet", sizes=[[64], [128], [256], [512], [1024]], ratios=[1], assigner=ak.ATSSAssigner(9)
    )
    anchors, box = recipe.anchors(128, device=device), torch.tensor([[21.0, 30, 90, 101]], device=device)
    candidates = []
    for level in anchors.levels:
        distances = torch.cdist(level.boxes.view(-1, 2, 2).mean(dim=1), box.view(1, 2, 2).mean(dim=1))[:, 0]
        candidates += (level.start + distances.argsort()[:9]).tolist()
    iou = ak.box_iou(box, anchors.boxes[candidates])[0]
    expected = sorted(torch.tensor(candidates, device=device)[iou >= iou.mean() + iou.std()].tolist())
    assert len(anchors.levels[-1]) == 1
    assert recipe.assign(anchors, one_image(*box.tolist())).pairs[:, 1].tolist() == expected


def test_wasserstein_ranking_by_hand(device):
    # Centres lie at 5, 15, 25 and 35. The first box, at 13, ranks 15 and 5; the second, at 19, ranks 15 and
    # 25, and loses 15 by 4 pixels to 2.
    cells = ak.ShapeAnchors([[(10, 10)]], (10,))
    recipe = ak.preset("retinanet", generator=cells, assigner=ak.WassersteinAssigner(2))
    targets = one_image([12, 4, 14, 6], [18, 4, 20, 6])
    assert recipe.assign(recipe.anchors((10, 40), device=device), targets).matched.tolist() == [[0, 0, 1, -1]]


@pytest.mark.parametrize(("positives", "expected"), [(0, [0, 16]), (3, [3, 13]), (40, [8, 8]), (95, [8, 3])])
def test_the_balanced_sampler_fills_its_budget(positives, expected, device):
    matched = torch.where(torch.arange(100) < positives, 0, -1).int()[None].to(device)
    matched[0, -2:] = -2
    drawn = ak.BalancedSampler(16, 0.5).sample(matched, seeded(0))
    assert [(drawn >= 0).sum(), (drawn == -1).sum()] == expected
    assert torch.equal(drawn[drawn != -2], matched[drawn != -2])
    assert torch.equal(drawn, ak.BalancedSampler(16, 0.5).sample(matched, seeded(0)))


def test_the_balanced_sampler_is_uniform():
    draws, matched = 4000, torch.where(torch.arange(100) % 5 == 0, 0, -1).int()
    counts = (ak.BalancedSampler(16, 0.5).sample(matched.repeat(draws, 1), seeded(0)) != -2).sum(dim=0)
    chance = torch.where(matched == 0, 8 / 20, 8 / 80)
    deviations = (counts - draws * chance) / (draws * chance * (1 - chance)).sqrt()
    assert deviations.abs().max() < 4
    assert 0.7 < deviations.std() < 1.3
