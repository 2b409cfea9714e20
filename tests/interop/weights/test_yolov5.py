"""YOLOv5's checkpoints give the outputs of the models that were saved."""

import importlib.util
import sys
from pathlib import Path

import msgspec
import pytest
import torch
import yaml
from support.commands import run
from support.yolov5_models import definitions, pickling_as_yolov5, write_tiny_checkpoint
from torch import nn

import anchorkit as ak
from anchorkit.interop.weights.graph import Blueprint, Graph

SPEC = importlib.util.find_spec("yolov5")
ROOT = SPEC and Path(SPEC.origin).parent
needs_yolov5 = pytest.mark.skipif(SPEC is None, reason="YOLOv5 is not installed")


def saved(folder, name, fuse=False):
    """Return a narrow YOLOv5 with random weights and anchors of its own, and its checkpoint."""
    torch.manual_seed(0)
    config = yaml.safe_load((ROOT / "models" / name).read_text()) | {"width_multiple": 0.125, "nc": 3}
    with pickling_as_yolov5(ROOT):
        model = definitions(ROOT)["DetectionModel"](config | {"depth_multiple": 0.2})
        for layer in model.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1
        model.train()(torch.rand(4, 3, 128, 128))
        model.model[-1].anchors *= 0.75
        model.names, model.hyp = ["cat", "dog", "eel"], {"anchor_t": 3.0}
        for layer in model.modules() if fuse else ():
            if type(layer).__name__ == "Conv":
                layer.conv = torch.nn.utils.fuse_conv_bn_eval(layer.conv.eval(), layer.bn.eval())
                layer.forward = layer.forward_fuse
                del layer.bn
        content = {"model": None, "ema": model.eval().half(), "opt": {"imgsz": 120, "data": Path("a.yaml")}}
        torch.save(content, folder / "best.pt")
    return model.float(), folder / "best.pt"


@needs_yolov5
@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "fused",
        "hub/yolov5s6.yaml",
        "hub/yolov5s-ghost.yaml",
        "hub/yolov3-tiny.yaml",
        "hub/yolov3-spp.yaml",
        "segment/yolov5s-seg.yaml",
    ],
)
def test_the_raw_outputs_are_yolov5s(name, tmp_path):
    model, file = saved(tmp_path, name.replace("fused", "yolov5s.yaml"), fuse=name == "fused")
    assert "models.yolo" not in sys.modules
    loaded, images = ak.load_model(file), torch.rand(2, 3, 128, 192)
    with torch.no_grad():
        theirs, ours = model(images)[0], loaded.detector.predictions(images)
    head = model.model[-1]
    levels = theirs.split([head.na * 128 * 192 // int(stride) ** 2 for stride in head.stride], dim=1)
    theirs = torch.cat(
        [level.unflatten(1, (head.na, -1)).transpose(1, 2).flatten(1, 2) for level in levels], 1
    )
    boxes = loaded.recipe.coder.decode(ours.deltas, loaded.recipe.anchors((128, 192)).take())
    scores = torch.cat([ours.objectness[..., None], ours.logits], dim=2).sigmoid()
    torch.testing.assert_close(
        ak.convert_boxes(boxes, "xyxy", "cxcywh"), theirs[..., :4], atol=0.02, rtol=1e-3
    )
    torch.testing.assert_close(scores, theirs[..., 4:8], atol=1e-4, rtol=1e-3)
    assert loaded.class_names == ("cat", "dog", "eel") and loaded.recipe == ak.load_recipe(file)
    assert (loaded.recipe.resize.input_size, loaded.recipe.assigner.max_side_ratio) == ((128, 128), 3)


@needs_yolov5
def test_a_layer_that_we_lack_is_named_and_the_recipe_still_reads(tmp_path):
    _, file = saved(tmp_path, "hub/yolov5s-transformer.yaml")
    assert ak.load_recipe(file).generator.shapes[0][0] == (7.5, 9.75)
    with pytest.raises(ak.AnchorkitError, match=r"best.pt: layer 8: anchorkit cannot run its C3TR"):
        ak.load_model(file)


def test_a_truncated_checkpoint_gets_one_line(tmp_path):
    file = tmp_path / "best.pt"
    write_tiny_checkpoint(file)
    file.write_bytes(file.read_bytes()[:-2000])
    assert "best.pt: is cut short" in run("show", file).error


def test_a_checkpoint_that_fails_its_checksum_is_refused(tmp_path):
    file = tmp_path / "best.pt"
    weights = write_tiny_checkpoint(file).conv.weight.detach().numpy().tobytes()
    assert ak.load_model(file).class_names == ("red", "blue")
    file.write_bytes(file.read_bytes().replace(weights[:4096], bytes(4096)))
    with pytest.raises(ak.AnchorkitError, match="fails its checksum"):
        ak.load_model(file)


def test_a_run_folder_opens_its_best_checkpoint(tmp_path):
    (tmp_path / "weights").mkdir()
    write_tiny_checkpoint(tmp_path / "weights/best.pt")
    model = ak.load_model(tmp_path)
    assert (model.trainer, model.source) == ("yolov5", tmp_path / "weights/best.pt")


@needs_yolov5
@pytest.mark.parametrize(
    "make",
    [
        lambda _: nn.LeakyReLU(),
        lambda _: nn.LeakyReLU(0.1),
        lambda _: nn.PReLU(8, init=0.4),
        lambda _: nn.ELU(0.5),
        lambda _: nn.GELU("tanh"),
        lambda _: nn.Hardtanh(-0.2, 0.3),
        lambda _: nn.RReLU(0.1, 0.7),
        lambda _: nn.SELU(),
        lambda theirs: theirs["MemoryEfficientMish"](),
        lambda theirs: theirs["FReLU"](8),
        lambda theirs: theirs["AconC"](8),
        lambda theirs: theirs["MetaAconC"](8),
    ],
)
def test_other_activations_load_and_can_be_stored(make, tmp_path):
    torch.manual_seed(0)
    layer = write_tiny_checkpoint(tmp_path / "best.pt", make(definitions(ROOT)))
    loaded = ak.load_model(tmp_path / "best.pt")
    stored = msgspec.json.decode(msgspec.json.encode(loaded.detector.network.blueprint), type=Blueprint)
    network = Graph(stored, loaded.recipe).eval()
    network.load_state_dict(loaded.detector.network.state_dict())
    seen = []
    network.heads[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    images = torch.rand(2, 3, 64, 64)
    network(images)
    torch.testing.assert_close(seen[0], layer.act(layer.conv(images)))


class Calls:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("how", ["open", "exec", "pathlib", "torch", "numpy"])
def test_a_checkpoint_that_would_write_a_file_writes_none(how, tmp_path):
    target = tmp_path / "written.npy"
    payload = {
        "open": Calls(open, str(target), "w"),
        "exec": Calls(exec, f"open({str(target)!r}, 'w')"),
        "pathlib": Calls(Path.touch, target),
        "torch": Calls(torch.save, 1, str(target)),
        "numpy": Calls(__import__("numpy").save, str(target), 1),
    }[how]
    torch.save({"model": payload}, tmp_path / "best.pt")
    for load in (ak.load_model, ak.load_recipe):
        with pytest.raises(ak.AnchorkitError, match=r"best\.pt: "):
            load(tmp_path / "best.pt")
    assert not target.exists()


def test_a_state_dict_is_refused_with_the_way_on(tmp_path):
    torch.save(torch.nn.Linear(1, 1).state_dict(), tmp_path / "weights.pth")
    with pytest.raises(ak.AnchorkitError, match="state dict, load it into its model"):
        ak.load_model(tmp_path / "weights.pth")
