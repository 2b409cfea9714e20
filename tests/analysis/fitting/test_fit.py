import functools
import importlib
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from support.fit_data import lognormal_sides, scattered
from support.scenes import BOX_PRESETS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.image_list import ImageList

import anchorkit as ak
from anchorkit.analysis.anchor_search import search

BRIEF = 0.05
fit_briefly = functools.partial(search.fit_anchors, effort=BRIEF)


@pytest.fixture
def brief(monkeypatch):
    """Makes `fit` search briefly, for tests of what it does with the result."""
    monkeypatch.setattr(importlib.import_module("anchorkit.analysis.fitting.fit"), "fit_anchors", fit_briefly)


@pytest.fixture(scope="module")
def small_wide_boxes():
    return scattered(lognormal_sides(400, 40, ratio=0.2))


@pytest.mark.slow
@pytest.mark.parametrize("name", BOX_PRESETS)
def test_every_preset_gains_on_images_that_it_did_not_see(brief, small_wide_boxes, name):
    recipe = ak.preset(name, image_size=320) if "ssd" not in name else ak.preset(name)
    result = ak.fit(small_wide_boxes, recipe)
    assert result.held_out and not result.kept_current and result.before.images == result.after.images == 10
    assert result.after.covered >= result.before.covered
    assert result.after.shape_iou.mean() > result.before.shape_iou.mean() + 0.1
    assert result.recipe.generator.anchors_per_cell == recipe.generator.anchors_per_cell
    assert result.recipe.replace(generator=recipe.generator) == recipe


@pytest.mark.parametrize(
    "settings",
    [{"assigner": ak.ATSSAssigner()}, {"assigner": ak.WassersteinAssigner()}, {"border": ak.Border()}],
    ids=["atss", "wasserstein", "border"],
)
def test_other_rules_get_closer_anchors(brief, small_wide_boxes, settings):
    result = ak.fit(small_wide_boxes, ak.preset("retinanet", image_size=320, **settings))
    assert not result.kept_current and result.after.mean_best_iou > result.before.mean_best_iou + 0.15


@pytest.mark.slow
def test_four_shapes_are_found_and_more_anchors_add_nothing():
    four = [(8, 12), (14, 30), (24, 16), (36, 34)]
    result = ak.fit(scattered(np.random.default_rng(0).permutation(four * 125)), "yolov5")
    shapes = np.concatenate(result.recipe.generator.shapes)
    np.testing.assert_allclose(sorted(shapes[:4].tolist()), four, rtol=0.02)
    assert shapes[4:].tolist() == [[62, 45], [59, 119], [116, 90], [156, 198], [373, 326]]
    assert "only 4 of the 9 anchors" in result.notes[-1] and "more anchors add nothing" in result.notes[-1]


@pytest.mark.slow
def test_poles_get_tall_ratios_that_torchvision_builds():
    poles = scattered([(8, 240)] * 200, image_size=800)
    result = ak.fit(poles, "retinanet-torchvision")
    generator = result.recipe.generator
    # A pole midway between two cells reaches IoU 0.5 only with an anchor of exactly 16 × 240.
    assert min(generator.ratios) > 10 and result.before.covered == 0 and result.after.covered >= 40
    assert generator.sizes[3:] == ak.preset("retinanet-torchvision").generator.sizes[3:]

    theirs = AnchorGenerator(generator.sizes, (generator.ratios,) * 5)
    maps = [torch.zeros(1, 1, side, side) for side in (100, 50, 25, 13, 7)]
    (anchors,) = theirs(ImageList(torch.zeros(1, 3, 800, 800), [(800, 800)]), maps)
    assert ak.box_iou(torch.from_numpy(poles.boxes[:20]), anchors).amax(dim=1).min() > 0.45
    with pytest.raises(ak.AnchorkitError, match=r"6 entries.*5 levels"):
        result.recipe.replace(sizes=[*generator.sizes, (1024,)])


def test_anchors_that_suit_the_data_are_kept(brief):
    recipe = ak.preset("yolov5")
    sides = np.tile(np.concatenate(recipe.generator.shapes), (50, 1))
    result = ak.fit(scattered(sides * np.random.default_rng(0).lognormal(0, 0.1, sides.shape)), recipe)
    assert result.kept_current and result.recipe == recipe and result.after is result.before
    assert result.summary.startswith("Keep the current anchors") and not result.warnings


def test_fitting_again_keeps_the_fitted_anchors(brief, small_wide_boxes):
    fitted = ak.fit(small_wide_boxes, ak.preset("retinanet", image_size=320)).recipe
    assert ak.fit(small_wide_boxes, fitted, seed=1).kept_current


@pytest.mark.slow
def test_the_same_seed_gives_the_same_answer_and_global_state_is_untouched(small_wide_boxes):
    np.random.seed(1)
    first = fit_briefly(small_wide_boxes, "retinanet", seed=3)
    assert np.random.random() == np.random.RandomState(1).random()
    assert fit_briefly(small_wide_boxes, "retinanet", seed=3) == first


@pytest.mark.slow
def test_the_search_travels_far_minds_the_stride_and_leaves_unused_levels_alone():
    tiny = scattered(np.full((200, 2), 6), image_size=800)
    fitted = search.fit_anchors(tiny, "retinanet", effort=search.QUICK)
    by_shape = ak.preset("retinanet", sizes=[6], ratios=[1])
    assert ak.audit(tiny, fitted, advice=False).covered > 1.4 * ak.audit(tiny, by_shape, advice=False).covered
    np.testing.assert_allclose(
        fitted.generator.sizes[1:], ak.preset("retinanet").generator.sizes[1:], rtol=0.01
    )


