"""The kernels of anchor points, at a GPU's block sizes, against the reference."""

import math

import pytest
import torch
from support.scenes import seeded

from anchorkit.assign.targets import pack_targets
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.layout import anchor_grid
from anchorkit.geometry.points import AnchorPoints
from anchorkit.kernels import reference

# 8 × 35 and 2 × 9 points: a row is longer than a block of cells, and the first level than a step of the walk.
SIZE, CLASSES, CPU = (64, 280), 19, torch.device("cpu")
ANCHORS = anchor_grid(AnchorPoints((8, 32)), SIZE, None, CPU, False)
GRID, CENTRES = ANCHORS.tables, 0.5 * (ANCHORS.boxes[:, :2] + ANCHORS.boxes[:, 2:])
BOXES = (
    # One that holds every point, a repeated box, a crowd region, and one between the points.
    [[-9, -9, 300, 80], [230, 10, 279, 50], [230, 10, 279, 50], [0, 0, 90, 60], [221, 21, 227, 27]],
    [[20, 12, 60, 44]],
)
INSIDE = True, 0.0, 0.0, math.inf, False


def pack(images):
    targets = [
        {
            "boxes": torch.tensor(boxes, dtype=torch.float32),
            "labels": torch.tensor([18, 16, 16, 0, 3, 5, 7, 9, 11][: len(boxes)]),
            "iscrowd": torch.arange(len(boxes)) == 3,
        }
        for boxes in images
    ]
    return pack_targets(targets, SIZE, CPU, CLASSES)


TARGETS = pack(BOXES)
WINDOWS = reference.centre_windows(GRID, TARGETS, *INSIDE)
MATCHED = reference.match_smallest(GRID, TARGETS, WINDOWS, torch.tensor([[0, 40.0]] * 2), True, False)
MATCHED[0, :9] = -2
WEIGHTS = torch.rand(MATCHED.shape, generator=seeded(0))


def head(layout, columns, dtype=torch.float32):
    values = (2 * torch.randn(2, len(ANCHORS), columns, generator=seeded(columns))).to(dtype)
    values = values if layout == "rows" else values.mT.contiguous().mT
    return [values[:, level.start : level.stop, None] for level in ANCHORS.levels]


def near_the_truth():
    """Each anchor predicts, roughly, one of its image's first two boxes."""
    chosen = torch.stack([(CENTRES[:, 0] > 240).long(), torch.full((len(ANCHORS),), 5)])
    return TARGETS.boxes[chosen] + 4 * torch.randn(2, len(ANCHORS), 4, generator=seeded(1))


def assert_same_matches(run, name, *arguments):
    (matched, quality), expected = run(name, *arguments), getattr(reference, name)(*arguments)
    assert torch.equal(matched, expected[0])
    torch.testing.assert_close(quality, expected[1], rtol=1e-4, atol=1e-6)
    return matched


@pytest.mark.parametrize("rule", [(True, 16.0, 16.0, math.inf, False), (False, 0.0, 0.0, 1.5, True)])
def test_windows_across_blocks_of_boxes_and_cells(run, rule):
    targets = pack([BOXES[0], BOXES[0][::-1]])._replace(bounds=torch.tensor([[8.0, 0, 275, 64]] * 2))
    expected = reference.centre_windows(GRID, targets, *rule)
    assert torch.equal(run("centre_windows", GRID, targets, *rule), expected)


def test_walks_longer_than_a_step(run):
    arguments = GRID, TARGETS, WINDOWS
    assert torch.equal(run("mark_windows", *arguments), reference.mark_windows(*arguments))
    arguments += torch.tensor([[20, 250], [0, math.inf]]), False, True
    assert torch.equal(run("match_smallest", *arguments), reference.match_smallest(*arguments))


@pytest.mark.parametrize(
    ("layout", "settings"), [("planes", (128, 0.5, 6.0, True, False)), ("rows", (3, 0.0, 2.0, False, True))]
)
def test_match_aligned(run, layout, settings):
    logits, predicted = head(layout, CLASSES, torch.bfloat16), near_the_truth()
    logits[0][1, 110], predicted[1, 111], predicted[1, 112, 2] = torch.nan, torch.nan, torch.inf
    assert_same_matches(run, "match_aligned", logits, predicted, GRID, TARGETS, WINDOWS, *settings)


def test_equal_alignments_go_to_the_lowest_anchors_however_small(run):
    # An IoU of 1e-7, to the sixth power, is subnormal.
    targets = pack([[[0, 0, 1e4, 1e4]]])
    predicted = torch.tensor([0.0, 0, 5, 2]).repeat(1, len(ANCHORS), 1)
    found = reference.centre_windows(GRID, targets, *INSIDE)
    logits = [torch.zeros(1, len(ANCHORS), 1, CLASSES)]
    matched, _ = run("match_aligned", logits, predicted, GRID, targets, found, 3, 0.5, 6.0, False, False)
    assert (matched[0] == 0).nonzero().flatten().tolist() == [0, 1, 2]


@pytest.mark.parametrize(("layout", "objectness", "count"), [("planes", WEIGHTS, 20), ("rows", None, 1)])
def test_simota_reaches_into_the_windows_of_other_boxes(run, layout, objectness, count):
    arguments = objectness, near_the_truth(), GRID, TARGETS, WINDOWS.clone()
    arguments[-1][1:3] = 0  # The repeated box is left with the anchors that the largest box marks.
    matched = assert_same_matches(run, "match_simota", head(layout, CLASSES), *arguments, count, 3.0)
    assert (matched[0] == 0).any()
    assert (matched[1] == 0).any()


def test_a_count_past_the_limit_is_refused(run):
    with pytest.raises(AnchorkitError, match="up to 128 anchors, not 129"):
        run("match_simota", head("rows", CLASSES), None, near_the_truth(), GRID, TARGETS, WINDOWS, 129, 3.0)


@pytest.mark.parametrize(("layout", "bins"), [("planes", 19), ("rows", 1)])
def test_decoding_reads_only_what_is_wanted(run, layout, bins):
    deltas, wanted = head(layout, 4 * bins), MATCHED >= 0
    deltas[0][~wanted[:, :280]] = torch.nan
    expected = reference.decode_distances(deltas, wanted, GRID)
    torch.testing.assert_close(run("decode_distances", deltas, wanted, GRID), expected, rtol=1e-5, atol=2e-4)


def test_quality_loss(assert_matches_autograd):
    logits, upstream = head("planes", CLASSES), torch.tensor(1.5)
    logits[0][0, :9] = torch.nan
    assert_matches_autograd("quality_loss", [upstream], logits, MATCHED, WEIGHTS, TARGETS, torch.tensor(0.3))


@pytest.mark.parametrize(("layout", "bins"), [("planes", 19), ("rows", 2), ("planes", 1)])
def test_distance_loss(assert_matches_autograd, layout, bins):
    upstream = [torch.tensor(1.5).expand(2), torch.tensor([0.5, 9, -2, 9])[::2]]
    arguments = head(layout, 4 * bins), MATCHED, WEIGHTS, GRID, TARGETS, "ciou", *SIZE
    assert_matches_autograd("distance_loss", upstream, *arguments)
