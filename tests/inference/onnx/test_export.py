"""An exported graph gives the detections of the model that it came from."""

import json
import logging
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image
from support import commands, darknet_files, hosts, ultralytics_models
from support.detections import assert_same_detections
from support.shapes import small_recipe
from support.yolov5_models import write_tiny_checkpoint
from torch import nn

import anchorkit as ak
from anchorkit.geometry import oriented
from anchorkit.settings import Settings

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "run_onnx.py"))
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_trace_log(monkeypatch):
    """pytest gives this logger a handler, which makes PyTorch describe every step of a trace."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)


def noise(height, width):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def session_of(file):
    return onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])


def assert_the_graph_detects_alike(file, detector, images):
    """Return how many detections each image has."""
    session = session_of(file)
    is_batched = len(session.get_outputs()) == 4
    counts = []
    for batch in [images, images[:1]] if is_batched else [[image] for image in images]:
        outputs = session.run(None, {"image": torch.stack(batch).numpy()})
        with torch.no_grad():
            expected = detector(torch.stack(batch))
        for index, ours in enumerate(expected):
            columns = (
                [output[index, : outputs[3][index]] for output in outputs[:3]] if is_batched else outputs
            )
            found = dict(zip(("boxes", "scores", "labels"), columns, strict=True))
            assert_same_detections(found, ours, pixels=0.01, score=1e-4, capped=True)
            assert (np.diff(found["scores"]) <= 0).all()
            counts.append(len(ours["boxes"]))
    return counts


def assert_photos_give_what_predict_does(file, model, photos, **options):
    """Check both the example script and `load_model`."""
    session = session_of(file)
    loaded = ak.load_model(file)
    for photo in photos:
        [expected] = model.predict(photo, **options)
        boxes, scores, names = SCRIPT["detect"](session, photo)
        labels = np.array([model.class_names.index(name) for name in names])
        assert len(labels)
        for found in ({"boxes": boxes, "scores": scores, "labels": labels}, *loaded.predict(photo)):
            assert_same_detections(found, expected, pixels=0.05, score=1e-4, capped=True)


def top_k_sizes(file):
    graph = onnx.load(file).graph
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    return [
        onnx.numpy_helper.to_array(constants[node.input[1]]).item()
        for node in graph.node
        if node.op_type == "TopK"
    ]


class OneLayerNeck(nn.Module):
    """Exporting takes time for each layer, and what differs between the families comes after the neck."""

    def __init__(self, strides):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(3, 8, 3, stride, 1, bias=False) for stride in strides)

    def forward(self, image, _):
        return [layer(image) for layer in self.layers]


def shallow_model(recipe, neck=OneLayerNeck):
    torch.manual_seed(0)
    detector = ak.Detector(recipe, "test_resnet", pretrained=False, width=8).eval()
    detector.backbone = nn.Identity()
    detector.neck = neck(recipe.generator.strides)
    for layer in detector.head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.normal_(layer.weight, std=0.8 if layer.kernel_size == (1, 1) else 0.3)
    return ak.Run(detector, ("a", "b"), (1, 2), Settings())


def test_a_network_that_takes_no_free_size_is_exported_at_the_recipes(tmp_path):
    class OneSize(OneLayerNeck):
        def forward(self, image, size):
            return super().forward(image.view(1, 3, int(size[0]), int(size[1])), size)

    recipe = small_recipe("retinanet", strides=(16,), sizes=((32,),), score_threshold=0.001, top_k=9)
    model = shallow_model(recipe, OneSize)
    with pytest.warns(UserWarning, match="fixed at 64 × 64"):
        model.export_onnx(tmp_path / "model.onnx")
    assert assert_the_graph_detects_alike(tmp_path / "model.onnx", model.detector, [torch.randn(3, 64, 64)])[
        0
    ]


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its exporter cannot upsample to a free size")
def test_a_trained_run_gives_the_same_detections_and_ap_at_any_size(run, shapes, tmp_path):
    file = tmp_path / "model.onnx"
    image = torch.full((3, 64, 64), 0.1)
    image[0, 8:32, 4:28] = image[2, 16:40, 36:60] = 0.9
    run.export_onnx(file)
    assert assert_the_graph_detects_alike(file, run.detector, [image, image.repeat(1, 3, 5)])[0] >= 2
    assert_photos_give_what_predict_does(file, run, [Image.open(shapes.with_name("1.png"))])
    assert json.loads(session_of(file).get_modelmeta().custom_metadata_map["class_names"]) == ["red", "blue"]
    assert b"anchorkit/models" not in file.read_bytes()
    loaded = ak.load_model(file)
    assert (loaded.recipe, loaded.category_ids) == (None, run.category_ids)
    assert loaded.evaluate(shapes)["AP"] == pytest.approx(run.evaluate(shapes)["AP"])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("retinanet-torchvision", {"top_k": 20, "strides": (8, 16), "sizes": ((16, 24), (32, 48))}),
        ("faster-rcnn", {"strides": (8, 16), "sizes": ((16,), (32,))}),
        ("yolov4", {"max_candidates": 40}),
        ("fcos", {"top_k": 20}),
        ("yolox", {"score_threshold": 0.001}),
        ("yolo26", {"max_detections": 30, "score_threshold": 0.02}),
    ],
)
def test_each_kind_of_selection_and_nms_exports(name, changes, tmp_path):
    model = shallow_model(small_recipe(name, **changes))
    two_stages = model.recipe.box_head is not None
    # A free axis is slow to trace, so only the families with batching code of their own get one.
    size = None if name == "retinanet-torchvision" else (64, 96)
    free_batch = name in ("retinanet-torchvision", "faster-rcnn", "yolov4")
    model.export_onnx(tmp_path / "model.onnx", size, free_batch=free_batch)
    last = (
        torch.randn(3, 64, 96) if two_stages else torch.zeros(3, 64, 96)
    )  # A blank image's proposals all tie.
    images = [torch.randn(3, 64, 96), torch.randn(3, 64, 96), last]
    counts = assert_the_graph_detects_alike(tmp_path / "model.onnx", model.detector, images)
    assert counts[0] > 10
    assert counts[2] == 0 or two_stages


def test_the_command_exports_darknets_weights(tmp_path):
    weights = darknet_files.write_model(
        tmp_path, darknet_files.cfg("").replace("[net]", "[net]\nletter_box=1")
    )
    file = tmp_path / "model.onnx"
    assert "--out" in commands.run("export", weights, "--to", "onnx").error
    assert commands.run("export", weights, "--to", "onnx", "--out", file, "--free-batch").code == 0
    model = ak.load_model(weights)
    images = list(torch.rand(3, 3, 32, 64, generator=torch.Generator().manual_seed(0)))
    assert min(assert_the_graph_detects_alike(file, model.detector, images)) > 0
    assert_photos_give_what_predict_does(file, model, [noise(43, 90)])


@pytest.mark.parametrize("name", ["ssd", "faster-rcnn"])
def test_a_live_torchvision_model_exports(name, tmp_path):
    model = ak.load_model(hosts.build(name))
    size = model.recipe.resize.input_size
    model.export_onnx(tmp_path / "model.onnx", size, free_batch=name == "ssd")
    images = list(torch.rand(2, 3, *size, generator=torch.Generator().manual_seed(0)))
    assert min(assert_the_graph_detects_alike(tmp_path / "model.onnx", model.detector, images)) > 0
    assert max(top_k_sizes(tmp_path / "model.onnx")) <= 3840
    if name == "ssd":
        assert_photos_give_what_predict_does(tmp_path / "model.onnx", model, [noise(43, 90)])


def test_a_yolov5_is_padded_as_in_predict_and_keeps_the_settings_that_it_was_given(tmp_path):
    write_tiny_checkpoint(tmp_path / "best.pt")
    model = ak.load_model(tmp_path / "best.pt")
    options = {"score_threshold": 0.1, "nms_threshold": 0.3, "max_detections": 20}
    model.export_onnx(tmp_path / "model.onnx", **options)
    photos = [noise(30, 100), noise(50, 17), noise(64, 64)]
    assert_photos_give_what_predict_does(tmp_path / "model.onnx", model, photos, **options)
    built_in = ak.load_model(tmp_path / "model.onnx").built_in
    assert (built_in.score_threshold, built_in.nms_threshold, built_in.max_detections) == (0.1, 0.3, 20)


def test_no_top_k_passes_tensorrts_limit_and_no_candidate_is_lost_to_it(tmp_path):
    file = ultralytics_models.save(ultralytics_models.build(), tmp_path / "best.pt", imgsz=448)
    model = ak.load_model(file)
    options = {"score_threshold": 0.0, "nms_threshold": 1.0, "max_detections": 5000}
    model.export_onnx(tmp_path / "model.onnx", **options)
    assert max(top_k_sizes(tmp_path / "model.onnx")) == 3840
    exported = ak.load_model(tmp_path / "model.onnx")
    for photo, anchors in ((noise(448, 448), 4116), (noise(64, 448), 588)):
        [found] = exported.predict(photo)
        assert len(found["scores"]) == anchors
        torch.testing.assert_close(found["scores"], model.predict(photo, **options)[0]["scores"])


def test_without_nms_the_graph_gives_every_anchors_box_and_scores(tmp_path):
    theirs = ultralytics_models.build()
    model = ak.load_model(ultralytics_models.save(theirs, tmp_path / "best.pt"))
    file = tmp_path / "model.onnx"
    with pytest.raises(ak.AnchorkitError, match="takes no thresholds"):
        model.export_onnx(file, nms=False, score_threshold=0.5)
    model.export_onnx(file, 64, nms=False)
    assert not {node.op_type for node in onnx.load(file).graph.node} & {"TopK", "NonMaxSuppression"}
    session = session_of(file)
    assert [output.shape for output in session.get_outputs()] == [[1, 84, 4], [1, 84, 2]]
    image = torch.rand(1, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    boxes, scores = map(torch.from_numpy, session.run(None, {"image": image.numpy()}))
    with torch.no_grad():
        expected = theirs(image)[0].mT
    torch.testing.assert_close(
        ak.convert_boxes(boxes, "xyxy", "cxcywh"), expected[..., :4], atol=0.01, rtol=0
    )
    torch.testing.assert_close(scores, expected[..., 4:])

    options = {"score_threshold": 0.001, "nms_threshold": 0.5}
    [found], [wanted] = (one.predict(noise(80, 80), **options) for one in (ak.load_model(file), model))
    assert len(wanted["scores"]) > 3
    assert_same_detections(found, wanted, pixels=0.01)


def test_an_oriented_graph_suppresses_by_the_exact_iou(tmp_path):
    recipe = small_recipe("yolov8-obb", strides=(8,), score_threshold=0.001, max_detections=12)
    model = shallow_model(recipe.replace(nms=ak.NMS(0.3)))
    file = tmp_path / "model.onnx"
    model.export_onnx(file, free_batch=True)
    assert assert_the_graph_detects_alike(file, model.detector, list(torch.randn(3, 3, 48, 64))) == [12] * 4

    photo = noise(96, 128)
    [expected] = model.predict(photo)
    [found] = ak.load_model(file).predict(photo)
    assert_same_detections(found, expected, pixels=0.01, score=1e-4, capped=True)
    corners, _, _ = SCRIPT["detect"](session_of(file), photo)
    assert oriented.iou(oriented.from_corners(corners), found["boxes"]).min() > 0.999
