"""Every recording in tests/vectors, at the tolerances in that folder's README."""

from pathlib import Path

import numpy as np
import pytest
import torch
from torchvision.ops import complete_box_iou_loss

import anchorkit as ak

FILES = sorted((Path(__file__).parents[1] / "vectors").glob("*.npz"))
PRESETS = {
    "retinanet-detectron2": "retinanet",
    "retinanet-torchvision": "retinanet-torchvision",
    "rpn-detectron2": "faster-rcnn",
    "rpn-torchvision": "faster-rcnn-torchvision",
    "ssd-torchvision": "ssd300-torchvision",
    "yolov3-darknet": "yolov3",
    "yolov4-darknet": "yolov4",
    "yolov5-yolov5": "yolov5",
}


class Recording:
    def __init__(self, path, device):
        family, self.case = path.stem.rsplit("-", 1)
        with np.load(path, allow_pickle=False) as arrays:
            self.data = {key: torch.from_numpy(arrays[key]).to(device) for key in arrays if key != "config"}
        budget = {"samples_per_image": 32768} if family.startswith("rpn") else {}
        self.recipe = ak.preset(PRESETS[family], num_classes=3, **budget)
        self.anchors = self.recipe.anchors(self["image_size"].tolist(), device=device)
        self.targets = [{"boxes": self[f"boxes_{i}"], "labels": self[f"labels_{i}"]} for i in range(2)]
        self.outputs = {
            key: self[key].requires_grad_() for key in ("logits", "deltas", "objectness") if key in self.data
        }
        self.predictions = ak.Predictions(**self.outputs)

    def __getitem__(self, key):
        return self.data[key]


def named(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.stem)


def on_backends(paths):
    """Run every recording on every backend, but a third of them under Triton's slow interpreter.

    The cases of a family launch the same kernels, so the third is chosen to cover each family and each case.
    """
    families = sorted({path.stem.rsplit("-", 1)[0] for path in paths})
    cases = sorted({path.stem.rsplit("-", 1)[1] for path in paths})
    runs = []
    for path in paths:
        family, case = path.stem.rsplit("-", 1)
        runs += [pytest.param(path, name, id=f"{name}-{path.stem}") for name in ("reference", "numba")]
        if torch.cuda.is_available() or (families.index(family) + cases.index(case)) % 3 == 0:
            runs.append(pytest.param(path, "triton", id=f"triton-{path.stem}", marks=pytest.mark.slow))
    return pytest.mark.parametrize(("path", "device"), runs, indirect=["device"])


def assert_gradient(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


def test_every_recording_is_here():
    assert len(FILES) == 54


@named([path for path in FILES if path.stem.endswith("typical")])
def test_anchors_are_bit_exact(path):
    recorded = Recording(path, "cpu")
    assert [list(level.grid_size) for level in recorded.anchors.levels] == recorded["grid_sizes"].tolist()
    assert torch.equal(recorded.anchors.boxes, recorded["anchors"])


@pytest.mark.slow
@on_backends([path for path in FILES if not path.stem.endswith("nooverlap")])
def test_assignment_losses_and_gradients(path, device):
    recorded = Recording(path, device)
    recipe, arguments = recorded.recipe, (recorded.anchors, recorded.targets)

    step = recipe.step(recorded.predictions, *arguments)
    assignment = step.assignment
    if "matched" in recorded.data:
        assert assignment.matched.dtype == torch.int32
        assert torch.equal(assignment.matched.long(), recorded["matched"])
    if "pairs" in recorded.data:
        assert torch.equal(assignment.pairs, recorded["pairs"])

    losses = recipe.criterion.compute(step)
    sum(losses.values()).backward()
    if "loss_cost" not in recorded.data:  # what darknet reports is not what it differentiates
        expected = {key[5:]: value for key, value in recorded.data.items() if key.startswith("loss_")}
        torch.testing.assert_close(losses, expected, rtol=1e-5, atol=0)
    if "ema_normalizer" in recorded.data:
        assert float(recipe.running_positives) == pytest.approx(float(recorded["ema_normalizer"]), rel=1e-6)
    for key, output in recorded.outputs.items():
        if (recipe.name, key) == ("yolov4", "deltas"):
            loss, gradient = true_ciou_term(recorded)
            torch.testing.assert_close(losses["box"], loss, rtol=1e-5, atol=0)
            assert_gradient(output.grad, gradient)
        else:
            assert_gradient(output.grad, recorded[f"grad_{key}"])


def true_ciou_term(recorded):
    """YOLOv4's box term is ours by design: 0.07 · Σ (1 − CIoU) over darknet's pairs. Here, in float64."""
    images, anchors, boxes = recorded["pairs"].T
    deltas = recorded["deltas"].detach().double().requires_grad_()
    cells = (recorded["grid_sizes"].prod(dim=1) * 3).cumsum(0)
    levels = torch.bucketize(anchors.contiguous(), cells, right=True)
    stride, reach = deltas.new_tensor([[8, 1.2], [16, 1.1], [32, 1.05]])[levels].split(1, dim=1)
    low, high = recorded["anchors"][anchors].double().split(2, dim=1)
    shift, scale = deltas[images, anchors].split(2, dim=1)
    centres, sides = (low + high) / 2 + reach * (shift.sigmoid() - 0.5) * stride, (high - low) * scale.exp()
    wanted = torch.cat([recorded["boxes_0"], recorded["boxes_1"]])[boxes + images * len(recorded["boxes_0"])]
    predicted = torch.cat([centres - sides / 2, centres + sides / 2], dim=1)
    loss = 0.07 * complete_box_iou_loss(predicted, wanted.double(), reduction="sum")
    return loss.detach().float(), torch.autograd.grad(loss, deltas)[0].float()


@on_backends([path for path in FILES if path.stem.endswith("nooverlap")])
def test_a_box_outside_the_image_takes_nothing_and_changes_nothing(path, device):
    recorded = Recording(path, device)
    first, second = recorded.targets
    others = [index for index in range(len(first["boxes"])) if index != 1]
    without = [{key: column[others] for key, column in first.items()}, second]

    assignment = recorded.recipe.assign(recorded.anchors, recorded.targets)
    pairs = assignment.pairs
    expected = recorded.recipe.assign(recorded.anchors, without).pairs
    expected[:, 2] += (expected[:, 0] == 0) & (expected[:, 2] >= 1)
    assert (pairs[:, 0] == 0).any()
    assert torch.equal(pairs, expected)
    if "matched" in recorded.data:  # the peers' bug spares the other image
        assert torch.equal(assignment.matched[1].long(), recorded["matched"][1])


@pytest.mark.slow
@on_backends(FILES)
def test_detections(path, device):
    recorded = Recording(path, device)
    for image, found in enumerate(recorded.recipe.detect(recorded.predictions, recorded.anchors)):
        assert torch.equal(found["labels"], recorded[f"det_labels_{image}"])
        torch.testing.assert_close(found["scores"], recorded[f"det_scores_{image}"], rtol=0, atol=1e-6)
        torch.testing.assert_close(found["boxes"], recorded[f"det_boxes_{image}"], rtol=0, atol=1e-3)
