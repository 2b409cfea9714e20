"""YOLOv5 7.0's own networks, and checkpoints as its trainer writes them."""

import ast
import contextlib
import functools
import logging
import math
import sys
import warnings
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch


@functools.cache
def definitions(root):
    """Importing YOLOv5 goes online, so this runs only the definitions that build a model."""
    names = {"LOGGER": logging.getLogger("yolov5"), "colorstr": str, "PREFIX": "", "np": np, "math": math}
    names |= {"torch": torch, "nn": torch.nn, "contextlib": contextlib, "deepcopy": deepcopy, "Path": Path}
    names |= {"warnings": warnings, "model_info": lambda *_: None, "check_version": lambda *_: True}
    names |= {"F": torch.nn.functional, "__name__": "models.yolo"}
    unwanted = {"DetectMultiBackend", "AutoShape", "Detections"}
    for file, wanted in {
        "utils/general.py": {"make_divisible"},
        "utils/torch_utils.py": {"initialize_weights"},
        "utils/autoanchor.py": {"check_anchor_order"},
        "utils/activations.py": {"MemoryEfficientMish", "FReLU", "AconC", "MetaAconC"},
        "models/common.py": None,
        "models/experimental.py": {"MixConv2d", "Sum"},
        "models/yolo.py": None,
    }.items():
        module = ast.parse((root / file).read_bytes())
        defined = [node for node in module.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        module.body = [n for n in defined if n.name not in unwanted and (not wanted or n.name in wanted)]
        exec(compile(module, root / file, "exec"), names)
    return names


def yolov5_model_class(root):
    return definitions(root)["DetectionModel"]


def pickling_as_yolov5(root):
    """Return a context in which its classes are found by name."""
    module = SimpleNamespace(**definitions(root))
    return mock.patch.dict(sys.modules, {"models": module, "models.yolo": module, "models.common": module})


def write_tiny_checkpoint(path, activation=None):
    """Write three convolutions and a head under YOLOv5's class names, which needs no YOLOv5.

    Return the first layer, in which any activation follows the convolution.
    """
    kinds = {
        name: type(name, (torch.nn.Module,), {"__module__": "models.yolo"})
        for name in ("Model", "Detect", "Conv")
    }
    torch.manual_seed(0)
    layers = [kinds["Conv"]() for _ in range(3)]
    for layer, inputs, stride in zip(layers, (3, 8, 8), (8, 2, 2), strict=True):
        layer.f = -1
        layer.conv = torch.nn.Conv2d(inputs, 8, stride, stride)
        layer.act = torch.nn.SiLU()
        torch.nn.init.kaiming_normal_(layer.conv.weight)
    layers[0].act = activation or layers[0].act
    head = kinds["Detect"]()
    vars(head).update(f=[0, 1, 2], na=3, nc=2, stride=torch.tensor([8.0, 16, 32]))
    head.anchors = torch.tensor([[1.0, 2], [2, 2], [2, 1]]).repeat(3, 1, 1)
    head.m = torch.nn.ModuleList(torch.nn.Conv2d(8, 21, 1) for _ in layers)
    model = kinds["Model"]()
    model.model = torch.nn.Sequential(*layers, head)
    model.names = ["red", "blue"]
    module = SimpleNamespace(**kinds | {type(activation).__name__: type(activation)})
    with mock.patch.dict(sys.modules, {"models": module, "models.yolo": module}):
        torch.save({"model": model, "opt": {"imgsz": 64}}, path)
    return layers[0].eval()
