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
    names["__name__"] = "models.yolo"
    unwanted = {"DetectMultiBackend", "AutoShape", "Detections"}
    for file, wanted in {
        "utils/general.py": {"make_divisible"},
        "utils/torch_utils.py": {"initialize_weights"},
        "utils/autoanchor.py": {"check_anchor_order"},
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
