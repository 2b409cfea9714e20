import json
import shlex

import numpy as np
import pytest
from support.commands import run
from support.tiles import as_coco, scattered, write_squares

import anchorkit as ak

RECIPE = ak.preset("yolov8", image_size=64)


@pytest.fixture(scope="module")
def large():
    return ak.Dataset.from_arrays([scattered((600, 800), 60, seed)[0] for seed in range(3)], (600, 800))


def test_a_box_has_the_verdict_of_its_best_tile():
    # Tiles start at x = 0 and 52, so cell centres lie at 52 and 60 in the first, and at 56 in the second.
    boxes = [[54, 2, 58, 6], [14, 2, 18, 6], [40, 30, 80, 50]]
    dataset = ak.Dataset.from_arrays([boxes], (64, 116))
    found = ak.audit(dataset, RECIPE, tile=64, advice=False)
    assert found.verdicts.tolist() == ["covered", "fallback", "covered"]
    assert found.sides[0].tolist() == [4, 4]
    assert found.to_dict()["tiles"] == {
        "size": 64,
        "overlap": 0.2,
        "per_image": 2,
        "never_whole": 1,
        "whole_image": True,
        "passes_per_image": 3,
    }


@pytest.mark.parametrize("preset", ["retinanet", "yolov5", "yolov8"])
def test_one_tile_is_the_whole_image(large, preset):
    recipe = ak.preset(preset, image_size=128)
    whole, tiled = (ak.audit(large, recipe, tile=tile, advice=False).to_dict() for tile in (None, 800))
    assert tiled.pop("tiles")["passes_per_image"] == 1 and whole.pop("tiles") is None
    assert tiled == whole


def test_auto_takes_the_largest_tile_that_covers_nine_boxes_in_ten(large):
    found = ak.audit(large, RECIPE, tile="auto", advice=False)
    larger = ak.audit(
        large, RECIPE, tile=round(1.25 * found.tiles.size), overlap=found.tiles.overlap, advice=False
    )
    assert found.covered >= 0.9 * found.boxes > larger.covered
    longer_sides = (large.boxes[:, 2:] - large.boxes[:, :2]).max(axis=1)
    assert (longer_sides <= found.tiles.size * found.tiles.overlap).mean() >= 0.9


def test_auto_does_not_cut_images_whose_boxes_are_covered_already():
    dataset = ak.Dataset.from_arrays([[[100, 100, 400, 400]]], (600, 800))
    assert ak.audit(dataset, RECIPE, tile="auto").tiles.per_image == 1


def test_tiles_are_a_remedy_only_for_large_images(large):
    assert ak.audit(large, RECIPE).advice.best.kind == "tiles"
    remedies = ak.audit(large, ak.preset("yolov8", image_size=640)).advice.remedies
    assert "tiles" not in [remedy.kind for remedy in remedies]


def test_the_limit_on_detections_is_for_each_tile(large):
    recipe = RECIPE.replace(max_detections=10)
    assert ak.audit(large, recipe, advice=False).ceiling.over_cap == 3 * 50
    assert ak.audit(large, recipe, tile=64, advice=False).ceiling.over_cap == 0


def test_a_neighbour_is_a_row_of_the_dataset():
    dataset = ak.Dataset.from_arrays([[[5, 5, 30, 30]], [[100, 10, 132, 42]] * 2], (64, 200))
    found = ak.audit(dataset, ak.preset("retinanet", image_size=64), tile=64, advice=False)
    assert np.sort(found.neighbours).tolist()[:2] == [-1, -1] and found.neighbours.max() in (1, 2)


def test_an_overlap_needs_a_tile(large):
    with pytest.raises(ak.AnchorkitError, match="Give tile too"):
        ak.audit(large, RECIPE, overlap=0.3)


def test_the_command_states_the_cost_and_prints_a_step_that_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = as_coco(write_squares(tmp_path / "images"), tmp_path / "data")
    words = "audit", data, "--recipe", "yolov8", "--image-size", 64
    result = run(*words, "--tile", 64, "--report", "audit.html")
    assert "takes 20.0 network passes" in " ".join(result.out.split())
    [step] = [line for line in result.out.splitlines() if "anchorkit convert" in line]
    assert run(*shlex.split(step)[1:]).code == 0
    assert json.loads(run(*words, "--tile", "AUTO", "--json").out)["tiles"]["per_image"] > 1
    assert "--tile must be" in run(*words, "--tile", 0).error
    assert "--overlap must be" in run(*words, "--tile", 64, "--overlap", 1).error
    assert "the limit is 20,000" in run(*words, "--tile", 1).error
