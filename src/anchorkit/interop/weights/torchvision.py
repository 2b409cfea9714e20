"""A live torchvision detector's network, behind the interface that a recipe reads."""

from typing import Any

from torch import Tensor, nn

from anchorkit.interop.weights.pooling import Pooling
from anchorkit.interop.weights.trained import Pixels, Trained
from anchorkit.predictions import Predictions
from anchorkit.recipes.recipe import Recipe


def from_live(model: Any, recipe: Recipe) -> Trained:
    """Return a RetinaNet, FCOS, SSD or R-CNN that follows `recipe`. The result shares its weights."""
    # It pads with zeros after normalising, which is the mean colour.
    pixels = Pixels("torch", fill=tuple(255 * mean for mean in model.transform.image_mean))
    network = _TwoStages(model, tuple(recipe.generator.strides)) if recipe.box_head else _OneStage(model)
    first_id = 1 if recipe.head.softmax or recipe.box_head else 0
    return Trained(recipe, network, pixels, "torchvision", _coco_names(recipe, first_id), first_id)


def _coco_names(recipe: Recipe, first_id: int) -> tuple[str, ...]:
    """Return COCO's names if the model has its 91 ids. A torchvision model records no names itself."""
    from torchvision.models.detection import SSD300_VGG16_Weights

    names = SSD300_VGG16_Weights.COCO_V1.meta["categories"][first_id:]
    return tuple(names) if len(names) == recipe.num_classes else ()


class _OneStage(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def features(self, images: Tensor) -> dict[str, Tensor]:
        transform = self.model.transform
        mean, std = (
            images.new_tensor(one)[:, None, None] for one in (transform.image_mean, transform.image_std)
        )
        features = self.model.backbone((images - mean) / std)
        return {"0": features} if isinstance(features, Tensor) else features

    def forward(self, images: Tensor) -> Predictions:
        levels = list(self.features(images).values())
        outputs = self.model.head(levels)
        sizes = [(level.shape[2], level.shape[3]) for level in levels]
        per_cell = self.model.anchor_generator.num_anchors_per_location()

        def as_maps(flat: Tensor) -> list[Tensor]:
            counts = [rows * columns * n for (rows, columns), n in zip(sizes, per_cell, strict=True)]
            pieces = flat.split(counts, dim=1)
            return [
                piece.reshape(piece.shape[0], *size, n * flat.shape[2]).permute(0, 3, 1, 2)
                for piece, size, n in zip(pieces, sizes, per_cell, strict=True)
            ]

        centerness = as_maps(outputs["bbox_ctrness"]) if "bbox_ctrness" in outputs else None
        logits = as_maps(outputs["cls_logits"])
        deltas = as_maps(outputs["bbox_regression"])
        return Predictions.from_maps(logits, deltas, objectness=centerness)


class _TwoStages(_OneStage):
    def __init__(self, model: Any, strides: tuple[int, ...]) -> None:
        super().__init__(model)
        pool = model.roi_heads.box_roi_pool
        # It pools from the finest maps, and may name more of them than the backbone has.
        blank = next(model.parameters()).new_zeros(1, 3, 128, 128)
        pooled = strides[: len(self._pooled(self.features(blank)))]
        cells = pool.canonical_scale / 2**pool.canonical_level
        self.pooling = Pooling(pooled, cells, pool.output_size[0], pool.sampling_ratio, aligned=False)

    def first_stage(self, images: Tensor) -> tuple[list[Tensor], Predictions]:
        features = self.features(images)
        return self._pooled(features), Predictions.from_maps(*self.model.rpn.head(list(features.values())))

    def classify(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        heads = self.model.roi_heads
        return heads.box_predictor(heads.box_head(pooled))

    def _pooled(self, features: dict[str, Tensor]) -> list[Tensor]:
        wanted = self.model.roi_heads.box_roi_pool.featmap_names
        return [level for name, level in features.items() if name in wanted]
