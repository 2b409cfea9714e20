"""Passes a simulated detector's boxes through the merge of tiles, and measures what the merge loses.

    python benchmarks/tiles_merge.py visdrone2019_val.json.gz --tile 640 320

The detector reports every labelled box that a view shows at least a pixel of, clipped to the view, with a
random confidence. Noise moves each edge by up to that many pixels, independently in each view. Of an
oriented box, the detector reports the least rectangle at the box's angle around the part that it sees.
"""

import argparse
import time

import numpy as np

import anchorkit as ak
from anchorkit.analysis.evaluation.ground_truth import GroundTruth
from anchorkit.analysis.evaluation.matching import TRUE_POSITIVE, match
from anchorkit.detections import Detections
from anchorkit.geometry.clipping import clipped
from anchorkit.tiling.merge import merge
from anchorkit.tiling.plan import Tiling, clip_to_windows


def simulate(boxes, labels, windows, noise, random):
    """Return the detections in each window."""
    views = np.repeat(np.arange(len(windows)), len(boxes))
    errors = random.uniform(-noise, noise, (len(views), 4))
    detect = oriented_pieces if boxes.shape[1] == 5 else upright_pieces
    pieces, seen = detect(np.tile(boxes.astype(float), (len(windows), 1)), windows[views], errors)
    scores = random.uniform(0.3, 1, len(views))
    return Detections.from_arrays(views, pieces, scores, np.tile(labels, len(windows)))[seen]


def upright_pieces(boxes, windows, errors):
    """Return what each window shows of its box, with errors on the edges, and whether it shows a pixel."""
    pieces = clip_to_windows(boxes, windows)
    noisy = clip_to_windows(pieces + errors, windows)
    seen = (pieces[:, 2:] - pieces[:, :2] >= 1).all(axis=1)
    return np.sort(noisy.reshape(-1, 2, 2), axis=1).reshape(-1, 4), seen


def oriented_pieces(boxes, windows, errors):
    """Do as `upright_pieces` does, for five columns."""
    pieces, _ = clipped(boxes, windows)
    seen = (pieces[:, 2:4] >= 1).all(axis=1)
    pieces[:, :2] += (errors[:, :2] + errors[:, 2:]) / 2
    pieces[:, 2:4] = np.abs(pieces[:, 2:4] + errors[:, 2:] - errors[:, :2])
    return pieces, seen


def run(dataset, tiling, noise):
    """Return the recall, the precision and the CPU seconds of the merge. With no tiling there is no merge."""
    random = np.random.default_rng(0)
    parts = []
    seconds = 0.0
    boxes = dataset.boxes if dataset.oriented_boxes is None else dataset.oriented_boxes
    for index, (height, width) in enumerate(dataset.image_sizes.tolist()):
        rows = slice(*dataset.offsets[index : index + 2])
        windows = np.array([[0, 0, width, height]])
        if tiling:
            windows = np.concatenate([tiling.windows((height, width)), windows[: int(tiling.whole_image)]])
        found = simulate(boxes[rows], dataset.labels[rows], windows, noise, random)
        if tiling:
            start = time.process_time()
            found = merge(found, tiling, (height, width))
            seconds += time.process_time() - start
        parts.append(Detections.from_arrays(index, found.own_boxes, found.scores, found.labels))
    detections = Detections.concatenate(parts)
    hits = (match(GroundTruth.of(dataset), detections, len(detections)).states_at_50 == TRUE_POSITIVE).sum()
    return hits / len(dataset.boxes), hits / len(detections), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--tile", type=int, nargs="+", default=[640])
    parser.add_argument("--overlap", type=float, default=0.2)
    parser.add_argument("--noise", type=float, nargs="+", default=[0, 2])
    options = parser.parse_args()
    dataset = ak.read_dataset(options.data)
    tilings = [Tiling(size, options.overlap, whole) for size in options.tile for whole in (True, False)]
    print("| Noise, px | Views | Recall | Precision | Merge, CPU s |\n|--:|---|--:|--:|--:|")
    for noise in options.noise:
        for tiling in (None, *tilings):
            recall, precision, seconds = run(dataset, tiling, noise)
            name = "whole images"
            if tiling:
                name = f"{tiling.size} px tiles" + (" and the whole image" if tiling.whole_image else "")
            print(f"| {noise:g} | {name} | {100 * recall:.2f} | {100 * precision:.2f} | {seconds:.1f} |")


if __name__ == "__main__":
    main()
