import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import run
from support.tiles import as_coco, as_set, find_squares, write_squares

import anchorkit as ak


@pytest.fixture
def data(tmp_path):
    return as_coco(write_squares(tmp_path / "images", ("",) * 8, (100, 140), 6), tmp_path / "data")


def convert(data, *options):
    result = run("convert", data, "--out", data.parent / "tiles", *options)
    assert result.code == 0, result.err
    return ak.read_dataset(data.parent / "tiles"), result


@pytest.mark.parametrize("target", [("--to", "coco"), ("--to", "yolo", "--ignore-class", "cut")])
def test_every_piece_in_a_tile_is_an_object_or_an_ignore_region(data, target):
    tiles, result = convert(data, "--tile", 60, *target)
    assert "--tile 60 --overlap 0.2" in result.out
    assert len(tiles.crowd_boxes) and (tiles.image_sizes == 60).all()
    for index, path in enumerate(tiles.image_paths):
        [seen] = find_squares([torch.from_numpy(np.array(Image.open(path))).permute(2, 0, 1)])
        one = tiles.subset([index])
        assert as_set(seen["boxes"]) == as_set([*one.boxes, *one.crowd_boxes])


def test_an_images_tiles_are_in_one_split_and_few_training_tiles_are_empty(data):
    tiles, _ = convert(data, "--tile", 30, "--overlap", 0.4, "--to", "yolo")
    sources = {
        split: {name.split("/")[-1][0] for name in tiles.split(split).image_names} for split in tiles.splits
    }
    assert sorted(map(len, sources.values())) == [1, 7] and sources["train"].isdisjoint(sources["val"])
    assert (np.diff(tiles.split("train").offsets) == 0).mean() == pytest.approx(0.1, abs=0.01)
    assert len(tiles.split("val")) == 5 * 8
    assert not [path for path in (data.parent / "tiles").iterdir() if path.name.startswith("tmp")]


def test_boxes_that_no_tile_holds_add_a_shrunk_copy_of_the_whole_image(data):
    tiles, _ = convert(data, "--tile", 70, "--overlap", 0, "--to", "coco")
    whole = tiles.subset([name == "0_whole.png" for name in tiles.image_names])
    assert Image.open(whole.image_paths[0]).size == (70, 50)
    assert as_set(2 * whole.boxes) == as_set(ak.read_dataset(data).subset([0]).boxes)


def test_labels_without_images_cannot_be_cut(data):
    for image in (data / "images").iterdir():
        image.unlink()
    result = run("convert", data, "--to", "yolo", "--tile", 60, "--out", data.parent / "tiles")
    assert result.code and "no image to cut" in result.err and not (data.parent / "tiles").exists()
