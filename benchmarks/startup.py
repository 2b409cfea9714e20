"""Time `patch` and the first YOLO11n loss with no kernel cached, beside importing torch and torchvision.

    python benchmarks/startup.py [--model yolo11n] [--turns 3]

Every figure is the median wall time of new processes, which run in turns on the CPU.

The floor is the whole of `python -c "import torch, torchvision"`. Our span starts once Ultralytics has built
the model and run it on a batch. It holds `import anchorkit`, `patch`, the loss and its backward pass: so the
import of Numba, every compilation, and the checks at first use. Python's bytecode is cached on both sides.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

FIRST_LOSS = """
import sys, time, torch
from ultralytics.cfg import get_cfg
from ultralytics.nn.tasks import DetectionModel

model = DetectionModel(sys.argv[1] + ".yaml", verbose=False).train()
model.args = get_cfg()
batch = {
    "img": torch.rand(2, 3, 128, 128),
    "batch_idx": torch.tensor([0.0, 1]),
    "cls": torch.tensor([[1.0], [2]]),
    "bboxes": torch.tensor([[0.5, 0.5, 0.4, 0.4]] * 2),
}
outputs = model(batch["img"])

start = time.perf_counter()
import anchorkit as ak
ak.patch(model)
model.loss(batch, outputs)[0].sum().backward()
print(time.perf_counter() - start)
"""


def floor_seconds():
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import torch, torchvision"], check=True)
    return time.perf_counter() - start


def first_loss_seconds(model, cache, compiles):
    environment = os.environ | {"NUMBA_CACHE_DIR": cache, "YOLO_OFFLINE": "1", "YOLO_VERBOSE": "false"}
    done = subprocess.run(
        [sys.executable, "-c", FIRST_LOSS, model], env=environment, capture_output=True, text=True
    )
    # A kernel that fell back to the reference would make the start look quick.
    if done.returncode or "RuntimeWarning" in done.stderr or ("compiling" in done.stderr) != compiles:
        raise SystemExit(f"The first loss did not run as expected:\n{done.stderr}")
    return float(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="yolo11n")
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    turns = []
    for _ in range(options.turns):
        with tempfile.TemporaryDirectory() as cache:
            floor = floor_seconds()
            cold = first_loss_seconds(options.model, cache, compiles=True)
            turns.append((floor, cold, first_loss_seconds(options.model, cache, compiles=False)))

    floor, *ours = map(statistics.median, zip(*turns, strict=True))
    print("| Step | Seconds | Over the floor |\n|---|--:|--:|")
    print(f'| `python -c "import torch, torchvision"` | {floor:.1f} | 1 |')
    for state, seconds in zip(("nothing cached", "kernels cached"), ours, strict=True):
        print(
            f"| `patch` and the first {options.model} loss, {state} | {seconds:.1f} | {seconds / floor:.1f} |"
        )


if __name__ == "__main__":
    main()
