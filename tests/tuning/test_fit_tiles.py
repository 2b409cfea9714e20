import numpy as np
import pytest
from support.shapes import micro_settings, skip_plots
from support.tiles import scattered, write_squares

import anchorkit as ak

POINTS = ak.preset("yolov8", image_size=64)


@pytest.fixture(scope="module")
def large():
    return ak.Dataset.from_arrays([scattered((200, 260), 12, seed)[0] for seed in range(24)], (200, 260))


@pytest.mark.slow
def test_anchors_are_fitted_to_the_scale_of_the_tiles(large):
    fit = ak.fit(large, ak.preset("yolov5", image_size=128), tile=64, scale_jitter=0.1)
    sides = [(anchor.width * anchor.height) ** 0.5 for anchor in fit.after.anchor_use if anchor.positives]
    assert 12 <= np.median(sides) <= 22  # The boxes are 6 to 11 px, and a tile is enlarged twice.
    assert fit.tiles.size == 64 and fit.after.boxes == fit.before.boxes == len(fit.after.dataset.boxes)


@pytest.mark.slow
def test_tiles_are_a_candidate_at_their_true_compute(large):
    beyond = ak.fit(large, POINTS)
    assert beyond.tiles is None and any("tile='auto'" in note for note in beyond.notes)

    [within] = [one for one in ak.fit(large, POINTS, budget=40).candidates if one.audit.tiles]
    assert within.compute == pytest.approx(within.audit.tiles.passes_per_image)

    asked = ak.fit(large, POINTS, tile=64)
    assert asked.candidates[0].compute == pytest.approx(20)
    assert asked.tiles.size == 64 and asked.before.tiles is None and not asked.kept_current


@pytest.mark.slow
def test_a_trial_trains_on_tiles_for_as_many_steps(tmp_path, monkeypatch):
    skip_plots(monkeypatch)
    dataset = write_squares(tmp_path / "images", size=(100, 100), count=8)
    settings = micro_settings()
    device = settings.pop("device")
    fit = ak.fit(dataset, POINTS, tile=64, devices=device, trial=tmp_path / "runs", seeds=1, **settings)
    given, tiled, *_ = fit.trial.arms
    assert given.tiling is None and tiled.compute == pytest.approx(4)
    assert ak.load_model(tiled.runs[0]).settings.tiles_per_epoch == 3
