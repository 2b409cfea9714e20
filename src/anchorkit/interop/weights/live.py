"""Copying a live torchvision or Ultralytics model, so that it can be used like a loaded one."""

import copy
from typing import Any

from torch import nn

from anchorkit.errors import AnchorkitError
from anchorkit.interop.patching.models import recipe_from_model, refuse_report, unpatch
from anchorkit.interop.weights import torchvision, ultralytics
from anchorkit.interop.weights.trained import Trained

_OTHER_MODELS = "To run any other model, give load_model a function that calls it, and its `names`."


def load(model: nn.Module) -> Trained:
    """Return a float32 copy of the model. The model itself is left as it was."""
    refuse_report(model)
    try:
        return _load(model)
    except AnchorkitError as error:
        raise AnchorkitError(f"{error} {_OTHER_MODELS}") from None


def _load(model: nn.Module) -> Trained:
    for module in model.modules():
        if "yaml" in vars(module):
            return ultralytics.from_live(_copy(module), vars(model).get("overrides", {}))
    recipe = recipe_from_model(model)
    if recipe.framework != "torchvision":
        raise AnchorkitError(
            f"load_model runs live torchvision and Ultralytics models, and this is {recipe.framework}'s. "
            "audit, fit and patch take it as it is."
        )
    detector = next(one for one in model.modules() if hasattr(one, "transform") and hasattr(one, "backbone"))
    return torchvision.from_live(_copy(detector), recipe)


def _copy(module: nn.Module) -> Any:
    copied = copy.deepcopy(module)
    unpatch(copied)
    return copied.float().eval()
