"""What only a GPU can show."""

import pytest
import torch

import anchorkit as ak

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def random_targets(batch_size, count, size, device):
    generator = torch.Generator().manual_seed(0)
    corners = torch.rand(batch_size, count, 2, generator=generator) * torch.tensor(size[::-1])
    sides = (1 + 4 * torch.rand(batch_size, count, 2, generator=generator)).exp()
    labels = torch.zeros(count, dtype=torch.int64, device=device)
    return [
        {"boxes": boxes, "labels": labels} for boxes in torch.cat([corners, corners + sides], -1).to(device)
    ]


@pytest.mark.parametrize(
    "preset", ["retinanet", "faster-rcnn", "ssd300", "yolov4", "yolov5", "fcos", "yolox", "yolov8", "yolo26"]
)
def test_a_training_step_never_waits_for_the_device(preset):
    size = (300, 300) if preset == "ssd300" else (320, 320)
    recipe = ak.preset(preset, num_classes=3).cuda()
    anchors, targets = recipe.anchors(size, device="cuda"), random_targets(2, 9, size, "cuda")
    head = recipe.head
    shapes = {"logits": (head.logits,), "deltas": (head.box_channels,)}
    shapes |= {"objectness": ()} if head.confidence else {}
    outputs = {
        name: torch.randn(2, len(anchors), *shape, device="cuda", requires_grad=True)
        for name, shape in shapes.items()
    }

    def step():
        predictions = ak.Predictions(**outputs, one_to_one=recipe.one_to_one and ak.Predictions(**outputs))
        sum(recipe.loss(predictions, anchors, targets).values()).backward()

    step()  # What happens only on first use may wait.
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(output.grad.isfinite().all() for output in outputs.values())


def test_assigning_crowds_takes_under_50_mb():
    recipe = ak.preset("retinanet", num_classes=80)
    anchors, targets = (
        recipe.anchors((800, 1344), device="cuda"),
        random_targets(8, 1000, (800, 1344), "cuda"),
    )
    recipe.assign(anchors, targets)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    recipe.assign(anchors, targets)
    assert torch.cuda.max_memory_allocated() - before < 50e6


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_tensors_on_a_device_that_is_not_current():
    recipe = ak.preset("retinanet", num_classes=3)
    first, second = (
        recipe.assign(
            recipe.anchors((320, 320), device=device), random_targets(2, 9, (320, 320), device)
        ).matched
        for device in ("cuda:0", "cuda:1")
    )
    assert torch.equal(first.cpu(), second.cpu())
