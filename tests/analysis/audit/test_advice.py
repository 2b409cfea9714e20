import numpy as np
import pytest
from support.audits import scattered
from support.scenes import BOX_PRESETS

import anchorkit as ak
from anchorkit.analysis.audit import advice


def specks(images, side=14):
    corners = np.random.default_rng(0).uniform(0, 230, (images, 3, 2))
    return ak.Dataset.from_arrays(np.dstack([corners, corners + side]), (256, 256))


@pytest.mark.slow
def test_remedies_for_small_boxes_with_their_gain_and_cost():
    dataset = specks(30)
    found = ak.audit(dataset, ak.preset("retinanet", image_size=256)).advice
    remedies = {remedy.kind: remedy for remedy in found.remedies}
    cost = {
        kind: remedy.anchors_per_image / found.current.anchors_per_image for kind, remedy in remedies.items()
    }

    # 14² / 32² is under 0.5, but 14² / 16² is not; and an input of 384 makes them 21², which is still under.
    assert found.current.tally.covered == remedies["larger-input"].tally.covered == 0
    assert remedies["finer-level"].tally.covered > 80
    assert remedies["fitted-anchors"].tally.covered > 60
    assert remedies["guarantee"].tally.missed == 0
    assert cost["fitted-anchors"] == 1
    assert cost["finer-level"] == pytest.approx(4, abs=0.01)
    assert cost["larger-input"] == 1.5**2


@pytest.mark.slow
@pytest.mark.parametrize("name", ak.presets())
@pytest.mark.filterwarnings("ignore:The labels have no angles")
def test_every_preset_gets_remedies_that_an_audit_bears_out(name):
    dataset = scattered([(120, 200)] * 2, per_image=8)
    remedies = ak.audit(dataset, name).advice.remedies
    kinds = {remedy.kind for remedy in remedies}
    assert {"finer-level", "larger-input"} <= kinds
    assert ("fitted-anchors" in kinds) == (name in BOX_PRESETS)
    for remedy in remedies:
        assert ak.audit(dataset, remedy.recipe, advice=False).overall == remedy.tally


@pytest.mark.slow
def test_the_sample_is_bounded_and_seeded(monkeypatch):
    monkeypatch.setattr(advice, "SAMPLE_IMAGES", 5)
    first, second = (ak.audit(specks(12), "yolov5").advice for _ in range(2))
    assert (first.images, first.current.tally.boxes) == (5, 15)
    assert first.to_dict() == second.to_dict()
