import json

import numpy as np
import pytest
import torch
from support.commands import run
from support.shapes import STILL, micro_settings
from support.tiles import as_coco, as_set, write_squares

import anchorkit as ak
from anchorkit.settings import Settings
from anchorkit.tiling.plan import Tiling
from anchorkit.training import tile_batches
from anchorkit.training.tile_batches import TileBatches

RECIPE = ak.preset("yolov8", num_classes=2, image_size=64)
TILES = Tiling(48, whole_image=False)


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    return write_squares(tmp_path_factory.mktemp("squares"))


def samples(batches, steps):
    for step in range(steps):
        images, targets, _ = batches[step]
        yield from zip(images, targets, strict=True)


@pytest.mark.parametrize("resize", [ak.Letterbox((64, 64)), ak.Stretch((96, 64)), ak.ShortSide(64, 80)])
def test_boxes_stay_on_their_objects_and_no_piece_is_background(squares, resize):
    settings = Settings(flip="both", colour_jitter=0, mosaic=0.5)
    batches = TileBatches(squares, RECIPE.replace(resize=resize), settings, TILES)
    regions = 0
    for image, target in samples(batches, 6):
        unlabelled = image[:2] > 200
        for box, label in zip(target["boxes"], target["labels"], strict=True):
            x1, y1, x2, y2 = box.round().astype(int)
            assert (image[label, y1 + 2 : max(y2 - 2, 0), x1 + 2 : max(x2 - 2, 0)] > 200).all()
            unlabelled[label, max(y1 - 1, 0) : y2 + 1, max(x1 - 1, 0) : x2 + 1] = False
        assert not unlabelled.any()
        regions += target["iscrowd"] is not None
    assert regions


def test_a_piece_is_an_object_only_if_it_has_half_of_its_box(squares):
    # Every box is 10 px wide and high, and tiles are not scaled.
    corners = np.array([(x, y) for x in range(0, 250, 17) for y in range(0, 190, 17)])
    boxes = [np.concatenate([corners, corners + 10], axis=1)]
    dataset = ak.Dataset.from_arrays(boxes, (200, 260), image_paths=squares.image_paths[:1])
    for _, target in samples(TileBatches(dataset, RECIPE, Settings(**STILL), Tiling(64, 0.2, False)), 2):
        areas = (target["boxes"][:, 2:] - target["boxes"][:, :2]).prod(axis=1)
        ignored = np.zeros(len(areas), bool) if target["iscrowd"] is None else target["iscrowd"]
        assert np.array_equal(ignored, areas < 50)


@pytest.mark.parametrize("share", [0, 0.25])
def test_empty_tiles_have_their_share(tmp_path, share):
    dataset = write_squares(tmp_path, count=3)
    batches = TileBatches(dataset, RECIPE, Settings(empty_tiles=share, batch_size=1, **STILL), TILES)
    objects = [
        len(target["boxes"]) - (0 if target["iscrowd"] is None else target["iscrowd"].sum())
        for _, target in samples(batches, batches.steps_per_epoch)
    ]
    assert objects.count(0) == round(share * len(objects))


def test_an_image_is_decoded_once_for_all_its_tiles_and_then_forgotten(squares, monkeypatch):
    opened = []
    real = tile_batches.open_dataset_image
    monkeypatch.setattr(tile_batches, "open_dataset_image", lambda *all: opened.append(all[1]) or real(*all))
    monkeypatch.setattr(tile_batches, "_POOL_PIXELS", 2 * 200 * 260)
    batches = TileBatches(squares, RECIPE, Settings(batch_size=1, colour_jitter=0), TILES)
    for _ in samples(batches, batches.steps_per_epoch):
        assert len(batches._decoded) <= 2
    assert sorted(opened) == [0, 1, 2, 3]


def test_a_step_is_the_same_in_any_order_and_over_any_count_of_processes(squares):
    arguments = squares, RECIPE, Settings(batch_size=4, tiles_per_epoch=8), Tiling(48)
    alone = TileBatches(*arguments)
    steps = [alone[step].images for step in range(4)]
    assert alone.steps_per_epoch == 2 and not torch.equal(steps[1], steps[3])
    for rank in range(2):
        assert torch.equal(TileBatches(*arguments, rank, 2)[3].images, steps[3][rank::2])


def test_an_unreadable_image_is_named_and_replaced(tmp_path):
    dataset = write_squares(tmp_path, ("train", "train"))
    dataset.image_paths[0].write_bytes(b"broken")
    batch = TileBatches(dataset, RECIPE, Settings(), TILES)[0]
    assert len(batch.images) == 8 and ["0.png" in problem for problem in batch.problems] == [True]


@pytest.mark.slow
def test_a_run_remembers_its_tiles(squares, tmp_path):
    data = as_coco(squares, tmp_path / "data")
    out = tmp_path / "run"
    settings = micro_settings(tiles_per_epoch=8)
    [row] = ak.train(data, RECIPE, out=out, tile="auto", **settings)
    model = ak.load_model(out)
    tiles = ak.audit(squares.split("train"), RECIPE, tile="auto", trainer="anchorkit", advice=False).tiles
    assert model.tiling == tiles.tiling and tiles.per_image > 1

    scored = json.loads(run("eval", out, data, "--json", "--no-advice").out)
    assert scored["tiles"]["size"] == tiles.size and scored["AP"] == pytest.approx(row["AP"])
    assert json.loads(run("audit", data, "--recipe", out, "--json").out)["tiles"]["size"] == tiles.size
    assert ak.audit(squares.split("val"), model, advice=False).counted == "positives"

    def boxes(**options):
        return as_set(model.predict(squares.image_paths[0], score_threshold=0, **options)[0]["boxes"])

    assert boxes() == boxes(tile=tiles.size) != boxes(tile="none")

    assert len(ak.train(data, out=out, tile="auto", resume=True, **settings | {"epochs": 2})) == 2
    with pytest.raises(ak.AnchorkitError, match="started with tile="):
        ak.train(data, out=out, tile=33, resume=True)
    ak.train(data, weights=out, out=tmp_path / "tuned", epochs=1, tiles_per_epoch=4, batch_size=4)
    assert ak.load_model(tmp_path / "tuned").tiling == model.tiling


@pytest.mark.parametrize("setting", [{"overlap": 0.3}, {"empty_tiles": 0.5}])
def test_a_setting_of_tiles_needs_tiles(squares, tmp_path, setting):
    with pytest.raises(ak.AnchorkitError, match="Give tile too"):
        ak.train(squares, RECIPE, out=tmp_path / "run", **micro_settings(**setting))
    assert not (tmp_path / "run" / "run.json").exists()
