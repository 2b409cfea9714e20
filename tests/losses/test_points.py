"""The criteria of anchor points. A subclass of a part takes no fused kernel, and must give the same terms."""

import dataclasses

import pytest
import torch
from support.scenes import awkward_targets, head_outputs, small_preset

import anchorkit as ak


def subclassed(part):
    return type("Own", (type(part),), {})(**dataclasses.asdict(part))


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("fcos", {"class_weight": 2.0, "box_weight": 3.0, "centerness_weight": 0.5}),
        ("yolox", {}),
        ("yolox", {"l1_weight": 0.5, "objectness_weight": 2.0, "box_loss": ak.IoULoss("giou")}),
        ("yolov8", {}),
    ],
)
@pytest.mark.parametrize("counts", [(5, 0), (0, 0)])
def test_fused_terms_equal_those_of_the_parts(name, keywords, counts):
    recipe, size = small_preset(name, **keywords)
    anchors = recipe.anchors(size)
    outputs = head_outputs(recipe, anchors, 2)
    step = recipe.step(ak.Predictions(**outputs), anchors, awkward_targets(counts, size, 0))
    criterion = recipe.criterion
    if name == "fcos":
        criterion = dataclasses.replace(criterion, classification=subclassed(criterion.classification))

    results = []
    for terms in (
        recipe.criterion.compute(step),
        criterion.compute(dataclasses.replace(step, coder=subclassed(step.coder))),
    ):
        results.append((list(terms.items()), torch.autograd.grad(sum(terms.values()), [*outputs.values()])))
    (terms, gradients), (expected, expected_gradients) = results
    assert [term for term, _ in terms] == [term for term, _ in expected]
    torch.testing.assert_close(dict(terms), dict(expected), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["yolov5", "yolox", "yolov8"])
def test_a_term_may_be_weighted_in_place(name):
    recipe, size = small_preset(name)
    anchors = recipe.anchors(size)
    outputs = head_outputs(recipe, anchors, 2)
    terms = recipe.loss(ak.Predictions(**outputs), anchors, awkward_targets((5, 0), size, 0))
    leaves = [*outputs.values()]
    expected = torch.autograd.grad(sum(terms.values()) + 2 * terms["box"], leaves, retain_graph=True)
    terms["box"] *= 3
    torch.testing.assert_close(torch.autograd.grad(sum(terms.values()), leaves), expected)
