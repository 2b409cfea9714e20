"""Patches torchvision's SSD and SSDlite."""

import dataclasses
import functools
import warnings
from typing import Any

from torch import Tensor
from torchvision.models.detection.anchor_utils import DefaultBoxGenerator
from torchvision.models.detection.ssd import SSD, SSDHead, SSDScoringHead
from torchvision.models.detection.ssdlite import SSDLiteHead

from anchorkit.assign.iou import IoUAssigner
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.generators import SSDPriors
from anchorkit.geometry.layout import default_grid_sizes
from anchorkit.geometry.resize import Stretch
from anchorkit.interop.patching.cells import read_cells
from anchorkit.interop.patching.settings import score_threshold
from anchorkit.interop.patching.stock import can_bypass, require_stock
from anchorkit.interop.patching.swap import Patch
from anchorkit.interop.patching.torchvision import parts
from anchorkit.interop.patching.torchvision.one_stage import HeadOutputs, ImageTargets, OneStage
from anchorkit.recipes.presets import cached_preset
from anchorkit.recipes.recipe import Recipe


class SSDPatch(Patch, SSD):
    """Runs SSD's priors, assignment, mining, losses and post-processing on anchorkit's kernels."""

    stock_class = SSD
    replaces = "priors, assignment, hard negative mining, losses, post-processing"

    @staticmethod
    def check(module: Any) -> None:
        require_stock(module, SSD, "forward")
        _read(module, 2, True)

    @staticmethod
    def describe(module: Any, owner: Any) -> Recipe:
        seen = _FAMILY.probe(module)
        priors = _read_priors(module.anchor_generator)
        size = parts.read_resize(module.transform).input_size
        # Convert the sizes to input pixels. Rounding at the 14th digit only hides the product's last bit.
        sizes = [float(f"{scale * min(size):.14g}") for scale in priors.sizes]
        strides = seen.strides if priors.infer_strides else priors.strides
        priors = dataclasses.replace(priors, sizes=tuple(sizes), strides=strides, reference_size=min(size))
        if isinstance(seen.resize, Stretch) and list(default_grid_sizes(strides, size)) != seen.grid_sizes:
            warnings.warn(
                f"The model's maps have {seen.grid_sizes} cells, but its steps make "
                f"{list(default_grid_sizes(strides, size))}, which is what an audit of this recipe will use.",
                stacklevel=3,
            )
        return _read(module, seen.num_logits, True).replace(resize=seen.resize, generator=priors)

    def forward(self, images: list[Tensor], targets: ImageTargets = None) -> Any:
        return _FAMILY.forward(self, super().forward, images, targets)


def _read(model: Any, num_logits: int, training: bool) -> Recipe:
    require_stock(model, SSD, "compute_loss", "postprocess_detections", "eager_outputs")
    return cached_preset(
        "ssd300-torchvision",
        num_classes=num_logits - 1,
        generator=_read_priors(model.anchor_generator),
        assigner=_read_matcher(model.proposal_matcher),
        coder=parts.read_coder(model.box_coder),
        negatives_per_positive=model.neg_to_pos_ratio,
        score_threshold=score_threshold(model.score_thresh) or 0.0,
        top_k=model.topk_candidates,
        iou_threshold=model.nms_thresh,
        max_detections=model.detections_per_img,
    )


def _read_matcher(matcher: Any) -> IoUAssigner:
    # SSD's loss ignores no priors: whatever is not positive is background.
    assigner = parts.read_matcher(matcher)
    return dataclasses.replace(assigner, background_iou=assigner.positive_iou)


def _read_priors(generator: Any) -> SSDPriors:
    """Return the priors, sized in fractions of the input. Without steps, the nominal strides are 1."""
    require_stock(generator, DefaultBoxGenerator, "forward", "_grid_default_boxes")
    levels = len(generator._wh_pairs)
    priors = SSDPriors(
        generator.scales[: levels + 1],
        generator.aspect_ratios,
        generator.steps or (1,) * levels,
        reference_size=1,
        cap_sides=bool(generator.clip),
        infer_strides=generator.steps is None,
    )
    if read_cells(generator._wh_pairs) != _sides(priors):
        raise AnchorkitError(
            "Its priors are not the ones that the generator's scales and aspect_ratios describe. torchvision "
            "reads those only once, so build a new DefaultBoxGenerator to change them."
        )
    return priors


@functools.lru_cache(16)
def _sides(priors: SSDPriors) -> tuple[Any, ...]:
    levels = (sides.astype("float32").tolist() for sides in priors.cell_sides())
    return tuple(tuple(map(tuple, level)) for level in levels)


def _run_head(head: Any, features: list[Tensor]) -> HeadOutputs:
    """Run the head, and take its maps before it joins them unless that would skip a user's code."""
    if not (
        can_bypass(head, SSDHead, SSDLiteHead)
        and can_bypass(head.regression_head, SSDScoringHead)
        and can_bypass(head.classification_head, SSDScoringHead)
    ):
        return HeadOutputs.from_flat(head(features))
    deltas, logits = (
        [branch._get_result_from_module_list(level, index) for index, level in enumerate(features)]
        for branch in (head.regression_head, head.classification_head)
    )
    return HeadOutputs.from_maps(logits, deltas)


_FAMILY = OneStage(
    SSD,
    _run_head,
    _read,
    first_label=1,
    loss_names={"bbox_regression": "box", "classification": "cls"},
    new_head="SSDHead({channels}, {counts}, num_classes)",
)
