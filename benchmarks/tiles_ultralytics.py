"""Trains YOLO11n in Ultralytics' trainer for the same steps on whole images and on `convert`'s tiles.

    python benchmarks/tiles_ultralytics.py DATA runs --image-size 256

Both start from random weights, and are scored by anchorkit on the whole images of a split.
"""

import argparse
from pathlib import Path
from unittest import mock

from ultralytics import YOLO
from ultralytics.data import utils
from ultralytics.models.yolo.detect import DetectionTrainer

import anchorkit as ak
from anchorkit.cli import main as anchorkit

BATCH = 8


class Trainer(DetectionTrainer):
    """The stock trainer, without its validation."""

    def validate(self):
        self.best_fitness = 0.0  # So that every epoch is also saved as best.pt.
        return {}, 0.0

    def final_eval(self):
        pass


def train(data, folder, epochs, options):
    """Train unless the folder has weights already, and return their file."""
    best = folder / "weights" / "best.pt"
    if not best.exists():
        with mock.patch.object(utils, "check_font"):
            YOLO("yolo11n.yaml").train(
                trainer=Trainer,
                data=str(data),
                project=str(folder.parent),
                name=folder.name,
                exist_ok=True,
                epochs=epochs,
                imgsz=options.image_size,
                batch=BATCH,
                nbs=BATCH,
                optimizer="AdamW",
                lr0=0.002,
                warmup_epochs=0,
                close_mosaic=0,
                pretrained=False,
                amp=False,
                plots=False,
                workers=0,
                cache="ram",
                device=options.device,
            )
    return best


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("out", type=Path)
    parser.add_argument("--image-size", type=int, default=256)
    parser.add_argument("--tile", default="auto")
    parser.add_argument("--epochs", type=int, default=4, help="on tiles. Whole images get as many steps.")
    parser.add_argument("--split", default="test")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    out = options.out.resolve()
    tile = int(options.tile) if options.tile.isdigit() else options.tile

    steps = None
    for arm, words in {
        "tiles": ["--tile", options.tile, "--image-size", str(options.image_size)],
        "whole": [],
    }.items():
        data = out / f"{arm}-data"
        if not data.exists():
            anchorkit(["convert", options.data, "--to", "yolo", "--out", str(data), *words])
        steps_per_epoch = -(-len(ak.read_dataset(data, split="train")) // BATCH)
        epochs = -(-steps // steps_per_epoch) if steps else options.epochs
        steps = epochs * steps_per_epoch
        best = train(data / "data.yaml", out / arm, epochs, options)
        result = ak.evaluate(
            best, options.data, split=options.split, tile=tile if words else None, advice=False
        )
        scores = f"mAP50-95 {100 * result.metrics['AP']:.1f}, mAP50 {100 * result.metrics['AP50']:.1f}"
        print(f"{arm}, {steps} steps: {scores}", result.tiles or "", flush=True)


if __name__ == "__main__":
    main()