def test_boxes_on_the_cell_centres_do_not_get_anchors_that_only_work_there():
    centres = np.random.default_rng(0).integers(2, 98, (20, 10, 2)) * 8
    aligned = ak.Dataset.from_arrays(list(np.concatenate([centres - 4, centres + 4], axis=2)), (800, 800))
    fitted = fit_briefly(aligned, "retinanet", anchors_per_cell=1)
    elsewhere = fit_briefly(scattered(np.full((500, 2), 8), image_size=800), "retinanet", anchors_per_cell=1)
    # Anchors of 8 px would match the aligned boxes exactly, but a larger one reaches more of a cell.
    assert 8.4 < fitted.generator.sizes[0][0] == pytest.approx(elsewhere.generator.sizes[0][0], rel=0.05)


def test_scale_jitter_spreads_the_anchors_and_counts_in_the_verdict(brief):
    one_size = scattered(np.full((300, 2), 40))
    exact = ak.fit(one_size, "yolov5").recipe
    result = ak.fit(one_size, exact, scale_jitter=0.5)
    sizes = np.sqrt(np.concatenate(result.recipe.generator.shapes).prod(axis=1))
    assert not result.kept_current and ((sizes > 20) & (sizes < 60)).sum() >= 6
    assert "Over scales of 0.5 to 1.5" in result.notes[1]


def test_a_new_count_is_delivered_and_its_losers_are_named(brief):
    sides = np.tile([(60, 60)] * 9 + [(130, 50)], (40, 1))
    dataset = scattered(sides, image_size=800, labels=[[0] * 9 + [1]] * 40, class_names=["ball", "bus"])
    result = ak.fit(
        dataset, ak.preset("retinanet", strides=[8], sizes=[60, 80], ratios=[0.4, 1]), anchors_per_cell=1
    )
    assert not result.kept_current and result.recipe.generator.anchors_per_cell == (1,)
    assert "do not beat" in result.summary
    assert {"Class 'bus'", "Size band 64-128 px"} <= {
        text.split(" gets worse")[0] for text in result.warnings
    }


def test_a_small_dataset_is_used_whole_and_says_so(brief):
    result = ak.fit(scattered(lognormal_sides(100, 12), per_image=100))
    assert not result.held_out and not result.kept_current and result.after.boxes == 100
    assert "Too few images" in result.notes[0]


def test_one_box_is_no_evidence(brief):
    assert ak.fit(scattered([(5, 5)], per_image=1)).kept_current


def test_progress_reaches_its_total(small_wide_boxes):
    calls = []
    fit_briefly(small_wide_boxes, "yolov5", progress=lambda *call: calls.append(call))
    assert [done for _, done, _ in calls] == list(range(1, calls[-1][2] + 1))


@dataclass(frozen=True)
class OwnAnchors:
    strides = (8,)
    anchors_per_cell = (1,)

    def levels(self, image_size, grid_sizes):
        return ak.ShapeAnchors([[(8, 8)]], self.strides).levels(image_size, grid_sizes)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"anchors_per_cell": 0}, "from 1 to 36"),
        ({"anchors_per_cell": 2.5}, "whole number"),
        ({"anchors_per_cell": 5, "recipe": "ssd300"}, "even number from 4"),
        ({"scale_jitter": 1.2}, "give 0.2"),
        ({"scale_jitter": float("nan")}, "below 1"),
        ({"held_out": 25}, "share of the images"),
        ({"seed": -1}, "from 0"),
        ({"data": ak.Dataset.from_arrays([[]], (100, 100))}, "no usable boxes"),
        ({"recipe": ak.preset("retinanet", generator=OwnAnchors())}, "OwnAnchors cannot be fitted"),
    ],
)
def test_bad_input_is_refused_by_name(small_wide_boxes, arguments, message):
    with pytest.raises(ak.AnchorkitError, match=message):
        ak.fit(**{"data": small_wide_boxes, **arguments})


@pytest.mark.usefixtures("quick_fits")
def test_a_fit_that_makes_boxes_share_anchors_says_so():
    # YOLOv4 trains every anchor of a near enough shape, and fitted anchors are all near.
    rng = np.random.default_rng(0)
    corners, sides = rng.normal(280, 35, (24, 15, 2)), rng.uniform(25, 60, (24, 15, 2))
    fit = ak.fit(ak.Dataset.from_arrays(list(np.dstack([corners, corners + sides])), (608, 608)), "yolov4")
    [warning] = [text for text in fit.warnings if "share an anchor" in text]
    assert fit.after.sharing > fit.before.sharing and f"{fit.before.sharing} → {fit.after.sharing}" in warning


@pytest.mark.parametrize(("counts", "held_out"), [({"train": 40}, None), ({"train": 30, "val": 10}, 0.25)])
def test_the_test_split_has_no_say_in_the_recipe(brief, counts, held_out):
    given = ak.preset("yolov5", image_size=256)
    splits = [name for name, count in counts.items() for _ in range(count)] + ["test"] * 20

    def fitted(test_size):
        sides = np.vstack([lognormal_sides(160, 30, 0.1, ratio=0.03), lognormal_sides(80, test_size, 0.1)])
        dataset = scattered(sides, 256, per_image=4, image_splits=splits)
        return ak.fit(dataset, given, held_out=held_out).recipe.generator

    assert fitted(28) == fitted(90) != given.generator
