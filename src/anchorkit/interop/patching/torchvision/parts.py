"""Reads the parts that torchvision's detectors share."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler, BoxCoder, Matcher, SSDMatcher
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.transform import GeneralizedRCNNTransform

from anchorkit.assign.iou import IoUAssigner
from anchorkit.assign.samplers import BalancedSampler
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import DeltaCoder
from anchorkit.geometry.generators import ShapeAnchors, SizeRatioAnchors
from anchorkit.geometry.grid import AnchorGrid, Size
from anchorkit.geometry.resize import PaddedStretch, Rescale, Resize, ShortSide, Stretch, stretch
from anchorkit.interop.patching.cells import CellAnchors, read_cells
from anchorkit.interop.patching.settings import grid_sizes
from anchorkit.interop.patching.stock import require_stock
from anchorkit.predictions import Predictions
from anchorkit.recipes.recipe import Recipe

_SMALLEST_PROBE = 512  # pixels; on a smaller image the coarse levels all shrink to one cell


def read_matcher(matcher: Any) -> IoUAssigner:
    """Return the assigner that does what a torchvision `Matcher` does."""
    is_ssd = isinstance(matcher, SSDMatcher)
    require_stock(matcher, SSDMatcher if is_ssd else Matcher, "__call__", "set_low_quality_matches_")
    if is_ssd:  # It calls the method of its base class.
        require_stock(Matcher(0, 0), Matcher, "__call__")
    require_match_codes(matcher.BELOW_LOW_THRESHOLD, matcher.BETWEEN_THRESHOLDS)
    if is_ssd and matcher.allow_low_quality_matches:
        raise AnchorkitError(
            "Its SSDMatcher also allows low-quality matches; anchorkit does one or the other."
        )
    promotion: Any = "none"
    if is_ssd:
        promotion = "claim-first"
    elif matcher.allow_low_quality_matches:
        promotion = "ties"
    return IoUAssigner(matcher.low_threshold, matcher.high_threshold, promotion)


def require_match_codes(background: int, ignored: int) -> None:
    """Raise an error unless the codes for background and ignored anchors are torchvision's."""
    if (background, ignored) != (-1, -2):
        raise AnchorkitError(
            f"Its BELOW_LOW_THRESHOLD and BETWEEN_THRESHOLDS are {background} and {ignored}, and not -1 and "
            "-2. To ignore no anchors, give the matcher two equal thresholds."
        )


def read_focal_loss(function: Any) -> dict[str, Any]:
    """Return the `alpha` and `gamma` that torchvision's heads get: the defaults of `sigmoid_focal_loss`."""
    alpha, gamma, _ = function.__defaults__
    return {"alpha": alpha if alpha >= 0 else None, "gamma": gamma}


def read_coder(coder: Any) -> DeltaCoder:
    """Return the coder that does what a torchvision `BoxCoder` does."""
    require_stock(coder, BoxCoder, "encode", "encode_single", "decode", "decode_single")
    return DeltaCoder(coder.weights, None if coder.bbox_xform_clip == math.inf else coder.bbox_xform_clip)


def read_sampler(sampler: Any) -> BalancedSampler:
    """Return the sampler that does what torchvision's balanced sampler does."""
    require_stock(sampler, BalancedPositiveNegativeSampler, "__call__")
    return BalancedSampler(sampler.batch_size_per_image, sampler.positive_fraction)


def read_anchors(generator: Any) -> CellAnchors:
    """Return an `AnchorGenerator`'s anchors. Each input sets their strides, so the nominal ones are 1."""
    require_stock(generator, AnchorGenerator, "forward", "grid_anchors", "set_cell_anchors")
    cells = generator.cell_anchors
    if cells[0].element_size() < 4:
        # A call in half precision has rounded them. Make them again, unless they were set by hand.
        made = list(map(generator.generate_anchors, generator.sizes, generator.aspect_ratios))
        if read_cells(level.to(cells[0].dtype) for level in made) == read_cells(cells):
            cells = made
    return CellAnchors(read_cells(cells), (1,) * len(cells), infer_strides=True)


