"""The kernels that read a head's maps, at a GPU's block sizes, against the reference."""

import pytest
import torch

from anchorkit.geometry.generators import SizeRatioAnchors
from anchorkit.geometry.layout import anchor_grid
from anchorkit.kernels import reference
from anchorkit.kernels.types import Targets

# 270 and 3 anchors: the first map ends a little way into a tile, and the second is one cell.
GRID = anchor_grid(
    SizeRatioAnchors(sizes=((16,), (48,)), ratios=(0.5, 1, 2), strides=(8, 80)),
    (72, 80),
    None,
    torch.device("cpu"),
    False,
).tables
CELLS, PER_CELL = (90, 1), 3
TARGETS = Targets(
    boxes=torch.tensor([[8.0, 8, 24, 24], [50, 52, 78, 70], [-20, -20, 30, 25]]),
    labels=torch.tensor([0, 17, 16]),
    images=torch.tensor([0, 0, 1]),
    roles=torch.zeros(3, dtype=torch.int8),
    offsets=torch.tensor([0, 2, 3]),
    bounds=None,
    has_crowds=False,
)
MATCHED = reference.match_iou(GRID, TARGETS, 0.2, 0.3, "ties", 0.0)
UPSTREAM = torch.tensor([0.5, -2.0])

LAYOUTS = {
    "planes": lambda new, cells, k: new(2, PER_CELL, k, cells).permute(0, 3, 1, 2),
    "rows": lambda new, cells, k: new(2, cells, PER_CELL, k),
    "yolov5": lambda new, cells, k: new(2, PER_CELL, cells, k + 5).transpose(1, 2)[..., 5:],
}


def make_maps(layout, columns, dtypes=(torch.float32, torch.float32)):
    generator = torch.Generator().manual_seed(columns)
    return [
        LAYOUTS[layout](
            lambda *shape, dtype=dtype: (2 * torch.randn(shape, generator=generator)).to(dtype),
            cells,
            columns,
        )
        for cells, dtype in zip(CELLS, dtypes, strict=True)
    ]


@pytest.mark.parametrize(
    ("layout", "alpha", "gamma"), [("planes", 0.25, 2.0), ("rows", -1.0, 0.0), ("yolov5", 0.6, 1.5)]
)
def test_focal_loss(assert_matches_autograd, layout, alpha, gamma):
    assert_matches_autograd(
        "focal_loss", [UPSTREAM], make_maps(layout, 19), MATCHED, TARGETS, alpha, gamma, None
    )


def test_maps_of_mixed_dtypes(assert_matches_autograd):
    maps = make_maps("yolov5", 18, (torch.float16, torch.bfloat16))
    assert_matches_autograd("focal_loss", [UPSTREAM], maps, MATCHED, TARGETS, 0.25, 2.0, UPSTREAM)


def test_focal_loss_keeps_its_precision_on_confident_background(run):
    maps = [torch.full((2, 273, 1, 1), -20.0)]
    arguments = maps, torch.full_like(MATCHED, -1), TARGETS, -1.0, 0.0, None
    torch.testing.assert_close(
        run("focal_loss", *arguments), reference.focal_loss(*arguments), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize("layout", ["planes", "rows"])
def test_softmax_across_blocks_of_columns(run, assert_matches_autograd, layout):
    maps = make_maps(layout, 19)
    assert_matches_autograd("softmax_loss", [UPSTREAM], maps, MATCHED, TARGETS)
    maps[0][0, 0, 0, :16] = -torch.inf
    torch.testing.assert_close(run("background_loss", maps), reference.background_loss(maps))


@pytest.mark.parametrize(
    ("layout", "kind", "beta"),
    [
        ("planes", "smooth-l1", 0.0),
        ("rows", "smooth-l1", 1.0),
        ("yolov5", "iou", 0.0),
        ("planes", "giou", 0.0),
        ("rows", "diou", 0.0),
        ("yolov5", "ciou", 0.0),
    ],
)
def test_box_loss(assert_matches_autograd, layout, kind, beta):
    maps = make_maps(layout, 4)
    maps[0][0, :40] = 0  # Decoded edges then coincide with the first box's, where the slope has a kink.
    settings = [10.0, 8.0, 5.0, 4.0], 0.5, kind, beta
    assert_matches_autograd("box_loss", [UPSTREAM], maps, MATCHED, GRID, TARGETS, *settings)


@pytest.mark.parametrize(("layout", "column"), [("planes", 33), ("yolov5", -1)])
def test_repeated_rows_add_up_across_blocks(assert_matches_autograd, layout, column):
    anchors = torch.tensor([7, 272, -1, 269, 270, 7, 0, *[100] * 10])
    images = torch.tensor([0, 1, 1, 0, 0, 1, 0, *[1] * 10])
    generator = torch.Generator().manual_seed(0)
    upstream = [
        torch.randn(shape, generator=generator) for shape in [(17, 35), (2, 273 if column >= 0 else 0)]
    ]
    assert_matches_autograd("gather_rows", upstream, make_maps(layout, 35), images, anchors, column)


@pytest.mark.parametrize(
    ("layout", "dtype", "threshold", "count"),
    [
        ("planes", torch.bfloat16, -torch.inf, 40),
        ("yolov5", torch.float32, -1.5, 700),
        ("rows", torch.float16, 5.0, 99),
    ],
)
def test_select_top_settles_ties_across_tiles(run, layout, dtype, threshold, count):
    maps = [view.round_()[:1] for view in make_maps(layout, 9, (dtype, dtype))]
    maps[0][0, 5, 1, 2] = torch.nan
    expected = reference.select_top(maps, threshold, count)
    torch.testing.assert_close(run("select_top", maps, threshold, count), expected, rtol=0, atol=0)


def test_offsets_past_2_to_the_31(run):
    # Only the pages that hold the two images are ever touched.
    storage = torch.empty(2**31 + 273, dtype=torch.float16)
    maps = [storage.as_strided((2, 273, 1, 1), (2**31, 1, 1, 1))]
    maps[0].copy_(torch.randn(2, 273, 1, 1, generator=torch.Generator().manual_seed(0)))
    arguments = maps, MATCHED, TARGETS._replace(labels=torch.zeros(3, dtype=torch.int64)), 0.25, 2.0, None
    torch.testing.assert_close(run("focal_loss", *arguments), reference.focal_loss(*arguments))
