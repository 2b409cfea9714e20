"""The fast loss kernels and their gradients, beside the reference and autograd.

Losses agree to 1e-5, relatively. Gradients agree to 1e-5 of their largest magnitude, or to one rounding of a
half type.
"""

import pytest
import torch
from support.scenes import awkward_targets, seeded

import anchorkit as ak
from anchorkit.kernels import operators
from anchorkit.kernels.cpu import floats
from anchorkit.kernels.cpu.compiler import inline

SIZE = (64, 88)
RECIPE = ak.preset("retinanet", num_classes=5, sizes=(12, 24), strides=(8, 32))
# Orders in memory of the axes (image, cell, cell anchor, column).
LAYOUTS = {
    "rows": (0, 1, 2, 3),
    "planes": (0, 2, 3, 1),
    "yolov5": (0, 2, 1, 3),
    "class-major": (0, 3, 2, 1),
    "sliced": None,
}
VARIANTS = pytest.mark.parametrize(
    ("layout", "dtype"),
    [(layout, torch.float32) for layout in LAYOUTS] + [("rows", torch.float16), ("planes", torch.bfloat16)],
    ids=str,
)


@pytest.fixture
def scene(fast_device):
    anchors = RECIPE.anchors(SIZE, device=fast_device)
    targets = RECIPE.pack(anchors, awkward_targets((12, 0, 3), SIZE, 1, num_classes=5))
    with ak.backend("reference"):
        return anchors, targets, operators.match_iou(anchors.tables, targets, 0.3, 0.5, "ties", 0.0)


def random_maps(anchors, width, layout="rows", dtype=torch.float32, spread=4.0):
    maps = []
    for level in anchors.levels:
        shape = 3, len(level) // level.anchors_per_cell, level.anchors_per_cell, width
        values = (spread * torch.randn(shape, generator=seeded(level.index))).to(anchors.device, dtype)
        if order := LAYOUTS[layout]:
            maps.append(values.permute(order).contiguous().permute(torch.tensor(order).argsort().tolist()))
        else:
            maps.append(torch.cat([values, values], dim=3)[..., 1 : width + 1])
    return maps


def outputs_and_gradients(operator, maps, *arguments):
    leaves = [view.detach().requires_grad_() for view in maps]
    outputs = operator(leaves, *arguments)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    upstream = [torch.randn(output.shape, generator=seeded(9)).to(output.device) for output in outputs]
    return outputs, torch.autograd.grad(outputs, leaves, upstream)


def agree(operator, maps, *arguments):
    outputs, gradients = outputs_and_gradients(operator, maps, *arguments)
    with ak.backend("reference"):
        expected, expected_gradients = outputs_and_gradients(operator, maps, *arguments)
    torch.testing.assert_close(outputs, expected, rtol=1e-5, atol=0)
    largest = max(float(gradient.abs().max()) for gradient in expected_gradients)
    rounding = 0 if maps[0].dtype == torch.float32 else torch.finfo(maps[0].dtype).eps
    torch.testing.assert_close(gradients, expected_gradients, rtol=rounding, atol=1e-5 * largest)


@VARIANTS
def test_focal_loss_in_every_layout(scene, layout, dtype):
    anchors, targets, matched = scene
    agree(operators.focal_loss, random_maps(anchors, 5, layout, dtype), matched, targets, 0.25, 2.0, None)


@pytest.mark.parametrize(("alpha", "gamma"), [(-1.0, 0.0), (0.6, 0.5), (0.25, 1.5), (0.0, 5.0)])
def test_focal_loss_with_other_settings(scene, alpha, gamma):
    anchors, targets, matched = scene
    scales = torch.tensor([0.5, 2.0, 3.0], device=anchors.device)
    agree(operators.focal_loss, random_maps(anchors, 5), matched, targets, alpha, gamma, scales)


@pytest.mark.parametrize("spread", [50.0, 1e4])
def test_saturated_logits(scene, spread):
    anchors, targets, matched = scene
    maps = random_maps(anchors, 6, spread=spread)
    agree(operators.focal_loss, maps, matched, targets, 0.25, 2.0, None)
    agree(operators.softmax_loss, maps, matched, targets)
    fast = operators.background_loss(maps)
    with ak.backend("reference"):
        torch.testing.assert_close(fast, operators.background_loss(maps), rtol=1e-5, atol=2e-5)


