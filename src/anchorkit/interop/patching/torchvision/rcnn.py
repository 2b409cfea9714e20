"""Patches the RPN and the box head of torchvision's Faster, Mask and Keypoint R-CNN."""

from typing import Any

import torch
from torch import Tensor
from torchvision.models.detection.generalized_rcnn import GeneralizedRCNN
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import RegionProposalNetwork
from torchvision.ops import box_iou

from anchorkit.detect.postprocess import Postprocess
from anchorkit.detect.suppression import NMS
from anchorkit.errors import AnchorkitError
from anchorkit.geometry.grid import Size
from anchorkit.interop.patching.settings import (
    count_by_class,
    named_losses,
    next_float32,
    pack_for,
    result_dtype,
    score_threshold,
    summarize_targets,
)
from anchorkit.interop.patching.stock import (
    has_hooks,
    require_stock,
    require_stock_class,
    require_stock_function,
)
from anchorkit.interop.patching.swap import Patch, leave_to_framework, outside_graphs
from anchorkit.interop.patching.torchvision import parts
from anchorkit.interop.patching.torchvision.one_stage import ImageTargets
from anchorkit.losses.regression import SmoothL1Loss
from anchorkit.predictions import Predictions
from anchorkit.recipes.box_head import BoxHead
from anchorkit.recipes.presets import cached_preset
from anchorkit.recipes.recipe import Recipe


