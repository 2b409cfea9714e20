"""An audit of a live model sees the pixels, and matches the classes, as the other commands do."""

import warnings

import pytest
import torch
from support import ultralytics_models
from support.shapes import write_shapes

import anchorkit as ak


@pytest.fixture
def network():
    model = ultralytics_models.build()
    model.args = {"imgsz": 160}
    model.names = {0: "red", 1: "blue"}
    return model


@pytest.mark.slow
@pytest.mark.parametrize("loaded", [False, True])
def test_the_audit_and_predict_see_the_same_pixels(network, loaded, shapes):
    seen = []
    network.model[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model = ak.load_model(network)
    dataset = ak.read_dataset(shapes).subset([0])
    model.predict(dataset.image_paths[0])
    predicted = seen[-1]
    ak.audit(dataset, model if loaded else network, advice=False)
    assert (predicted.shape[2:], seen[-1].shape[2:]) == ((128, 160), (160, 160))
    assert torch.equal(seen[-1][:, :, 16:144], predicted)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_known"), [("R_ed", True), ("zebra", False)])
def test_the_audit_and_evaluate_match_class_names_by_one_rule(network, name, is_known, tmp_path):
    labels = write_shapes(tmp_path)
    labels.write_text(labels.read_text().replace('"red"', f'"{name}"'))
    for call in (lambda: ak.audit(labels, network, advice=False), lambda: ak.evaluate(network, labels)):
        with warnings.catch_warnings(record=True, action="always") as caught:
            call()
        assert any(name in str(warning.message) for warning in caught) != is_known
