import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.shapes import COLOURS, STILL, small_recipe, write_shapes

import anchorkit as ak
from anchorkit.preprocess import as_tensor, resized_pixels
from anchorkit.settings import Settings
from anchorkit.training.dataloader import TrainingBatches, ValidationImages


@pytest.mark.parametrize("resize", [ak.ShortSide(48, 80), ak.Letterbox((64, 64)), ak.Stretch((64, 48))])
def test_boxes_stay_on_their_objects(shapes, resize):
    settings = Settings(batch_size=4, epochs=10, flip="both", scale_jitter=0.5, colour_jitter=0, mosaic=0.5)
    dataset = ak.read_dataset(shapes)
    batches = TrainingBatches(dataset, ak.preset("retinanet", resize=resize), settings)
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
    alone = TrainingBatches(*arguments)
    steps = [alone[step].images for step in range(4)]
    assert not torch.equal(steps[2], steps[3])
    for rank in range(2):
        assert torch.equal(TrainingBatches(*arguments, rank, 2)[3].images, steps[3][rank::2])


def test_an_epoch_shows_every_image(tmp_path):
    dataset = ak.read_dataset(write_shapes(tmp_path, 7))
    batches = TrainingBatches(dataset, small_recipe("retinanet"), Settings(batch_size=3, **STILL))
    seen = [target["boxes"] for step in range(batches.steps_per_epoch) for target in batches[step].targets]
    assert np.array_equal(np.unique(np.concatenate(seen), axis=0), np.unique(dataset.boxes / 2, axis=0))


def test_crowd_regions_reach_the_loss(shapes):
    document = json.loads(shapes.read_text())
    document["annotations"][0]["iscrowd"] = 1
    shapes.write_text(json.dumps(document))
    batch = TrainingBatches(
        ak.read_dataset(shapes), small_recipe("retinanet"), Settings(batch_size=4, **STILL)
    )[0]
    [target] = [target for target in batch.targets if target["iscrowd"] is not None]
    x, y, width, height = document["annotations"][0]["bbox"]
    assert (2 * target["boxes"][target["iscrowd"]]).tolist() == [[x, y, x + width, y + height]]


def test_an_image_of_another_shape_than_its_boxes_is_skipped(shapes):
    dataset = ak.read_dataset(shapes)
    Image.new("RGB", (96, 128)).save(shapes.with_name("2.png"))
    [problem] = TrainingBatches(dataset, small_recipe("retinanet"), Settings(batch_size=4))[0].problems
    assert "2.png: is 128 × 96, but its boxes are for 96 × 128" in problem


@pytest.mark.parametrize("workers", [0, 1])
def test_validation_images_are_those_of_prediction_and_are_read_once(shapes, workers):
    dataset = ak.read_dataset(shapes)
    resize = ak.Letterbox((64, 64))
    dataset.image_paths[2].write_bytes(b"broken")
    expected = resized_pixels(Image.open(dataset.image_paths[0]), (48, 64))
    images = ValidationImages(dataset, resize, workers)
    for _ in range(2):
        problem, source = images.read([2, 0])
        assert "3.png: cannot be opened" in problem
        assert source.size == (96, 128) and torch.equal(as_tensor(source.image), expected)
        dataset.image_paths[0].write_bytes(b"broken")
