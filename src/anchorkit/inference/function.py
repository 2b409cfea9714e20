"""Any detector as a model, given a function from images to detections."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.inference.detect import BATCH_SIZE, DetectOptions, as_source
from anchorkit.inference.model import Model
from anchorkit.preprocess import SourceImage, as_tensor

DetectFunction = Callable[[list[Tensor]], Sequence[Mapping[str, Any]]]
"""Takes (3, H, W) uint8 RGB tensors, each at its own size. It returns a dict for each, with "boxes" (k, 4)
xyxy in that image's pixels, "scores" (k,) and "labels" (k,), as tensors, arrays or lists. Oriented boxes are
(k, 5): cx, cy, w, h and radians clockwise."""

_KEYS = ("boxes", "scores", "labels")
_LARGEST_FRACTION = 1.5  # A normalised box can overhang its image a little.
_STRAY_SHARE = 0.25  # A few inverted boxes are a head's strays, and are dropped. More are xywh.
_LARGEST_RADIANS = 2 * math.pi + 1e-3


@dataclass(frozen=True, eq=False, repr=False)
class FunctionModel(Model):
    """A model that is only a function. It does its own resizing and any NMS."""

    function: DetectFunction
    class_names: tuple[str, ...]
    category_ids: tuple[int, ...]

    def detect(
        self, images: Iterable[Image.Image | SourceImage], variants: Sequence[DetectOptions]
    ) -> Iterator[list[dict[str, Tensor]]]:
        for options in variants:
            if options.image_size is not None or options.nms_threshold is not None:
                raise AnchorkitError(
                    "A function does its own resizing and NMS, so image_size and nms_threshold do not apply "
                    "to it. Set them inside the function."
                )
        sources = map(as_source, images)
        widths = set()
        while batch := list(islice(sources, BATCH_SIZE)):
            tensors = [as_tensor(source.visible()).contiguous() for source in batch]
            sizes = [tensor.shape[1:] for tensor in tensors]
            for source, size, output in zip(batch, sizes, self._call(tensors), strict=True):
                found = source.rescale(_checked(output, len(self.class_names)), size)
                if len(found["boxes"]):
                    widths.add(found["boxes"].shape[1])
                if len(widths) > 1:
                    raise _wrong(
                        "one kind of box, but some have four columns (upright) and some five (oriented)"
                    )
                yield [options.filter(found) for options in variants]

    def _call(self, images: list[Tensor]) -> Sequence[Any]:
        count = len(images)
        with torch.no_grad():
            outputs: Any = self.function(images)
        if isinstance(outputs, Mapping | str) or not isinstance(outputs, Iterable):
            raise _wrong(f"a list with a dict for each image, but it returned {type(outputs).__name__}")
        outputs = list(outputs)
        if len(outputs) != count:
            raise _wrong(f"a dict for each image, but it returned {len(outputs)} for {count}")
        return outputs

    def __repr__(self) -> str:
        return f"Model(a function, {len(self.class_names)} classes)"


def _checked(output: Any, num_classes: int) -> dict[str, Tensor]:
    """Return one image's output as CPU tensors, best first, or say how it breaks the contract."""
    if not isinstance(output, Mapping) or not all(key in output for key in _KEYS):
        found = f"the keys {list(output)}" if isinstance(output, Mapping) else type(output).__name__
        raise _wrong(f'"boxes", "scores" and "labels" for each image, but it returned {found}')
    boxes, scores, labels = (_as_numbers(output[key], key) for key in _KEYS)
    if not boxes.numel() and boxes.shape != (0, 5):
        boxes = boxes.reshape(0, 4)
    if boxes.shape[1:] not in ((4,), (5,)) or not scores.shape == labels.shape == boxes.shape[:1]:
        shapes = ", ".join(str(tuple(values.shape)) for values in (boxes, scores, labels))
        raise _wrong(
            f"boxes, scores and labels of the shapes (k, 4 or 5), (k,) and (k,), but they are {shapes}"
        )
    if not (boxes.isfinite().all() and scores.isfinite().all()):
        raise _wrong("finite boxes and scores, but some are NaN or infinite")
    inverted = _inverted_oriented(boxes, scores) if boxes.shape[1] == 5 else _inverted_upright(boxes)
    lengths = boxes[:, :4]
    if (lengths != lengths.round()).any() and lengths.abs().max() < _LARGEST_FRACTION:
        raise _wrong("boxes in pixels, but these are fractions. Multiply them by the image's size")
    if (unknown := (labels < 0) | (labels >= num_classes) | (labels != labels.round())).any():
        raise _wrong(
            f"labels from 0 to {num_classes - 1}, which index `names`, but one is {labels[unknown][0]:g}"
        )
    order = scores.argsort(descending=True, stable=True)
    order = order[~inverted[order]]
    return {"boxes": boxes[order], "scores": scores[order], "labels": labels[order].long()}


def _inverted_upright(boxes: Tensor) -> Tensor:
    """Return the (k,) mask of stray boxes that are inside out, or refuse boxes that are not corners."""
    inverted = (boxes[:, 2:] < boxes[:, :2]).any(dim=1)
    if inverted.sum() > _STRAY_SHARE * len(boxes):
        box = [round(edge, 2) for edge in boxes[inverted][0].tolist()]
        raise _wrong(f"boxes as (x1, y1, x2, y2) in pixels, but one is {box}. Convert them from xywh")
    return inverted


def _inverted_oriented(boxes: Tensor, scores: Tensor) -> Tensor:
    """Return the (k,) mask of boxes with a negative side, or refuse a fifth column that is not radians."""
    form = "boxes as (x1, y1, x2, y2), or oriented as (cx, cy, w, h, radians)"
    angles = boxes[:, 4]
    if scores.any() and torch.equal(angles, scores):
        raise _wrong(f"{form}, but the fifth column holds the scores. Leave it out")
    if (angles.abs() > _LARGEST_RADIANS).sum() > _STRAY_SHARE * len(boxes):
        raise _wrong(f"{form}, but one angle is {angles[angles.abs().argmax()]:g}. Convert them from degrees")
    return (boxes[:, 2:4] < 0).any(dim=1)


def _as_numbers(values: Any, key: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to("cpu", torch.float32)
    try:
        return torch.from_numpy(np.array(values, np.float32))
    except (TypeError, ValueError):
        raise _wrong(f'numbers under "{key}", but it returned {values!r:.60}') from None


def _wrong(expectation: str) -> AnchorkitError:
    return AnchorkitError(f"The model's function must return {expectation}.")
