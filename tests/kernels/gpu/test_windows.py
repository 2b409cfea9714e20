"""The kernels that walk windows, at a GPU's block sizes, against the reference."""

import pytest
import torch

from anchorkit.geometry.generators import ShapeAnchors, SizeRatioAnchors
from anchorkit.geometry.layout import anchor_grid
from anchorkit.kernels import reference
from anchorkit.kernels.types import CROWD, INVALID, Targets

PYRAMID = SizeRatioAnchors(sizes=((16, 24), (32, 48)), ratios=(0.5, 1, 2), strides=(8, 16))
# More shapes than one block holds. The last are the largest, so that big boxes need the second block.
MANY_SHAPES = ShapeAnchors(shapes=(tuple((6 + n, 9 + n // 2) for n in range(70)),), strides=(32,))

AWKWARD = [
    [[30, 30, 33, 33], [20, 20, 60, 31], [20, 20, 60, 31]],  # a plateau of ties inside a repeated box
    [],
    [[-40, -30, 170, 130], [90.5, 61.25, 140, 99]],  # one that holds every anchor, and one past the border
]


def tables(generator, size=(72, 104)):
    return anchor_grid(generator, size, None, torch.device("cpu"), False).tables


def pack(images, size=(72, 104), bounds=None, crowds=None):
    boxes = torch.tensor([box for image in images for box in image], dtype=torch.float32).view(-1, 4)
    offsets = torch.tensor([0, *map(len, images)]).cumsum(0)
    sizes = torch.tensor([size] * len(images), dtype=torch.float32)
    screened = reference.screen_boxes(
        boxes, torch.zeros(len(boxes), dtype=torch.int64), crowds, offsets, sizes, 1
    )
    limits = None if bounds is None else torch.tensor([bounds] * len(images), dtype=torch.float32)
    return Targets(*screened, offsets, limits, crowds is not None)


def assert_same(run, name, *arguments):
    torch.testing.assert_close(run(name, *arguments), getattr(reference, name)(*arguments), rtol=0, atol=0)


@pytest.mark.parametrize("promotion", ["none", "ties", "claim-ties", "claim-first"])
def test_walks_longer_than_a_step(run, promotion):
    assert_same(run, "match_iou", tables(PYRAMID), pack(AWKWARD), 0.3, 0.5, promotion, 0.0)


def test_a_promoted_anchor_goes_to_a_box_that_is_far_under_the_low_threshold(run):
    grid, targets = tables(PYRAMID), pack([[[30, 30, 32, 32], [8, 8, 56, 56]]])
    with_promotion = reference.match_iou(grid, targets, 0.6, 0.7, "ties", 0.0)
    without = reference.match_iou(grid, targets, 0.6, 0.7, "none", 0.0)
    assert ((with_promotion == 1) & (without == -1)).any()
    assert_same(run, "match_iou", grid, targets, 0.6, 0.7, "ties", 0.0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("match_iou", (0.4, 0.5, "ties", 0.0)),
        ("best_anchors", ()),
        ("nearest_anchors", (2, 1.0, False)),
        ("pair_cells", (72, 104, "iou", 0.9, False)),
        ("pair_cells", (72, 104, "ratio", 2.0, True)),
    ],
)
def test_more_shapes_than_a_block(run, name, settings):
    targets = pack([[[10, 26, 84, 69], [41, 9, 49, 20], [12, 2, 82, 43]]])
    assert_same(run, name, tables(MANY_SHAPES), targets, *settings)


def test_windows_allow_for_rounded_edges_far_from_the_origin(run):
    size = (8, 190_000)
    grid = tables(SizeRatioAnchors(sizes=(5.3,), ratios=(0.7, 1.3), strides=(8,)), size)
    boxes = [
        [189_001.3, 0, 189_002.1, 1.2],
        [170_003.9, 0, 170_004.1, 2],
        [-1e9, -1e9, 3, 3],
        [1, 1, 1.000001, 2],
    ]
    assert_same(run, "match_iou", grid, pack([boxes], size), 0.01, 0.02, "ties", 0.0)


@pytest.mark.parametrize("every_box", [True, False])
def test_a_program_carries_on_for_the_box_that_it_displaces(run, every_box):
    # Each box outbids those before it, and the last has positives of its own.
    targets = pack(
        [[[28, 28, 36, 36], [27, 27, 37, 37], [27, 27, 37, 37], [24, 24, 40, 40]]], bounds=[0, 0, 104, 72]
    )
    grid = tables(PYRAMID)
    matched = reference.match_iou(grid, targets, 0.4, 0.5, "none", 0.0)
    assert_same(run, "claim_anchors", matched, grid, targets, every_box, 0.0)


def test_nearest_anchors_when_few_lie_within_bounds(run):
    targets = pack([[[80, 50, 100, 70]]], bounds=[0, 0, 24, 20])
    assert_same(run, "nearest_anchors", tables(PYRAMID), targets, 4, 0.0, True)


def test_more_boxes_than_a_block(run):
    corners = torch.randint(0, 64, (300, 2), generator=torch.Generator().manual_seed(0))
    boxes = torch.cat([corners, corners + 24], dim=1).float()
    crowds = torch.isin(torch.arange(300), torch.tensor([3, 255, 256, 299]))
    grid, targets = tables(PYRAMID), pack([boxes.tolist()], crowds=crowds)
    assert (targets.roles == CROWD).sum() == 4
    assert_same(
        run, "screen_boxes", boxes, targets.labels, crowds, targets.offsets, torch.tensor([[50.0, 60]]), 1
    )
    assert_same(run, "ignore_crowds", torch.full((1, grid.num_anchors), -1, dtype=torch.int32), grid, targets)
    assert_same(run, "best_boxes", boxes[None, 100:230] + 2, targets)


def test_invalid_boxes_are_made_harmless_where_raising_would_stall(run):
    boxes = torch.tensor(
        [[10, 10, 10, 50], [9, 9, 5, 5], [0, torch.nan, 4, 4], [0, 0, torch.inf, 4], [1, 1, 9, 9]]
    )
    labels, offsets = torch.tensor([0, 1, 2, 1, 3]), torch.tensor([0, 5])
    safe, labels, _, roles = run("screen_boxes", boxes, labels, None, offsets, torch.tensor([[64.0, 64]]), 3)
    assert safe.tolist() == [[0, 0, 1, 1]] * 5
    assert labels.tolist() == [0] * 5
    assert roles.tolist() == [INVALID] * 5