class RPNPatch(Patch, RegionProposalNetwork):
    """Runs everything in the RPN but its head on anchorkit's kernels."""

    stock_class = RegionProposalNetwork
    replaces = "anchors, assignment, sampling, losses, proposal filtering"

    @staticmethod
    def check(module: Any) -> None:
        require_stock(module, RegionProposalNetwork, "forward")
        _read_rpn(module)

    @staticmethod
    def describe(module: Any, owner: Any) -> Recipe:
        if not isinstance(owner, GeneralizedRCNN):
            raise AnchorkitError("An RPN alone has no strides or resize rule. Pass the whole R-CNN.")
        heads = owner.roi_heads
        box_head = _read_box_head(heads)

        def count_logits(features: Any, size: Size) -> int:
            features = {"0": features} if isinstance(features, Tensor) else features
            region = next(iter(features.values())).new_tensor([[0, 0, 32, 32]])
            pooled = heads.box_roi_pool(features, [region], [size])
            return int(heads.box_predictor(heads.box_head(pooled))[0].shape[1])

        seen = parts.probe(owner, count_logits)
        return _read_rpn(module).replace(
            num_classes=seen.num_logits - 1,
            resize=seen.resize,
            generator=parts.describe_anchors(module.anchor_generator, seen.strides),
            box_head=box_head,
        )

    def forward(
        self, images: Any, features: dict[str, Tensor], targets: ImageTargets = None
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        if (
            leave_to_framework(images.tensors.device)
            or has_hooks(self.anchor_generator)
            or (self.training and targets is None)
        ):
            return super().forward(images, features, targets)
        maps = list(features.values())
        return self._from_maps(images, maps, *self.head(maps), targets)

    @outside_graphs
    def _from_maps(
        self,
        images: Any,
        maps: list[Tensor],
        logits: list[Tensor],
        deltas: list[Tensor],
        targets: ImageTargets,
    ) -> tuple[list[Tensor], dict[str, Tensor]]:
        recipe = _read_rpn(self)
        predictions = Predictions.from_maps(logits, deltas)
        anchors = parts.anchors_under_head(
            recipe, images, maps, predictions, "RPNHead({channels[0]}, {counts[0]})"
        )
        losses = {}
        if self.training and targets is not None:
            packed = pack_for(self, recipe, anchors, [{"boxes": target["boxes"]} for target in targets])
            step = recipe.step(predictions, anchors, packed)
            count_by_class(self, step, [target.get("labels") for target in targets])
            terms = recipe.criterion.compute(step)
            losses = named_losses(terms, {"loss_objectness": "cls", "loss_rpn_box_reg": "box"}, logits[0])
        proposals = recipe.propose(predictions, anchors, images.image_sizes, training=self.training)
        return [image["boxes"].to(result_dtype(deltas[0])) for image in proposals], losses


class RoIHeadsPatch(Patch, RoIHeads):
    """Leaves `forward` to torchvision, and with it masks, keypoints and the loss on the sampled regions."""

    stock_class = RoIHeads
    replaces = "matching and sampling of regions, post-processing"
    has_anchors = False

    @staticmethod
    def check(module: Any) -> None:
        _read_box_head(module)

    @outside_graphs
    def select_training_samples(self, proposals: list[Tensor], targets: Any) -> tuple[Any, ...]:
        self.check_targets(targets)
        if leave_to_framework(proposals[0].device):
            return super().select_training_samples(proposals, targets)
        box_head = _read_box_head(self)
        # In torchvision, a label under 1 makes a box's regions background or ignored. Reading the labels
        # waits for the device, but so does sampling.
        summary = summarize_targets([t["boxes"] for t in targets], [t["labels"] for t in targets])
        if summary.lowest_label < 1:
            return super().select_training_samples(proposals, targets)
        ours = [{"boxes": target["boxes"], "labels": target["labels"] - 1} for target in targets]
        regions = box_head.sample(proposals, ours)
        counts = [len(boxes) for boxes in regions.boxes]
        dtype = proposals[0].dtype
        return (
            [boxes.to(dtype) for boxes in regions.boxes],
            list(regions.matched.clamp(min=0).split(counts)),
            list((regions.labels + 1).split(counts)),
            box_head.coder.encode(regions.target_boxes, torch.cat(regions.boxes)).to(dtype).split(counts),
        )

    @outside_graphs
    def postprocess_detections(
        self, class_logits: Tensor, box_regression: Tensor, proposals: list[Tensor], image_shapes: list[Size]
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        if leave_to_framework(class_logits.device):
            return super().postprocess_detections(class_logits, box_regression, proposals, image_shapes)
        found = _read_box_head(self).detect(class_logits, box_regression.flatten(1), proposals, image_shapes)
        dtype = result_dtype(class_logits)
        return (
            [image["boxes"].to(dtype) for image in found],
            [image["scores"].to(dtype) for image in found],
            [image["labels"] + 1 for image in found],
        )


def _read_rpn(rpn: Any) -> Recipe:
    training = "assign_targets_to_anchors", "compute_loss"
    filtering = "filter_proposals", "_get_top_n_idx", "pre_nms_top_n", "post_nms_top_n"
    require_stock(rpn, RegionProposalNetwork, *training, *filtering)
    require_stock_class(rpn, RegionProposalNetwork, "forward")
    if rpn.box_similarity is not box_iou:
        raise AnchorkitError("Its box_similarity is not torchvision's box_iou, which anchorkit matches by.")
    require_stock_function(box_iou)
    return cached_preset(
        "faster-rcnn-torchvision",
        generator=parts.read_anchors(rpn.anchor_generator),
        assigner=parts.read_matcher(rpn.proposal_matcher),
        coder=parts.read_coder(rpn.box_coder),
        sampler=parts.read_sampler(rpn.fg_bg_sampler),
        # Unlike torchvision's other filters, the RPN's keeps a score that equals the threshold.
        score_threshold=score_threshold(next_float32(rpn.score_thresh, towards=-1)),
        min_side=rpn.min_size if rpn.min_size > 0 else None,
        iou_threshold=rpn.nms_thresh,
        top_k=rpn._pre_nms_top_n["testing"],
        max_detections=rpn._post_nms_top_n["testing"],
        training_top_k=rpn._pre_nms_top_n["training"],
        training_max_proposals=rpn._post_nms_top_n["training"],
    )


def _read_box_head(heads: Any) -> BoxHead:
    sampling = "select_training_samples", "add_gt_proposals", "assign_targets_to_proposals", "subsample"
    require_stock(heads, RoIHeads, *sampling, "postprocess_detections")
    matcher = parts.read_matcher(heads.proposal_matcher)
    if matcher.promotion != "none":
        raise AnchorkitError("Its box head's matcher allows low-quality matches, and anchorkit's has none.")
    return BoxHead(
        positive_iou=matcher.positive_iou,
        background_iou=(0.0, matcher.background_iou),
        sampler=parts.read_sampler(heads.fg_bg_sampler),
        coder=parts.read_coder(heads.box_coder),
        box_loss=SmoothL1Loss(beta=1 / 9),
        score_threshold=score_threshold(heads.score_thresh) or 0.0,
        postprocess=Postprocess(min_side=1e-2, max_detections=heads.detections_per_img),
        nms=NMS(heads.nms_thresh),
    )
