"""Replays the answers of detectron2 0.6 and mmdetection 3.3, which tests/peers/record_configs.py records."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import config_cases as cases

import anchorkit as ak

RECORDED = Path(__file__).with_name("recorded")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("framework", "case"), [(framework, case) for framework, names in cases.EXPORTS.items() for case in names]
)
def test_the_framework_makes_our_anchors_of_an_export(framework, case):
    recipe = cases.export_recipe(framework, case)
    with np.load(RECORDED / f"{framework}-exports.npz") as recorded:
        settings, theirs = str(recorded[f"{case}.settings"]), torch.from_numpy(recorded[f"{case}.anchors"])
    assert cases.settings_of(ak.export_config(recipe, framework)) == settings, "Record the peers again."
    if case == "free-on-corners":  # The export warns of this shift.
        recipe = recipe.replace(offset=0.5)
    ours = recipe.anchors(cases.export_image_size(recipe)).boxes
    # mmdetection computes the shapes in float32, and detectron2 in float64 as we do.
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0 if framework == "detectron2" else 2e-4)


@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("case", cases.ASSIGNERS)
def test_matches_equal_mmdetections(case, backend):
    with np.load(RECORDED / "mmdet-assigners.npz") as recorded:
        boxes, theirs = torch.from_numpy(recorded["boxes"]), torch.from_numpy(recorded[case]).int()
    if case.startswith("atss"):  # mmdetection leaves it to topk which of two equally near anchors it takes.
        boxes, theirs = boxes[:2], theirs[:2]
    recipe = ak.preset("retinanet", **cases.ASSIGNERS[case][2])
    targets = [{"boxes": image, "labels": torch.zeros(len(image), dtype=torch.int64)} for image in boxes]
    with ak.backend(backend):
        assert torch.equal(recipe.assign(recipe.anchors(cases.ASSIGNER_IMAGE_SIZE), targets).matched, theirs)


def recorded_head(write, case, model):
    """Return the model's recipe, its anchors, the targets, and mmdetection's answer."""
    with np.load(RECORDED / "mmdet-heads.npz") as recorded:
        boxes, theirs = torch.from_numpy(recorded["boxes"]), torch.from_numpy(recorded[case]).int()
    recipe = ak.load_recipe(write("head.py", f"model = {model!r}"))
    targets = [{"boxes": image, "labels": torch.arange(len(image))} for image in boxes]
    return recipe, recipe.anchors(cases.ASSIGNER_IMAGE_SIZE), targets, theirs


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("backend", ["reference", "numba"])
@pytest.mark.parametrize("case", cases.HEADS)
def test_matches_equal_the_targets_of_mmdetections_heads(write, monkeypatch, case, backend):
    monkeypatch.setattr("anchorkit.assign.grid._PAIRS_AT_ONCE", 10_000)  # so that images are split
    recipe, anchors, targets, theirs = recorded_head(write, case, cases.HEADS[case])
    empty = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
    with ak.backend(backend):
        assert torch.equal(recipe.assign(anchors, [empty, *targets]).matched[1:], theirs)
        assert recipe.assign(anchors, [empty]).matched.eq(-1).all()


def test_yolox_covers_the_boxes_that_have_a_cell_which_mmdetection_prefers(write):
    with pytest.warns(UserWarning, match="the same boxes are covered"):
        recipe, anchors, targets, theirs = recorded_head(write, "yolox", cases.YOLOX)
    images, cells, boxes = recipe.assign(anchors, targets).pairs.T
    corners = torch.stack([target["boxes"] for target in targets])[images, boxes]
    centres = anchors.boxes[cells].view(-1, 2, 2).mean(dim=1)
    inside = ((centres > corners[:, :2]) & (centres < corners[:, 2:])).all(dim=1)
    assert torch.equal(torch.zeros_like(theirs).index_put((images, boxes), inside.int(), True), theirs)
    assert (theirs == 0).any()


@pytest.mark.parametrize("case", cases.RESIZES)
def test_the_recipe_resizes_as_mmdetection_trains(sample, case):
    pipeline = [{"type": "LoadImageFromFile"}, *cases.RESIZES[case]]
    training = f"train_dataloader = dict(dataset=dict(pipeline={pipeline!r}))\nsize = 800"
    with pytest.warns(UserWarning) as caught:
        resize = ak.load_recipe(sample("mmdet.py", "size = 600", training, "(1000,", "(1333,")).resize
    assert "takes training's" in str(caught[-1].message)
    with np.load(RECORDED / "mmdet-resizes.npz") as recorded:
        resized, padded = np.split(recorded[case], 2, axis=1)
    placed = resize.place(cases.PHOTOS)
    # Where it keeps the ratio, FixShapeResize rounds to the nearest pixel, and CornerLetterbox down.
    np.testing.assert_allclose(placed.resized, resized, atol=1.001 if case == "fixed-with-ratio" else 1e-3)
    if case != "fixed-with-ratio":  # The sample's preprocessor then pads to multiples of 64.
        np.testing.assert_array_equal(placed.padded, -(-padded // 64) * 64)
