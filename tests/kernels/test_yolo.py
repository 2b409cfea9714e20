"""YOLO's operators, and RetinaNet's in few launches, against their references and the plain path."""

from dataclasses import dataclass

import pytest
import torch
from support.scenes import as_maps, awkward_targets, head_outputs, one_image, seeded, small_preset

import anchorkit as ak
from anchorkit.kernels import operators
from anchorkit.kernels.cases import SMALL, Scene

SETTINGS = {
    "v3": ("yolov3", {"label_smoothing": 0.1, "ignore_iou": 0.2}),
    "v4": ("yolov4", {"ignore_iou": 0.2, "ignore_class_score": 0.6, "favour_small_boxes": True}),
    "v5": ("yolov5", {}),
    "v5-focal": (
        "yolov5",
        {
            "box_loss": ak.IoULoss("giou"),
            "criterion": ak.YoloV5Loss(0.05, 1, 0.5, (4, 1, 0.4), 0.1, 1.5, 0.7, 1.5, 0.6, "best"),
        },
    ),
    "retinanet": ("retinanet", {"class_weight": 0.5, "box_weight": 2.0}),
    "by-image": ("retinanet-torchvision", {}),
}


@dataclass(frozen=True)
class OwnCoder(ak.CellCoder):
    """The same formula, which the kernels cannot know."""


def crowded(size):
    """Boxes that share anchors, with the same class and with others, and a crowd region."""
    targets = awkward_targets((12, 0, 4), size, 1)
    boxes = targets[0]["boxes"]
    targets[0] = {
        "boxes": torch.cat([boxes, boxes[:6] + 0.25, boxes[:3] - 0.25]),
        "labels": torch.randint(3, (21,), generator=seeded(0)),
        "iscrowd": torch.arange(21) == 11,
    }
    return targets


def trained(recipe, size, targets, layout="flat", device="cpu"):
    anchors = recipe.anchors(size, device=device)
    outputs = head_outputs(recipe, anchors, len(targets))
    if layout == "flat":
        predictions = ak.Predictions(**outputs)
    elif recipe.has_objectness:
        whole = torch.cat([outputs["deltas"], outputs["objectness"][..., None], outputs["logits"]], dim=2)
        predictions = ak.Predictions.from_maps(as_maps(whole, anchors), num_classes=3)
    else:
        predictions = ak.Predictions.from_maps(*(as_maps(output, anchors) for output in outputs.values()))
    terms = recipe.loss(predictions, anchors, targets)
    total = sum(weight * term for weight, term in enumerate(terms.values(), 1))
    return terms, torch.autograd.grad(total, list(outputs.values())), recipe.state_dict()


def assert_same_step(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6, check_device=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setting", "layout"), list(zip(SETTINGS, ["flat", "maps", "maps"] * 2, strict=True))
)
def test_a_step_equals_the_references(setting, layout, fast_device):
    name, keywords = SETTINGS[setting]
    recipe, size = small_preset(name, **keywords)
    with ak.backend("reference"):
        expected = trained(recipe.replace(), size, crowded(size))
    assert_same_step(trained(recipe, size, crowded(size), layout, fast_device), expected)


@pytest.mark.parametrize("setting", ["v3", "v4", "v5-focal"])
def test_a_users_coder_trains_alike_on_the_plain_path(setting, fast_device):
    name, keywords = SETTINGS[setting]
    recipe, size = small_preset(name, **keywords)
    with ak.backend("reference"):
        expected = trained(recipe, size, crowded(size))
    own = recipe.replace(coder=OwnCoder(recipe.coder.scale_xy, recipe.coder.sides))
    assert_same_step(trained(own, size, crowded(size), "maps", fast_device), expected)


def test_pairs_are_chained_from_the_last_to_the_first(device):
    recipe, size = small_preset("yolov5")
    two = one_image([1, 1, 9, 9], [2, 2, 9, 9])
    targets = recipe.pack(recipe.anchors(size, device=device), two + two)
    pairs = [
        (0, 2, 1),
        (1, 2, 3),
        (0, -1, 0),
        (0, 2, 0),
        (1, 0, 3),
        (0, 2, 1),
        (1, 2, 2),
        (0, 3, 0),
        (2, 0, 0),
    ]
    matched, last, previous = operators.link_pairs(*torch.tensor(pairs, device=device).T, targets, 3)
    assert matched.tolist() == [[-1, -1, 1], [1, -1, 0]]
    assert last.tolist() == [[-1, -1, 5], [4, -1, 6]]
    assert previous.tolist() == [-1, -1, -1, 0, -1, 3, 1, -1, -1]


def test_long_chains_come_out_in_order(fast_device):
    scene = Scene(SMALL)
    pairs = scene.integers(3, 500), scene.integers(8, 500) - 1, scene.integers(12, 500)
    targets = scene.targets._replace(offsets=scene.targets.offsets.to(fast_device))
    found = operators.link_pairs(*(column.to(fast_device) for column in pairs), targets, 7)
    with ak.backend("reference"):
        torch.testing.assert_close(found, operators.link_pairs(*pairs, scene.targets, 7), check_device=False)


@pytest.mark.parametrize("output", ["logits", "deltas", "objectness"])
def test_a_diverged_head_shows_in_the_loss(output, fast_device):
    recipe, size = small_preset("yolov5")
    anchors = recipe.anchors(size, device=fast_device)
    outputs = head_outputs(recipe, anchors, 1)
    outputs[output] = outputs[output] * torch.nan
    terms = recipe.loss(ak.Predictions(**outputs), anchors, one_image([10, 10, 40, 50]))
    assert terms[{"logits": "cls", "deltas": "box", "objectness": "obj"}[output]].isnan()


@pytest.mark.parametrize("gamma", [0.0, 2.0])
@pytest.mark.parametrize("stray", [-1.5, -1.0, 3.0, -torch.inf, torch.nan, -torch.nan])
def test_easy_negatives_take_the_polynomial_and_nothing_else_does(gamma, stray):
    logits = torch.linspace(-19, -1.001, 2048).view(1, 256, 1, 8)
    logits[0, 200, 0, 3] = stray
    matched, targets = torch.full((1, 256), -1, dtype=torch.int32), Scene(SMALL).targets
    results = []
    for backend in ("numba", "reference"):
        leaf = logits.clone().requires_grad_()
        with ak.backend(backend):
            loss = operators.focal_loss(
                [leaf], matched, targets._replace(offsets=torch.tensor([0, 0])), 0.25, gamma, None
            )
        results.append((loss, *torch.autograd.grad(loss.sum(), leaf)))
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-17, equal_nan=True)


def test_a_gradients_memory_is_used_again_only_once_it_is_dead():
    recipe = ak.preset("retinanet-torchvision")
    anchors = recipe.anchors((256, 384))
    outputs = head_outputs(recipe, anchors, 1)

    def gradient(scale):
        terms = recipe.loss(ak.Predictions(**outputs), anchors, one_image([10, 10, 90, 90]))
        return torch.autograd.grad(scale * terms["cls"], outputs["logits"])[0]

    first = gradient(1)
    address, expected, alive = first.data_ptr(), first[0, 5:9].clone(), first[0, 5:9].numpy()
    del first
    second = gradient(2)
    assert second.data_ptr() != address
    assert (alive == expected.numpy()).all()
    del alive
    assert gradient(3).data_ptr() == address
