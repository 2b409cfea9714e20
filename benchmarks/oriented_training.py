"""Train on oriented boxes with anchorkit's trainer and with Ultralytics' patched, and score both with `eval`.

    OMP_NUM_THREADS=1 python benchmarks/oriented_training.py PATH/TO/data.yaml RESULTS [--test]

The epochs give each about 17 minutes of one core on the thermal images, which are 512 × 640. Ours starts
from an ImageNet backbone, and YOLO11n-obb from random weights. Finished runs in RESULTS are not repeated.
Ultralytics writes its caches beside the labels, so give a copy of the dataset.
"""

import argparse
import os
import resource
import subprocess
import sys
from pathlib import Path

from trials import print_table

import anchorkit as ak

OURS = "--recipe yolov8-obb --image-size 256x320 --width 64 --epochs 21 --validate-every 3 --resume"
THEIRS = (
    "model=yolo11n-obb.yaml imgsz=320 epochs=19 batch=8 nbs=8 optimizer=AdamW lr0=0.002 warmup_epochs=2 "
    "warmup_bias_lr=0 close_mosaic=3 amp=False cache=True val=False plots=False device=cpu exist_ok=True"
)
NMS_THRESHOLD = 0.5  # By the true IoU, for both. It was chosen on the val split.
# Ultralytics would download a font.
COMMAND = (
    "import sys, ultralytics.data.utils, anchorkit.cli; ultralytics.data.utils.check_font = lambda *_: None; "
    "sys.exit(anchorkit.cli.main())"
)
# Our trainer does this to malloc by itself.
VARIABLES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}
OFFLINE = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false"}
SCORES = {
    "AP50": "mAP50",
    "AP": "mAP50-95",
    "AP50_probiou": "mAP50, ProbIoU",
    "AP_probiou": "mAP50-95, ProbIoU",
}


def cpu_minutes(arguments, record, variables):
    """Run a command unless its record exists. Return the minutes of CPU time that it took."""
    if not record.exists():
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, *map(str, arguments)], env=os.environ | variables, check=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        record.write_text(f"{after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime:.0f}\n")
    return float(record.read_text()) / 60


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("results", type=Path)
    parser.add_argument("--test", action="store_true", help="score the test split, and not the val split")
    options = parser.parse_args()
    data = options.data.resolve()
    results = options.results.resolve()
    results.mkdir(parents=True, exist_ok=True)
    os.environ.update(OFFLINE)

    ours = ["-m", "anchorkit", "train", data, *OURS.split(), "--out", results / "anchorkit"]
    theirs = ["-c", COMMAND, "yolo", "train", f"data={data}", *THEIRS.split()]
    theirs += [f"project={results}", "name=ultralytics"]
    arms = {
        "anchorkit": ("anchorkit, ResNet-18", ours, {}),
        "ultralytics": ("Ultralytics, patched, YOLO11n-obb", theirs, VARIABLES),
    }
    rows = []
    for folder, (name, arguments, variables) in arms.items():
        minutes = cpu_minutes(arguments, results / f"{folder}.seconds", variables)
        model = ak.load_model(results / folder)
        split = "test" if options.test else "val"
        scores = model.evaluate(data, split=split, max_detections=300, nms_threshold=NMS_THRESHOLD)
        rows.append([name, f"{minutes:.1f}", *(f"{100 * scores[key]:.1f}" for key in SCORES)])
    print_table(["Trainer", "CPU minutes", *SCORES.values()], rows)


if __name__ == "__main__":
    main()
