"""Times `anchorkit eval` beside pycocotools and hotcoco, and compares its kinds of error with TIDE's.

    pip install hotcoco tidecv
    python benchmarks/evaluation.py coco_val2017.json.gz
    python benchmarks/evaluation.py coco_val2017.json.gz --all  # also pycocotools, TIDE, crowds and --against

The detections are the labels, moved and mislabelled at random, plus random boxes. Each time is that of a
whole process, unless it says otherwise. anchorkit runs with its default options, and the peers give only AP.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from trials import print_table

TURNS = 5
PEER = """
import sys, numpy
from {module} import COCO
from {evaluator} import COCOeval
truth = COCO(sys.argv[1])
peer = COCOeval(truth, truth.loadRes(sys.argv[2]), "bbox")
parameters = peer.params
parameters.maxDets = [1, 10, int(sys.argv[3])]
peer.params = parameters
peer.evaluate(); peer.accumulate()
precision = numpy.array(peer.eval["precision"])[:, :, :, 0, 2]
print(precision[precision >= 0].mean())
"""
PEERS = {
    "hotcoco": PEER.format(module="hotcoco", evaluator="hotcoco"),
    "pycocotools": PEER.format(module="pycocotools.coco", evaluator="pycocotools.cocoeval"),
}


def crowds(random, images=20, count=3000):
    """Return COCO labels with `count` small boxes in each image."""
    boxes = np.hstack(
        [random.uniform(0, 1900, (images * count, 2)), random.uniform(10, 50, (images * count, 2))]
    )
    return {
        "images": [{"id": n, "file_name": f"{n}.jpg", "height": 2000, "width": 2000} for n in range(images)],
        "categories": [{"id": 1, "name": "head"}],
        "annotations": [
            {"id": n + 1, "image_id": n // count, "category_id": 1, "bbox": box}
            for n, box in enumerate(boxes.round(1).tolist())
        ],
    }


def many_classes(random, images=300, classes=3000):
    """Return COCO labels with one box of each class."""
    labels = crowds(random, images, classes // images)
    labels["categories"] = [{"id": number, "name": f"product {number}"} for number in range(1, classes + 1)]
    for annotation in labels["annotations"]:
        annotation["category_id"] = annotation["id"]
    return labels


def detections(labels, each, random):
    """Yield `each` COCO results for every image."""
    own = {image["id"]: [] for image in labels["images"]}
    ids = [category["id"] for category in labels["categories"]]
    for one in labels["annotations"]:
        own[one["image_id"]].append(one)
    for image in labels["images"]:
        for _ in range(each):
            near = own[image["id"]] and random.random() < max(0.3, 0.9 * len(own[image["id"]]) / each)
            if near:
                source = own[image["id"]][random.integers(len(own[image["id"]]))]
                box = source["bbox"] + random.normal(0, 0.1, 4) * np.tile(source["bbox"][2:], 2)
            else:
                box = random.random(4) * np.tile([image["width"], image["height"]], 2) * [1, 1, 0.2, 0.2]
            category = (
                source["category_id"] if near and random.random() < 0.8 else ids[random.integers(len(ids))]
            )
            bbox = box.round(2).tolist()
            score = random.random() ** (1 if near else 4)
            yield {"image_id": image["id"], "category_id": category, "bbox": bbox, "score": score}


def measured(*command):
    """Return a process's output, seconds, CPU seconds and peak MB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return output, time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def tide_counts(labels, results):
    """Return TIDE's count of each of our kinds of false positive."""
    from tidecv import TIDE, Data

    truth, found = Data("labels"), Data("results")
    for one in labels["annotations"]:
        truth.add_ground_truth(one["image_id"], one["category_id"], one["bbox"])
    for one in results:
        found.add_detection(one["image_id"], one["category_id"], one["score"], one["bbox"])
    counts = Counter(error.short_name for error in TIDE().evaluate(truth, found).errors)
    names = {
        "duplicate": ["Dupe"],
        "wrong-class": ["Cls"],
        "misplaced": ["Loc"],
        "background": ["Bkg", "Both"],
    }
    return {kind: sum(counts[name] for name in theirs) for kind, theirs in names.items()}


