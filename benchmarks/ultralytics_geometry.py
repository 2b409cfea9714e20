"""Ultralytics' own trainer with its stock YOLOv8n, and with the candidate of `fit` that serves most boxes.

    python benchmarks/ultralytics_geometry.py PATH/TO/data.yaml RESULTS [--image-size 160] [--seeds 2]

Finished runs are kept in RESULTS and not repeated. The models start from random weights, with one class.
"""

import json

import point_peers  # noqa: F401 - keeps Ultralytics offline
import torch
import trials
from torch.utils.flop_counter import FlopCounterMode
from ultralytics import YOLO
from ultralytics_training import SETTINGS, start

import anchorkit as ak


def scores(config, size, seed, folder, options):
    """Return a run's AP on the test split, and its billions of operations for an image."""
    if not (file := folder / "result.json").exists():
        model = YOLO(config)
        common = {"data": options.data, "imgsz": size, "single_cls": True, "plots": False}
        common |= {"project": folder.parent, "name": folder.name, "exist_ok": True}
        model.train(epochs=options.epochs, seed=seed, val=False, amp=False, **common, **SETTINGS)
        found = model.val(split="test", **common).box
        with FlopCounterMode(display=False) as counter:
            model.model.eval()(torch.zeros(1, 3, size, size))
        file.write_text(
            json.dumps({"AP": found.map, "AP50": found.map50, "GFLOPs": counter.get_total_flops() / 1e9})
        )
    return json.loads(file.read_text())


def main():
    options = start(__doc__, image_size=160)
    stock, results = ak.preset("yolov8", image_size=options.image_size), options.results.resolve()
    fitted = max(ak.fit(options.data, stock).candidates, key=lambda one: one.served).recipe
    exported = results / "yolov8n-fitted.yaml"
    results.mkdir(parents=True, exist_ok=True)
    exported.write_text(ak.export_config(fitted, "ultralytics"))

    rows = []
    for arm, config, recipe in (("stock", "yolov8n.yaml", stock), ("exported", exported, fitted)):
        size, strides = max(recipe.resize.input_size), recipe.generator.strides
        runs = [
            scores(config, size, seed, results / f"{arm}-seed{seed}", options)
            for seed in range(options.seeds)
        ]
        geometry, compute = f"strides {strides[0]}-{strides[-1]}, {size} px", f"{runs[0]['GFLOPs']:.2f}"
        rows.append([arm, geometry, compute, trials.spread(runs, "AP"), trials.spread(runs, "AP50")])
    trials.print_table(["Model", "Geometry", "GFLOPs", "AP", "AP50"], rows)


if __name__ == "__main__":
    main()
