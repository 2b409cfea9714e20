"""Packing targets for a GPU. Meta tensors take its place."""

import pytest
import torch
from support.scenes import one_image

import anchorkit as ak
from anchorkit.assign.targets import _move_together

GOOD = [1, 1, 9, 9]


def packed(targets):
    recipe = ak.preset("retinanet", num_classes=3)
    return recipe.pack(recipe.anchors((64, 64), device="meta"), targets)


@pytest.mark.parametrize(
    ("box", "label", "complaint"),
    [
        (GOOD, 3, "label 3 is outside 0 to 2"),
        (GOOD, -1, "label -1 is outside"),
        ([5, 5, 5, 9], 0, "has no area"),
        ([0, torch.nan, 9, 9], 0, "not a finite box"),
    ],
)
def test_targets_from_the_cpu_are_refused_at_once(box, label, complaint):
    with pytest.raises(ak.AnchorkitError, match=f"Image 1, box 1: .*{complaint}"):
        packed(one_image(GOOD) + one_image(GOOD, box, labels=[0, label]))


def test_a_crowds_label_is_not_checked():
    assert packed(one_image(GOOD, labels=[99], iscrowd=torch.tensor([1]))).has_crowds


@pytest.mark.parametrize("empty", [{"boxes": []}, {"boxes": [], "labels": []}, {"boxes": torch.zeros(0, 4)}])
def test_an_empty_image_may_stand_beside_targets_on_a_device(empty):
    image = {key: value.to("meta") for key, value in one_image(GOOD, GOOD, iscrowd=torch.zeros(2))[0].items()}
    assert packed([empty, image, empty]).boxes.shape == (2, 4)
    assert packed([empty, empty]).boxes.shape == (0, 4)


def test_one_upload_carries_every_column_unchanged(monkeypatch):
    monkeypatch.setattr("anchorkit.assign.targets.to_device", lambda values, _: values)
    columns = [
        torch.tensor([0, 3]),
        torch.tensor([7, 8, 9]),
        torch.rand(3, 4),
        None,
        torch.tensor([1, 0, 1]) > 0,
    ]
    moved = _move_together(columns, torch.device("meta"))
    assert moved[0].untyped_storage().data_ptr() == moved[4].untyped_storage().data_ptr()
    torch.testing.assert_close(moved, columns, rtol=0, atol=0)
