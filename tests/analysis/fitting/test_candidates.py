from types import SimpleNamespace

import numpy as np
import pytest

import anchorkit as ak
from anchorkit.analysis.fitting.candidates import Candidate, recommend
from anchorkit.recipes.levels import add_finer_level

BOXES = np.arange(1000)


def choice(preset, given, larger, finer):
    """Recommend among three candidates, each given as the share that it serves and its compute."""
    recipe = ak.preset(preset, image_size=256)
    recipes = recipe, recipe.replace(image_size=352), add_finer_level(recipe)
    candidates = [
        Candidate(name, recipe, compute, SimpleNamespace(served=served * len(BOXES) > BOXES))
        for name, recipe, (served, compute) in zip(
            ("given", "larger", "finer"), recipes, (given, larger, finer), strict=True
        )
    ]
    chosen, reasons = recommend(candidates, BOXES)
    return chosen.name, reasons


@pytest.mark.parametrize("served", [0.975, 0.885])
def test_for_points_a_cheaper_level_that_serves_more_beats_a_larger_input(served):
    assert choice("yolov8", (0.7, 1), (0.88, 1.78), (served, 1.67)) == ("finer", [])


@pytest.mark.parametrize(
    ("preset", "candidates", "chosen", "reason"),
    [
        ("retinanet", [(0.7, 1), (0.88, 1.78), (0.95, 1.67)], "larger", "must serve 10 points more"),
        ("yolov8", [(0.98, 1), (0.98, 1.78), (0.99, 0.9)], "given", "must serve 2 points more"),
    ],
)
def test_a_candidate_that_is_better_on_both_counts_loses_only_with_a_reason(
    preset, candidates, chosen, reason
):
    name, [note] = choice(preset, *candidates)
    assert name == chosen and "finer" in note and reason in note
