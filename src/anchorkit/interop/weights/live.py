"""A live torchvision or Ultralytics model's network, behind the interface that a recipe reads."""

import copy
from typing import Any

from torch import Tensor, nn

from anchorkit.errors import AnchorkitError
from anchorkit.interop.patching.models import network_from_model, recipe_from_model, refuse_report, unpatch
from anchorkit.interop.weights.graph import require_whole_cells
from anchorkit.interop.weights.pooling import Pooling
from anchorkit.interop.weights.trained import Pixels, Trained, yolo_pixels
from anchorkit.predictions import Predictions
from anchorkit.recipes.presets import preset


def load(model: nn.Module) -> Trained:
    """Return a float32 copy of the model. The model itself is left as it was."""
    refuse_report(model)
    if own := next((module for module in model.modules() if "yaml" in vars(module)), None):
        return _from_ultralytics(_copy(own), getattr(model, "overrides", {}).get("imgsz"))
    recipe = recipe_from_model(model)
    if recipe.framework != "torchvision":
        raise AnchorkitError(
            f"load_model runs live torchvision and Ultralytics models, and this is {recipe.framework}'s. "
            "audit, fit and patch take it as it is."
        )
    own = _copy(
        next(
            module
            for module in model.modules()
            if hasattr(module, "transform") and hasattr(module, "backbone")
        )
    )
    # It pads with zeros after normalising, which is the mean colour.
    pixels = Pixels("torch", fill=tuple(255 * mean for mean in own.transform.image_mean))
    network = _TorchvisionRCNN(own, tuple(recipe.generator.strides)) if recipe.box_head else _Torchvision(own)
    return Trained(
        recipe,
        network,
        pixels,
        "torchvision",
        first_id=int(recipe.head.softmax or recipe.box_head is not None),
    )


def _from_ultralytics(model: Any, image_size: Any) -> Trained:
    head = model.model[-1]
    needs_no_nms = bool(getattr(head, "end2end", False))
    if needs_no_nms and head.cv2 is None:  # Fusing for inference has removed the one-to-many head.
        head.cv2, head.cv3 = head.one2one_cv2, head.one2one_cv3
    recipe, usual = recipe_from_model(model), preset("yolov8")
    if not needs_no_nms:  # Of two heads, Ultralytics predicts with the one that it is set to.
        recipe = recipe.replace(one_to_one=None, selector=usual.selector, nms=usual.nms)
    if image_size:
        recipe = recipe.replace(
            image_size=image_size if isinstance(image_size, int) else (image_size[0], image_size[-1])
        )
    return Trained(
        recipe,
        _Ultralytics(model, needs_no_nms),
        yolo_pixels(recipe),
        "ultralytics",
        network_from_model(model)[1],
    )


def _copy(module: nn.Module) -> Any:
    twin = copy.deepcopy(module)
    unpatch(twin)
    return twin.float().eval()


class _Ultralytics(nn.Module):
    def __init__(self, model: Any, two_heads: bool) -> None:
        super().__init__()
        self.model, self.two_heads, self.stride = model, two_heads, int(model.stride.max())

    def forward(self, images: Tensor) -> Predictions:
        from anchorkit.interop.patching.ultralytics.loss import HEADS, read_outputs

        head = self.model.model[-1]
        require_whole_cells(images, self.stride)
        head.training = True  # The head alone, and not its layers: it then decodes nothing.
        outputs = self.model(images.mean(1, keepdim=True) if self.model.yaml.get("channels") == 1 else images)
        parts = [outputs[name] for name in HEADS] if self.two_heads else [outputs]
        first, *second = (read_outputs(part, head.nc, head.reg_max).predictions for part in parts)
        first.one_to_one = second[0] if second else None
        return first


class _Torchvision(nn.Module):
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
            pieces = flat.split(
                [rows * columns * n for (rows, columns), n in zip(sizes, per_cell, strict=True)], 1
            )
            return [
                piece.reshape(piece.shape[0], *size, n * flat.shape[2]).permute(0, 3, 1, 2)
                for piece, size, n in zip(pieces, sizes, per_cell, strict=True)
            ]

        centerness = as_maps(outputs["bbox_ctrness"]) if "bbox_ctrness" in outputs else None
        logits, deltas = as_maps(outputs["cls_logits"]), as_maps(outputs["bbox_regression"])
        return Predictions.from_maps(logits, deltas, objectness=centerness)


class _TorchvisionRCNN(_Torchvision):
    def __init__(self, model: Any, strides: tuple[int, ...]) -> None:
        super().__init__(model)
        pool = model.roi_heads.box_roi_pool
        # Its maps are the finest ones, though it may name more than the backbone has.
        pooled = strides[
            : len(self._pooled(self.features(next(model.parameters()).new_zeros(1, 3, 128, 128))))
        ]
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
