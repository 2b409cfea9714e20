"""The fast matching kernels give exactly the reference's result, indices included."""

import pytest
import torch
from support.scenes import awkward_boxes, awkward_targets, seeded

import anchorkit as ak
from anchorkit.kernels import operators

SIZE = (96, 136)
GRIDS = {
    "detectron2": ak.preset("retinanet"),
    "uneven-strides": ak.preset("faster-rcnn-torchvision"),
    "ssd": ak.preset("ssd300-torchvision"),
    "gaps": ak.preset("retinanet", sizes=(3, 6.5), ratios=(0.1, 1), strides=(8, 32), offset=0.5),
}


def scene(grid, counts, seed, device, size=SIZE, border=None):
    recipe = GRIDS[grid].replace(border=border)
    anchors = recipe.anchors(size, device=device)
    targets = awkward_targets(counts, size, seed)
    for target in targets:
        target["iscrowd"] = torch.rand(len(target["boxes"]), generator=seeded(seed)) < 0.1
    targets[0]["image_size"] = size[0] - 20, size[1] - 9
    return anchors.tables, recipe.pack(anchors, targets)


def agree(operator, *arguments):
    fast = operator(*arguments)
    with ak.backend("reference"):
        torch.testing.assert_close(fast, operator(*arguments), rtol=0, atol=0)
    return fast


def seeds(request):
    """Triton's interpreter is a thousand times slower than Numba."""
    return range(12 if request.node.callspec.params["fast_device"] == "numba" else 1)


@pytest.mark.slow
@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("promotion", ["ties", "claim-ties", "claim-first", "none"])
def test_match_iou(grid, promotion, fast_device, request):
    for seed in seeds(request):
        low, high, least = [(0.4, 0.5, 0.0), (0.3, 0.7, 0.3), (0.5, 0.5, 0.0), (0.05, 1.0, 0.1)][seed % 4]
        border = ak.Border(seed, before_matching=True) if seed % 3 == 2 else None
        tables, targets = scene(grid, (30, 0, 1), seed, fast_device, border=border)
        assert (agree(operators.match_iou, tables, targets, low, high, promotion, least)[1] == -1).all()


def counts_by_backend(shared, only_compiled):
    """The interpreter takes no other path for the larger counts, and only much longer."""
    on_triton = [*shared, *only_compiled] if torch.cuda.is_available() else shared
    runs = [(count, "numba") for count in (*shared, *only_compiled)]
    runs += [pytest.param(count, "triton", marks=pytest.mark.slow) for count in on_triton]
    return pytest.mark.parametrize(("count", "fast_device"), runs, indirect=["fast_device"])


@pytest.mark.slow
@counts_by_backend([1, 7, 150], [2000])
def test_match_iou_in_a_crowd(count, fast_device):
    tables, targets = scene("detectron2", (count,), count, fast_device, size=(256, 320))
    agree(operators.match_iou, tables, targets, 0.4, 0.5, "ties", 0.0)


@counts_by_backend([40], [900])
def test_promoted_anchors_go_to_their_own_best_box_however_weak(count, fast_device):
    """Tiny boxes tie over many anchors, and a slightly larger neighbour takes those away."""
    corners = torch.randint(380, (count, 2), generator=seeded(0)).float()
    sides = torch.randint(2, 12, (count, 2), generator=seeded(1))
    recipe = ak.preset("retinanet-torchvision")
    anchors = recipe.anchors((384, 384), device=fast_device)
    targets = recipe.pack(
        anchors, [{"boxes": torch.cat([corners, corners + sides], 1), "labels": sides[:, 0]}]
    )
    matched = agree(operators.match_iou, anchors.tables, targets, 0.4, 0.5, "ties", 0.0)
    assert (matched >= 0).sum() > (2048 if count > 40 else 0)  # both of the CPU kernel's ways


def test_boxes_of_extreme_sizes(fast_device):
    boxes = [
        [5, 5, 5.001, 5.001],
        [-1e8, -1e8, 1e8, 1e8],
        [-1e6, 40, 1e6, 40.01],
        [135.999, 0, 900, 1e-3],
        [0, 0, 1e-30, 1e-30],
    ]
    recipe = GRIDS["detectron2"]
    anchors = recipe.anchors(SIZE, device=fast_device)
    targets = recipe.pack(anchors, [{"boxes": torch.tensor([box]), "labels": [0]} for box in boxes])
    agree(operators.match_iou, anchors.tables, targets, 0.4, 0.5, "ties", 0.0)
    agree(operators.best_anchors, anchors.tables, targets)
    agree(operators.pair_cells, anchors.tables, targets, *SIZE, "iou", 0.2, True)


@pytest.mark.parametrize("grid", GRIDS)
def test_best_anchors_claims_and_crowds(grid, fast_device, request):
    for seed in seeds(request):
        border = ak.Border(8, before_matching=True) if seed % 2 == 0 else None
        tables, targets = scene(grid, (25, 0, 2), seed, fast_device, border=border)
        agree(operators.best_anchors, tables, targets)
        with ak.backend("reference"):
            matched = operators.match_iou(tables, targets, 0.4, 0.5, "ties", 0.0)
        agree(operators.claim_anchors, matched, tables, targets, True, 1e-6)
        agree(operators.claim_anchors, matched, tables, targets, False, 0.0)
        agree(operators.ignore_crowds, matched, tables, targets)


@pytest.mark.slow
@pytest.mark.parametrize("grid", GRIDS)
def test_nearest_anchors(grid, fast_device, request):
    for seed in seeds(request):
        border = ak.Border(4, before_matching=True) if seed % 2 else None
        tables, targets = scene(grid, (9, 0, 2), seed, fast_device, border=border)
        agree(operators.nearest_anchors, tables, targets, 9, 0.0, True)
        agree(operators.nearest_anchors, tables, targets, 3, 0.25, False)


@pytest.mark.parametrize("size", [(96, 160), (100, 75)])
def test_pair_cells(size, fast_device, request):
    recipe = ak.preset("yolov5")
    anchors = recipe.anchors(size, device=fast_device)
    for seed in seeds(request):
        targets = recipe.pack(anchors, awkward_targets((80, 0, 3), size, seed))
        for rule in (
            ("iou", torch.inf, False),
            ("iou", 0.213, False),
            ("ratio", 4.0, True),
            ("ratio", 2.0, False),
        ):
            assert (agree(operators.pair_cells, anchors.tables, targets, *size, *rule) >= 0).any()


def test_best_boxes(fast_device):
    _, targets = scene("detectron2", (40, 0, 1), 0, fast_device)
    queries = awkward_boxes(3 * 700, SIZE, 5).view(3, 700, 4).to(fast_device)
    queries[0, :40] = targets.boxes[:40]
    queries[0, 50, 0], queries[0, 51, 2], queries[0, 52] = torch.nan, torch.inf, 7
    assert agree(operators.best_boxes, queries, targets)[1][0, 50:53].tolist() == [-1, -1, -1]
