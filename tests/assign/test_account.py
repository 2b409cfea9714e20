"""The live account, by hand and beside the assignment's own pairs."""

import csv

import pytest
import torch
from support.scenes import awkward_targets, for_each_head, head_outputs, one_image, small_preset

import anchorkit as ak


def counted(recipe, anchors, targets, account):
    predictions = for_each_head(recipe, ak.Predictions(**head_outputs(recipe, anchors, len(targets))))
    recipe.loss(predictions, anchors, targets, account=account)
    return recipe.assign(anchors, targets, predictions)


def test_counts_by_hand(device, tmp_path):
    # FCOS's finest points lie at multiples of 8: four in each twin, and none in the speck.
    recipe, size = small_preset("fcos")
    twin, speck, crowd = [12, 12, 28, 28], [1, 1, 7, 7], [40, 40, 90, 90]
    targets = one_image(twin, twin, speck, crowd, labels=[0, 2, 2, 1], iscrowd=[0, 0, 0, 1])
    account = ak.Account(["=a", "b", "c"])
    for _ in range(2):
        counted(recipe, recipe.anchors(size, device=device), targets, account)
    table = account.to_dict()
    assert table["by_class"] == {
        "=a": {"boxes": 2, "without_positive": 0, "positives": 8, "positives_per_box": 4},
        "c": {"boxes": 4, "without_positive": 4, "positives": 0, "positives_per_box": 0},
    }
    assert {band: row["boxes"] for band, row in table["by_size"].items()} == {"<8": 2, "16-32": 4}
    assert str(account).startswith("4 of 6 boxes (66.7%) got no positive anchor.")

    for epoch in (1, 2, 3, 2):  # as when a run resumes from an earlier checkpoint
        account.write_epoch(tmp_path / "account.csv", epoch)
    with (tmp_path / "account.csv").open(encoding="utf-8-sig") as file:
        rows = [(row["epoch"], row["name"]) for row in csv.DictReader(file) if row["group"] == "class"]
    assert rows == [("1", "'=a"), ("1", "c"), ("2", "'=a"), ("2", "c")]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["retinanet", "faster-rcnn", "yolov3", "yolov5", "yolo26"])
def test_it_counts_the_pairs_that_train(name, fast_device):
    recipe, size = small_preset(name)
    anchors, targets = recipe.anchors(size, device=fast_device), awkward_targets((30, 0, 4), size, 0)
    assignment = counted(recipe, anchors, targets, account := ak.Account())
    pairs, usable = assignment.pairs.cpu(), recipe.pack(anchors, targets).usable.cpu()
    if not assignment.shares_anchors:
        pairs = pairs[assignment.matched.cpu()[pairs[:, 0], pairs[:, 1]] == pairs[:, 2]]
    positives = torch.bincount(pairs[:, 2] + 30 * (pairs[:, 0] == 2), minlength=34)
    labels = torch.cat([target["labels"] for target in targets])
    assert len(account.by_class) == 3
    for label, row in account.by_class.items():
        own = positives[usable & (labels == int(label))]
        assert (row.boxes, row.without_positive, row.positives) == (len(own), (own == 0).sum(), own.sum())
