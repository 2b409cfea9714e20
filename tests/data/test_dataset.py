import pickle
from math import inf, nan

import numpy as np
import pytest

from anchorkit.data import Dataset
from anchorkit.errors import AnchorkitError


@pytest.mark.parametrize(
    ("box", "label", "reason"),
    [
        ([10, 10, 10, 50], 0, "zero size"),
        ([100, 10, 100.000001, 50], 0, "zero size"),
        ([50, 10, 10, 50], 0, "reversed"),
        ([50, 50, 10, 10], 0, "reversed"),
        ([10, nan, 50, 50], 0, "non-finite"),
        ([10, 10, inf, 50], 0, "non-finite"),
        ([10, 10, 1e300, 50], 0, "non-finite"),
        ([10, 10, 1e30, 1e30], 0, "non-finite"),
        ([3000, 3000, 3050, 3050], 0, "outside image"),
        ([10, 100, 20, 110], 0, "outside image"),
        ([-20, 10, 0, 50], 0, "outside image"),
        ([0.1, 0.2, 0.5, 0.6], 0, "normalised values"),
        ([10, 10, 50, 50], 2, "unknown class"),
        ([10, 10, 50, 50], -1, "unknown class"),
        ([10, 10, 50, 50], 0.5, "unknown class"),
    ],
)
def test_a_bad_box_is_skipped_counted_and_located(box, label, reason):
    overhanging = [150, -5, 250, 50]
    dataset = Dataset.from_arrays([[overhanging, box]], (100, 200), [[1, label]], class_names=["a", "b"])
    assert dataset.boxes.tolist() == [overhanging]
    assert [record[:3] for record in dataset.skipped] == [(reason, "boxes[0], row 1", "image 0")]


@pytest.fixture
def dataset():
    return Dataset.from_arrays(
        boxes=[[[0, 0, 1, 1], [0, 0, 2, 2]], [], [[0, 0, 3, 3], [0, 0, 4, 4], [5, 5, 5, 5]]],
        image_sizes=[(10, 20), (30, 40), (50, 60)],
        labels=[[0, 2], [], [1, 2, 0]],
        iscrowd=[[0, 0], [], [1, 0, 0]],
        image_paths=["x/a.jpg", None, "x/c.jpg"],
        image_splits=["Valid", "test", "train"],
    )


def test_columns(dataset):
    assert (dataset.boxes.dtype, dataset.labels.dtype) == (np.float32, np.int64)
    assert dataset.image_names == ("a.jpg", "image 1", "c.jpg")
    assert dataset.class_names == ("0", "1", "2")
    assert dataset.offsets.tolist() == [0, 2, 2, 3]
    assert dataset.crowd_offsets.tolist() == [0, 0, 0, 1]
    assert (dataset.crowd_boxes.tolist(), dataset.crowd_labels.tolist()) == ([[0, 0, 3, 3]], [1])
    assert dataset.skipped_counts == {"zero size": 1, "crowd": 1}
    assert (dataset.image_splits, dataset.splits) == (("val", "test", "train"), ("train", "val", "test"))


def test_subset_carries_every_column_along(dataset):
    part = pickle.loads(pickle.dumps(dataset.subset([2, 0])))
    assert part.boxes[:, 2].tolist() == [4, 1, 2]
    assert part.labels.tolist() == [2, 0, 2]
    assert (part.offsets.tolist(), part.crowd_offsets.tolist()) == ([0, 1, 3], [0, 1, 1])
    assert part.image_sizes.tolist() == [[50, 60], [10, 20]]
    assert [path.name for path in part.image_paths] == ["c.jpg", "a.jpg"]
    assert part.box_location(0) == "boxes[2], row 1"
    assert [record.image_index for record in part.skipped] == [0, 0]
    assert dataset.subset([]).boxes.shape == (0, 4)


def test_split(dataset):
    assert dataset.split("VALID").image_names == ("a.jpg",)
    assert (len(dataset.split("val").skipped), len(dataset.split("train").skipped)) == (0, 2)
    assert dataset.split("trainval").image_names == ("a.jpg", "c.jpg")
    with pytest.raises(AnchorkitError, match="Did you mean 'train'"):
        dataset.split("trian")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": [[1, 2, 3, 4]]}, r"boxes\[0\] has shape \(4,\)"),
        ({"boxes": [[[1, 2, 3, 4], [1]]]}, "not an array of numbers"),
        ({"labels": [[0, 1]]}, "2 values for 1 boxes"),
        ({"image_names": ["a", "b"]}, "2 entries for 1 images"),
        ({"image_sizes": (1, 2, 3)}, "image_sizes has shape"),
    ],
)
def test_arrays_that_do_not_fit_together(change, message):
    with pytest.raises(AnchorkitError, match=message):
        Dataset.from_arrays(**{"boxes": [[[1, 2, 3, 4]]], "image_sizes": (9, 9), **change})


def test_many_overhanging_boxes_hint_at_swapped_sizes():
    dataset = Dataset.from_arrays([[[50, 10, 150, 50]] * 20], (200, 100))
    assert len(dataset.boxes) == 20
    assert "reach well past their image" in dataset.warnings[0]


def test_with_boxes_keeps_the_columns_aligned(dataset):
    part = dataset.with_boxes(dataset.labels == 2)
    assert (part.offsets.tolist(), part.areas.tolist(), len(part.difficult)) == ([0, 1, 1, 2], [4, 16], 2)
    assert (part.box_location(0), len(part.crowd_boxes)) == ("boxes[0], row 1", 1)
