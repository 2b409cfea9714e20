"""Running a `Detector` on images, with the settings that a user may change after training."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice

import torch
from PIL import Image
from torch import Tensor

from anchorkit.detect.selectors import SelectorTraits
from anchorkit.devices import autocast, enough_memory
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import Size
from anchorkit.models.detector import Detector
from anchorkit.part import declared
from anchorkit.preprocess import NetworkInput, SourceImage, input_batch, place, prepare
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import option
from anchorkit.tiling.plan import Tiling

BATCH_SIZE = 8


@dataclass(frozen=True)
class DetectOptions:
    """The settings that a user may change after training. None keeps the model's own.

    Attributes:
        score_threshold: a detection's confidence must be above this.
        max_detections: the most detections that an image gives.
        image_size: the network's input size, as one number or (height, width).
        nms_threshold: NMS drops a box whose IoU with a better one is above this.
        for_evaluation: select candidates as is usual for measuring AP. For a YOLO, that means a confidence
            threshold of 0.001, and that one anchor may offer several classes.
        tiling: the tiles to detect in, or None for whole images. `Model.detect` itself ignores it.
        max_per_tile: the most detections that a tile gives. By default `max_detections`.
    """

    score_threshold: float | None = None
    max_detections: int | None = None
    image_size: Size | int | None = None
    nms_threshold: float | None = None
    for_evaluation: bool = False
    tiling: Tiling | None = None
    max_per_tile: int | None = None

    def __post_init__(self) -> None:
        threshold = self.score_threshold
        cap = self.max_detections
        overlap = self.nms_threshold
        if threshold is not None and not (isinstance(threshold, numbers.Real) and math.isfinite(threshold)):
            raise AnchorkitError(
                f"{option('score_threshold')} must be a confidence, such as 0.25, not {threshold!r}."
            )
        if cap is not None and not (isinstance(cap, numbers.Integral) and cap > 0):
            raise AnchorkitError(f"{option('max_detections')} must be a count, such as 300, not {cap!r}.")
        if overlap is not None and not (isinstance(overlap, numbers.Real) and 0 <= overlap <= 1):
            raise AnchorkitError(f"{option('nms_threshold')} must be an IoU from 0 to 1, not {overlap!r}.")

    def applied_to(self, recipe: Recipe) -> Recipe:
        """Return the recipe with these settings."""
        evaluating = declared(SelectorTraits, recipe.selector).for_evaluation
        if self.for_evaluation and evaluating:
            recipe = recipe.replace(selector=evaluating())
        return for_inference(
            recipe, self.score_threshold, self.max_detections, self.image_size, self.nms_threshold
        )

    def with_threshold_of(self, recipe: Recipe) -> "DetectOptions":
        """Return these settings with the confidence threshold that they give the recipe spelled out."""
        applied = self.applied_to(recipe)
        return dataclasses.replace(
            self, score_threshold=(applied.box_head or applied.selector).score_threshold
        )

    def filter(self, found: dict[str, Tensor]) -> dict[str, Tensor]:
        """Apply the confidence threshold and the cap to finished detections, which are sorted best first."""
        threshold = -math.inf if self.score_threshold is None else self.score_threshold
        passes = found["scores"] > threshold
        return {name: values[passes][: self.max_detections] for name, values in found.items()}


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
    # No earlier cap may be lower than the final one.
    earlier = {
        "top_k": declared(SelectorTraits, recipe.selector).top_k,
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
            raise AnchorkitError(f"This model needs no NMS, so leave {option('nms_threshold')} out.")
        nms = dataclasses.replace(last.nms, iou_threshold=nms_threshold)
        head = recipe.box_head and dataclasses.replace(recipe.box_head, nms=nms)
        recipe = recipe.replace(box_head=head) if head else recipe.replace(nms=nms)
    return with_limits(recipe, score_threshold, max_detections)


def as_source(image: Image.Image | SourceImage) -> SourceImage:
    """Return a plain RGB image as one whose boxes are in its own pixels."""
    return SourceImage(image) if isinstance(image, Image.Image) else image


def in_batches(inputs: Iterable[NetworkInput], size: int = BATCH_SIZE) -> Iterator[list[NetworkInput]]:
    """Group neighbours of one padded size, so that no image's detections depend on the other images."""
    for _, alike in groupby(inputs, key=lambda one: one.padded_size):
        while batch := list(islice(alike, size)):
            yield batch


def detect_in_images(
    detector: Detector,
    recipes: Sequence[Recipe],
    images: Iterable[Image.Image | SourceImage],
    dtype: torch.dtype = torch.float32,
) -> Iterator[list[dict[str, Tensor]]]:
    """Yield each RGB image's detections under each recipe, from one pass of the network.

    Args:
        recipes: these differ from the detector's own only in their thresholds and caps, and share one resize.

    Yields:
        A dict for each recipe, on the CPU: "boxes" (k, 4 or 5) in the image's pixels, "scores", "labels".
    """
    pixels = detector.pixels
    sources = map(as_source, images)
    inputs = (prepare(source, place(recipes[0].resize, source.size, pixels), pixels) for source in sources)
    for batch in in_batches(inputs):
        yield from _detect(detector, recipes, batch, dtype)


@torch.no_grad()
def _detect(
    detector: Detector, recipes: Sequence[Recipe], batch: list[NetworkInput], dtype: torch.dtype
) -> list[list[dict[str, Tensor]]]:
    device = next(detector.parameters()).device
    with autocast(device, dtype), enough_memory(option("image_size")):
        images = input_batch(batch, detector.pixels, device)
        by_recipe = detector.detect_under(images, [one.far_corner for one in batch], recipes)
    return [
        [one.source.restore(found[index], one.placement) for found in by_recipe]
        for index, one in enumerate(batch)
    ]
