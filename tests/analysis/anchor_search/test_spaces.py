import numpy as np
import pytest
from support.scenes import BOX_PRESETS

import anchorkit as ak
from anchorkit.analysis.anchor_search.objective import shapes_of
from anchorkit.analysis.anchor_search.spaces import spaces

RECIPES = {name: ak.preset(name) for name in BOX_PRESETS} | {
    "mmdet": ak.preset("retinanet", framework="mmdet"),
    "mmdet-rpn": ak.preset("faster-rcnn", framework="mmdet"),
    "ragged": ak.preset("retinanet", sizes=[[32], [50, 64]], ratios=[[1, 2], [1]], strides=[8, 16]),
    "stretched-ssd": ak.preset("ssd300-torchvision", image_size=(320, 480)),
}


def random_recipes(recipe, anchors_per_cell=None, count=12):
    """Yield recipes from near the current one to very far, each with the sides that the search scores."""
    for space in spaces(recipe, anchors_per_cell):
        noise = np.random.default_rng(0).normal(size=(count, len(space.initial)))
        vectors = space.constrain(space.initial + noise * np.linspace(0, 3, count)[:, None])
        for row, sides in zip(vectors, space.sides(vectors), strict=True):
            if (sides > 0).all():
                yield recipe.replace(generator=space.generator(row)), sides


@pytest.mark.parametrize("name", RECIPES)
def test_the_search_scores_the_shapes_that_the_generator_makes(name):
    for recipe, sides in random_recipes(RECIPES[name]):
        assert recipe.generator.anchors_per_cell == RECIPES[name].generator.anchors_per_cell
        made, levels = shapes_of(recipe)
        for level in np.unique(levels):
            scored, real = (sorted(map(tuple, rows[levels == level].round(2))) for rows in (sides, made))
            np.testing.assert_allclose(scored, real, rtol=1e-4, atol=0.02)


@pytest.mark.parametrize("name", RECIPES)
def test_the_search_starts_at_the_current_anchors(name):
    at_start, _ = next(random_recipes(RECIPES[name]))
    by_area = (np.sort(shapes_of(recipe)[0].prod(axis=1)) for recipe in (at_start, RECIPES[name]))
    np.testing.assert_allclose(*by_area, rtol=0.03)


@pytest.mark.parametrize(
    ("name", "to", "anchors_per_cell"),
    [
        ("retinanet", "detectron2", None),
        ("retinanet", "detectron2", 4),
        ("faster-rcnn-torchvision", "torchvision", None),
        ("ssd300-torchvision", "torchvision", None),
        ("mmdet", "mmdet", None),
        ("mmdet", "mmdet", 6),
        ("mmdet-rpn", "mmdet", None),
        ("yolov4", "darknet", None),
        ("yolov5", "yolov5", 4),
    ],
)
@pytest.mark.filterwarnings("error")
def test_the_framework_can_express_every_candidate_exactly(name, to, anchors_per_cell):
    for recipe, _ in random_recipes(RECIPES[name], anchors_per_cell, count=6):
        assert ak.export_config(recipe, to)


@pytest.mark.parametrize("name", RECIPES)
def test_constraining_a_vector_twice_changes_nothing(name):
    (space,) = spaces(RECIPES[name], None)
    vectors = space.constrain(space.initial + np.random.default_rng(0).normal(size=(200, len(space.initial))))
    np.testing.assert_allclose(np.sort(space.constrain(vectors)), np.sort(vectors), atol=1e-9)


def test_sizes_ascend_and_suit_their_strides():
    for recipe, _ in random_recipes(RECIPES["retinanet"]):
        sizes = np.array(recipe.generator.sizes)
        in_strides = sizes / np.array(recipe.generator.strides)[:, None]
        assert (np.diff(sizes, axis=1) > 0).all() and (np.diff(sizes, axis=0) >= 0).all()
        assert in_strides[1:].min() >= 1.5 and in_strides[:-1].max() <= 8
        assert len(recipe.generator.ratios) == len(set(recipe.generator.ratios)) == 3


def test_ssd_keeps_its_structure():
    for recipe, _ in random_recipes(RECIPES["ssd300"]):
        assert (np.diff(recipe.generator.sizes) > 0).all()
        assert all(np.diff([1, *ratios]).min() > 0 for ratios in recipe.generator.ratios)


def test_darknet_shapes_are_whole_and_ascend():
    for recipe, _ in random_recipes(RECIPES["yolov3"]):
        shapes = np.concatenate(recipe.generator.shapes)
        assert (shapes == shapes.round()).all() and (np.diff(shapes.prod(axis=1)) >= 0).all()


@pytest.mark.parametrize(
    ("name", "count"), [("retinanet", 1), ("faster-rcnn", 6), ("ssd300", 8), ("yolov5", 5)]
)
def test_another_count_holds_on_every_level(name, count):
    counts = {
        n for recipe, _ in random_recipes(RECIPES[name], count, 2) for n in recipe.generator.anchors_per_cell
    }
    assert counts == {count}
