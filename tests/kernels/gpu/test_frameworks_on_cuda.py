"""The kernels inside what users run: patched models, YOLOv5's drop-ins, `torch.compile` and training."""

import runpy
from pathlib import Path

import pytest
import torch
from support import hosts
from support.scenes import awkward_targets, head_outputs, seeded, small_preset
from support.shapes import STILL, TINY, small_recipe, write_shapes
from torch.utils._pytree import tree_map_only

import anchorkit as ak
from anchorkit.interop.yolov5 import ComputeLoss, non_max_suppression

DEVICE = "cuda"
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    # Falling back to the reference would pass every comparison.
    pytest.mark.filterwarnings("error:.*reference:RuntimeWarning"),
]


def on_device(value):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), value)


def assert_same_gradients(found, expected):
    largest = max(float(gradient.abs().max()) for gradient in expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * largest, check_device=False)


@pytest.mark.parametrize("family", hosts.MAIN_FAMILIES)
def test_a_patched_model_equals_its_stock_twin(family):
    stock, patched = (model.to(DEVICE) for model in hosts.twins(family))
    images, targets = on_device(hosts.batch())
    # TF32 would magnify a gradient's last bits past the tolerance.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        hosts.assert_same_step(stock, patched, images, targets)
        hosts.assert_same_detections(stock, patched, images)


@pytest.mark.parametrize("family", hosts.MAIN_FAMILIES)
def test_a_patched_model_trains_under_autocast(family):
    stock, patched = (model.to(DEVICE).train() for model in hosts.twins(family))
    images, targets = on_device(hosts.batch())
    with torch.autocast(DEVICE, torch.float16):
        expected, found = (sum(model(images, targets).values()) for model in (stock, patched))
    found.backward()
    torch.testing.assert_close(found, expected.float(), rtol=0.05, atol=0)
    gradients = [weight.grad for weight in patched.parameters() if weight.grad is not None]
    assert gradients
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_yolov5s_loss_equals_the_references_on_the_cpu():
    stand_in_model = runpy.run_path(str(Path(__file__).parents[3] / "benchmarks/yolov5_peer.py"))[
        "stand_in_model"
    ]
    random = seeded(0)
    maps = [torch.randn(2, 3, 16 >> level, 24 >> level, 8, generator=random) for level in range(3)]
    rows = torch.rand(40, 6, generator=random) * torch.tensor([2, 3, 1, 1, 0.5, 0.5])
    rows[:, :2].floor_()

    def step(device):
        leaves = [level.to(device).requires_grad_() for level in maps]
        total, terms = ComputeLoss(stand_in_model(3, device=device))(leaves, rows.to(device))
        return (total, terms), torch.autograd.grad(total, leaves)

    losses, gradients = step(DEVICE)
    with ak.backend("reference"):
        expected, expected_gradients = step("cpu")
    torch.testing.assert_close(losses, on_device(expected), rtol=1e-4, atol=0)
    assert_same_gradients(gradients, expected_gradients)


@pytest.mark.parametrize(
    "options", [{}, {"conf_thres": 0.001, "multi_label": True, "max_det": 1000}], ids=str
)
def test_yolov5s_nms_equals_the_references_on_the_cpu(options):
    outputs = torch.rand(2, 500, 9, generator=seeded(0))
    outputs[..., :4] = outputs[..., :4] * torch.tensor([200, 200, 60, 60]) + 10
    with ak.backend("reference"):
        expected = non_max_suppression(outputs, **options)
    assert all(len(rows) > 50 for rows in expected)
    torch.testing.assert_close(non_max_suppression(outputs.to(DEVICE), **options), on_device(expected))


@pytest.mark.parametrize("name", ["retinanet", "yolov5"])
def test_inductor_compiles_the_loss_as_one_graph(name):
    results = []
    for compiled in (False, True):
        recipe, size = small_preset(name)
        anchors, targets = recipe.anchors(size, device=DEVICE), on_device(awkward_targets((5, 0), size, 0))
        outputs = head_outputs(recipe.to(DEVICE), anchors, 2)

        def loss(outputs, targets, recipe=recipe, anchors=anchors):
            return recipe.loss(ak.Predictions(**outputs), anchors, targets)

        torch.compiler.reset()
        losses = (torch.compile(loss, fullgraph=True) if compiled else loss)(outputs, targets)
        results.append((losses, torch.autograd.grad(sum(losses.values()), list(outputs.values()))))
    (expected, expected_gradients), (losses, gradients) = results
    torch.testing.assert_close(losses, expected, rtol=1e-4, atol=0)
    assert_same_gradients(gradients, expected_gradients)


@pytest.mark.filterwarnings("ignore:These anchors suit the data badly")
def test_a_short_run_learns_and_then_opens_on_the_cpu(tmp_path):
    shapes = write_shapes(tmp_path / "shapes")
    settings = TINY | STILL | {"device": DEVICE, "epochs": 70, "learning_rate": 1e-2, "validate_every": 70}
    history = ak.train(shapes, small_recipe("retinanet"), out=tmp_path / "run", workers=1, **settings)
    assert history[-1]["AP50"] > 0.8
    assert ak.load_run(tmp_path / "run", device="cpu").evaluate(shapes)["AP50"] > 0.8
