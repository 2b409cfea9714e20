import csv
import os
import socket
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from support.shapes import small_recipe

import anchorkit as ak
from anchorkit.training.distributed import ProcessGroup
from anchorkit.training.train import train

pytestmark = pytest.mark.filterwarnings("ignore:These anchors suit the data badly")


def weights(folder):
    return load_file(folder / "weights.safetensors")


@pytest.mark.parametrize(("size", "local", "cores"), [(1, None, 32), (4, None, 8), (64, "8", 4)])
def test_cores_are_shared_within_a_machine(monkeypatch, size, local, cores):
    monkeypatch.setattr("anchorkit.training.distributed.usable_cores", lambda: 32)
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    if local:
        monkeypatch.setenv("LOCAL_WORLD_SIZE", local)
    assert ProcessGroup(torch.device("cpu"), 0, size).cores == cores


@pytest.mark.slow
def test_two_processes_train_as_one_does(shapes, tmp_path):
    # Without batch norm, and with a loss that is a mean over images, halves of a batch add up to the whole.
    ak.save_recipe(
        small_recipe("retinanet-torchvision", score_threshold=0.0), recipe := tmp_path / "recipe.yaml"
    )
    settings = {
        "backbone": "test_efficientnet_gn",
        "width": 16,
        "batch_size": 4,
        "epochs": 3,
        "device": "cpu",
    }
    settings["learning_rate"] = 1e-3
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = ["anchorkit", "train", shapes, "--recipe", recipe, "--out", tmp_path / "two", "--no-pretrained"]
    done = subprocess.run(
        [sys.executable, "-m", *launch, "-m", *command, *flags],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("Trained") == done.stderr.count("Epoch 3: loss") == 1

    alone = train(shapes, recipe, out=tmp_path / "one", pretrained=False, **settings)
    together = list(csv.DictReader((tmp_path / "two" / "metrics.csv").read_text().splitlines()))
    assert alone[-1]["AP"] > 0
    for key in ("loss", "AP"):
        assert [float(row[key]) for row in together] == pytest.approx([row[key] for row in alone], rel=1e-2)
    # Three of Adam's steps move a weight by about 2e-3.
    differences = [
        (weights(tmp_path / "two")[name] - one).flatten() for name, one in weights(tmp_path / "one").items()
    ]
    assert torch.cat(differences).abs().mean() < 1e-5
