"""Time an epoch of `anchorkit train` in this source tree and in another, in turns.

    python benchmarks/epoch.py DATA OTHER/src [--recipe retinanet] [--image-size 160] [--rounds 1]

An epoch is its steps, its validation and its files. Each runs in a process of its own, with the default
settings and no variable that tunes malloc or threads, after a short run that compiles the kernels.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path

OWN_SOURCE = Path(__file__).resolve().parents[1] / "src"
TUNING = "MALLOC_", "GLIBC_TUNABLES", "OMP_", "MKL_", "OPENBLAS_"


class EpochDone(Exception):
    pass


def first_epoch(dataset, options, clock):
    """Return the seconds of the first of ten epochs, and those of its steps alone."""
    import anchorkit as ak

    times = {}

    def log(line):
        if line.startswith("Validation keeps"):
            times["start"] = clock()
        if line.startswith("Epoch 1:"):
            times["end"] = clock()
            raise EpochDone

    def progress(stage, *_):
        if stage.startswith("Epoch"):
            times["last step"] = clock()

    settings = {"image_size": options.image_size, "precision": options.precision, "epochs": 10}
    with tempfile.TemporaryDirectory() as scratch, suppress(EpochDone):
        ak.train(dataset, options.recipe, out=Path(scratch, "run"), log=log, progress=progress, **settings)
    return times["end"] - times["start"], times["last step"] - times["start"]


def loading_ms(dataset, clock):
    """Return the time that one augmented image takes at 640 px, with yolov8's mosaics."""
    import anchorkit as ak
    from anchorkit.settings import Settings
    from anchorkit.training.dataloader import TrainingBatches

    batches = TrainingBatches(dataset, ak.preset("yolov8"), Settings())
    start = clock()
    images = sum(len(batches[step].images) for step in range(6))
    return 1000 * (clock() - start) / images


def measure(options):
    """Print this process's figures as JSON."""
    import torch

    import anchorkit as ak

    warnings.simplefilter("ignore")
    clock = time.perf_counter
    if options.cpu_time:
        torch.set_num_threads(1)
        clock = time.process_time
    dataset = ak.read_dataset(options.data)
    first_epoch(dataset.split("train").subset(range(9)), options, clock)
    epoch, steps = first_epoch(dataset, options, clock)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([epoch, steps, epoch - steps, loading_ms(dataset, clock), peak]))


def measured_in(source, precision):
    variables = {name: value for name, value in os.environ.items() if not name.startswith(TUNING)}
    command = [sys.executable, *sys.argv, "--precision", precision]
    done = subprocess.run(
        command, env=variables | {"PYTHONPATH": str(source)}, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("other", type=Path)
    parser.add_argument("--recipe", default="retinanet")
    parser.add_argument("--image-size", type=int, default=160)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="one thread's CPU time, for a busy machine")
    parser.add_argument("--precision", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.precision:
        measure(options)
        return

    from trials import print_table

    arms = {
        "The other tree": (options.other, "auto"),
        "This tree": (OWN_SOURCE, "auto"),
        "This tree, `--precision float32`": (OWN_SOURCE, "float32"),
    }
    rounds = [[measured_in(*arm) for arm in arms.values()] for _ in range(options.rounds)]
    medians = [list(map(statistics.median, zip(*runs, strict=True))) for runs in zip(*rounds, strict=True)]
    rows = [
        [name, f"{medians[0][0] / figures[0]:.2f}×", *(f"{x:.1f}" for x in figures[:4]), f"{figures[4]:,.0f}"]
        for name, figures in zip(arms, medians, strict=True)
    ]
    headers = ["Epoch, s", "Steps, s", "Validation and files, s", "Loading at 640 px, ms an image", "Peak MB"]
    print_table(["", "Speed", *headers], rows)


if __name__ == "__main__":
    main()
