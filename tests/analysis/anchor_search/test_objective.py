import numpy as np
import pytest
import torch
from support.scenes import BOX_PRESETS

import anchorkit as ak
from anchorkit.analysis.anchor_search.objective import Objective, shapes_of, survival_by_level
from anchorkit.analysis.anchor_search.sample import draw, every_box
from anchorkit.kernels import operators

GRID_RECIPES = [
    *((name, {}) for name in BOX_PRESETS if not name.startswith("yolo")),
    ("retinanet", {"border": ak.Border(margin=5, before_matching=True), "offset": 0.5}),
    ("retinanet-torchvision", {"border": ak.Border(before_matching=True)}),
    ("ssd300-torchvision", {"infer_strides": True, "image_size": (280, 410)}),
]


def mixed_boxes(count=150):
    """Boxes of every size and aspect in one 333 × 500 image, some across its border."""
    rng = np.random.default_rng(0)
    centres, sides = rng.uniform(0, (500, 333), (count, 2)), np.exp(rng.uniform(1, 6, (count, 2)))
    return ak.Dataset.from_arrays([np.hstack([centres - sides / 2, centres + sides / 2])], (333, 500))


def closed_form(recipe, dataset, survival=None):
    shapes, levels = shapes_of(recipe)
    qualities, scores = Objective(recipe, every_box(dataset, recipe), survival).matches(shapes[None], levels)
    return qualities[0], scores[0]


def as_input(recipe, dataset):
    placement = recipe.resize.place(dataset.image_sizes)
    boxes = torch.from_numpy(placement.to_input(dataset.boxes))
    return recipe.anchors(placement.padded[0].tolist()), boxes, placement.resized[0].tolist()


def plain_score(matches, threshold, weights):
    """Return the kernel's scores in plain PyTorch, from the (N, S) best match of each box with each shape."""
    covers = ((matches / threshold - 0.9) / 0.2).clamp(0, 1)
    best = matches.amax(dim=1)
    terms = covers.amax(dim=1), best, best.clamp(max=0.5), covers.sum(dim=1).clamp(max=3) / 3
    return sum(weight * term for weight, term in zip(weights, terms, strict=True))


@pytest.mark.parametrize(("name", "settings"), GRID_RECIPES)
def test_the_closed_form_finds_the_best_iou_of_the_real_grid(name, settings):
    recipe, dataset = ak.preset(name, **settings), mixed_boxes()
    anchors, boxes, size = as_input(recipe, dataset)
    target = {"boxes": boxes, "labels": torch.zeros(len(boxes), dtype=torch.int64), "image_size": size}
    expected, _ = operators.best_anchors(anchors.tables, recipe.pack(anchors, [target]))
    np.testing.assert_allclose(closed_form(recipe, dataset)[0], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "threshold", "weights"),
    [
        ({}, 0.5, (1, 0.5, 1, 0.15)),
        ({"positive_iou": 0.7}, 0.7, (1, 0.5, 1, 0.15)),
        ({"assigner": ak.ATSSAssigner()}, 0.5, (1, 0.5, 1, 0)),
    ],
)
def test_the_score_on_the_grid_equals_the_dense_formula(settings, threshold, weights):
    recipe, dataset = ak.preset("retinanet", image_size=160, **settings), mixed_boxes()
    anchors, boxes, _ = as_input(recipe, dataset)
    by_level = [
        ak.box_iou(boxes, level.boxes).view(len(boxes), -1, 9).amax(dim=1) for level in anchors.levels
    ]
    expected = plain_score(torch.cat(by_level, dim=1), threshold, weights)
    np.testing.assert_allclose(closed_form(recipe, dataset)[1], expected, atol=1e-3)


@pytest.mark.parametrize("name", ["yolov4", "yolov5"])
def test_the_score_by_shape_equals_the_dense_formula(name):
    recipe, dataset = ak.preset(name), mixed_boxes()
    boxes = as_input(recipe, dataset)[1]
    sides, shapes = (boxes[:, 2:] - boxes[:, :2])[:, None], torch.tensor(recipe.generator.shapes).view(-1, 2)
    if name == "yolov5":
        expected = plain_score(
            torch.minimum(sides / shapes, shapes / sides).amin(dim=2), 0.25, (0.25, 0.5, 0, 0)
        )
    else:
        shared = torch.minimum(sides, shapes).prod(dim=2)
        expected = plain_score(
            shared / (sides.prod(dim=2) + shapes.prod(dim=1) - shared), 0.5, (1, 0.5, 0, 0)
        )
    np.testing.assert_allclose(closed_form(recipe, dataset)[1], expected, atol=1e-4)


def test_a_yolov3_box_scores_zero_on_a_level_where_a_similar_box_overwrites_it():
    # The first two share a cell of stride 16 and of 32, but not of 8. The third is in another image.
    first, second = [68, 68, 72, 72], [76, 68, 80, 72]
    dataset = ak.Dataset.from_arrays([[first, second], [first]], (608, 608))
    coarse_only = ak.preset("yolov3", shapes=[[(90, 90)], [(99, 99)], [(4, 4)]])
    survival = survival_by_level(coarse_only, every_box(dataset, coarse_only), dataset.box_images)
    assert survival.tolist() == [[1, 1, 1], [0, 1, 1], [0, 1, 1]]
    assert closed_form(coarse_only, dataset, survival)[1].tolist() == [0, 1.5, 1.5]


def test_a_draw_spreads_a_box_over_the_cell_and_over_the_scales():
    recipe = ak.preset("retinanet")
    boxes = every_box(ak.Dataset.from_arrays([[[100, 100, 120, 140]]], (800, 800)), recipe)
    drawn = draw(boxes, 2000, 8, 0.25, np.random.default_rng(0))
    np.testing.assert_allclose(np.percentile(drawn.centres[0], [0, 100]), [106, 114], atol=0.1)
    np.testing.assert_allclose(np.percentile(drawn.sides[1], [0, 100]), [30, 50], rtol=0.025)
    np.testing.assert_allclose(drawn.sides[1] / drawn.sides[0], 2, rtol=0.045)
