import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import run
from support.tiles import NAMES, as_coco, as_set, find_squares, paint, scattered, write_squares

import anchorkit as ak
from anchorkit.inference.detect import DetectOptions
from anchorkit.inference.model import predict_each
from anchorkit.inference.sources import Origin
from anchorkit.tiling.plan import Tiling

PERFECT = ak.load_model(find_squares, names=NAMES)


def nearsighted(images):
    """See nothing in an image that is longer than 100 px."""
    return find_squares([image if max(image.shape) <= 100 else 0 * image for image in images])


def test_a_function_finds_each_box_once_in_batches_of_tiles():
    boxes, labels = scattered((200, 260), 60, 0)
    boxes = [*boxes, [10, 205, 250, 230]]
    batches = []
    model = ak.load_model(lambda images: batches.append(len(images)) or nearsighted(images), names=NAMES)
    [found] = model.predict(paint((240, 260), boxes, [*labels, 0]), tile=64)
    assert as_set(found["boxes"]) == as_set(boxes)
    assert batches == [8, 8, 8, 2]  # 5 × 5 tiles, and the whole image


def test_each_of_several_images_gets_its_own_boxes():
    sizes = (200, 260), (40, 60), (120, 40)
    scenes = [scattered(size, 5, seed) for seed, size in enumerate(sizes)]
    results = PERFECT.predict(
        [paint(size, *scene) for size, scene in zip(sizes, scenes, strict=True)], tile=64
    )
    assert [as_set(found["boxes"]) for found in results] == [as_set(boxes) for boxes, _ in scenes]


def test_a_given_cap_is_for_the_whole_image():
    [found] = PERFECT.predict(paint((200, 260), *scattered((200, 260), 60, 0)), tile=64, max_detections=7)
    assert len(found["boxes"]) == 7


def test_a_large_image_is_released_before_the_next_is_opened(monkeypatch):
    monkeypatch.setattr("anchorkit.inference.tiles._PIXELS_HELD_ALONE", 1000)
    alive = []

    def opened():
        for _ in range(4):
            assert all(reference() is None for reference in alive)
            image = Image.new("RGB", (260, 200))
            alive.append(weakref.ref(image))
            yield Origin("image.png"), image
            del image

    for found in predict_each(PERFECT, DetectOptions(tiling=Tiling(64)), opened()):
        del found
    assert len(alive) == 4


@pytest.mark.slow
def test_an_image_of_12000_pixels(tmp_path):
    image = Image.new("RGB", (12_000, 12_000))
    boxes = [(11_950, 11_960, 11_990, 11_999), (1_790, 6_000, 2_010, 6_030)]
    for box in boxes:
        image.paste((255, 0, 0), box)
    image.save(tmp_path / "large.tif", compression="packbits")
    del image
    sides = []

    def detect(images):
        sides.extend(max(view.shape) for view in images)
        return find_squares(
            [view if view[0].max() and len(view[0]) == 2000 else view[:, :1, :1] for view in images]
        )

    [found] = ak.load_model(detect, names=NAMES).predict(tmp_path / "large.tif", tile=2000, overlap=0.1)
    assert as_set(found["boxes"]) == as_set(boxes)
    assert sides == [2000] * 49 + [4000]


def test_evaluation_on_tiles_scores_whole_images(tmp_path):
    dataset = write_squares(tmp_path)
    model = ak.load_model(nearsighted, names=NAMES)
    assert ak.evaluate(model, dataset).metrics["AP"] == 0
    result = ak.evaluate(model, dataset, tile=64)
    assert result.metrics["AP"] == pytest.approx(1)
    assert result.to_dict()["max_detections"] == 21 * 100
    assert result.to_dict()["tiles"]["per_image"] == 20
    assert "tiles of 64 px" in str(result)


def test_results_cannot_be_tiled(tmp_path):
    results = [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 5, 5], "score": 0.5}]
    with pytest.raises(ak.AnchorkitError, match="cannot be made again on tiles"):
        ak.evaluate(results, write_squares(tmp_path), tile=64)


class Nearsighted(ak.Model):
    """A model with a recipe, which detects only in views that its input does not shrink much."""

    class_names = tuple(NAMES)
    category_ids = (0, 1)
    trainer = "anchorkit"
    recipe = ak.preset("yolov8", num_classes=2, image_size=64)

    def detect(self, images, variants):
        for source in images:
            [found] = nearsighted([torch.from_numpy(np.array(source.visible())).permute(2, 0, 1)])
            found = {name: torch.tensor(values) for name, values in found.items()}
            found["boxes"] = found["boxes"].reshape(-1, 4).float()
            yield [source.rescale(found, source.size)] * len(variants)


def test_tiles_are_a_finding_whose_gain_comes_true(tmp_path):
    dataset = write_squares(tmp_path)
    findings = {finding.kind: finding for finding in ak.evaluate(Nearsighted(), dataset).findings}
    assert findings["tiles"].command == "anchorkit eval MODEL DATA --tile auto"
    assert (
        findings["tiles"].measured == ak.evaluate(Nearsighted(), dataset, tile="auto").metrics["AP50"] > 0.99
    )
    assert findings["train-on-tiles"].command.startswith("anchorkit train DATA --weights MODEL --tile auto")


@pytest.mark.parametrize(("side", "is_advised"), [(10, True), (40, False)])
def test_training_on_tiles_is_not_advised_where_auto_would_cut_nothing(side, is_advised):
    # The input shrinks these to 3.2 and 12.8 px. Only the larger ones always hold a centre of stride 8.
    boxes = [[x, y, x + side, y + side] for x in (3, 75, 147) for y in (3, 75, 147)]
    dataset = ak.Dataset.from_arrays([boxes], (200, 200))
    found = {"image_id": dataset.image_names[0], "category_id": 0, "bbox": [3, 3, side, side], "score": 0.9}
    evaluation = ak.evaluate([found], dataset, recipe=ak.preset("yolov8", image_size=64))
    assert ("train-on-tiles" in [finding.kind for finding in evaluation.findings]) == is_advised


@pytest.mark.slow
def test_an_ultralytics_checkpoint_runs_on_tiles(tmp_path):
    from support import ultralytics_models

    checkpoint = ultralytics_models.save(ultralytics_models.build(), tmp_path / "best.pt")
    data = as_coco(write_squares(tmp_path / "images", ("val",), (100, 140)), tmp_path / "data")
    words = "--tile", 64, "--score-threshold", 0.002, "--out", tmp_path / "out"
    assert "Detecting in tiles of 64 px" in run("predict", checkpoint, data / "images", *words).err

    model = ak.load_model(checkpoint)
    image = np.random.default_rng(0).integers(0, 255, (100, 140, 3), np.uint8)
    [low] = model.predict(image, tile=64, score_threshold=0.0)
    threshold = float(low["scores"][20])
    [high] = model.predict(image, tile=64, score_threshold=threshold)
    assert len(high["boxes"]) and as_set(high["boxes"]) == as_set(low["boxes"][low["scores"] > threshold])
