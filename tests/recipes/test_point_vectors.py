"""The recordings in tests/vectors/points and tests/vectors/oriented, on every backend."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from point_peers import predictions_of
from support import oriented_scenes
from support.point_scenes import CLASSES, assert_same_detections, assert_same_training, gradients_of
from support.scenes import POINT_PRESETS

import anchorkit as ak

CASES = [
    *product(POINT_PRESETS, ["empty", "crowded", "extreme", "overlapping"]),
    *product(oriented_scenes.PRESETS, oriented_scenes.RECORDED_CASES),
]


def recording(name, device):
    folder = "points" if name in POINT_PRESETS else "oriented"
    with np.load(Path(__file__).parents[1] / "vectors" / folder / f"{name}.npz") as file:
        arrays = {key: torch.from_numpy(file[key]).to(device) for key in file}

    def under(prefix):
        return {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}

    recipe = ak.preset(name, num_classes=CLASSES)
    outputs = {key: value.float().requires_grad_() for key, value in under("output/").items()}
    return recipe, recipe.anchors(arrays["image_size"].tolist(), device=device), outputs, under


@pytest.mark.slow
@pytest.mark.parametrize(("name", "case"), CASES)
def test_losses_and_gradients(name, case, device):
    recipe, anchors, outputs, under = recording(name, device)
    terms = recipe.loss(predictions_of(outputs), anchors, [under(f"{case}/{image}/") for image in range(2)])
    assert_same_training(
        terms, gradients_of(terms, outputs), under(f"{case}/loss/"), under(f"{case}/gradient/")
    )


@pytest.mark.parametrize("name", POINT_PRESETS)
def test_detections(name, device):
    recipe, anchors, outputs, under = recording(name, device)
    expected = [under(f"detections/{image}/") for image in range(2)]
    assert_same_detections(recipe.detect(predictions_of(outputs), anchors), expected)
