"""Train with Ultralytics' own trainer, stock and patched, from the same seeds.

    python benchmarks/ultralytics_training.py PATH/TO/data.yaml RESULTS [--epochs 12] [--seeds 2]

Finished runs are kept in RESULTS and not repeated. The models start from random weights.
"""

import argparse
import csv
from pathlib import Path

import point_peers  # noqa: F401 - keeps Ultralytics offline
import ultralytics.data.utils
from trials import print_table
from ultralytics import YOLO

import anchorkit as ak

SETTINGS = {
    "batch": 16,
    "nbs": 16,
    "optimizer": "AdamW",
    "lr0": 0.002,
    "warmup_epochs": 1,
    "warmup_bias_lr": 0,
    "close_mosaic": 2,
}


def run(name, seed, patched, options):
    """Return the rows of the run's results.csv."""
    folder = options.results.resolve() / f"{name}-{'patched' if patched else 'stock'}-seed{seed}"
    if not (folder / "finished").exists():
        model = YOLO(f"{name}.yaml")
        if patched:
            ak.patch(model)
        model.train(
            data=options.data,
            epochs=options.epochs,
            imgsz=options.image_size,
            seed=seed,
            project=folder.parent,
            name=folder.name,
            exist_ok=True,
            single_cls=True,
            val=False,
            amp=False,
            plots=False,
            **SETTINGS,
        )
        (folder / "finished").touch()
    with (folder / "results.csv").open() as file:
        return list(csv.DictReader(file))


def start(description, image_size):
    """Return the command line's options, with Ultralytics ready to train offline."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("results", type=Path)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--image-size", type=int, default=image_size)
    ultralytics.data.utils.check_font = lambda *_: None  # It would download one.
    return parser.parse_args()


def main():
    options = start(__doc__, image_size=128)
    table = []
    for seed in range(options.seeds):
        for name in ("yolo11n", "yolo26n"):
            for patched in (False, True):
                first, *_, last = run(name, seed, patched, options)
                losses = ", ".join(value for key, value in first.items() if key.startswith("train/"))
                scores = (f"{100 * float(last[f'metrics/{key}(B)']):.1f}" for key in ("mAP50", "mAP50-95"))
                table.append([name, str(seed), "patched" if patched else "stock", losses, *scores])
    print_table(
        ["Model", "Seed", "", "First epoch's losses", "mAP50", "mAP50-95"],
        sorted(table, key=lambda row: row[:2]),
    )


if __name__ == "__main__":
    main()
