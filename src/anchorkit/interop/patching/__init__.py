"""Run an existing torchvision, detectron2, Ultralytics or YOLOX model on anchorkit's kernels."""

from anchorkit.interop.patching.models import account, patch, recipe_from_model, unpatch

__all__ = ["account", "patch", "recipe_from_model", "unpatch"]
