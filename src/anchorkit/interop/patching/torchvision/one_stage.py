"""The forward pass that torchvision's RetinaNet, FCOS and SSD share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from anchorkit.detect.postprocess import DetectionDicts
from anchorkit.errors import AnchorkitError
from anchorkit.interop.patching.settings import named_losses, pack_for, result_dtype, summarize_targets
from anchorkit.interop.patching.stock import has_hooks, require_stock, require_stock_class
from anchorkit.interop.patching.swap import account_for, leave_to_framework, outside_graphs
from anchorkit.interop.patching.torchvision.parts import Probe, anchors_under_head, feature_maps, probe
from anchorkit.predictions import Predictions
from anchorkit.recipes.recipe import Recipe

ImageTargets = list[dict[str, Tensor]] | None


class HeadOutputs(NamedTuple):
    """A head's predictions, and one of its tensors, for the dtype."""

    predictions: Predictions
    sample: Tensor

    @classmethod
    def from_maps(cls, logits: list[Tensor], deltas: list[Tensor]) -> "HeadOutputs":
        return cls(Predictions.from_maps(logits, deltas), logits[0])

    @classmethod
    def from_flat(cls, outputs: dict[str, Tensor]) -> "HeadOutputs":
        return cls(Predictions(outputs["cls_logits"], outputs["bbox_regression"]), outputs["cls_logits"])

    @property
    def num_logits(self) -> int:
        return self.predictions.num_logits


class OneStage(NamedTuple):
    """One family of torchvision's one-stage detectors: what differs between them, and their forward pass."""

    base: type  # torchvision's class
    run_head: Callable[[Any, list[Tensor]], HeadOutputs]  # takes the head and the backbone's maps
    read: Callable[[Any, int, bool], Recipe]  # takes the model, its logits per anchor, and whether it trains
    first_label: int
    loss_names: dict[str, str]
    new_head: str  # as `anchors_under_head` takes it

    def check(self, model: Any) -> None:
        """Raise an error if the patch would skip a part of the model's training or inference."""
        require_stock(model, self.base, "forward")
        for training in (True, False):
            self.read(model, 1, training)

    def probe(self, model: Any) -> Probe:
        return probe(model, lambda features, _: self.run_head(model.head, feature_maps(features)).num_logits)

    def forward(
        self, model: Any, stock: Callable[..., Any], images: list[Tensor], targets: ImageTargets
    ) -> Any:
        """Compute what `stock`, torchvision's own forward pass, does.

        Unusual targets on the CPU go to `stock`, which refuses some and has its own meaning for the rest.
        Inspecting targets on a GPU would mean waiting for it, so those raise an error at a later step.
        """
        if (
            not len(images)
            or leave_to_framework(images[0].device)
            or has_hooks(model.anchor_generator)
            or (model.training and not _well_formed(targets))
        ):
            return stock(images, targets)
        batch, resized = model.transform(images, targets)
        highest_label = -math.inf
        if model.training and resized[0]["boxes"].device.type == "cpu":
            found = summarize_targets(
                [target["boxes"] for target in resized], [target["labels"] for target in resized]
            )
            if not found.all_have_area or found.lowest_label < self.first_label:
                return stock(images, targets)
            highest_label = found.highest_label

        features = feature_maps(model.backbone(batch.tensors))
        outputs = self.run_head(model.head, features)
        if model.training:
            return self._loss(model, batch, features, outputs, resized, highest_label)
        detections = self._detect(model, batch, features, outputs)
        original_sizes = [tuple(image.shape[-2:]) for image in images]
        return model.transform.postprocess(detections, batch.image_sizes, original_sizes)

    @outside_graphs
    def _loss(
        self,
        model: Any,
        batch: Any,
        features: list[Tensor],
        outputs: HeadOutputs,
        targets: list[dict[str, Tensor]],
        highest_label: float,
    ) -> dict[str, Tensor]:
        if highest_label >= outputs.num_logits:
            raise AnchorkitError(
                f"A target has label {highest_label}, but the head's labels end at {outputs.num_logits - 1}. "
                "Fix the label, or raise num_classes."
            )
        recipe = self._recipe(model, outputs, training=True)
        first = self.first_label
        ours = [
            {"boxes": t["boxes"], "labels": t["labels"] - first if first else t["labels"]} for t in targets
        ]
        anchors = anchors_under_head(recipe, batch, features, outputs.predictions, self.new_head)
        account = account_for(model)
        if len(account.class_names) != recipe.num_classes:
            account.class_names = tuple(str(label + self.first_label) for label in range(recipe.num_classes))
        packed = pack_for(model, recipe, anchors, ours)
        losses = recipe.loss(outputs.predictions, anchors, packed, account=account)
        return named_losses(losses, self.loss_names, outputs.sample)

    def _recipe(self, model: Any, outputs: HeadOutputs, training: bool) -> Recipe:
        require_stock_class(model, self.base, "forward")
        return self.read(model, outputs.num_logits, training)

    @outside_graphs
    def _detect(self, model: Any, batch: Any, features: list[Tensor], outputs: HeadOutputs) -> DetectionDicts:
        recipe = self._recipe(model, outputs, training=False)
        dtype = result_dtype(outputs.sample)
        anchors = anchors_under_head(recipe, batch, features, outputs.predictions, self.new_head)
        return [
            {
                "boxes": image["boxes"].to(dtype),
                "scores": image["scores"].to(dtype),
                "labels": image["labels"] + self.first_label,
            }
            for image in recipe.detect(outputs.predictions, anchors, batch.image_sizes)
        ]


def _well_formed(targets: ImageTargets) -> bool:
    return targets is not None and all(
        isinstance(target["boxes"], Tensor) and target["boxes"].shape[1:] == (4,) and "labels" in target
        for target in targets
    )
