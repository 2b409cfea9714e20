"""An Ultralytics model, live or from its checkpoint, as a recipe and a network."""

from pathlib import Path
from typing import Any

from torch import Tensor, nn

from anchorkit.interop.configs import load_recipe
from anchorkit.interop.patching.models import recipe_from_model
from anchorkit.interop.ultralytics.checkpoint import load_checkpoint
from anchorkit.interop.weights.graph import require_whole_cells, to_grey
from anchorkit.interop.weights.trained import Trained, yolo_pixels, yolo_stride
from anchorkit.predictions import Predictions
from anchorkit.recipes.presets import preset
from anchorkit.recipes.recipe import Recipe


def load(path: Path) -> Trained:
    """Return the model of a checkpoint, set to the head that `YOLO(path).predict` would use."""
    recipe = load_recipe(path)
    checkpoint = load_checkpoint(path)
    from ultralytics.utils import DEFAULT_CFG_DICT

    # Where `nms` is None by default, predict takes the one-to-many head, whatever training left set.
    if DEFAULT_CFG_DICT.get("nms", False) is None and checkpoint.model.model[-1].cv2 is not None:
        checkpoint.model.end2end = False
    return _trained(checkpoint.model, recipe, checkpoint.train_args)


def from_live(model: Any, arguments: dict[str, Any]) -> Trained:
    """Return a live `DetectionModel`, which this may change, with the arguments of the `YOLO` around it."""
    _restore_fused_head(model.model[-1])
    recipe = recipe_from_model(model)
    if size := arguments.get("imgsz"):
        recipe = recipe.replace(image_size=size if isinstance(size, int) else (size[0], size[-1]))
    return _trained(model, recipe, arguments)


def _trained(model: Any, recipe: Recipe, arguments: dict[str, Any]) -> Trained:
    head = model.model[-1]
    needs_no_nms = bool(getattr(head, "end2end", False))
    _restore_fused_head(head)
    if not needs_no_nms:
        usual = preset("yolov8-obb" if recipe.oriented else "yolov8")
        recipe = recipe.replace(one_to_one=None, selector=usual.selector, nms=usual.nms)
    stride = yolo_stride(recipe)
    height, width = (-(-side // stride) * stride for side in recipe.resize.input_size)
    recipe = recipe.replace(image_size=(height, width))
    names = [model.names[label] for label in range(len(model.names))]
    return Trained(
        recipe,
        _Network(model, stride, needs_no_nms),
        yolo_pixels(recipe),
        "ultralytics",
        tuple(map(str, names)),
        merges_classes=bool(arguments.get("single_cls")) and recipe.num_classes == 1,
    )


def _restore_fused_head(head: Any) -> None:
    """Stand the one-to-one head in for a one-to-many head that fusing for inference has removed."""
    if head.cv2 is None:
        head.cv2 = head.one2one_cv2
        head.cv3 = head.one2one_cv3
        if hasattr(head, "ne"):  # It gives angles too.
            head.cv4 = head.one2one_cv4
        head.end2end = True


class _Network(nn.Module):
    def __init__(self, model: Any, stride: int, one_to_one: bool) -> None:
        super().__init__()
        self.model = model
        self.stride = stride
        self.one_to_one = one_to_one

    def forward(self, images: Tensor) -> Predictions:
        from anchorkit.interop.patching.ultralytics.reading import head_predictions

        require_whole_cells(images, self.stride)
        head = self.model.model[-1]
        head.training = True  # Set on the head and not on its layers, this only skips the decoding.
        outputs = self.model(to_grey(images) if self.model.yaml.get("channels") == 1 else images)
        if not self.one_to_one:
            return head_predictions(outputs, head)
        predictions = head_predictions(outputs["one2many"], head)
        predictions.one_to_one = head_predictions(outputs["one2one"], head)
        return predictions
