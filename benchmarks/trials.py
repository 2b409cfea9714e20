"""What the AP benchmarks share: a queue of training runs that several processes can work through.

Each run has a folder. A finished one holds result.json and is never repeated; an interrupted one resumes.
"""

import argparse
import fcntl
import json
import statistics
import sys
import warnings
from collections.abc import Callable
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

import anchorkit as ak
from anchorkit.files import write_atomically


class Trial(NamedTuple):
    arm: str
    seed: int
    make_recipe: Callable  # of the training split and the seed
    settings: dict

    def folder(self, results):
        return results / f"{'-'.join(self.arm.lower().replace(',', '').split())}-seed{self.seed}"


def parse_arguments(description, seeds):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the dataset, with train, val and test splits")
    parser.add_argument("results", type=Path, help="where the runs are kept")
    parser.add_argument("--seeds", type=int, default=seeds)
    parser.add_argument("--precision", default="bfloat16", help="use float32 on a CPU without bfloat16")
    parser.add_argument("--table", action="store_true", help="print what has finished, and train nothing")
    return parser.parse_args()


def fitted(training, recipe, seed):
    """Return the recipe that `anchorkit train --fit-anchors` would train."""
    return ak.fit(training, recipe, scale_jitter=0.2, seed=seed).recipe


@contextmanager
def claimed(path):
    """Yield whether this process alone works on `path`. The system lifts the claim if the process dies."""
    with path.with_name(f".{path.name}.lock").open("w") as claim:
        try:
            fcntl.flock(claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


def work_through(trials, dataset, arguments):
    """Run the trials that are neither finished nor claimed. Return each arm's finished results."""
    arguments.results.mkdir(parents=True, exist_ok=True)
    for trial in [] if arguments.table else trials:
        folder = trial.folder(arguments.results)
        with claimed(folder) as is_mine:
            if is_mine and not (folder / "result.json").exists():
                result = _run(trial, dataset, folder, arguments.precision)
                write_atomically(folder / "result.json", json.dumps(result, indent=2))

    finished = {}
    for trial in trials:
        if (file := trial.folder(arguments.results) / "result.json").exists():
            finished.setdefault(trial.arm, []).append(json.loads(file.read_text()))
    print(f"{sum(map(len, finished.values()))} of {len(trials)} runs have finished.\n")
    return finished


def _run(trial, dataset, folder, precision):
    def log(line):
        print(f"{folder.name}: {line}", file=sys.stderr, flush=True)

    recipe = trial.make_recipe(dataset.split("train"), trial.seed)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "These anchors suit the data badly")  # The table says how badly.
        history = ak.train(
            dataset,
            recipe,
            out=folder,
            resume=folder.exists(),
            log=log,
            seed=trial.seed,
            precision=precision,
            **trial.settings,
        )
    run = ak.load_run(folder)
    audit = ak.audit(dataset.split("test"), recipe, advice=False)
    return {
        **run.evaluate(dataset, split="test"),
        "validation_AP": history[-1]["AP"],
        "covered": audit.covered / audit.boxes,
        "missed": audit.missed / audit.boxes,
        "positives_per_box": audit.positives_per_box,
        "epochs": len(history),
        "seconds": history[-1]["seconds"],
        "threads": torch.get_num_threads(),
        "device": str(run.detector.backbone.mean.device),
    }


def mean(results, key):
    return statistics.mean(result[key] for result in results)


def spread(results, key):
    """Return the mean in per cent, with the sample's standard deviation if there are several runs."""
    values = [100 * result[key] for result in results]
    deviation = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):.1f}{deviation}"


def times(results):
    return ", ".join(f"{result['seconds']:.0f}" for result in results)


def print_table(header, rows):
    for cells in (header, ["---"] + ["--:"] * (len(header) - 1), *rows):
        print(f"| {' | '.join(cells)} |")
