"""Ultralytics models of a few thousand weights, with batches and a dataset for them."""

import copy
import csv
from pathlib import Path

import numpy as np
import pytest
import torch
import ultralytics
import yaml
from PIL import Image
from point_peers import ultralytics_batch
from support import oriented_scenes
from support.point_scenes import scene
from ultralytics.cfg import get_cfg
from ultralytics.nn import tasks

SIZE = 128, 256
NAMES = "red", "=blue", "ignored-region"
TRAINING = {"imgsz": 64, "batch": 4, "amp": False, "plots": False, "device": "cpu"}
NO_AUGMENTATION = {"mosaic": 0, "scale": 0, "translate": 0}

HAS_YOLO26 = (Path(ultralytics.__file__).parent / "cfg" / "models" / "26").exists()
needs_yolo26 = pytest.mark.skipif(not HAS_YOLO26, reason="This release has no YOLO26")

_HEADS = {
    "Detect": (tasks.DetectionModel, ["nc"]),
    "v10Detect": (tasks.DetectionModel, ["nc"]),
    "OBB": (tasks.OBBModel, ["nc", 1]),
    "OBB26": (tasks.OBBModel, ["nc", 1]),
    "Segment": (tasks.SegmentationModel, ["nc", 8, 16]),
    "Segment26": (tasks.SegmentationModel, ["nc", 8, 16]),
    "Pose": (tasks.PoseModel, ["nc", [17, 3]]),
    "Pose26": (tasks.PoseModel, ["nc", [17, 3]]),
}


def tiny_config(head="Detect", strides=(8, 16, 32), yolo26=False):
    """Return the YAML of five convolutions and a head."""
    layers = [stride.bit_length() - 2 for stride in strides]
    config = {
        "nc": len(NAMES),
        "backbone": [[-1, 1, "Conv", [16, 3, 2]] for _ in range(5)],
        "head": [[layers, 1, head, copy.deepcopy(_HEADS[head][1])]],
    }
    if "Pose" in head:
        config["kpt_shape"] = [17, 3]
    if yolo26 or head.endswith("26"):
        config |= {"end2end": True, "reg_max": 1}
    return config


def tiny_model(head="Detect", **keywords):
    """Return a model in training mode whose boxes are a few strides wide, as a trained one's are."""
    torch.manual_seed(0)
    model = _HEADS[head][0](tiny_config(head, **keywords), verbose=False)
    model.args, model.names = get_cfg(), dict(enumerate(NAMES))
    for name, layer in model.model[-1].named_modules():
        if type(layer) is not torch.nn.Conv2d or layer.bias is None:
            continue
        if "cv2." in name and layer.out_channels == 64:
            layer.bias.data = -0.4 * torch.arange(16.0).repeat(4)
        elif "cv3." in name and layer.out_channels == len(NAMES):
            layer.bias.data.fill_(-5)  # At the stock -10, PyTorch's float32 BCE is itself off by 1e-4.
    return model.train()


def batch_of(case):
    """Return the batch of a named scene, or of two images' targets."""
    batch = ultralytics_batch(scene(case, SIZE) if isinstance(case, str) else case, SIZE)
    random = torch.Generator().manual_seed(0)
    centres = batch["bboxes"][:, None, :2].expand(-1, 17, 2)
    return batch | {
        "img": torch.rand(2, 3, *SIZE, generator=random),
        "masks": torch.randint(3, (2, SIZE[0] // 4, SIZE[1] // 4), generator=random).float(),
        "sem_masks": torch.zeros(2, SIZE[0] // 4, SIZE[1] // 4),
        "keypoints": torch.nn.functional.pad(centres, (0, 1), value=1),
    }


def oriented_batch_of(case):
    """Return the batch of a named scene of oriented boxes, or of two images' targets."""
    targets = oriented_scenes.scene(case, SIZE) if isinstance(case, str) else case
    boxes = torch.cat([target["boxes"] for target in targets])
    upright = [target | {"boxes": target["boxes"][:, :4]} for target in targets]
    return batch_of(upright) | {"bboxes": boxes / torch.tensor([*SIZE[::-1] * 2, 1])}


def step(model, batch):
    """Return the loss, the logged values and the head's gradient."""
    loss, logged = model(batch)
    weights = [weight for weight in model.model[-1].parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss.sum(), weights, materialize_grads=True)
    return loss, logged, torch.cat([gradient.flatten() for gradient in gradients])


def assert_same_step(found, expected):
    torch.testing.assert_close(found[:2], expected[:2], rtol=1e-4, atol=1e-6)
    torch.testing.assert_close(found[2], expected[2], rtol=0, atol=1e-4 * float(expected[2].abs().max()))


def write_dataset(folder, oriented=False):
    """Write four images with a small red box, a large blue one and a region each. Return the YAML."""
    for name in ("images", "labels"):
        (folder / name).mkdir(parents=True)
    for number in range(4):
        pixels = np.random.default_rng(number).integers(0, 50, (64, 64, 3), np.uint8)
        pixels[8:20, 8:20, 0] = pixels[32:56, 8:32, 2] = 255
        Image.fromarray(pixels).save(folder / "images" / f"{number}.png")
        boxes = (14, 14, 12, 12), (20, 44, 24, 24), (52, 32, 24, 64)
        if oriented:
            boxes = [
                (x - w / 2, y - h / 2, x + w / 2, y - h / 2, x + w / 2, y + h / 2, x - w / 2, y + h / 2)
                for x, y, w, h in boxes
            ]
        rows = [
            " ".join([str(label), *(str(value / 64) for value in box)]) for label, box in enumerate(boxes)
        ]
        (folder / "labels" / f"{number}.txt").write_text("\n".join(rows))
    description = {"path": str(folder), "train": "images", "val": "images", "names": list(NAMES)}
    (folder / "data.yaml").write_text(yaml.safe_dump(description))
    return folder / "data.yaml"


def write_checkpoint(path, grown=False, oriented=False):
    """Save a tiny model. A grown one notes that its stride-4 level is new."""
    model = tiny_model("OBB" if oriented else "Detect", strides=(4, 8, 16, 32) if grown else (8, 16, 32))
    model.args = {"task": "obb" if oriented else "detect"}
    if grown:
        model.yaml["anchorkit"] = {"new_stride": 4}
    torch.save({"model": model, "train_args": model.args}, path)
    return path


def account_rows(run, group):
    """Return one group's rows of a run's assignment.csv."""
    with (run / "assignment.csv").open(encoding="utf-8-sig", newline="") as file:
        return [row for row in csv.DictReader(file) if row["group"] == group]
