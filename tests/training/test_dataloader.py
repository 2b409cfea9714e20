import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.shapes import COLOURS, STILL, small_recipe, write_shapes

import anchorkit as ak
from anchorkit.analysis.evaluation.detected import evaluation_splits, part_of
from anchorkit.data.splits import training_and_validation
from anchorkit.settings import Settings
from anchorkit.training.dataloader import Batches


@pytest.mark.parametrize("resize", [ak.ShortSide(48, 80), ak.Letterbox((64, 64)), ak.Stretch((64, 48))])
def test_boxes_stay_on_their_objects(shapes, resize):
    settings = Settings(batch_size=4, epochs=10, flip="both", scale_jitter=0.5, colour_jitter=0, mosaic=0.5)
    dataset = ak.read_dataset(shapes)
    batches = Batches(dataset, ak.preset("retinanet", resize=resize), settings)
    counts = set()
    for step in range(len(batches)):
        images, targets, _ = batches[step]
        for image, target in zip(images, targets, strict=True):
            counts.add(len(target["boxes"]))
            for box, label in zip(target["boxes"], target["labels"], strict=True):
                x1, y1, x2, y2 = (box.round() + np.array([2, 2, -2, -2])).astype(int)
                colour = torch.tensor(COLOURS[dataset.class_names[label]])[:, None, None]
                assert ((image[:, y1:y2, x1:x2] - colour).abs() < 12).all()
    assert max(counts) > 2  # Some were mosaics.


def test_a_step_is_the_same_in_any_order_and_over_any_count_of_processes(shapes):
    arguments = ak.read_dataset(shapes), small_recipe("yolov5"), Settings(batch_size=4)
    alone = Batches(*arguments)
    steps = [alone[step].images for step in range(4)]
    assert not torch.equal(steps[2], steps[3])
    for rank in range(2):
        assert torch.equal(Batches(*arguments, rank, 2)[3].images, steps[3][rank::2])


def test_an_epoch_shows_every_image(tmp_path):
    dataset = ak.read_dataset(write_shapes(tmp_path, 7))
    batches = Batches(dataset, small_recipe("retinanet"), Settings(batch_size=3, **STILL))
    seen = [target["boxes"] for step in range(batches.steps_per_epoch) for target in batches[step].targets]
    assert np.array_equal(np.unique(np.concatenate(seen), axis=0), np.unique(dataset.boxes / 2, axis=0))


def test_crowd_regions_reach_the_loss(shapes):
    document = json.loads(shapes.read_text())
    document["annotations"][0]["iscrowd"] = 1
    shapes.write_text(json.dumps(document))
    batch = Batches(ak.read_dataset(shapes), small_recipe("retinanet"), Settings(batch_size=4, **STILL))[0]
    [target] = [target for target in batch.targets if target["iscrowd"] is not None]
    x, y, width, height = document["annotations"][0]["bbox"]
    assert (2 * target["boxes"][target["iscrowd"]]).tolist() == [[x, y, x + width, y + height]]


def test_an_image_of_another_shape_than_its_boxes_is_passed_over(shapes):
    dataset = ak.read_dataset(shapes)
    Image.new("RGB", (96, 128)).save(shapes.with_name("2.png"))
    [problem] = Batches(dataset, small_recipe("retinanet"), Settings(batch_size=4))[0].problems
    assert "2.png: is 128 × 96, but its boxes are for 96 × 128" in problem


def with_splits(splits):
    names = [f"{split}{number}" for number, split in enumerate(splits)]
    return ak.Dataset.from_arrays(
        [[[0, 0, 9, 9]]] * len(splits), (32, 32), image_names=names, image_splits=splits
    )


def test_validation_is_the_datasets_own_or_a_seeded_share_but_never_the_test_split():
    training, validation, _ = training_and_validation(with_splits(["train", "val", "test", "train"]), 0)
    assert (training.image_names, validation.image_names) == (("train0", "train3"), ("val1",))

    dataset = with_splits(["train"] * 20 + ["test"] * 5)
    training, validation, how = training_and_validation(dataset, 0)
    assert sorted(training.image_names + validation.image_names) == sorted(dataset.image_names[:20])
    assert "3 held out at random (seed 0)" in how
    assert training_and_validation(dataset, 0)[1].image_names == validation.image_names
    assert training_and_validation(dataset, 1)[1].image_names != validation.image_names


@pytest.mark.parametrize(
    ("splits", "chosen"), [(["train", "val", "test"], "test"), (["train", "val"], "val"), (["", ""], "all")]
)
def test_evaluation_prefers_test_and_then_val(splits, chosen):
    name = evaluation_splits(with_splits(splits))[0]
    dataset = part_of(with_splits(splits), name)
    assert (name, len(dataset)) == (chosen, 2 if chosen == "all" else 1)
