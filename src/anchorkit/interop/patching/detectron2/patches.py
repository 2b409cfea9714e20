"""Patches detectron2's RetinaNet and RPN."""

from typing import Any

import torch
from detectron2.modeling.meta_arch.retinanet import RetinaNet
from detectron2.modeling.proposal_generator.rpn import RPN
from detectron2.structures import Boxes, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor

from anchorkit.geometry.grid import AnchorGrid
from anchorkit.interop.patching import settings
from anchorkit.interop.patching.detectron2 import parts
from anchorkit.interop.patching.stock import has_hooks, require_stock
from anchorkit.interop.patching.swap import Patch, account_for, leave_to_framework, outside_graphs
from anchorkit.kernels.types import BACKGROUND
from anchorkit.predictions import Predictions
from anchorkit.recipes.recipe import Recipe


class Detectron2RetinaNetPatch(Patch, RetinaNet):
    """Runs RetinaNet's anchors, assignment, losses and post-processing on anchorkit's kernels."""

    stock_class = RetinaNet
    replaces = "anchors, assignment, focal and box losses, post-processing"

    @staticmethod
    def check(module: Any) -> None:
        require_stock(module, RetinaNet, "forward_training", "forward_inference")
        parts.read_retinanet(module)

    @staticmethod
    def describe(module: Any, owner: Any) -> Recipe:
        recipe = parts.read_retinanet(module)
        return parts.described(recipe, module, normalizer="running-positives", clip="after-nms", min_side=0)

    @outside_graphs
    def forward_training(
        self, images: Any, features: list[Tensor], predictions: Any, gt_instances: list[Any]
    ) -> dict[str, Tensor]:
        if leave_to_framework(features[0].device) or has_hooks(self.anchor_generator):
            return super().forward_training(images, features, predictions, gt_instances)
        recipe = parts.read_retinanet(self)
        boxes = [gt.gt_boxes.tensor for gt in gt_instances]
        labels = [gt.gt_classes for gt in gt_instances]
        found = settings.summarize_targets(boxes, labels)
        # In detectron2, label -1 makes a box's anchors ignored, and label `num_classes` background.
        if found.lowest_label < 0 or found.highest_label >= self.num_classes:
            return super().forward_training(images, features, predictions, gt_instances)

        outputs = Predictions.from_maps(*predictions)
        targets = [{"boxes": b, "labels": c} for b, c in zip(boxes, labels, strict=True)]
        anchors = _anchors(recipe, images, outputs)
        # This step waits for the device anyway, so invalid targets are reported at once.
        step = recipe.step(outputs, anchors, settings.pack_for(None, recipe, anchors, targets))
        account_for(self).add(step.assignment, step.targets, self.num_classes)
        terms = recipe.criterion.compute(step)
        positives = int((step.assignment.matched >= 0).count_nonzero())
        get_event_storage().put_scalar("num_pos_anchors", positives / len(targets))
        # The terms are divided by this batch's positives. The running count stays in detectron2's model.
        scale = max(positives, 1) / self._ema_update("loss_normalizer", max(positives, 1), 100)
        losses = settings.named_losses(terms, {"loss_cls": "cls", "loss_box_reg": "box"}, predictions[0][0])
        return {name: loss * scale for name, loss in losses.items()}

    @outside_graphs
    def forward_inference(self, images: Any, features: list[Tensor], predictions: Any) -> list[Any]:
        if leave_to_framework(features[0].device) or has_hooks(self.anchor_generator):
            return super().forward_inference(images, features, predictions)
        recipe = parts.read_retinanet(self)
        outputs = Predictions.from_maps(*predictions)
        detections = recipe.detect(outputs, _anchors(recipe, images, outputs), images.image_sizes)
        dtype = settings.result_dtype(predictions[0][0])
        return [
            Instances(
                size, pred_boxes=Boxes(d["boxes"]), scores=d["scores"].to(dtype), pred_classes=d["labels"]
            )
            for size, d in zip(images.image_sizes, detections, strict=True)
        ]


class Detectron2RPNPatch(Patch, RPN):
    """Runs everything in the RPN but its head on anchorkit's kernels."""

    stock_class = RPN
    replaces = "anchors, assignment, sampling, losses, proposal filtering"

    @staticmethod
    def check(module: Any) -> None:
        require_stock(module, RPN, "forward")
        parts.read_rpn(module)

    @staticmethod
    def describe(module: Any, owner: Any) -> Recipe:
        heads = getattr(owner, "roi_heads", None)
        classes = getattr(heads, "num_classes", 80)
        return parts.described(
            parts.read_rpn(module), owner, num_classes=classes, box_head=parts.read_box_head(heads)
        )

    def forward(
        self, images: Any, features: dict[str, Tensor], gt_instances: list[Any] | None = None
    ) -> tuple[list[Any], dict[str, Tensor]]:
        if (
            leave_to_framework(images.tensor.device)
            or has_hooks(self.anchor_generator)
            or (self.training and gt_instances is None)
        ):
            return super().forward(images, features, gt_instances)
        logits, deltas = self.rpn_head([features[name] for name in self.in_features])
        if self.training:
            sums = [level.detach().sum(dtype=torch.float32) for level in (*logits, *deltas)]
            if not torch.stack(sums).sum().isfinite():  # detectron2 raises its own error on divergence.
                return super().forward(images, features, gt_instances)
        return self._from_maps(images, logits, deltas, gt_instances)

    @outside_graphs
    def _from_maps(
        self, images: Any, logits: list[Tensor], deltas: list[Tensor], gt_instances: list[Any] | None
    ) -> tuple[list[Any], dict[str, Tensor]]:
        recipe = parts.read_rpn(self)
        outputs = Predictions.from_maps(logits, deltas)
        anchors = _anchors(recipe, images, outputs)
        losses = {}
        if self.training and gt_instances is not None:
            targets = [
                {"boxes": gt.gt_boxes.tensor, "image_size": gt.image_size if recipe.border else None}
                for gt in gt_instances
            ]
            step = recipe.step(outputs, anchors, settings.pack_for(None, recipe, anchors, targets))
            settings.count_by_class(self, step, [gt.get_fields().get("gt_classes") for gt in gt_instances])
            terms = recipe.criterion.compute(step)
            self._log_sample(step.assignment.matched)
            losses = settings.named_losses(terms, {"loss_rpn_cls": "cls", "loss_rpn_loc": "box"}, logits[0])

        proposals = recipe.propose(outputs, anchors, images.image_sizes, training=self.training)
        dtype = settings.result_dtype(logits[0])
        return [
            Instances(size, proposal_boxes=Boxes(image["boxes"]), objectness_logits=image["scores"].to(dtype))
            for size, image in zip(images.image_sizes, proposals, strict=True)
        ], losses

    def _log_sample(self, matched: Tensor) -> None:
        """Log how many anchors the sampler draws from the (B, A) matches. The counts are not random."""
        budget = self.batch_size_per_image
        positives = (matched >= 0).sum(dim=1).clamp(max=int(budget * self.positive_fraction))
        negatives = torch.minimum((matched == BACKGROUND).sum(dim=1), budget - positives)
        totals = torch.stack([positives, negatives]).sum(dim=1).tolist()
        for name, total in zip(("rpn/num_pos_anchors", "rpn/num_neg_anchors"), totals, strict=True):
            get_event_storage().put_scalar(name, total / len(matched))


def _anchors(recipe: Recipe, images: Any, outputs: Predictions) -> AnchorGrid:
    return recipe.anchors(images.tensor.shape[-2:], grid_sizes=outputs.grid_sizes, device=outputs.device)
