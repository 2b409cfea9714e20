"""The operators of anchor points, each beside its reference."""

import math

import pytest
import torch
from support.scenes import as_maps, awkward_targets, seeded

import anchorkit as ak
from anchorkit.assign.targets import pack_targets
from anchorkit.geometry.layout import anchor_grid
from anchorkit.geometry.points import AnchorPoints
from anchorkit.kernels import operators, reference
from anchorkit.kernels.yolo import YoloXRule

SIZE, CLASSES, COUNTS = (96, 136), 5, (40, 0, 3)
GENERATORS = {
    "points": AnchorPoints((8, 16, 32)),
    "corners": AnchorPoints((8, 16, 64), offset=0, infer_strides=True),
    "boxes": ak.SizeRatioAnchors(((24,), (48, 64)), (0.5, 2), (16, 32)),
}
INSIDE, WIDENED, NEAR = (
    (True, 0, 0, math.inf, False),
    (True, 16, 16, math.inf, False),
    (False, 0, 0, 1.5, False),
)


def scene(generator, device, seed=0, border=None, counts=COUNTS):
    anchors = anchor_grid(GENERATORS[generator], SIZE, None, device, False)
    targets = awkward_targets(counts, SIZE, seed, CLASSES)
    targets[0]["iscrowd"] = torch.arange(counts[0]) == 4
    return anchors, pack_targets(targets, SIZE, device, CLASSES, border=border)


def head(anchors, columns, layout, seed, dtype=torch.float32, mean=0.0):
    """Return leaf tensors, and the maps that view them: as rows, as planes, or as a convolution's levels."""
    flat = torch.randn(len(COUNTS), len(anchors), columns, generator=seeded(seed)) * 2 + mean
    flat = flat.to(anchors.device, dtype)
    if layout == "levels":
        leaves = [level.requires_grad_() for level in as_maps(flat, anchors)]
        return leaves, [v.flatten(2).unflatten(1, (-1, columns)).permute(0, 3, 1, 2) for v in leaves]
    leaf = (flat if layout == "rows" else flat.mT.contiguous().mT).requires_grad_()
    return [leaf], [leaf[:, :, None]]


def predicted_boxes(anchors, seed):
    """Boxes of a few strides about each anchor. A few are inside out, and one is NaN."""
    centres = 0.5 * (anchors.boxes[:, :2] + anchors.boxes[:, 2:])
    distances = torch.rand(len(COUNTS), len(anchors), 4, generator=seeded(seed)).to(anchors.device) * 2 - 0.1
    distances = distances * anchors.take().strides.repeat(1, 2)
    boxes = torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=2)
    boxes[0, 40] = torch.nan
    return boxes


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("border", [None, ak.Border(2)])
def test_windows(fast_device, generator, border):
    anchors, targets = scene(generator, fast_device, border=border)
    for rule in (INSIDE, WIDENED, NEAR, (True, 8, 16, 1.5, True)):
        expected = reference.centre_windows(anchors.tables, targets, *rule)
        assert torch.equal(operators.centre_windows(anchors.tables, targets, *rule), expected)
        marked = reference.mark_windows(anchors.tables, targets, expected)
        assert marked.any()
        assert torch.equal(operators.mark_windows(anchors.tables, targets, expected), marked)


@pytest.mark.parametrize("generator", GENERATORS)
@pytest.mark.parametrize("flags", [(False, True), (True, False)])
def test_match_smallest(fast_device, generator, flags):
    anchors, targets = scene(generator, fast_device, seed=1)
    found = reference.centre_windows(anchors.tables, targets, *INSIDE)
    ranges = [[0, 16], [16, 32], [32, math.inf]] if generator != "boxes" else [[0, 32], [16, math.inf]]
    ranges = torch.tensor(ranges, device=fast_device)
    expected = reference.match_smallest(anchors.tables, targets, found, ranges, *flags)
    assert len(expected.unique()) > 5
    assert torch.equal(operators.match_smallest(anchors.tables, targets, found, ranges, *flags), expected)


