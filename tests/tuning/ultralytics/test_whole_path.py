"""From a best.pt to a better one, by following only the commands that anchorkit prints."""

import copy
import json
import shlex

import numpy as np
import pytest
import torch
from PIL import Image
from support.commands import run
from support.ultralytics_models import TINY, save

import anchorkit as ak


def printed(result, command):
    """Return the arguments of the first `anchorkit COMMAND` that a command printed."""
    assert result.code == 0, result.err
    start = f"anchorkit {command} "
    line = next(line for line in result.out.splitlines() if start in line)
    return shlex.split(line[line.index(start) :])[1:]


def briefly_trained(dataset):
    """Return a tiny model after a few steps of Ultralytics' own loss on all of the images."""
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    torch.manual_seed(0)
    model = DetectionModel(copy.deepcopy(TINY) | {"reg_max": 4}, verbose=False).train()
    model.names = dict(enumerate(dataset.class_names))
    model.args = get_cfg()
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 0.5
    pixels = np.stack([np.asarray(Image.open(path)) for path in dataset.image_paths])
    batch = {
        "img": torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255,
        "batch_idx": torch.from_numpy(dataset.box_images),
        "cls": torch.from_numpy(dataset.labels)[:, None],
        "bboxes": ak.convert_boxes(torch.from_numpy(dataset.boxes), "xyxy", "cxcywh") / pixels.shape[1],
    }
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(20):
        optimizer.zero_grad()
        model(batch)[0].sum().backward()
        optimizer.step()
    model.criterion = None
    return model


@pytest.mark.slow
def test_the_printed_commands_lead_to_a_better_checkpoint(dots, tmp_path, monkeypatch):
    from ultralytics import YOLO

    monkeypatch.chdir(tmp_path)
    quick = {"batch": 8, "nbs": 8, "optimizer": "AdamW", "lr0": 0.02, "lrf": 0.1, "warmup_epochs": 0}
    no_augmentation = dict.fromkeys(("mosaic", "scale", "translate", "hsv_h", "hsv_s", "hsv_v"), 0)
    save(
        briefly_trained(ak.read_dataset(dots, split="train")),
        tmp_path / "best.pt",
        **quick,
        **no_augmentation,
    )

    trial = run(*printed(run("eval", "best.pt", dots), "fit"))
    last = printed(trial, "eval")
    assert last == ["eval", "better.pt", str(dots), "--against", "best.pt"]
    change = json.loads(run(*last, "--json").out)["against"]
    assert change["change"] > 0.1 and not change["within_noise"]

    comparison = json.loads((tmp_path / "better-trial" / "compare.json").read_text())
    assert {(arm["trainer"], arm["epochs"]) for arm in comparison["arms"]} == {("ultralytics", 10)}
    winner = max(comparison["arms"], key=lambda arm: arm["AP"])
    scores = json.loads(run(*last[:3], "--split", "val", "--json").out)
    assert winner["name"] in trial.out and scores["AP"] == max(winner["AP_by_seed"])
    assert YOLO("better.pt").names == YOLO("best.pt").names

    # Only the trial itself may replace its winner.
    refused = run("export", "best.pt", "--to", "ultralytics", "--out", "better.pt")
    assert refused.code == 1 and "may hold trained weights" in refused.err
    assert run("fit", dots, "--recipe", "best.pt", "--trial", "--out", "better.pt").code == 0