def describe_anchors(generator: Any, strides: tuple[int, ...]) -> SizeRatioAnchors | ShapeAnchors:
    """Return an `AnchorGenerator`'s anchors in the form that a recipe file holds."""
    cells = dataclasses.replace(read_anchors(generator), strides=strides)
    try:
        ratios = [tuple(level) for level in generator.aspect_ratios[: len(strides)]]
        likely = SizeRatioAnchors(
            generator.sizes[: len(strides)],
            ratios[0] if len(set(ratios)) == 1 else tuple(ratios),
            strides,
            order="ratio-first",
            rounding="corners",
            infer_strides=True,
        )
    except (AnchorkitError, TypeError):  # torchvision ignores changes to these, so they may hold anything.
        return cells.named(None)
    return cells.named(likely)


def read_resize(transform: Any) -> ShortSide | Stretch | PaddedStretch:
    """Return the transform's resize rule. Of several training sizes it takes the last, as testing does."""
    require_stock(transform, GeneralizedRCNNTransform)
    if transform.fixed_size is not None:
        width, height = transform.fixed_size
        return stretch((height, width), transform.size_divisible)
    return ShortSide(transform.min_size[-1], transform.max_size, "down", transform.size_divisible)


def feature_maps(features: Tensor | dict[str, Tensor]) -> list[Tensor]:
    """Return a backbone's (B, K, H, W) maps, which it gives alone or by name."""
    return [features] if isinstance(features, Tensor) else list(features.values())


def anchors_under_head(
    recipe: Recipe, batch: Any, features: list[Tensor], predictions: Predictions, new_head: str
) -> AnchorGrid:
    """Return a batch's anchors, or raise an error if the head was built for another anchor generator.

    Args:
        new_head: the call that builds a head, with the fields `channels` and `counts` (anchors per cell).
    """
    counts = list(recipe.generator.anchors_per_cell)
    if len(counts) != len(features):
        raise AnchorkitError(
            f"The anchor generator has {len(counts)} levels, but the backbone gives {len(features)} maps. "
            "Give the generator one entry for each map."
        )
    anchors = recipe.anchors(
        batch.tensors.shape[-2:], grid_sizes=grid_sizes(features), device=predictions.device
    )
    predicted = sum(view.shape[1] * view.shape[2] for view in predictions.logit_maps)
    if predicted != len(anchors):
        built_for = [view.shape[2] for view in predictions.logit_maps] if predictions.grid_sizes else "others"
        call = new_head.format(channels=[level.shape[1] for level in features], counts=counts)
        raise AnchorkitError(
            f"The anchor generator gives {counts} anchors per cell, but the head was built for {built_for}. "
            f"Rebuild the head, as {call}."
        )
    return anchors


class Probe(NamedTuple):
    """What running a model on a blank image shows about it."""

    resize: Resize
    strides: tuple[int, ...]
    grid_sizes: list[Size]
    num_logits: int


@torch.no_grad()
def probe(model: Any, count_logits: Callable[[Any, Size], int]) -> Probe:
    """Run the backbone on a blank image, and `count_logits` on its output and size. No state changes."""
    resize = read_resize(model.transform)
    size = resize.input_size
    if isinstance(resize, ShortSide):
        side = max(min(resize.short_side, resize.max_long_side), _SMALLEST_PROBE)
        size = (math.ceil(side / resize.pad_multiple) * resize.pad_multiple,) * 2
    weight = next(weight for weight in model.parameters() if weight.is_floating_point())
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        features = model.backbone(weight.new_zeros(1, len(model.transform.image_mean), *size))
        num_logits = count_logits(features, size)
    finally:
        for module, training in modes:
            module.training = training
    grids = grid_sizes(feature_maps(features))
    trained: Resize = resize
    if model.transform._skip_resize:
        trained = Rescale(1, model.transform.size_divisible)
        warnings.warn(f"The recipe has training's size: no resize. Testing uses {resize}.", stacklevel=5)
    return Probe(trained, tuple(_stride(size, grid) for grid in grids), grids, num_logits)


def _stride(size: Sequence[int], grid: Sequence[int]) -> int:
    """Return a stride at which ⌈side / stride⌉ is the grid: a power of two, if one will do."""
    least = max(math.ceil(side / cells) for side, cells in zip(size, grid, strict=True))
    power = 1 << (least - 1).bit_length()
    return power if [math.ceil(side / power) for side in size] == list(grid) else least
