"""Loading an ONNX file. The graph here is built by hand, and always gives the same two detections."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from PIL import Image

import anchorkit as ak

PHOTO = Image.new("RGB", (128, 64))
FORMAT_1 = {
    "class_names": ["car", "bus"],
    "resize": {
        "antialias": False,
        "fill": [114, 114, 114],
        "mode": "letterbox",
        "padded": [64, 64],
        "centred": True,
    },
}


def write(path, metadata):
    outputs = {
        "boxes": np.float32([[0, 16, 8, 24], [8, 20, 70, 60]]),
        "scores": np.float32([0.9, 0.4]),
        "labels": np.int64([1, 0]),
    }
    tensors = {name: numpy_helper.from_array(values) for name, values in outputs.items()}
    graph = helper.make_graph(
        [helper.make_node("Constant", [], [name], value=tensor) for name, tensor in tensors.items()],
        "constant",
        [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, [1, 3, 64, 64])],
        [
            helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
            for name, tensor in tensors.items()
        ],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


def test_a_file_of_format_1_opens_and_its_boxes_are_mapped_to_the_photo(tmp_path):
    model = ak.load_model(write(tmp_path / "model.onnx", FORMAT_1))
    [found] = model.predict(PHOTO)
    assert found["names"] == ["bus", "car"]
    assert found["boxes"].tolist() == [[0, 0, 16, 16], [16, 8, 128, 64]]
    assert model.predict(PHOTO, score_threshold=0.5)[0]["names"] == ["bus"]


def test_settings_that_the_graph_cannot_follow_are_not_ignored(tmp_path):
    fixed = {"score_threshold": 0.25, "nms_threshold": 0.7, "max_detections": 2}
    model = ak.load_model(
        write(tmp_path / "model.onnx", FORMAT_1 | {"anchorkit_onnx": 2, "detection": fixed})
    )
    assert len(model.predict(PHOTO, **fixed)[0]["names"]) == 2
    for options in ({"score_threshold": 0.1}, {"nms_threshold": 0.5}, {"image_size": 128}):
        with pytest.raises(ak.AnchorkitError, match=r"built in\. Export"):
            model.predict(PHOTO, **options)
    with pytest.warns(UserWarning, match="limit of 2 detections built in"):
        model.predict(PHOTO, max_detections=3)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "was not exported by anchorkit"),
        (FORMAT_1 | {"anchorkit_onnx": 4, "resize": "new"}, "is format 4.*Upgrade"),
        (FORMAT_1 | {"resize": {"mode": "stretch"}}, "has damaged metadata"),
        (None, "is damaged, or is not an ONNX model"),
    ],
)
def test_a_file_that_cannot_be_run_is_explained(metadata, message, tmp_path):
    file = write(tmp_path / "model.onnx", metadata or {})
    if metadata is None:
        file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(ak.AnchorkitError, match=f"model.onnx: {message}"):
        ak.load_model(file)
