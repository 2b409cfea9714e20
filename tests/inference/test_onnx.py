import json
import runpy
from pathlib import Path

import onnxruntime
import pytest
import torch
from PIL import Image
from support import commands, darknet_files, hosts
from support.shapes import small_recipe
from torch import nn

import anchorkit as ak
from anchorkit.inference.onnx.export import export_onnx

SCRIPT = Path(__file__).parents[2] / "examples" / "run_onnx.py"


def assert_same_detections(file, detector, images):
    """Return how many detections each image has, and the model's metadata."""
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    is_batched, counts = len(session.get_outputs()) == 4, []
    for batch in [images, images[:1]] if is_batched else [[image] for image in images]:
        outputs = list(map(torch.from_numpy, session.run(None, {"image": torch.stack(batch).numpy()})))
        with torch.no_grad():
            found = detector(torch.stack(batch))
        for place, ours in enumerate(found):
            theirs = [output[place, : outputs[3][place]] for output in outputs[:3]] if is_batched else outputs
            torch.testing.assert_close(theirs, list(ours.values()), atol=1e-3, rtol=1e-4)
            counts.append(len(ours["boxes"]))
    return counts, session.get_modelmeta().custom_metadata_map


def assert_the_script_predicts_alike(file, model, photo):
    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    boxes, scores, names = runpy.run_path(str(SCRIPT))["detect"](session, photo)
    [ours] = model.predict(photo)
    assert names == ours["names"] and names
    torch.testing.assert_close(torch.tensor(boxes).float(), ours["boxes"], atol=0.05, rtol=0)
    torch.testing.assert_close(torch.tensor(scores), ours["scores"], atol=1e-3, rtol=0)


def test_a_network_that_takes_no_free_size_is_exported_at_the_recipes(tmp_path):
    class OneSize(OneLayerNeck):
        def forward(self, image, size):
            return super().forward(image.view(1, 3, int(size[0]), int(size[1])), size)

    recipe = small_recipe("retinanet", strides=(16,), sizes=((32,),), score_threshold=0.001, top_k=9)
    detector = ak.Detector(recipe, "test_resnet", pretrained=False, width=8).eval()
    detector.backbone, detector.neck = nn.Identity(), OneSize((16,))
    with pytest.warns(UserWarning, match="fixed at 64 × 64"):
        export_onnx(detector, tmp_path / "model.onnx", None, ["a", "b"])
    image = torch.randn(3, 64, 64, generator=torch.Generator().manual_seed(0))
    assert assert_same_detections(tmp_path / "model.onnx", detector, [image])[0][0] > 0


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its exporter cannot upsample to a free size")
def test_a_trained_run_gives_the_same_detections_at_any_size(run, shapes, tmp_path):
    image = torch.full((3, 64, 64), 0.1)
    image[0, 8:32, 4:28] = image[2, 16:40, 36:60] = 0.9
    run.export_onnx(tmp_path / "model.onnx")
    counts, metadata = assert_same_detections(
        tmp_path / "model.onnx", run.detector, [image, image.repeat(1, 3, 5)]
    )
    assert counts[0] >= 2
    assert_the_script_predicts_alike(tmp_path / "model.onnx", run, Image.open(shapes.with_name("1.png")))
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
        ("retinanet-torchvision", {"top_k": 20, "strides": (8, 16), "sizes": ((16, 24), (32, 48))}),
        ("faster-rcnn", {"strides": (8, 16, 32), "sizes": ((16,), (32,), (64,))}),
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
    size = None if name == "retinanet-torchvision" else (64, 96)  # A free size is slow to trace.
    export_onnx(detector, tmp_path / "model.onnx", size, ["a", "b"], free_batch=True)
    images = [torch.randn(3, 64, 96), torch.randn(3, 64, 96), torch.zeros(3, 64, 96)]
    if detector.recipe.box_head:  # A blank image's proposals all tie.
        images[2] = torch.randn(3, 64, 96)
    counts, _ = assert_same_detections(tmp_path / "model.onnx", detector, images)
    assert counts[0] > 10
    assert counts[2] == 0 or detector.recipe.box_head


def test_the_command_exports_darknets_weights(shapes, tmp_path):
    weights, file = darknet_files.write_model(tmp_path, darknet_files.cfg("")), tmp_path / "model.onnx"
    assert "--out" in commands.run("export", weights, "--to", "onnx").error
    assert commands.run("export", weights, "--to", "onnx", "--out", file, "--free-batch").code == 0
    model = ak.load_model(weights)
    images = list(torch.rand(3, 3, 32, 64, generator=torch.Generator().manual_seed(0)))
    assert min(assert_same_detections(file, model.detector, images)[0]) > 0
    assert_the_script_predicts_alike(file, model, Image.open(shapes.with_name("1.png")))


@pytest.mark.parametrize("name", ["ssd", "faster-rcnn"])
def test_a_live_torchvision_model_exports(name, tmp_path):
    model = ak.load_model(hosts.build(name))
    model.export_onnx(tmp_path / "model.onnx", free_batch=True)
    images = list(
        torch.rand(3, 3, *model.recipe.resize.input_size, generator=torch.Generator().manual_seed(0))
    )
    assert min(assert_same_detections(tmp_path / "model.onnx", model.detector, images)[0]) > 0
