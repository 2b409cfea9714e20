"""Fine-tune a trained YOLO11 in Ultralytics' trainer: unchanged, and with a P2 level added in two ways.

    python benchmarks/ultralytics_levels.py BEST.pt PATH/TO/data.yaml RESULTS [--epochs 12] [--seeds 3]

Every arm takes the arguments that BEST.pt was trained with, and Ultralytics' validator scores its last epoch.
Finished runs are kept in RESULTS and not repeated. Add `--split test` once the method is fixed.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import point_peers  # noqa: F401 - keeps Ultralytics offline
import torch
import trials
import ultralytics.data.utils
import ultralytics.utils.torch_utils
import yaml
from ultralytics import YOLO

import anchorkit as ak
from anchorkit.interop.ultralytics.arguments import reusable_arguments
from anchorkit.interop.ultralytics.checkpoint import load_checkpoint

ARMS = {
    "unchanged": "Unchanged",
    "by-number": "A P2 YAML, loaded by layer number",
    "steered": "Grown and steered",
}


def unchanged(base, results):
    return YOLO(base.path)


def by_number(base, results):
    """Return the usual P2 model: its neck goes down to stride 4 and back, which renumbers later layers."""
    config = base.model.yaml
    *neck, _ = config["head"]
    top_down, bottom_up = neck[:6], neck[6:]
    block = top_down[-1][1:3]
    p2 = [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 2], 1, "Concat", [1]],
        [-1, *block, [128, False]],
        [-1, 1, "Conv", [128, 3, 2]],
        [[-1, 16], 1, "Concat", [1]],
        [-1, *block, [256, False]],
    ]
    head = [*top_down, *p2, *bottom_up, [[19, 22, 25, 28], 1, "Detect", ["nc"]]]
    file = results / f"yolo11{config['scale']}-by-number.yaml"
    file.write_text(yaml.safe_dump(config | {"head": head}))
    return YOLO(file)


def steered(base, results):
    file = results / "p2.pt"
    command = ["export", base.path, "--set", "finer_level=true", "--to", "ultralytics", "--out", file]
    subprocess.run([sys.executable, "-m", "anchorkit", *command], check=True)
    model = YOLO(file)
    ak.patch(model)
    return model


def scores(arm, seed, base, options):
    """Return one run's mAP50 and mAP50-95, training it first if need be."""
    folder = options.results / f"{arm}-seed{seed}"
    place = {"data": options.data, "project": folder.parent, "name": folder.name, "exist_ok": True}
    if not (folder / "finished").exists():
        torch.manual_seed(seed)
        model = {"unchanged": unchanged, "by-number": by_number, "steered": steered}[arm](
            base, options.results
        )
        arguments = reusable_arguments(base) | {"epochs": options.epochs, "seed": seed, "val": False}
        if arm == "by-number":
            arguments["pretrained"] = str(base.path)
        model.train(**arguments, **place)
        (folder / "finished").touch()
    file = folder / f"{options.split}.json"
    if not file.exists():
        found = YOLO(folder / "weights" / "last.pt").val(split=options.split, plots=False, **place).box
        file.write_text(json.dumps({"AP": found.map, "AP50": found.map50}))
    return json.loads(file.read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("base")
    parser.add_argument("data")
    parser.add_argument("results", type=lambda text: Path(text).resolve())
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--split", choices=["val", "test"], default="val")
    parser.add_argument("--arms", nargs="+", choices=ARMS, default=ARMS)
    options = parser.parse_args()
    ultralytics.data.utils.check_font = lambda *_: None  # It would download one.
    ultralytics.utils.torch_utils.NUM_THREADS = torch.get_num_threads()
    options.results.mkdir(parents=True, exist_ok=True)

    base = load_checkpoint(options.base)
    runs = {arm: [] for arm in options.arms}
    for seed in range(options.seeds):
        for arm in options.arms:
            runs[arm].append(scores(arm, seed, base, options))
    rows = []
    for arm, results in runs.items():
        each = ", ".join(f"{100 * result['AP50']:.1f}" for result in results)
        rows.append([ARMS[arm], trials.spread(results, "AP50"), each, trials.spread(results, "AP")])
    trials.print_table([f"On {options.split}", "mAP50", "Each seed", "mAP50-95"], rows)


if __name__ == "__main__":
    main()
