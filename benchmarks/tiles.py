"""Runs one trained model on the same tiles under anchorkit, SAHI and supervision, each with its own merge.

    pip install sahi supervision
    python benchmarks/tiles.py RUN DATA --split val

Each tool is given the run's tile size and overlap, and otherwise keeps its defaults. AP is measured at a
confidence threshold of 0.01. F1 and the time are measured at 0.25, as a model is used. The tools take turns
on each decoded image.
"""

import argparse
import time
from collections import defaultdict
from unittest import mock

import numpy as np
import supervision
from sahi.models.base import DetectionModel
from sahi.predict import get_sliced_prediction
from sahi.prediction import ObjectPrediction

import anchorkit as ak
from anchorkit.analysis.evaluation.ground_truth import GroundTruth
from anchorkit.analysis.evaluation.matching import TRUE_POSITIVE, match
from anchorkit.analysis.evaluation.precision import mean_ap
from anchorkit.detections import Detections
from anchorkit.inference import detect
from anchorkit.preprocess import open_dataset_image

FOR_AP, IN_USE = 0.01, 0.25


class ForSahi(DetectionModel):
    """An anchorkit model behind SAHI's interface."""

    def set_model(self, model, **_):
        self.model = model

    def perform_inference(self, image):
        self._original_predictions = self.model.predict(
            image, tile="none", score_threshold=self.confidence_threshold
        )

    def _create_object_prediction_list_from_original_predictions(
        self, shift_amount_list=((0, 0),), full_shape_list=None
    ):
        [found] = self._original_predictions
        shift = np.ravel(shift_amount_list).tolist()
        shape = None if full_shape_list is None else np.ravel(full_shape_list).tolist()
        columns = (found[key].tolist() for key in ("boxes", "scores", "labels"))
        self._object_prediction_list_per_image = [
            [
                ObjectPrediction(box, label, str(label), score=score, shift_amount=shift, full_shape=shape)
                for box, score, label in zip(*columns, strict=True)
            ]
        ]


def with_anchorkit(model, image, threshold):
    [found] = model.predict(image, score_threshold=threshold)
    return found["boxes"], found["scores"], found["labels"]


def unbatched(model, image, threshold):
    in_batches = detect.in_batches
    with mock.patch.object(detect, "in_batches", lambda inputs: in_batches(inputs, 1)):
        return with_anchorkit(model, image, threshold)


def with_sahi(model, image, threshold):
    size, overlap = model.tiling.size, model.tiling.overlap
    found = get_sliced_prediction(
        image,
        ForSahi(model=model, confidence_threshold=threshold, device="cpu"),
        slice_height=size,
        slice_width=size,
        overlap_height_ratio=overlap,
        overlap_width_ratio=overlap,
        verbose=0,
    ).object_prediction_list
    boxes = [one.bbox.to_xyxy() for one in found]
    return boxes, [one.score.value for one in found], [one.category.id for one in found]


def with_supervision(model, image, threshold):
    def on_tile(tile):
        [found] = model.predict(tile, tile="none", score_threshold=threshold)
        boxes, scores, labels = (found[key].numpy() for key in ("boxes", "scores", "labels"))
        return supervision.Detections(boxes, confidence=scores, class_id=labels)

    slicer = supervision.InferenceSlicer(
        on_tile, slice_wh=model.tiling.size, overlap_wh=model.tiling.overlap_pixels
    )
    found = slicer(np.asarray(image))
    return found.xyxy, found.confidence, found.class_id


TOOLS = {"anchorkit": with_anchorkit, "SAHI": with_sahi, "supervision": with_supervision}


def run(model, dataset, tools, threshold):
    """Return each tool's matched detections, and its mean seconds for an image."""
    parts = defaultdict(list)
    seconds = defaultdict(float)
    for tool in tools.values():
        tool(model, open_dataset_image(dataset, 0).crop((0, 0, 600, 600)), IN_USE)
    for index in range(len(dataset)):
        image = open_dataset_image(dataset, index)
        for name, tool in tools.items():
            start = time.perf_counter()
            found = tool(model, image, threshold)
            seconds[name] += (time.perf_counter() - start) / len(dataset)
            parts[name].append(Detections.from_arrays(index, *found))
    truth = GroundTruth.of(dataset)
    return {name: match(truth, Detections.concatenate(parts[name]), 10**6) for name in tools}, seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("data")
    parser.add_argument("--split", default="val")
    parser.add_argument("--nms-threshold", type=float, help="of the model itself, under every tool")
    options = parser.parse_args()
    recipe = detect.for_inference(ak.load_recipe(options.run), nms_threshold=options.nms_threshold)
    model = ak.load_run(options.run, device="cpu")
    model.detector.recipe = recipe
    dataset = ak.read_dataset(options.data, split=options.split)
    in_use, seconds = run(model, dataset, TOOLS | {"unbatched": unbatched}, IN_USE)
    for_ap, _ = run(model, dataset, TOOLS, FOR_AP)
    print("| Tool | mAP50-95 | mAP50 | F1 | s per image |\n|---|--:|--:|--:|--:|")
    for name in TOOLS:
        ap = mean_ap(dataset, for_ap[name])
        states = in_use[name].states_at_50
        f1 = 2 * (states == TRUE_POSITIVE).sum() / (len(states) + len(dataset.boxes))
        print(f"| {name} | {100 * ap.AP:.1f} | {100 * ap.AP50:.1f} | {100 * f1:.1f} | {seconds[name]:.3f} |")
    print(f"With one tile at a time, anchorkit takes {seconds['unbatched']:.3f} s.")


if __name__ == "__main__":
    main()
