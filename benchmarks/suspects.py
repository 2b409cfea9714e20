"""Plant label errors, and count how many are among the first suspects of anchorkit and of ObjectLab.

    pip install cleanlab
    python benchmarks/suspects.py MODEL DATA [--split val] [--seeds 5]

Both tools get the same model's detections. Each seed corrupts 5% of the labels, a quarter in each way.
"""

import argparse
from functools import partial

import numpy as np
import torch
from cleanlab.object_detection import rank

import anchorkit as ak
from anchorkit.analysis.label_errors.suspects import find_suspects
from anchorkit.detections import Detections

SHARE, FIRST = 0.05, 50
KINDS = "missing", "wrong-class", "misplaced", "spurious"


def plant(dataset, random):
    """Return the corrupted dataset, and each error's kind, image, and the boxes that count as finding it."""
    images, boxes, labels = dataset.box_images.tolist(), list(dataset.boxes), dataset.labels.tolist()
    removed, errors = set(), []
    for number, row in enumerate(random.permutation(len(boxes))[: round(SHARE * len(boxes))].tolist()):
        kind, box, image = KINDS[number % 4], boxes[row], images[row]
        sides = box[2:] - box[:2]
        places = [box]
        if kind == "missing":
            removed.add(row)
        elif kind == "wrong-class":
            labels[row] = random.choice(np.setdiff1d(dataset.labels, labels[row]))
        elif kind == "misplaced":  # by 20 to 40% of its sides, along both axes
            boxes[row] = box + np.tile(sides * random.uniform(0.2, 0.4, 2) * random.choice([-1, 1], 2), 2)
            places.append(boxes[row])
        else:  # a copy of a real label, anywhere in its image
            corner = random.uniform(0, 1, 2) * (dataset.image_sizes[image, ::-1] - sides).clip(0)
            places = [np.append(corner, corner + sides)]
            images, boxes, labels = [*images, image], [*boxes, places[0]], [*labels, labels[row]]
        errors.append((kind, image, np.array(places)))
    rows = [
        [row for row, own in enumerate(images) if own == image and row not in removed]
        for image in range(len(dataset))
    ]
    corrupted = ak.Dataset.from_arrays(
        [np.reshape([boxes[row] for row in own], (-1, 4)) for own in rows],
        dataset.image_sizes,
        [np.array([labels[row] for row in own], int) for own in rows],
        class_names=dataset.class_names,
    )
    return corrupted, errors


def ours(dataset, detections):
    suspects = find_suspects(dataset, detections)
    return [
        (dataset.box_images[box], dataset.boxes[box])
        if box >= 0
        else (detections.images[found], detections.boxes[found])
        for box, found in zip(suspects.boxes, suspects.detections, strict=True)
    ]


def objectlab(dataset, detections, high=None, low=None):
    """Return its boxes from the lowest quality up, over its three scores, with each box once."""
    labels, predictions, rows = [], [], []
    for image in range(len(dataset)):
        own = slice(*dataset.offsets[image : image + 2])
        labels.append({"bboxes": dataset.boxes[own], "labels": dataset.labels[own]})
        found = detections[detections.images == image]
        table = np.column_stack([found.boxes, found.scores])
        by_class = np.empty(len(dataset.class_names), object)
        for label in range(len(by_class)):
            by_class[label] = table[found.labels == label]
        predictions.append(by_class)
        rows.append(np.concatenate(list(by_class))[:, :4])
    inputs = {"labels": labels, "predictions": predictions}
    overlooked = rank.compute_overlooked_box_scores(**inputs, high_probability_threshold=high)
    located = rank.compute_badloc_box_scores(**inputs, low_probability_threshold=low)
    swapped = rank.compute_swap_box_scores(**inputs, high_probability_threshold=high)
    ranked = []
    for image in range(len(dataset)):
        ranked += zip(
            np.fmin(located[image], swapped[image]), [image] * 10**4, labels[image]["bboxes"], strict=False
        )
        ranked += zip(overlooked[image], [image] * 10**4, rows[image], strict=False)
    return [entry[1:] for entry in sorted((e for e in ranked if e[0] < 1), key=lambda entry: entry[0])]


def hits(suspects, errors):
    """Return the kinds of the planted errors among the first suspects. Each error counts once."""
    found = {}
    for image, box in suspects[:FIRST]:
        for number, (kind, own, places) in enumerate(errors):
            if number in found or own != image:
                continue
            if ak.box_iou(torch.tensor(places), torch.tensor(box[None], dtype=torch.float64)).max() >= 0.5:
                found[number] = kind
                break
    return list(found.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--split", default="val")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()

    dataset = ak.read_dataset(options.data, split=options.split)
    found = ak.load_model(options.model).predict(
        list(dataset.image_paths), score_threshold=0.01, max_detections=100
    )
    detections = Detections.concatenate(Detections.from_image(*pair) for pair in enumerate(found))
    # ObjectLab's default thresholds, 0.95 and 0.5, do not suit a small model's confidences, so try others.
    tools = {"anchorkit": ours, "ObjectLab": objectlab}
    for high in (0.95, 0.8, 0.5):
        tools[f"ObjectLab at {high} and 0.1"] = partial(objectlab, high=high, low=0.1)
    counts = {name: [] for name in tools}
    for seed in range(options.seeds):
        corrupted, errors = plant(dataset, np.random.default_rng(seed))
        for name, tool in tools.items():
            kinds = hits(tool(corrupted, detections), errors)
            counts[name].append([kinds.count(kind) for kind in KINDS])
    print(f"{len(errors)} errors planted among {len(dataset.boxes)} labels")
    for name, rows in counts.items():
        shares = 100 * np.sum(rows, axis=1) / FIRST
        by_kind = ", ".join(
            f"{kind} {mean:.1f}" for kind, mean in zip(KINDS, np.mean(rows, axis=0), strict=True)
        )
        print(f"{name}: {shares.mean():.1f}% ± {shares.std(ddof=1):.1f} of the first {FIRST} ({by_kind})")


if __name__ == "__main__":
    main()
