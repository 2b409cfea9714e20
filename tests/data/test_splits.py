import dataclasses

import numpy as np
import pytest

import anchorkit as ak
from anchorkit.data.splits import (
    evaluation_splits,
    images_to_evaluate,
    select_split,
    split_for_fitting,
    split_for_training,
    split_mask,
)


def with_splits(*listings):
    """Return an image with one box for each listing, such as "train" or "train val"."""
    names = [str(number) for number in range(len(listings))]
    dataset = ak.Dataset.from_arrays([[[0, 0, 9, 9]]] * len(listings), (32, 32), image_names=names)
    return dataclasses.replace(dataset, image_listings=tuple(tuple(one.split()) for one in listings))


def mask(count, *indices):
    return np.isin(np.arange(count), indices)


def sets(split):
    return split.training.tolist(), split.validation.tolist()


@pytest.mark.parametrize(
    ("listings", "training", "validation"),
    [
        (["train", "val", "test", "train"], [0, 3], [1]),
        (["", "val", "test-dev", "extra"], [0, 3], [1]),
        (["train", "train val", "train test", "val"], [0], [1, 3]),
    ],
)
def test_training_takes_the_datasets_own_splits(listings, training, validation):
    split = split_for_training(with_splits(*listings), 0)
    assert (*sets(split), split.held_out) == (training, validation, True)


@pytest.mark.parametrize("listing", ["", "train", "train val", "val"])
def test_without_a_separate_val_split_a_seeded_share_is_held_out(listing):
    dataset = with_splits(*[listing] * 20, *["test"] * 5)
    split = split_for_training(dataset, 0)
    assert sorted([*split.training, *split.validation]) == list(range(20))
    assert "3 held out at random (seed 0)" in split.description
    assert sets(split_for_training(dataset, 0)) == sets(split) != sets(split_for_training(dataset, 1))

    trained, held_out = mask(25, *split.training), mask(25, *split.validation)
    assert sets(split_for_training(dataset, 1, trained=trained, held_out=held_out)) == sets(split)
    assert sets(split_for_training(dataset, 1, trained=trained)) == sets(split)


@pytest.mark.parametrize(("count", "trained", "validated"), [(6, False, 6), (20, True, 3)])
def test_validation_on_training_images_is_called_that(count, trained, validated):
    split = split_for_training(with_splits(*[""] * count), 0, trained=np.full(count, trained))
    assert (len(split.training), len(split.validation), split.held_out) == (count, validated, False)
    assert "overestimated" in split.description


def test_validation_leaves_out_what_the_model_trains_on():
    dataset = with_splits("train", "train", "val", "val", "val")
    split = split_for_training(dataset, 0, trained=mask(5, 2), contents=["a", "", "b", "a", ""])
    assert (*sets(split), split.left_out) == ([0, 1], [4], 2)
    with pytest.warns(UserWarning, match="also trained on 3 validation images"):
        assert not split_for_training(dataset, 0, trained=mask(5, 2, 3, 4)).held_out


def test_a_copy_of_a_training_image_is_not_held_out():
    dataset = with_splits(*[""] * 20)
    first = split_for_training(dataset, 0)
    contents = [str(number) for number in range(20)]
    contents[first.validation[0]] = contents[first.training[0]]
    assert split_for_training(dataset, 0, contents=contents).validation.tolist() == sets(first)[1][1:]


@pytest.mark.parametrize("share", [None, 0.25])
@pytest.mark.parametrize("others", [["train"] * 5, ["train"] * 30, ["train"] * 20 + ["val"] * 6])
def test_a_fit_is_blind_to_the_test_split(others, share):
    alone, beside = (
        split_for_fitting(with_splits(*others, *test), share, 0) for test in ([], ["test", "train test"] * 9)
    )
    assert [part.image_names for part in alone[:3]] == [part.image_names for part in beside[:3]]
    assert alone.held_out == set(alone.fitting.image_names).isdisjoint(alone.validation.image_names)


@pytest.mark.parametrize(
    ("listings", "chosen", "images"),
    [(["train", "val", "test"], "test", [2]), (["train", "val"], "val", [1]), (["", ""], "all", [0, 1])],
)
def test_evaluation_prefers_test_and_then_val(listings, chosen, images):
    dataset = with_splits(*listings)
    assert evaluation_splits(dataset)[0] == chosen
    assert np.flatnonzero(split_mask(dataset, chosen)).tolist() == images
    assert select_split(dataset, chosen).image_names == tuple(map(str, images))


@pytest.mark.parametrize(
    ("trained", "requested", "scored", "overestimated"),
    [
        ((), None, 3, 0),
        ((0,), None, 2, 0),
        ((0,), "val", 2, 0),
        ((0,), "Train", 3, 1),
        ((0, 1, 2), None, 3, 3),
    ],
)
def test_evaluation_leaves_out_training_images_or_says_so(trained, requested, scored, overestimated):
    images = images_to_evaluate(with_splits("", "", ""), mask(3, *trained), requested)
    assert (images.scored.sum(), images.left_out, images.trained_on) == (scored, 3 - scored, overestimated)
    assert ("overestimated" in images.description) == bool(overestimated)
