"""The operators of oriented boxes, each beside its reference."""

import math

import pytest
import torch
from support.scenes import as_maps, awkward_targets, seeded

import anchorkit as ak
from anchorkit.assign.targets import pack_targets
from anchorkit.assign.windows import OrientedWindows
from anchorkit.geometry.layout import anchor_grid
from anchorkit.geometry.points import AnchorPoints
from anchorkit.kernels import operators, reference

pytestmark = pytest.mark.slow

SIZE, CLASSES, COUNTS = (64, 104), 5, (24, 0, 3)
GENERATORS = {
    "points": AnchorPoints((8, 16, 32)),
    "boxes": ak.SizeRatioAnchors(((24,), (48, 64)), (0.5, 2), (16, 32)),
}


def scene(generator, device, seed=0):
    """Return a grid and awkward boxes: at angle 0, at right angles and at any, with some repeated."""
    targets = awkward_targets(COUNTS, SIZE, seed, CLASSES)
    for target in targets:
        boxes = ak.convert_boxes(target["boxes"], "xyxy", "cxcywh")
        kinds = boxes.sum(dim=1).long() % 4
        angles = torch.where(kinds < 2, kinds * math.pi / 2, boxes.sum(dim=1) % 8 - 4)
        target["boxes"] = torch.cat([boxes, angles[:, None]], dim=1)
    targets[0]["iscrowd"] = torch.arange(COUNTS[0]) == 4
    anchors = anchor_grid(GENERATORS[generator], SIZE, None, device, False)
    return anchors, pack_targets(targets, SIZE, device, CLASSES, oriented=True)


def head(anchors, columns, layout, dtype=torch.float32):
    """Return maps as planes, as rows, as a convolution's levels, or as planes with the last column apart."""
    flat = torch.randn(len(COUNTS), len(anchors), columns, generator=seeded(columns)) + 1
    flat = flat.to(anchors.device, dtype)
    if layout == "levels":
        levels = as_maps(flat, anchors)
        return [level.flatten(2).unflatten(1, (-1, columns)).permute(0, 3, 1, 2) for level in levels]
    parts = flat.split(columns - 1, dim=2) if layout == "apart" else [flat]
    return [(part if layout == "rows" else part.mT.contiguous().mT)[:, :, None] for part in parts]


HEADS = pytest.mark.parametrize(
    ("generator", "bins", "layout", "dtype", "sigmoid"),
    [
        ("points", 16, "apart", torch.float32, False),
        ("points", 1, "rows", torch.float16, False),
        ("boxes", 5, "levels", torch.bfloat16, True),
    ],
)


def test_outlines_are_widened_and_invalid_boxes_enclose_nothing(device):
    boxes = [[50, 40, 30, 4, math.pi / 2], [9, 9, 9, 1, 0], [9, 9, 0, 9, 0], [9, 9, 9, 9, math.inf]]
    boxes = torch.tensor([*boxes, [math.nan, 9, 9, 9, 0]], device=device)
    outlines, enclosing = operators.outline_boxes(boxes, 8.0, 16.0, 2.0, 0.5)
    expected = torch.tensor([[50, 40, 30, 16, math.pi / 2], *[[0, 0, 1, 1, 0]] * 4])
    assert torch.equal(outlines.cpu(), expected)
    torch.testing.assert_close(enclosing.cpu(), torch.tensor([[41.5, 24.5, 58.5, 55.5], *[[0] * 4] * 4]))


@pytest.mark.parametrize("generator", GENERATORS)
def test_scan_outlines(fast_device, generator):
    anchors, targets = scene(generator, fast_device)
    windows = OrientedWindows.of_outlines(anchors, targets, 8, 8)
    arguments = anchors.tables, targets, windows.cells, windows.outlines
    expected = reference.scan_outlines(*arguments)
    assert 0 < expected[0].sum() < ak.Windows(windows.cells).counts.sum()
    torch.testing.assert_close(operators.scan_outlines(*arguments), expected)


@HEADS
def test_decode_oriented(fast_device, generator, bins, layout, dtype, sigmoid):
    anchors, _ = scene(generator, fast_device)
    wanted = (torch.rand(len(COUNTS), len(anchors), generator=seeded(0)) < 0.4).to(fast_device)
    arguments = head(anchors, 4 * bins + 1, layout, dtype), wanted, anchors.tables, sigmoid
    expected = reference.decode_oriented(*arguments)
    torch.testing.assert_close(operators.decode_oriented(*arguments), expected, rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize(
    ("generator", "layout", "settings"),
    [("points", "planes", (10, 0.5, 6.0, False)), ("boxes", "levels", (7, 0.7, 2.5, True))],
)
def test_match_oriented(fast_device, generator, layout, settings):
    anchors, targets = scene(generator, fast_device, seed=2)
    windows = OrientedWindows.of_outlines(anchors, targets, 16, 16, drop_below=2)
    everywhere = torch.ones(len(COUNTS), len(anchors), dtype=torch.bool, device=fast_device)
    # Some of these have a negative side, as a head without bins may give.
    predicted = reference.decode_oriented(head(anchors, 5, "rows"), everywhere, anchors.tables, False)
    predicted[0, 40, 4], predicted[0, 41, 2], predicted[0, 42, 2:4] = torch.nan, torch.inf, 0
    arguments = head(anchors, CLASSES, layout), predicted, anchors.tables, targets, windows.cells
    matched, quality = operators.match_oriented(*arguments, windows.outlines, *settings)
    expected = reference.match_oriented(*arguments, windows.outlines, *settings)
    assert len(expected[0].unique()) > 8
    assert torch.equal(matched, expected[0])
    torch.testing.assert_close(quality, expected[1], rtol=1e-4, atol=1e-6)


@HEADS
def test_oriented_loss(fast_device, generator, bins, layout, dtype, sigmoid):
    anchors, targets = scene(generator, fast_device, seed=3)
    pairs = OrientedWindows.of_outlines(anchors, targets, 8, 8).pairs(anchors, targets)
    matched = ak.Assignment.from_pairs(pairs, anchors, targets, False).matched
    weights = torch.rand(matched.shape, generator=seeded(1)).to(fast_device)
    upstream = 0.5 + torch.rand(3, len(COUNTS), generator=seeded(2)).to(fast_device)
    maps = [view.requires_grad_() for view in head(anchors, 4 * bins + 1, layout, dtype)]
    results = []
    for source in (operators, reference):
        sums = source.oriented_loss(maps, matched, weights, anchors.tables, targets, sigmoid, 0.01, *SIZE)
        results.append((sums, torch.autograd.grad((sums * upstream).sum(), maps)))
    (sums, gradients), (expected_sums, expected_gradients) = results
    assert expected_sums[:, 0].all()
    torch.testing.assert_close(sums, expected_sums, rtol=1e-5, atol=0)
    for gradient, expected in zip(gradients, expected_gradients, strict=True):
        tolerance = max(1e-5, torch.finfo(dtype).eps) * float(expected.abs().max())
        torch.testing.assert_close(gradient, expected, rtol=0, atol=tolerance)