@pytest.mark.parametrize(
    ("generator", "bins", "layout", "dtype"),
    [
        ("points", 16, "planes", torch.float32),
        ("points", 1, "rows", torch.float16),
        ("boxes", 5, "levels", torch.bfloat16),
    ],
)
def test_decode_distances(fast_device, generator, bins, layout, dtype):
    anchors, _ = scene(generator, fast_device)
    maps = [view.detach() for view in head(anchors, 4 * bins, layout, 0, dtype)[1]]
    wanted = (torch.rand(len(COUNTS), len(anchors), generator=seeded(0)) < 0.4).to(fast_device)
    expected = reference.decode_distances(maps, wanted, anchors.tables)
    found = operators.decode_distances(maps, wanted, anchors.tables)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=2e-4)


@pytest.mark.parametrize(
    ("generator", "layout", "settings"),
    [
        ("points", "planes", (10, 0.5, 6.0, True, False)),
        ("points", "levels", (7, 0.5, 6.0, True, True)),
        ("corners", "rows", (1, 0.7, 2.5, True, False)),
        ("boxes", "levels", (13, 1.0, 6.0, False, False)),
    ],
)
def test_match_aligned(fast_device, generator, layout, settings):
    anchors, targets = scene(generator, fast_device, seed=2)
    logits = [view.detach() for view in head(anchors, CLASSES, layout, 1)[1]]
    found = reference.centre_windows(anchors.tables, targets, *WIDENED)
    arguments = logits, predicted_boxes(anchors, 2), anchors.tables, targets, found, *settings
    expected, (matched, quality) = reference.match_aligned(*arguments), operators.match_aligned(*arguments)
    assert len(expected[0].unique()) > 10
    assert torch.equal(matched, expected[0])
    torch.testing.assert_close(quality, expected[1], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("generator", "layout", "radius", "has_objectness"),
    [("points", "levels", 1.5, True), ("corners", "planes", 0.4, True), ("boxes", "rows", 1.5, False)],
)
def test_match_simota(fast_device, generator, layout, radius, has_objectness):
    # With so small a radius, some boxes want more anchors than their windows hold.
    anchors, targets = scene(generator, fast_device, seed=3)
    logits = [view.detach() for view in head(anchors, CLASSES, layout, 1, mean=-2)[1]]
    objectness = head(anchors, 1, "rows", 2)[0][0].detach()[..., 0] if has_objectness else None
    found = reference.centre_windows(anchors.tables, targets, False, 0, 0, radius, False)
    arguments = logits, objectness, predicted_boxes(anchors, 3), anchors.tables, targets, found, 10, 3.0
    expected, (matched, quality) = reference.match_simota(*arguments), operators.match_simota(*arguments)
    assert len(expected[0].unique()) > 10
    assert torch.equal(matched, expected[0])
    torch.testing.assert_close(quality, expected[1], rtol=1e-5, atol=1e-6)


def test_a_batch_without_boxes(fast_device):
    anchors, targets = scene("points", fast_device, counts=(0, 0, 0))
    grid, logits = anchors.tables, [view.detach() for view in head(anchors, CLASSES, "rows", 0)[1]]
    found, boxes = operators.centre_windows(grid, targets, *INSIDE), predicted_boxes(anchors, 0)
    assert not operators.mark_windows(grid, targets, found).any()
    ranges = torch.zeros(3, 2, device=fast_device)
    assert (operators.match_smallest(grid, targets, found, ranges, False, False) == -1).all()
    for matched, quality in (
        operators.match_aligned(logits, boxes, grid, targets, found, 10, 0.5, 6.0, True, False),
        operators.match_simota(logits, None, boxes, grid, targets, found, 10, 3.0),
    ):
        assert (matched == -1).all()
        assert (quality == 0).all()


def matches(anchors, targets):
    """Return `matched`, with some anchors ignored, and a weight for every anchor."""
    grid = anchors.tables
    ranges = torch.tensor([[0, math.inf]] * len(anchors.levels), device=anchors.device)
    found = reference.centre_windows(grid, targets, *WIDENED)
    matched = reference.match_smallest(grid, targets, found, ranges, True, False)
    lots = torch.rand(2, *matched.shape, generator=seeded(4)).to(anchors.device)
    return matched.masked_fill(lots[0] < 0.1, -2), lots[1]


