"""Reads the recipe of a YOLOv5, YOLOv7 or Ultralytics checkpoint, with the anchors that AutoAnchor chose."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anchorkit.errors import AnchorkitError
from anchorkit.interop.configs.pickled import PickledObject, head_of
from anchorkit.interop.configs.ultralytics.network import ModelYaml
from anchorkit.interop.configs.ultralytics.read import check_head, with_points
from anchorkit.interop.configs.ultralytics.safety import check_config
from anchorkit.interop.configs.yolov5.read import OTA_NOTE, YOLOV7_HEADS, with_levels
from anchorkit.recipes.recipe import Recipe


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Put the file's name on an error. A checkpoint can hold anything, so a wrong type is an error too."""
    try:
        yield
    except AnchorkitError as error:
        message = str(error).removeprefix(f"{path}: ").rstrip(".")
        raise AnchorkitError(f"{path}: {message}.") from None
    except (TypeError, ValueError, AttributeError, LookupError, RuntimeError, StopIteration) as error:
        cause = str(error).partition("\n")[0][:120]
        raise AnchorkitError(f"{path}: is not laid out as YOLO's checkpoints are ({cause}).") from None


def to_recipe(model: PickledObject, settings: dict[str, Any], path: Path) -> Recipe:
    """Return the recipe of a pickled model, at the input size that its training `settings` give."""
    head = head_of(model)
    strides = [int(stride) for stride in head["stride"].tolist()]
    if has_anchor_boxes(head):
        rows = head["anchors"].float() * head["stride"].float()[:, None, None]
        recipe = with_levels(rows.tolist(), strides)
        if isinstance(hyp := model.get("hyp"), dict) and "anchor_t" in hyp:
            recipe = recipe.replace(max_side_ratio=hyp["anchor_t"])
        if head.kind.lower() in YOLOV7_HEADS:
            warnings.warn(f"{path}: {OTA_NOTE}", stacklevel=3)
    else:
        check_head(head.kind)
        check_config(model.get("yaml", {}))
        recipe = with_points(head.kind, strides, head["reg_max"], "one2one_cv2" in head.children)

    size = settings.get("imgsz") or settings.get("img_size")
    if size is None:
        warnings.warn(f"{path}: holds no input size, so the recipe takes 640.", stacklevel=3)
    side = max(size) if isinstance(size, list | tuple) else size or 640
    multiple = max(32, *strides)  # Both trainers round the size up to a multiple of this.
    return recipe.replace(name=path.stem, num_classes=head["nc"], image_size=-(-side // multiple) * multiple)


def network_of(model: PickledObject) -> ModelYaml | None:
    """Return the YAML that an Ultralytics model was built from, or None for YOLOv5's and YOLOv7's."""
    head = head_of(model)
    if has_anchor_boxes(head):
        return None
    return ModelYaml(dict(model["yaml"]), tuple(int(stride) for stride in head["stride"].tolist()))


def has_anchor_boxes(head: PickledObject) -> bool:
    """Return whether a head is YOLOv5's or YOLOv7's, and not Ultralytics' with its anchor points."""
    return head.get("na") is not None
