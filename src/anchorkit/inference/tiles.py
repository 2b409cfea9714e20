"""Runs any model on the tiles of each image, and joins what it finds."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from anchorkit.detect.selectors import EVALUATION_THRESHOLD
from anchorkit.detections import Detections
from anchorkit.geometry.grid import Size
from anchorkit.inference.detect import DetectOptions
from anchorkit.preprocess import SourceImage
from anchorkit.tiling.merge import LEAST_SAY, merge
from anchorkit.tiling.plan import Tiling

DetectViews = Callable[[Iterable[SourceImage], Sequence[DetectOptions]], Iterator[list[dict[str, Tensor]]]]
"""Yields the detections of each image or window under each variant, as `Model.detect` does."""

_PIXELS_HELD_ALONE = 2**22  # A larger image is finished before the next one is decoded.
_LONGEST_WHOLE_VIEW = 4096  # A larger image is shrunk first, since some resizes copy it as floats.


def detect_in_tiles(
    detect: DetectViews,
    images: Iterable[SourceImage],
    variants: Sequence[DetectOptions],
    fixed_threshold: float | None = None,
) -> Iterator[list[dict[str, Tensor]]]:
    """Yield each image's joined detections under each variant. Tiles run in batches.

    Args:
        variants: these share one `tiling`, and each states its `score_threshold` if the model has one.
        fixed_threshold: the confidence below which the model cannot report detections.
    """
    tiling = variants[0].tiling
    if tiling is None:
        yield from detect(images, variants)
        return
    remaining = iter(images)
    waiting: deque[tuple[Size, int]] = deque()
    has_more = True

    def views() -> Iterator[SourceImage]:
        nonlocal has_more
        for image in remaining:
            waiting.append((image.size, int(tiling.passes(image.size)[0])))
            yield from _views(image, tiling)
            if math.prod(image.image.size) > _PIXELS_HELD_ALONE:
                return
        has_more = False

    for_tiles = [_for_one_tile(options, fixed_threshold) for options in variants]
    while has_more:
        by_view = []
        for by_variant in detect(views(), for_tiles):
            by_view.append(by_variant)
            size, passes = waiting[0]
            if len(by_view) == passes:
                waiting.popleft()
                parts = zip(variants, zip(*by_view, strict=True), strict=True)
                yield [options.filter(_joined(found, tiling, size)) for options, found in parts]
                by_view = []


def _views(image: SourceImage, tiling: Tiling) -> Iterator[SourceImage]:
    windows = tiling.windows(image.size).tolist()
    if len(windows) == 1:
        yield image
        return
    for left, top, right, bottom in windows:
        yield image._replace(window=(left, top, right, bottom))
    if tiling.whole_image:
        factor = math.ceil(max(image.image.size) / _LONGEST_WHOLE_VIEW)
        yield SourceImage(image.image.reduce(factor), image.size) if factor > 1 else image


def _for_one_tile(options: DetectOptions, fixed_threshold: float | None) -> DetectOptions:
    """Lower the threshold to admit every detection that may shape a box above it, and set a tile's cap."""
    floor = options.score_threshold
    if floor is not None:
        # AP goes down to that threshold, so it is exact for what ships at ten times as much.
        lowest = fixed_threshold or (EVALUATION_THRESHOLD if options.for_evaluation else 0.0)
        floor = min(floor, max(LEAST_SAY * floor, lowest))
    cap = options.max_per_tile or options.max_detections
    return replace(options, score_threshold=floor, max_detections=cap, tiling=None, max_per_tile=None)


def _joined(by_view: Sequence[dict[str, Tensor]], tiling: Tiling, size: Size) -> dict[str, Tensor]:
    if len(by_view) == 1:
        return by_view[0]
    parts = (Detections.from_image(view, found) for view, found in enumerate(by_view))
    merged = merge(Detections.concatenate(parts), tiling, size)
    return {
        "boxes": torch.from_numpy(merged.own_boxes).float(),
        "scores": torch.from_numpy(merged.scores).float(),
        "labels": torch.from_numpy(merged.labels),
    }