def check_loss(name, leaves, arguments):
    results = []
    for function in (getattr(operators, name), getattr(reference, name)):
        terms = function(*arguments)
        terms = torch.stack(terms if isinstance(terms, tuple) else [terms])
        upstream = torch.linspace(0.5, 2, terms.numel(), device=terms.device).view_as(terms)
        results.append((terms, torch.autograd.grad(terms, leaves, upstream, retain_graph=True)))
    (terms, gradients), (expected, expected_gradients) = results
    torch.testing.assert_close(terms, expected, rtol=1e-5, atol=1e-6)
    tolerance = 1e-5 if leaves[0].dtype == torch.float32 else 1e-2
    largest = max(gradient.abs().max().item() for gradient in expected_gradients)
    for gradient, wanted in zip(gradients, expected_gradients, strict=True):
        torch.testing.assert_close(gradient, wanted, rtol=tolerance, atol=1e-5 * largest)


@pytest.mark.parametrize(
    ("generator", "layout", "dtype"),
    [
        ("points", "planes", torch.float32),
        ("points", "rows", torch.bfloat16),
        ("boxes", "levels", torch.float16),
    ],
)
def test_quality_loss(fast_device, generator, layout, dtype):
    anchors, targets = scene(generator, fast_device)
    leaves, maps = head(anchors, CLASSES, layout, 5, dtype, mean=-3)
    scale = torch.tensor(0.3, device=fast_device)
    check_loss("quality_loss", leaves, (maps, *matches(anchors, targets), targets, scale))


@pytest.mark.parametrize(
    ("generator", "layout", "dtype", "bins", "kind"),
    [
        ("points", "planes", torch.float32, 16, "ciou"),
        ("points", "rows", torch.float32, 1, "ciou"),  # about half of these boxes are inside out
        ("corners", "levels", torch.float32, 1, "giou"),
        ("boxes", "levels", torch.bfloat16, 3, "diou"),
        ("points", "rows", torch.float16, 4, "iou"),
    ],
)
def test_distance_loss(fast_device, generator, layout, dtype, bins, kind):
    anchors, targets = scene(generator, fast_device)
    leaves, maps = head(anchors, 4 * bins, layout, 6, dtype, mean=1 if kind == "ciou" else 8)
    matched, weights = matches(anchors, targets)
    weights = None if kind == "giou" else weights
    check_loss("distance_loss", leaves, (maps, matched, weights, anchors.tables, targets, kind, *SIZE))


@pytest.mark.parametrize(("generator", "layout"), [("points", "levels"), ("boxes", "rows")])
def test_centerness_loss(fast_device, generator, layout):
    anchors, targets = scene(generator, fast_device)
    leaves, maps = head(anchors, 1, layout, 7)
    check_loss("centerness_loss", leaves, (maps, matches(anchors, targets)[0], anchors.tables, targets))


@pytest.mark.parametrize(
    ("generator", "layout", "dtype", "rule"),
    [
        ("corners", "levels", torch.float32, YoloXRule(False, "iou", True)),
        ("boxes", "planes", torch.float32, YoloXRule(False, "ciou", False)),
        ("points", "rows", torch.bfloat16, YoloXRule(True, "giou", False)),
    ],
)
def test_yolox_loss(fast_device, generator, layout, dtype, rule):
    anchors, targets = scene(generator, fast_device)
    whole = layout != "planes"
    parts = [
        head(anchors, columns, layout, columns, dtype, mean=40 if rule.in_pixels else 0.5)
        for columns in ([5 + CLASSES] if whole else [CLASSES, 4, 1])
    ]
    leaves, maps = ([tensor for part in side for tensor in part] for side in zip(*parts, strict=True))
    matched, quality = matches(anchors, targets)
    check_loss("yolox_loss", leaves, (maps, whole, matched, quality, anchors.tables, targets, rule))
