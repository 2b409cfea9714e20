"""Fit on half of each dataset's images and score the other half.

    python benchmarks/fit.py DATA... [--autoanchor PATH/yolov5/utils/autoanchor.py]

The first table is RetinaNet's share of boxes with an anchor at IoU ≥ 0.5 on the real grid. "Claims" is the
same share with centres aligned, which is what a clustering tool reports. The time is that of a whole process:
imports, reading, the search and both audits.

The second is YOLOv5 autoanchor's own fitness. It needs the file from `pip install --no-deps
yolov5==7.0.14`; importing that package goes online, so only the one function is run.
"""

import argparse
import ast
import logging
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from baselines import input_sides, kmeans_recipe

import anchorkit as ak
from anchorkit.analysis.anchor_search.search import fit_anchors
from anchorkit.data.splits import split_for_fitting

WHOLE_FIT = """
import sys
import anchorkit as ak
ak.save_recipe(ak.fit(sys.argv[1], "retinanet", held_out=0.5, seed=int(sys.argv[3])).recipe, sys.argv[2])
"""
AUTOANCHOR_RUNS = 3


def timed_fit(path, seed):
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "fitted.yaml"
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", WHOLE_FIT, path, out, str(seed)], check=True)
        return time.perf_counter() - start, ak.load_recipe(out)


def coverage_row(path, halves, seed):
    def shares(recipe):
        audit = ak.audit(halves.validation, recipe, advice=False)
        return f"{np.mean(audit.shape_iou >= 0.5):.1%}", f"{np.mean(audit.best_iou >= 0.5):.1%}"

    default = ak.preset("retinanet")
    clustered = [
        kmeans_recipe(halves.fitting, default, every_level=flag, seed=seed) for flag in (False, True)
    ]
    seconds, fitted = timed_fit(path, seed)
    claims = [" → ".join(shares(recipe)) for recipe in clustered]
    return shares(default)[1], *claims, shares(fitted)[1], f"{seconds:.1f} s"


def load_autoanchor(path):
    """Return the peer's `kmean_anchors`, silenced."""

    class Bar(list):
        def __init__(self, steps, **_):
            super().__init__(steps)

    module = ast.parse(path.read_bytes())
    module.body = [node for node in module.body if getattr(node, "name", None) == "kmean_anchors"]
    quiet = logging.getLogger("yolov5")
    quiet.disabled = True
    names = {"np": np, "torch": torch, "random": random}
    names |= {"LOGGER": quiet, "PREFIX": "", "tqdm": Bar, "TQDM_BAR_FORMAT": None}
    exec(compile(module, path, "exec"), names)
    return names["kmean_anchors"]


def as_yolov5_dataset(dataset):
    """Return each image's (width, height), and its rows of class, x, y, width, height as fractions of it."""
    shapes = dataset.image_sizes[:, ::-1].astype(np.float64)
    corners = dataset.boxes / np.tile(shapes[dataset.box_images], 2)
    low, high = corners[:, :2], corners[:, 2:]
    rows = np.column_stack([dataset.labels, (low + high) / 2, high - low])
    return SimpleNamespace(shapes=shapes, labels=np.split(rows, dataset.offsets[1:-1]))


def fitness(shapes, sides):
    """Autoanchor's measure: the mean best side ratio, 0 at 1/4 and below, of boxes with a side of 2 px."""
    logs = np.log(sides[sides.max(axis=1) >= 2, None] / np.reshape(shapes, (-1, 2)))
    best = np.exp(-np.abs(logs).max(axis=2).min(axis=1))
    return np.where(best > 0.25, best, 0).mean()


def fitness_row(kmean_anchors, halves, seed):
    default = ak.preset("yolov5")
    theirs = []
    sides = input_sides(halves.validation, default)
    for run in range(seed, seed + AUTOANCHOR_RUNS):
        random.seed(run)
        np.random.seed(run)
        theirs.append(fitness(kmean_anchors(as_yolov5_dataset(halves.fitting), verbose=False), sides))
    ours = fit_anchors(halves.fitting, default, seed=seed)
    spread = f"{np.mean(theirs):.4f} ({min(theirs):.4f} to {max(theirs):.4f})"
    return (
        f"{fitness(default.generator.shapes, sides):.4f}",
        spread,
        f"{fitness(ours.generator.shapes, sides):.4f}",
    )


def print_table(headings, rows):
    for row in (headings, ["---"] * len(headings)):
        print("|", " | ".join(row), "|")
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--autoanchor", type=Path, help="YOLOv5's utils/autoanchor.py")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    kmean_anchors = load_autoanchor(args.autoanchor) if args.autoanchor else None

    sets = {path: split_for_fitting(ak.read_dataset(path), 0.5, args.seed) for path in args.datasets}
    fit_anchors(sets[args.datasets[0]].fitting, effort=0.01)  # compiling happens once for an installation
    ak.audit(sets[args.datasets[0]].validation, advice=False)
    print_table(
        ["Set", "default", "k-means: claims → gets", "the same on every level", "fit", "time"],
        ((path.name, *coverage_row(path, halves, args.seed)) for path, halves in sets.items()),
    )
    if kmean_anchors:
        print_table(
            ["Set", "default", f"autoanchor, {AUTOANCHOR_RUNS} runs", "fit"],
            ((path.name, *fitness_row(kmean_anchors, halves, args.seed)) for path, halves in sets.items()),
        )


if __name__ == "__main__":
    main()
