"""Small Ultralytics checkpoints with random weights, laid out as its trainer writes them."""

import copy
import functools

import pytest
import torch

TINY = {
    "nc": 2,
    "backbone": [
        [-1, 1, "Conv", [8, 3, 2]],
        [-1, 1, "Conv", [8, 3, 2]],
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "C2f", [16]],
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 1, "Conv", [32, 3, 2]],
    ],
    "head": [[[3, 4, 5], 1, "Detect", ["nc"]]],
}
TINY_OBB = TINY | {"head": [[[3, 4, 5], 1, "OBB", ["nc", 1]]]}
TINY_OBB26 = TINY | {"head": [[[3, 4, 5], 1, "OBB26", ["nc", 1]]], "end2end": True, "reg_max": 1}


def build(config=TINY):
    """Return a two-class model of a YAML's name or content, whose batch norms look trained."""
    tasks = pytest.importorskip("ultralytics.nn.tasks")
    if isinstance(config, str):
        return copy.deepcopy(_stock(config))
    kind = tasks.OBBModel if config["head"][-1][2].startswith("OBB") else tasks.DetectionModel
    return _trained(kind, copy.deepcopy(config))


@functools.cache
def _stock(name):
    from ultralytics.nn import tasks

    kinds = {"pose": tasks.PoseModel, "seg": tasks.SegmentationModel, "obb": tasks.OBBModel}
    return _trained(kinds.get(name.removesuffix(".yaml").rpartition("-")[2], tasks.DetectionModel), name)


def _trained(kind, config):
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = kind(config, nc=2, verbose=False)
        norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
        for norm in norms:
            norm.weight.uniform_(0.5, 1.5)
            norm.bias.normal_(std=0.2)
            norm.momentum = 1.0
        model.train()(torch.rand(4, 3, 128, 128))  # Without real statistics the signal dies out.
        for norm in norms:
            norm.momentum = 0.03
    model.names = {0: "cat", 1: "dog"}
    return model.half().float().eval()


def save(model, path, **train_args):
    """Write the model as a finished run's checkpoint, and return the path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"model": copy.deepcopy(model).half(), "ema": None, "epoch": -1, "version": "8.4.190"}
    torch.save(content | {"train_args": {"imgsz": 64, **train_args}}, path)
    return path
