"""Holds the audit to torchvision and to Ultralytics on a real dataset, and times it as whole processes.

    python benchmarks/audit.py check DATA [--images 40]
    python benchmarks/audit.py points DATA [--images 40]
    python benchmarks/audit.py time COCO_VAL.json[.gz]

`time` also tiles the file to the size of COCO's training set, and to a tenth of that. It needs Unix.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

TRAINING_IMAGES, TRAINING_BOXES = 118_000, 860_000


def torchvision_verdicts(dataset, model):
    """Return each box's verdict and positives, from a RetinaNet's own transform, anchors and matcher."""
    import torch
    from torchvision.ops import box_iou

    verdicts, positives = [], []
    for image, (start, stop) in enumerate(itertools.pairwise(dataset.offsets)):
        if start == stop:
            continue
        pixels = torch.zeros(3, *dataset.image_sizes[image])
        batch, [target] = model.transform([pixels], [{"boxes": torch.tensor(dataset.boxes[start:stop])}])
        height, width = batch.tensors.shape[2:]
        features = [torch.empty(1, 0, -(-height // s), -(-width // s)) for s in (8, 16, 32, 64, 128)]
        iou = box_iou(target["boxes"], model.anchor_generator(batch, features)[0])
        matched = model.proposal_matcher(iou)
        for box, row in enumerate(iou):
            owned = row[matched == box]
            passes = bool((owned >= model.proposal_matcher.high_threshold).any())
            verdicts.append("covered" if passes else "fallback" if len(owned) else "missed")
            positives.append(len(owned))
    return verdicts, positives


def check(path, images):
    import numpy as np
    from torchvision.models.detection import retinanet_resnet50_fpn

    import anchorkit as ak

    dataset = ak.read_dataset(path)
    sample = dataset.subset(np.random.default_rng(0).permutation(len(dataset))[:images])
    model = retinanet_resnet50_fpn(weights=None, weights_backbone=None)
    ak.audit(sample.subset([0]), "retinanet-torchvision", advice=False)  # loads the kernels

    start = time.perf_counter()
    ours = ak.audit(sample, "retinanet-torchvision", advice=False)
    middle = time.perf_counter()
    verdicts, positives = torchvision_verdicts(sample, model)
    seconds = middle - start, time.perf_counter() - middle

    print(f"{path.name}: {ours.images} images, {ours.boxes:,} boxes\n")
    print("| | covered | fallback | missed | positives | seconds |\n|---|---|---|---|---|---|")
    results = {"anchorkit": (ours.verdicts, ours.positives), "torchvision": (verdicts, positives)}
    for (name, (found, counts)), taken in zip(results.items(), seconds, strict=True):
        tally = " | ".join(f"{Counter(found)[verdict]:,}" for verdict in ("covered", "fallback", "missed"))
        print(f"| {name} | {tally} | {sum(counts):,} | {taken:.2f} |")
    different = int(((ours.verdicts != verdicts) | (ours.positives != positives)).sum())
    print(f"\nBoxes whose verdict or count of positives differs: {different}")
    return int(different > 0)


def check_points(path, images):
    """Count the boxes of a sample whose candidates differ from those of Ultralytics' assigner."""
    import numpy as np
    import torch
    from point_peers import Ultralytics

    import anchorkit as ak

    dataset, recipe = ak.read_dataset(path), ak.preset("yolov8")
    whole = ak.audit(dataset, recipe, advice=False)
    print(f"{path.name}: {whole.boxes:,} boxes, {whole.covered:,} covered, {whole.fallback:,} fallback,")
    print(f"{whole.missed:,} missed, {whole.crowded_out:,} crowded out, {whole.too_large.sum():,} too large")

    anchors, different, compared = recipe.anchors(), 0, 0
    centres = (anchors.boxes[:, :2] + anchors.boxes[:, 2:]) / 2
    assigner = Ultralytics(1, anchors.image_size).criterion.assigner
    for image in np.random.default_rng(0).permutation(len(dataset))[:images]:
        rows = slice(*dataset.offsets[image : image + 2])
        placement = recipe.resize.place(dataset.image_sizes[image])
        boxes = torch.as_tensor(placement.to_input(dataset.boxes[rows]))[None]
        theirs = assigner.select_candidates_in_gts(centres, boxes, torch.ones_like(boxes[..., :1]))[0]
        different += int((theirs.sum(dim=1).numpy() != whole.positives[rows]).sum())
        compared += len(theirs)
    print(f"Boxes whose count of candidates differs from Ultralytics': {different} of {compared:,}")
    return int(different > 0)


def tile(source, target, images, boxes):
    """Repeat a COCO file's images up to these counts. Any boxes still lacking repeat the first ones."""
    from anchorkit.files import read_bytes

    coco, by_image = json.loads(read_bytes(source, 2**31)), defaultdict(list)
    for annotation in coco["annotations"]:
        by_image[annotation["image_id"]].append(annotation)
    originals = list(enumerate(itertools.islice(itertools.cycle(coco["images"]), images)))
    coco["images"] = [{**image, "id": i, "file_name": f"{i}.jpg"} for i, image in originals]
    owned = itertools.cycle((i, annotation) for i, image in originals for annotation in by_image[image["id"]])
    coco["annotations"] = [
        {**annotation, "id": number, "image_id": i}
        for number, (i, annotation) in enumerate(itertools.islice(owned, boxes))
    ]
    target.write_text(json.dumps(coco))


def run_audit(path, *options):
    """Return a whole process's results, wall and CPU seconds, and peak memory in MB."""
    command = [sys.executable, "-m", "anchorkit", "audit", str(path), "--json", *options]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return json.loads(output), time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak


def time_processes(path):
    run_audit(path)  # fills the cache of compiled kernels
    print("| Images | Boxes | Advice | Wall, s | CPU, s | Peak, MB |\n|---|---|---|---|---|---|")
    # A child's peak starts at its parent's size, so the large files are built in another process.
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as pool:
        files = [path, Path(folder, "tenth.json"), Path(folder, "whole.json")]
        for file, part in zip(files[1:], (10, 1), strict=True):
            pool.submit(tile, path, file, TRAINING_IMAGES // part, TRAINING_BOXES // part).result()
        pool.shutdown()
        for file, advice in itertools.product(files, ("--advice", "--no-advice")):
            result, wall, cpu, peak = run_audit(file, advice)
            size = f"{result['images']:,} | {result['boxes']:,} | {'yes' if result['advice'] else 'no'}"
            print(f"| {size} | {wall:.1f} | {cpu:.1f} | {peak:,.0f} |", flush=True)
    return 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("job", choices=["check", "points", "time"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--images", type=int, default=40, help="the size of the sample")
    given = parser.parse_args()
    if given.job == "time":
        sys.exit(time_processes(given.data))
    sys.exit({"check": check, "points": check_points}[given.job](given.data, given.images))
