"""Refuses COCO results whose writer made one of the common mistakes, since their AP would mean nothing."""

from collections.abc import Iterator

import numpy as np

from anchorkit.analysis.evaluation.pairs import Indices
from anchorkit.analysis.evaluation.results.probes import ENOUGH_EVIDENCE, Boxes, Probes
from anchorkit.data import Dataset
from anchorkit.data.results import Results
from anchorkit.data.splits import split_mask
from anchorkit.errors import AnchorkitError


def refuse_common_mistakes(
    results: Results, dataset: Dataset, split: str, images: Indices, probes: Probes, xywh: Boxes
) -> None:
    """Raise an error if another box layout, or ids that are off by one, would fit the labels far better.

    Args:
        images: the dataset's index for each of the results' images, or -1.
        xywh: the (n, 4) boxes of the probes.
    """
    hits = probes.hits(images, xywh)
    for mistake, meant, boxes in _common_mistakes(results, dataset, split, images, probes, xywh):
        other_hits = probes.hits(meant, boxes)
        if other_hits > 2 * hits and other_hits >= min(ENOUGH_EVIDENCE, len(boxes)):
            raise AnchorkitError(f"{results.source}: {mistake}")


def _common_mistakes(
    results: Results, dataset: Dataset, split: str, images: Indices, probes: Probes, xywh: Boxes
) -> Iterator[tuple[str, Indices, Boxes]]:
    """Yield each mistake that writers of COCO results make, with the images and boxes that were meant."""
    if results.format != "coco":
        return
    first, second = xywh[:, :2], xywh[:, 2:]
    layouts = {
        "[x, y, width, height]": xywh,
        "[x1, y1, x2, y2]": np.hstack([first, second - first]),
        "[centre x, centre y, width, height]": np.hstack([first - second / 2, second]),
    }
    sides = np.tile(dataset.image_sizes[images[probes.images], ::-1], 2)
    advice = "Write bbox as [x, y, width, height] in the original image's pixels."
    if results.outlines is not None:  # An oriented box has only one layout.
        layouts = {"oriented": xywh}
        advice = "Write them in the original image's pixels."
    for layout, boxes in layouts.items():
        yield f"its boxes are {layout}. {advice}", images, boxes
        yield f"its boxes are {layout}, as fractions of the image. {advice}", images, boxes * sides

    in_split = np.flatnonzero(split_mask(dataset, split)).tolist()
    for shift, word in ((1, "lower"), (-1, "higher")):
        ids = ((dataset.image_ids[image], image) for image in in_split)
        shifted = {str(image_id - shift): image for image_id, image in ids if isinstance(image_id, int)}
        meant = np.array([shifted.get(image_id, -1) for image_id in results.image_ids], np.int64)
        yield f"each image_id is one {word} than in the labels. Write the labels' own ids.", meant, xywh
