import numpy as np
import pytest

import anchorkit as ak
from anchorkit.tiling.plan import Tiling, check_tile_options
from anchorkit.tiling.views import Views


def test_the_last_tile_is_moved_back_inside():
    windows = Tiling(100, 0.2).windows((100, 250))
    assert windows.tolist() == [[0, 0, 100, 100], [80, 0, 180, 100], [150, 0, 250, 100]]


def test_an_image_smaller_than_a_tile_is_one_tile_and_one_pass():
    tiling = Tiling(100)
    assert tiling.windows((30, 100)).tolist() == [[0, 0, 100, 30]]
    assert tiling.passes([(30, 100), (30, 101)]).tolist() == [1, 3]


@pytest.mark.parametrize("overlap", [0, 0.2, 0.7])
def test_pieces_are_all_the_tiles_that_a_box_touches(overlap):
    random = np.random.default_rng(0)
    corners = random.integers(0, 90, (300, 2))
    boxes = np.concatenate([corners, corners + random.integers(1, 60, (300, 2))], axis=1).astype(float)
    tiling = Tiling(32, overlap)
    windows = tiling.windows((101, 143))
    touches = (boxes[:, None, :2] < windows[:, 2:]).all(2) & (boxes[:, None, 2:] > windows[:, :2]).all(2)
    rows, tiles, found = tiling.pieces(boxes, (101, 143))
    assert np.array_equal([rows, tiles], touches.nonzero())
    assert np.array_equal(found, windows[tiles])


@pytest.mark.parametrize(
    ("tile", "overlap", "named"),
    [
        *((tile, None, "tile") for tile in (0, -5, 10**9, 64.5, True, "big")),
        *((64, overlap, "overlap") for overlap in (1, 20, -0.1, float("nan"), "0.2")),
    ],
)
def test_bad_options_are_named(tile, overlap, named):
    with pytest.raises(ak.AnchorkitError, match=f"^{named} must be"):
        check_tile_options(tile, overlap)


def test_an_absurd_count_of_tiles_is_refused():
    with pytest.raises(ak.AnchorkitError, match="4,000 × 4,000 px into 1,000,000, and the limit is 20,000"):
        Tiling(4, 0).windows((4000, 4000))


def test_a_badly_cut_box_is_an_ignore_region_and_a_large_one_is_seen_whole():
    boxes = [[10, 10, 20, 20], [95, 10, 115, 20], [60, 50, 170, 60]]
    dataset = ak.Dataset.from_arrays([boxes], (100, 180))
    views = Views(dataset, Tiling(100, 0.2))
    tiles = views.as_dataset()
    assert tiles.image_sizes.tolist() == [[100, 100], [100, 100], [100, 180]]
    assert tiles.boxes.tolist() == [boxes[0], [15, 10, 35, 20], [0, 50, 90, 60], boxes[2]]
    assert tiles.offsets.tolist() == [0, 1, 3, 4]
    assert tiles.crowd_boxes.tolist() == [[95, 10, 100, 20], [60, 50, 100, 60], *boxes[:2]]
    assert tiles.crowd_offsets.tolist() == [0, 2, 2, 4]
    assert views.never_whole.tolist() == [False, False, True]


def test_an_oriented_box_is_cut_along_its_own_length_and_skips_the_tiles_that_it_only_passes():
    # The bar runs from (36, 16) to (156, 136), and so misses the tile at the bottom left.
    bar = [96, 76, 120 * 2**0.5, 4, np.pi / 4]
    dataset = ak.Dataset.from_arrays([[bar]], (200, 200))
    views = Views(dataset, Tiling(100, 0, whole_image=False))
    assert views.objects.views.tolist() == [0]
    assert views.objects.visible == pytest.approx([64 / 120], abs=1e-6)
    assert views.ignored.views.tolist() == [1, 3]
    [piece] = views.as_dataset().oriented_boxes
    # The seam cuts the bar at 45°, so one of its edges is half its thickness longer than its middle.
    assert piece[2:] == pytest.approx([64 * 2**0.5 + 2, 4, np.pi / 4])
