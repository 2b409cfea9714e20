"""The reference as a backend, for devices with no kernels: few operations, few waits and no float64."""

import pytest
import torch
from support.scenes import awkward_boxes, awkward_targets, head_outputs, seeded
from torch.utils._python_dispatch import TorchDispatchMode

import anchorkit as ak
from anchorkit.kernels import dispatch, reference
from anchorkit.kernels.cases import SMALL, Scene
from anchorkit.kernels.verify import tensors_in

# Operations whose result the CPU needs, or whose result's shape depends on values.
WAITING = {"_local_scalar_dense", "equal", "nonzero", "nms", "unique_consecutive", "masked_select"}


class Tally(TorchDispatchMode):
    """Counts what a device would launch, and where the CPU would wait for it."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.operations, self.waits, self.dtypes, tolist = 0, 0, set(), torch.Tensor.tolist

        def counted(tensor):
            self.waits += 1
            return tolist(tensor)

        monkeypatch.setattr(torch.Tensor, "tolist", counted)

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        name, result = operator.__name__.partition(".")[0], operator(*arguments, **keywords or {})
        indices = tensors_in(arguments[1]) if name in ("index", "index_put_") else []
        self.waits += name in WAITING or any(index.dtype == torch.bool for index in indices)
        self.operations += not operator.is_view
        self.dtypes |= {tensor.dtype for tensor in tensors_in(result)}
        return result


def test_proposals_take_few_operations_and_waits(monkeypatch):
    recipe = ak.preset("faster-rcnn-torchvision")
    anchors = recipe.anchors((320, 320))
    predictions = ak.Predictions(**head_outputs(recipe, anchors, 1))
    with ak.backend("reference"), Tally(monkeypatch) as tally:
        [proposals] = recipe.propose(predictions, anchors, training=True)
    assert len(proposals["boxes"]) > 1000
    assert tally.operations < 300 and tally.waits < 20, (tally.operations, tally.waits)


@pytest.mark.parametrize("name", ["retinanet", "ssd300"])
def test_matching_does_not_loop_over_boxes(monkeypatch, name):
    recipe = ak.preset(name, num_classes=3)
    anchors, targets = recipe.anchors(300), awkward_targets((200,), (300, 300), 0)
    with ak.backend("reference"), Tally(monkeypatch) as tally:
        recipe.assign(anchors, targets)
    assert tally.operations < 400 and tally.waits < 25, (tally.operations, tally.waits)


def test_no_reference_needs_float64_of_its_device(monkeypatch):
    """Apple's MPS has none. What a reference moves to the CPU first is spared."""
    monkeypatch.setattr("anchorkit.geometry.rotated.has_float64", lambda device: False)
    scene, moved_to_cpu = Scene(SMALL), []
    for name, plain in dispatch.REFERENCES.items():
        case = plain.case(scene)
        with monkeypatch.context() as patch, Tally(patch) as tally:
            patch.setattr(torch.Tensor, "cpu", lambda tensor, name=name: moved_to_cpu.append(name) or tensor)
            plain(*case)
        assert torch.float64 not in tally.dtypes or name in moved_to_cpu, name
    assert set(moved_to_cpu) <= {"match_simota"}


@pytest.mark.parametrize(("name", "trials"), [("yolov8", 200), ("yolox", 30)])
def test_of_duplicate_boxes_the_first_takes_every_anchor(name, trials):
    """The counts leave some of the boxes past PyTorch's last whole SIMD vector, where rounding differs."""
    recipe = ak.preset(name, num_classes=3)
    anchors = recipe.anchors((32, 48))
    for seed in range(trials):
        near, sides = torch.rand(2, 2, generator=seeded(seed)) * torch.tensor([[10], [40]])
        boxes = torch.cat([near, near + 10 + sides]).repeat(33 + seed % 30, 1)
        targets = [{"boxes": boxes, "labels": torch.zeros(len(boxes), dtype=torch.int64)}]
        with ak.backend("reference"):
            assignment = recipe.assign(
                anchors, targets, ak.Predictions(**head_outputs(recipe, anchors, 1, seed))
            )
        assert assignment.matched.max() <= 0, seed


def greedy_nms(boxes, groups, threshold, exponent, limit):
    iou = ak.box_iou(boxes, boxes)
    score = iou - (iou - ak.box_iou(boxes, boxes, "diou")) ** exponent if exponent else iou
    suppresses, kept = ((score > threshold) & (groups[:, None] == groups)).numpy(), []
    for box in range(len(boxes)):
        if len(kept) < limit and not suppresses[kept, box].any():
            kept.append(box)
    return kept


@pytest.mark.parametrize("limit", [0, 40, 2**31 - 1])
@pytest.mark.parametrize(("count", "exponent"), [(200, 0.0), (1100, 0.0), (1100, 0.6)])
def test_nms_is_the_greedy_loop(count, exponent, limit):
    # Whole pixels give IoUs of exactly the threshold, which in float32 is above 0.4.
    boxes = awkward_boxes(count, (60, 80), 1).round()
    boxes[:3] = torch.tensor([[0, 0, 5, 2], [0, 0, 2, 2], [7, 7, 7, 7]])
    groups = 5 * torch.randint(3, (count,), generator=seeded(0)) * (torch.arange(count) > 2)
    offsets = torch.tensor([0, 0, count, 2 * count])
    keep = reference.nms(boxes.repeat(2, 1), groups.repeat(2), offsets, 0.4, exponent, limit)
    expected = greedy_nms(boxes, groups, 0.4, exponent, limit)
    assert [image.nonzero()[:, 0].tolist() for image in keep.view(2, -1)] == [expected, expected]


def test_select_top_is_a_stable_sort():
    values = torch.randint(-3, 4, (3, 500), generator=seeded(0)).float()
    values[0, :3], values[2, 5:] = torch.tensor([torch.nan, torch.inf, -torch.inf]), -9
    for count in (1, 100, 499, 500):
        images, indices, _ = reference.select_top([values[..., None, None]], -3.0, count)
        for image, row in enumerate(values.tolist()):
            ranked = sorted((place for place, value in enumerate(row) if value > -3), key=lambda p: -row[p])
            assert indices[images == image].tolist() == sorted(ranked[:count])
