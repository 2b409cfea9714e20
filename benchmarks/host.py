"""Count and time what the host does for `loss` and its backward pass on a GPU. It needs no GPU.

    python benchmarks/host.py [--list PRESET | --only counts | --only time]

The counted step is on meta tensors, with 8 images of 20 boxes. Kernel launches count; views and bare
allocations do not. It would fail if the host waited for the device.

The timed step is an Ultralytics model's `loss`, given the head's outputs, and the backward pass as far as
those. Its CPU tensors are so small that arithmetic costs little: 2 images of 64 × 64, with 2 boxes each. The
patched model takes the Triton backend with every launch stubbed. So its time leaves out Triton's launcher,
and the copies of the targets that a GPU's late check starts. Neither side pays for CUDA's driver.
"""

import argparse
import contextlib
import copy
import statistics
import sys
import time
from pathlib import Path
from unittest import mock

import point_peers  # noqa: F401 - keeps Ultralytics offline
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import anchorkit as ak
from anchorkit.kernels import dispatch, guard

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.host_work import warm_step


def loss_step(model):
    """Return a function that runs the model's loss and backward pass on the outputs for a tiny batch."""
    batch = {
        "img": torch.rand(2, 3, 64, 64),
        "batch_idx": torch.tensor([0.0, 0, 1, 1]),
        "cls": torch.tensor([[0.0], [1], [2], [3]]),
        "bboxes": torch.tensor([[0.3, 0.3, 0.4, 0.4], [0.6, 0.6, 0.5, 0.6]] * 2),
    }
    outputs = tree_map_only(torch.Tensor, lambda x: x.detach().requires_grad_(), model(batch["img"]))
    leaves = tree_leaves(outputs)

    def step():
        for leaf in leaves:
            leaf.grad = None
        model.loss(batch, outputs)[0].sum().backward()

    return step


def median_ms(step, runs=20):
    times = []
    for _ in range(runs):
        start = time.thread_time()
        step()
        times.append(time.thread_time() - start)
    return 1000 * statistics.median(times)


@contextlib.contextmanager
def stubbed_launches():
    """Send CPU tensors the way of a GPU's, through the guard, and give a list that grows at each launch."""
    from triton.runtime.jit import KernelInterface

    from anchorkit.kernels.gpu import launch

    launches = []
    with (
        mock.patch.object(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: launches.append(1)),
        mock.patch.object(launch, "is_on_current_gpu", lambda tensor: tensor.get_device() < 0),
        mock.patch.dict(dispatch._BY_DEVICE, cpu="triton"),
        mock.patch.object(dispatch, "_guard", guard.Guard()),
        mock.patch.object(guard, "_fault", lambda *_: None),  # No stub would pass the check at first use.
    ):
        yield launches


def print_times():
    from ultralytics.cfg import get_cfg
    from ultralytics.nn.tasks import DetectionModel

    torch.set_num_threads(1)
    print("| Model | Stock, ms | Patched, ms | Patched over stock | Launches stubbed |")
    print("|---|" + "--:|" * 4)
    for name in ("yolov8n", "yolo26n"):
        stock = DetectionModel(f"{name}.yaml", verbose=False).train()
        stock.args = get_cfg()
        patched = copy.deepcopy(stock)
        ak.patch(patched)
        steps = loss_step(stock), loss_step(patched)
        with stubbed_launches() as launches:
            turns = [[median_ms(step) for step in steps] for _ in range(9)]
            launches.clear()
            steps[1]()
        theirs, ours = map(statistics.median, zip(*turns, strict=True))
        print(f"| {name} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.2f} | {len(launches)} |")


def print_counts():
    print(
        "| Preset | Flat outputs | Maps | Our kernels among those | Uploads "
        "| Packed targets | Their uploads |"
    )
    print("|---|" + "--:|" * 6)
    for name in ak.presets():
        if ak.preset(name).box_head is None:
            flat, maps, packed = (
                warm_step(name, False),
                warm_step(name, True),
                warm_step(name, True, packed=True),
            )
            launches = [operation for operation in maps.operations if operation.startswith("launch")]
            lists = (
                flat.operations,
                maps.operations,
                launches,
                maps.uploads,
                packed.operations,
                packed.uploads,
            )
            print(f"| `{name}` |", " | ".join(str(len(entries)) for entries in lists), "|")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--list", choices=ak.presets(), help="name each of one preset's operations")
    parser.add_argument("--only", choices=["counts", "time"])
    options = parser.parse_args()
    if options.list:
        print(*warm_step(options.list, from_maps=True).operations, sep="\n")
        return
    if options.only != "counts":
        print_times()
        print()
    if options.only != "time":
        print_counts()


if __name__ == "__main__":
    main()
