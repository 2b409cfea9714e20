"""darknet's files give the outputs that OpenCV computes from them."""

import numpy as np
import pytest
import torch
from support.darknet_files import cfg, conv, write_model

import anchorkit as ak

BODIES = {
    "shortcut": conv(4) + conv(8, 3, "mish") + "[shortcut]\nfrom=-3\nactivation=leaky\n",
    "narrower-shortcut": conv(4) + conv(8) + "[shortcut]\nfrom=-2\nactivation=linear\n",
    "grouped": conv(8, 3, "swish", groups=8) + conv(8, 5, "relu", groups=2) + "[dropout]\nprobability=.15\n",
    "route-groups": "[route]\nlayers=-1\ngroups=2\ngroup_id=1\n" + conv(8, 3),
    "spp": "[maxpool]\nsize=5\nstride=1\n[route]\nlayers=-2\n[maxpool]\nsize=2\nstride=1\n"
    "[route]\nlayers=-1,-3,-4\n" + conv(8),
    "attention": conv(8, activation="logistic") + "[sam]\nfrom=-2\n",
    "excitation": "[avgpool]\n" + conv(8, activation="logistic", norm=0) + "[scale_channels]\nfrom=-3\n",
}


def assert_equals_opencv(weights):
    cv2 = pytest.importorskip("cv2")
    model, images = (
        ak.load_model(weights),
        torch.rand(1, 3, 32, 64, generator=torch.Generator().manual_seed(0)),
    )
    net = cv2.dnn.readNetFromDarknet(str(weights.with_suffix(".cfg")), str(weights))
    net.setInput(images.numpy())
    theirs = np.concatenate(sorted(net.forward(net.getUnconnectedOutLayersNames()), key=len, reverse=True))
    with torch.no_grad():
        ours = model.detector.predictions(images)
    boxes = model.recipe.coder.decode(ours.deltas[0], model.recipe.anchors().take())
    fractions = ak.convert_boxes(boxes, "xyxy", "cxcywh") / torch.tensor([64, 32] * 2)
    np.testing.assert_allclose(fractions, theirs[:, :4], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(ours.objectness[0].sigmoid(), theirs[:, 4], atol=1e-4)
    scores = (ours.objectness[0, :, None].sigmoid() * ours.logits[0].sigmoid()).numpy()
    reported = theirs[:, 5:] > 0  # It zeroes the low ones.
    assert reported.any()
    np.testing.assert_allclose(scores[reported], theirs[:, 5:][reported], atol=1e-4)
    return model


@pytest.mark.parametrize("body", BODIES)
def test_each_kind_of_layer(body, tmp_path):
    model = assert_equals_opencv(write_model(tmp_path, cfg(BODIES[body])))
    assert (model.class_names, model.recipe.resize) == (("Blue", "green"), ak.Stretch((32, 64)))


def test_the_old_header_and_scaled_yolov4s_coding(tmp_path):
    assert_equals_opencv(write_model(tmp_path, cfg("", extra="new_coords=1", activation="logistic"), (0, 1)))


def test_the_cfg_and_the_names_are_found_or_given(tmp_path):
    weights = write_model(tmp_path, cfg("")).rename(tmp_path / "net_best.weights")
    (tmp_path / "other.cfg").write_text("[net]")
    assert ak.load_recipe(weights) == ak.load_model(weights).recipe
    (tmp_path / "net.cfg").rename(tmp_path / "third.cfg")
    with pytest.raises(ak.AnchorkitError, match=r"several cfg files.*config"):
        ak.load_model(weights)
    (tmp_path / "net.names").unlink()
    with pytest.warns(UserWarning, match="go by number"):
        assert ak.load_model(weights, config=tmp_path / "third.cfg").class_names == ("0", "1")
    assert ak.load_model(weights, config=tmp_path / "third.cfg", names=["a", "b"]).class_names == ("a", "b")


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda content: content[:-4], "is cut short"),
        (lambda content: content + bytes(4), "so it belongs to another cfg"),
        (lambda content: b"", "does not start as"),
        (lambda content: b"version https://git-lfs", "does not start as"),
        (lambda content: content[:-4] + b"\xff" * 4, "not finite"),
    ],
)
def test_a_damaged_file_is_refused(change, complaint, tmp_path):
    weights = write_model(tmp_path, cfg(""))
    weights.write_bytes(change(weights.read_bytes()))
    with pytest.raises(ak.AnchorkitError, match=f"net.weights: .*{complaint}"):
        ak.load_model(weights)


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        ("[l2norm]\n", r"\[l2norm\] at line 15: anchorkit cannot run"),
        (conv(8, activation="stair"), "stair"),
        (conv(8, antialiasing=1), "antialiasing"),
        (conv(8, groups=3), "3 groups do not divide"),
    ],
)
def test_a_layer_that_we_lack_is_named(body, complaint, tmp_path):
    with pytest.raises(ak.AnchorkitError, match=f"net.cfg: .*{complaint}"):
        ak.load_model(write_model(tmp_path, cfg(body)))


def test_a_huge_network_is_refused_before_it_is_built(tmp_path):
    weights = write_model(tmp_path, cfg(""))
    (tmp_path / "net.cfg").write_text(cfg(conv(900_000) + conv(900_000) + conv(8)))
    with pytest.raises(ak.AnchorkitError, match="past the limit"):
        ak.load_model(weights)


def test_a_short_file_is_refused_before_its_network_is_allocated(tmp_path, monkeypatch):
    weights = write_model(tmp_path, cfg(""))
    weights.write_bytes(weights.read_bytes()[:24])
    devices = set()
    monkeypatch.setattr(
        torch.nn.Conv2d, "reset_parameters", lambda layer: devices.add(layer.weight.device.type)
    )
    with pytest.raises(ak.AnchorkitError, match="has 24 bytes"):
        ak.load_model(weights)
    assert devices == {"meta"}


def test_the_tiny_models_masks(quick_fits, tmp_path):
    """Anchor 0 is in no mask and anchor 3 is in both."""
    write_model(tmp_path, cfg("").replace("mask=0,1,2", "mask=1,2,3"))
    recipe = ak.load_recipe(tmp_path / "net.cfg")
    data = ak.Dataset.from_arrays([[[1, 1, 5, 6], [10, 10, 18, 20], [30, 2, 50, 26]]], (32, 64))
    assert ak.audit(data, recipe, advice=False).positives.tolist() == [0, 1, 2]
    assert ak.fit(data, recipe).after.missed <= 1

    (tmp_path / "again.cfg").write_text(ak.export_config(recipe, "darknet"))
    ak.save_recipe(recipe, tmp_path / "recipe.yaml")
    for file in ("again.cfg", "recipe.yaml"):
        again = ak.load_recipe(tmp_path / file)
        assert (again.generator, again.assigner) == (recipe.generator, recipe.assigner)


def test_a_cfg_that_fits_both_darknets_says_how_to_choose(tmp_path):
    text = cfg("").replace("scale_x_y=1.1", "")
    (tmp_path / "a.cfg").write_text(text)
    with pytest.warns(UserWarning, match="add letter_box=0"):
        assert ak.load_recipe(tmp_path / "a.cfg").resize == ak.Letterbox((32, 64))
    (tmp_path / "a.cfg").write_text(text.replace("[net]", "[net]\nletter_box=0"))
    assert ak.load_recipe(tmp_path / "a.cfg").resize == ak.Stretch((32, 64))
