"""Detections in the pixels of original images, under other thresholds than the recipe's if need be."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate
from torchvision.transforms.v2.functional import pil_to_tensor

from anchorkit.devices import autocast, enough_memory
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import Size
from anchorkit.geometry.resize import Placement
from anchorkit.models.detector import Detector
from anchorkit.preprocess import padded_batch, resized_pixels
from anchorkit.recipes.recipe import Recipe

_BATCH_SIZE = 8


class _Input(NamedTuple):
    pixels: Tensor
    placement: Placement


def with_limits(recipe: Recipe, score_threshold: float | None, max_detections: int | None) -> Recipe:
    """Return the recipe with these limits on its final detections. None leaves one as it is."""
    threshold = {} if score_threshold is None else {"score_threshold": score_threshold}
    if head := recipe.box_head:
        cap = max_detections or head.postprocess.max_detections
        postprocess = dataclasses.replace(head.postprocess, max_detections=cap)
        recipe = recipe.replace(box_head=dataclasses.replace(head, postprocess=postprocess, **threshold))  # type: ignore[arg-type]
    else:
        recipe = recipe.replace(
            **threshold, max_detections=max_detections or recipe.postprocess.max_detections
        )
    if max_detections is None:
        return recipe
    # An earlier cap must not be the one that binds.
    earlier = {
        "top_k": getattr(recipe.selector, "top_k", None),
        "max_candidates": recipe.postprocess.max_candidates,
        "max_detections": recipe.postprocess.max_detections,
    }
    return recipe.replace(**{name: max(cap, max_detections) for name, cap in earlier.items() if cap})


def for_inference(
    recipe: Recipe,
    score_threshold: float | None = None,
    max_detections: int | None = None,
    image_size: Size | int | None = None,
    nms_threshold: float | None = None,
) -> Recipe:
    """Return the recipe with what a user may change after training. None leaves a setting as it is."""
    if image_size is not None:
        recipe = recipe.replace(image_size=image_size, fitted_size=None)  # A trained model keeps its anchors.
    if nms_threshold is not None:
        last = recipe.box_head or recipe
        if last.nms is None:
            raise AnchorkitError("This model needs no NMS, so it has no --nms-threshold. Leave that out.")
        nms = dataclasses.replace(last.nms, iou_threshold=nms_threshold)
        head = recipe.box_head and dataclasses.replace(recipe.box_head, nms=nms)
        recipe = recipe.replace(box_head=head) if head else recipe.replace(nms=nms)
    return with_limits(recipe, score_threshold, max_detections)


def detect_in_images(
    detector: Detector,
    recipes: Sequence[Recipe],
    images: Iterable[Image.Image],
    dtype: torch.dtype = torch.float32,
) -> Iterator[list[dict[str, Tensor]]]:
    """Yield each RGB image's "boxes" (k, 4) xyxy in its own pixels, "scores" and "labels", on the CPU.

    There is one such dict for each of `recipes`, which differ only in their limits. Only neighbours of one
    padded size share a batch, so no image's result depends on the others.
    """

    def prepared(image: Image.Image) -> _Input:
        placement, pixels = recipes[0].resize.place([(image.height, image.width)]), detector.pixels
        if pixels.trim_to:
            spare = (placement.padded - placement.resized) % pixels.trim_to
            placement = Placement(
                placement.original, placement.resized, placement.resized + spare, spare // 2
            )
        size = placement.resized[0].tolist()
        if pixels.antialias:
            return _Input(resized_pixels(image, size) / 255, placement)
        return _Input(interpolate(pil_to_tensor(image)[None] / 255, size, mode="bilinear")[0], placement)

    for _, alike in groupby(map(prepared, images), key=lambda one: one.placement.padded.tolist()):
        while batch := list(islice(alike, _BATCH_SIZE)):
            yield from _detect(detector, recipes, batch, dtype)


@torch.no_grad()
def _detect(
    detector: Detector, recipes: Sequence[Recipe], batch: list[_Input], dtype: torch.dtype
) -> list[list[dict[str, Tensor]]]:
    device = next(detector.parameters()).device
    origins = [one.placement.origin[0].tolist() for one in batch]
    sizes = [(one.placement.origin + one.placement.resized)[0].tolist() for one in batch]
    images = padded_batch(
        [one.pixels for one in batch], origins, batch[0].placement.padded[0].tolist(), detector.pixels.fill
    )
    with autocast(device, dtype), enough_memory("--image-size"):
        found = detector._detect(images.to(device), sizes, recipes)
    return [[_in_original(each[at], one.placement) for each in found] for at, one in enumerate(batch)]


def _in_original(found: dict[str, Tensor], placement: Placement) -> dict[str, Tensor]:
    height, width = placement.original[0].tolist()
    boxes = torch.from_numpy(placement.to_original(found["boxes"].cpu().numpy()))
    boxes = boxes.clamp(min=0).minimum(boxes.new_tensor([width, height] * 2))
    seen = (boxes[:, 2:] > boxes[:, :2]).all(dim=1)  # not wholly in the padding
    return {name: values.cpu()[seen] for name, values in (found | {"boxes": boxes}).items()}
