"""A change to torchvision's code is followed or refused, whether it is made before or after patching."""

import functools

import pytest
from support.hosts import MAIN_FAMILIES, assert_same, batch, twins
from torch.nn import functional
from torchvision.models.detection import _utils, anchor_utils, fcos, retinanet, roi_heads, rpn, ssd
from torchvision.ops import boxes, sigmoid_focal_loss

import anchorkit as ak


def disguised(function):
    """Return a wrapper that has the function's name and module."""
    return functools.wraps(function)(lambda *arguments, **keywords: function(*arguments, **keywords))


@pytest.mark.parametrize(
    ("family", "owner", "name", "replace"),
    [
        ("retinanet", retinanet.RetinaNet, "forward", disguised),
        ("retinanet", retinanet.RetinaNetClassificationHead, "compute_loss", disguised),
        ("retinanet", retinanet, "sigmoid_focal_loss", disguised),
        ("retinanet", boxes, "box_iou", lambda _: boxes.generalized_box_iou),
        ("retinanet", boxes, "nms", functools.partial),
        ("retinanet", _utils, "encode_boxes", disguised),
        ("fcos", fcos, "generalized_box_iou_loss", disguised),
        ("fcos", fcos.FCOS, "forward", disguised),
        ("ssd", ssd.SSD, "forward", disguised),
        ("ssd", _utils.Matcher, "__call__", disguised),
        ("ssd", functional, "cross_entropy", disguised),
        ("faster-rcnn", rpn.RegionProposalNetwork, "forward", disguised),
        ("faster-rcnn", rpn, "concat_box_prediction_layers", disguised),
        ("faster-rcnn", roi_heads.RoIHeads, "subsample", disguised),
        ("faster-rcnn", anchor_utils.AnchorGenerator, "grid_anchors", disguised),
    ],
)
def test_a_monkeypatch_is_refused_until_it_is_undone(monkeypatch, family, owner, name, replace):
    stock, patched = twins(family)
    with monkeypatch.context() as changes:
        changes.setattr(owner, name, replace(getattr(owner, name)))
        for call in lambda: ak.patch(stock), lambda: patched(*batch(counts=(1, 1))):
            with pytest.raises(
                ak.AnchorkitError, match=f"{name} (has been replaced|is not torchvision's own)"
            ):
                call()
    ak.patch(stock)


@pytest.mark.parametrize("owner", ["proposal_matcher", "head.classification_head"])
def test_another_code_for_ignored_anchors_is_refused(owner):
    patched = twins("retinanet")[1]
    functools.reduce(getattr, owner.split("."), patched).BETWEEN_THRESHOLDS = -1
    with pytest.raises(ak.AnchorkitError, match="BETWEEN_THRESHOLDS are -1 and -1"):
        patched(*batch())


@pytest.mark.parametrize("family", ["retinanet", "fcos"])
def test_new_defaults_of_the_focal_loss_are_followed(monkeypatch, family):
    models = twins(family)
    monkeypatch.setattr(sigmoid_focal_loss, "__defaults__", (0.6, 1.5, "none"))
    assert_same(*models)


@pytest.mark.parametrize("family", MAIN_FAMILIES)
def test_a_hook_on_the_anchor_generator_still_runs(family):
    models = twins(family)
    for model in models:
        generator = getattr(model, "rpn", model).anchor_generator
        generator.register_forward_hook(lambda _, __, images: [anchors + 3 for anchors in images])
    assert_same(*models)


def test_a_head_with_its_own_call_still_runs():
    class Warmer(retinanet.RetinaNetClassificationHead):
        def __call__(self, features):
            return super().__call__(features) + 2

    models = twins("retinanet")
    for model in models:
        model.head.classification_head.__class__ = Warmer
    assert_same(*models)


def test_a_profilers_wrapper_around_a_basic_operation_is_allowed(monkeypatch):
    monkeypatch.setattr(functional, "softmax", disguised(functional.softmax))
    assert_same(*twins("ssd"))


def test_a_wrapper_around_the_patched_forward_is_allowed():
    stock, patched = twins("retinanet")
    patched.forward = disguised(patched.forward)  # as Accelerate does
    assert_same(stock, patched)