@pytest.mark.parametrize("operator", ["focal_loss", "softmax_loss"])
def test_nan_shows_in_the_loss_unless_its_anchor_is_ignored(scene, operator):
    anchors, targets, matched = scene
    maps, settings = random_maps(anchors, 6), (0.25, 2.0, None) if operator == "focal_loss" else ()
    matched[0, 0], matched[1, 0] = -2, -1
    maps[0][:2, 0, 0, 3] = torch.nan
    (loss,), gradients = outputs_and_gradients(
        getattr(operators, operator), maps, matched, targets, *settings
    )
    assert loss.isnan().tolist() == [False, True, False]
    assert gradients[0][0].isfinite().all()
    assert operators.background_loss(maps).isnan().nonzero().tolist() == [[0, 0], [1, 0]]


@VARIANTS
def test_softmax_in_every_layout(scene, layout, dtype):
    anchors, targets, matched = scene
    maps = random_maps(anchors, 6, layout, dtype)
    agree(operators.softmax_loss, maps, matched, targets)
    fast = operators.background_loss(maps)
    with ak.backend("reference"):
        torch.testing.assert_close(fast, operators.background_loss(maps), rtol=1e-5, atol=5e-6)


@VARIANTS
def test_box_loss_in_every_layout(scene, layout, dtype):
    anchors, targets, matched = scene
    maps = random_maps(anchors, 4, layout, dtype, spread=1.0)
    agree(operators.box_loss, maps, matched, anchors.tables, targets, [1.0] * 4, 4.0, "smooth-l1", 0.0)


@pytest.mark.parametrize("kind", ["smooth-l1", "iou", "giou", "diou", "ciou"])
@pytest.mark.parametrize("spread", [0.0, 3.0, 12.0])
def test_each_kind_of_box_loss(scene, kind, spread):
    """No spread leaves edges that tie with the boxes', and a wide one passes the cap and misses the boxes."""
    anchors, targets, matched = scene
    maps = random_maps(anchors, 4, spread=spread)
    agree(operators.box_loss, maps, matched, anchors.tables, targets, [10.0, 8.0, 5.0, 4.0], 1.0, kind, 0.5)


@VARIANTS
@pytest.mark.parametrize("column", [-1, 4])
def test_gather_rows(scene, layout, dtype, column):
    anchors = scene[0]
    images, indices = torch.tensor(
        [[0, 2, 1, 0, 2, 2], [0, len(anchors) - 1, -1, 530, 77, 77]], device=anchors.device
    )
    if dtype != torch.float32:  # repeats add up in the half type, one rounding at a time
        images, indices = images[:-1], indices[:-1]
    maps = random_maps(anchors, 7, layout, dtype)
    if column >= 0 and dtype != torch.float32:
        indices = torch.full_like(indices, -1)
    agree(operators.gather_rows, maps, images, indices, column)


@inline
def _convert(source, target):
    for index in range(len(source)):
        floats.store(target, index, floats.load(source, index))


@pytest.mark.parametrize(("dtype", "held_as"), [(torch.float16, torch.int16), (torch.bfloat16, torch.uint16)])
def test_the_cpu_converts_half_types_as_torch_does(dtype, held_as):
    every_half = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    widened = torch.empty(len(every_half))
    _convert(every_half.view(held_as).numpy(), widened.numpy())
    torch.testing.assert_close(widened, every_half.float(), rtol=0, atol=0, equal_nan=True)

    any_bits = torch.randint(-(2**31), 2**31, (200_000,), generator=seeded(0), dtype=torch.int32)
    singles = torch.cat([any_bits.view(torch.float32), widened, widened[1:] / 2 + widened[:-1] / 2])
    narrowed = torch.empty(len(singles), dtype=dtype)
    _convert(singles.numpy(), narrowed.view(held_as).numpy())
    torch.testing.assert_close(narrowed, singles.to(dtype), rtol=0, atol=0, equal_nan=True)
