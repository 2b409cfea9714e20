"""Build every model YAML that ships with Ultralytics and YOLOv5, and our YOLOv5 exports, and compare.

    PYTHONPATH=tests python tests/peers/check_model_yamls.py YOLOV5_PACKAGE

It also records what Ultralytics built, for the tests. CONTRIBUTING.md says how to install both.
"""

import json
import os
import sys
import warnings
from copy import deepcopy
from pathlib import Path

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false")

import torch
import ultralytics
import yaml
from support import config_cases as cases
from support.yolov5_models import yolov5_model_class
from ultralytics.cfg import get_cfg
from ultralytics.nn import tasks

import anchorkit as ak

RECORDED = Path(__file__).parents[1] / "interop" / "configs" / "recorded"


def ultralytics_answer(path):
    document = yaml.safe_load(path.read_text())
    head = document["head"][-1][2]
    if not any(kind in head for kind in ("Detect", "OBB", "Pose", "Segment")) or head == "SemanticSegment":
        return None
    kind = {"World": tasks.WorldModel, "YOLOE": tasks.YOLOEModel}.get(head[:5], tasks.DetectionModel)
    model = kind(document, verbose=False)
    model.args = get_cfg()
    loss = (tasks.OBBModel if "OBB" in head else tasks.DetectionModel).init_criterion(model)
    heads = [loss.one2many, loss.one2one] if hasattr(loss, "one2one") else [loss]
    return {
        "strides": sorted(int(stride) for stride in model.stride),
        "bins": heads[0].reg_max,
        "assigners": [[one.assigner.topk, int(one.assigner.stride_val)] for one in heads],
    }


def check_ultralytics():
    root = Path(ultralytics.__file__).parent / "cfg" / "models"
    answers = {
        path.relative_to(root).as_posix(): ultralytics_answer(path) for path in sorted(root.rglob("*.yaml"))
    }
    rows = ",\n".join(f" {json.dumps(name)}: {json.dumps(answer)}" for name, answer in answers.items())
    (RECORDED / "ultralytics.json").write_text(f"{{\n{rows}\n}}\n")
    built = {name: answer for name, answer in answers.items() if answer}
    for name, answer in built.items():
        assert cases.as_ultralytics_builds(ak.load_recipe(root / name)) == answer, name
    print(f"Ultralytics: {len(built)} of {len(answers)} load and agree")


def assert_same_anchors(model, recipe, name):
    head = model.model[-1]
    order = head.stride.argsort()
    assert head.stride[order].tolist() == list(recipe.generator.strides), name
    shapes = (head.anchors * head.stride[:, None, None])[order]
    if not isinstance(model.yaml["anchors"], int):
        torch.testing.assert_close(shapes, torch.tensor(recipe.generator.shapes), msg=str(name))


def check_yolov5(root):
    build = yolov5_model_class(root)
    paths = sorted((root / "models").rglob("yolo*.yaml"))
    narrow = {"width_multiple": 0.25, "depth_multiple": 0.33}
    for path in paths:
        assert_same_anchors(build(yaml.safe_load(path.read_text()) | narrow), ak.load_recipe(path), path)
    print(f"YOLOv5: all {len(paths)} load and agree")

    stock = yaml.safe_load((root / "models" / "yolov5n.yaml").read_text())
    weights = build(deepcopy(stock)).model[:9].state_dict()
    for strides in cases.YOLOV5_STRIDES:
        recipe = cases.yolov5_with_strides(strides)
        model = build(stock | yaml.safe_load(ak.export_config(recipe, "yolov5")))
        assert_same_anchors(model, recipe, strides)
        model.model[:9].load_state_dict(weights)
    print(f"YOLOv5 builds all {len(cases.YOLOV5_STRIDES)} exports, and the released backbone fits them")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    check_yolov5(Path(sys.argv[1]))
    check_ultralytics()