def write_case(folder, coco, name, cap, with_tide):
    """Write the labels and the results. This has its own process, since a child inherits peak memory."""
    random = np.random.default_rng(0)
    labels = json.loads(gzip.decompress(coco.read_bytes())) if name == "COCO val" else crowds(random)
    for one in labels["annotations"]:
        one |= {"area": one["bbox"][2] * one["bbox"][3], "iscrowd": one.get("iscrowd", 0)}
    results = list(detections(labels, cap, random))
    (folder / "labels.json").write_text(json.dumps({"info": {}, **labels}))
    (folder / "results.json").write_text(json.dumps(results))
    return tide_counts(labels, results) if with_tide else None


def time_against():
    """Print the CPU time that --against adds on 3,000 classes and 3,000 detections, without the imports."""
    import anchorkit as ak

    random = np.random.default_rng(0)
    labels = many_classes(random)
    own, other = (list(detections(labels, 10, random)) for _ in range(2))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "labels.json")
        file.write_text(json.dumps(labels))
        seconds = {}
        for name, against in [("eval", None), ("eval --against", other)] * 3:
            start = time.process_time()
            ak.evaluate(own, file, against=against).to_dict()
            seconds[name] = min(seconds.get(name, np.inf), time.process_time() - start)
    print_table(["3,000 classes", "CPU seconds"], [[name, f"{best:.2f}"] for name, best in seconds.items()])


def time_case(coco, name, cap, peers, with_tide=False):
    """Return a row for each tool: its AP, and the medians of its time and memory. The tools take turns."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1) as pool:
        theirs = pool.submit(write_case, Path(folder), coco, name, cap, with_tide).result()
        labels, results = Path(folder, "labels.json"), Path(folder, "results.json")
        ours = "-m", "anchorkit", "eval", results, labels
        data = json.loads(measured(*ours, "--json", "--score-threshold", 0)[0])
        assert data["max_detections"] == cap
        if theirs:
            print(f"False positives: ours {data['false_detections']}, TIDE's {theirs}.")
        commands = {"anchorkit": ours} | {peer: ("-c", PEERS[peer], labels, results, cap) for peer in peers}
        aps = {"anchorkit": data["AP"]}
        costs = {tool: [] for tool in commands}
        for turn in range(TURNS):
            for tool, command in commands.items():
                if tool != "pycocotools" or turn == 0:
                    output, *cost = measured(*command)
                    costs[tool].append(cost)
                    if tool in peers:
                        aps[tool] = float(output.split()[-1])
    medians = {tool: np.median(each, axis=0) for tool, each in costs.items()}
    return [
        [
            name,
            tool,
            f"{aps[tool]:.6f}",
            f"{wall:.2f}",
            f"{wall / medians['hotcoco'][0]:.2f}",
            f"{cpu:.2f}",
            f"{peak:.0f}",
        ]
        for tool, (wall, cpu, peak) in medians.items()
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("coco", type=Path, help="COCO's validation labels, gzipped.")
    parser.add_argument("--all", action="store_true", help="Add the comparisons that take minutes.")
    arguments = parser.parse_args()
    peers = list(PEERS) if arguments.all else ["hotcoco"]
    rows = time_case(arguments.coco, "COCO val", 100, peers, with_tide=arguments.all)
    if arguments.all:  # pycocotools would loop in Python over every pair of a crowd.
        rows += time_case(arguments.coco, "Crowds", 3000, ["hotcoco"])
    print_table(["Data", "Tool", "AP", "Seconds", "Over hotcoco", "CPU seconds", "Peak, MB"], rows)
    if arguments.all:
        time_against()


if __name__ == "__main__":
    main()
