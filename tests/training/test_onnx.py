import json

import onnxruntime
import pytest
import torch
from support.shapes import small_recipe
from torch import nn

import anchorkit as ak
from anchorkit.training.onnx.export import export_onnx


def assert_same_detections(file, detector, images):
    """Return how many detections each image has, and the model's metadata."""
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    counts = []
    for image in images:
        with torch.no_grad():
            [ours] = detector(image[None])
        theirs = session.run(list(ours), {"image": image[None].numpy()})
        torch.testing.assert_close(
            list(map(torch.from_numpy, theirs)), list(ours.values()), atol=1e-3, rtol=1e-4
        )
        counts.append(len(ours["boxes"]))
    return counts, session.get_modelmeta().custom_metadata_map


def test_a_trained_run_gives_the_same_detections(run, tmp_path):
    image = torch.full((3, 64, 64), 0.1)
    image[0, 8:32, 4:28] = image[2, 16:40, 36:60] = 0.9
    run.export_onnx(tmp_path / "model.onnx")
    counts, metadata = assert_same_detections(tmp_path / "model.onnx", run.detector, [image])
    assert counts[0] >= 2
    assert json.loads(metadata["class_names"]) == ["red", "blue"]
    assert b"anchorkit/training" not in (tmp_path / "model.onnx").read_bytes()


class OneLayerNeck(nn.Module):
    """Exporting takes time by the layer, and what differs between the families comes after the neck."""

    def __init__(self, strides):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(3, 8, 3, stride, 1, bias=False) for stride in strides)

    def forward(self, image, _):
        return [layer(image) for layer in self.layers]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("ssd300-torchvision", {"top_k": 60, "max_detections": 30, "score_threshold": 0.05}),
        ("yolov4", {}),
        ("yolov5", {"max_candidates": 40}),
        ("fcos", {"top_k": 20}),
        ("yolox", {"score_threshold": 0.001}),
        ("yolov8", {"top_k": 60, "score_threshold": 0.02}),
        ("yolo26", {"max_detections": 30, "score_threshold": 0.02}),
    ],
)
def test_each_kind_of_selection_and_nms_exports(name, changes, tmp_path):
    torch.manual_seed(0)
    detector = ak.Detector(small_recipe(name, **changes), "test_resnet", pretrained=False, width=8).eval()
    detector.backbone, detector.neck = nn.Identity(), OneLayerNeck(detector.recipe.generator.strides)
    for layer in detector.head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.8 if layer.kernel_size == (1, 1) else 0.3)
    export_onnx(detector, tmp_path / "model.onnx", (64, 96), ["a", "b"])
    counts, _ = assert_same_detections(
        tmp_path / "model.onnx", detector, [torch.randn(3, 64, 96), torch.zeros(3, 64, 96)]
    )
    assert counts[0] > 10
    assert counts[1] == 0


def test_two_stages_are_refused(tmp_path):
    detector = ak.Detector("faster-rcnn", "test_resnet", pretrained=False, width=8)
    with pytest.raises(ak.AnchorkitError, match="Only one-stage"):
        export_onnx(detector, tmp_path / "model.onnx", None, [])
