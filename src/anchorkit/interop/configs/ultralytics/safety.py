"""Checks that Ultralytics would run no code of a model YAML's own in building it.

Ultralytics evaluates `activation` as Python, and calls whatever a layer's name finds among its own globals.
"""

import ast
import re
from collections.abc import Mapping
from typing import Any

from torch import nn

from anchorkit.errors import AnchorkitError
from anchorkit.interop.configs.layers import is_known_module
from anchorkit.interop.configs.ultralytics.installed import import_tasks

_CLASS_NAME = re.compile(r"[A-Za-z]\w*")
_USUAL_HEADS = "Detect", "v10Detect", "OBB", "Segment", "Pose"
# Modules of Ultralytics' that hold whole models, whose constructors open files.
_NOT_LAYERS = ("tasks", "autobackend", "backends", "text_model", "distill_model")


def is_layer(found: object) -> bool:
    """Return whether this is the class of a layer from PyTorch, torchvision or Ultralytics."""
    if not isinstance(found, type) or not issubclass(found, nn.Module):
        return False
    module = f"{found.__module__}."
    if module.startswith("ultralytics.nn."):
        return module.split(".")[2] not in _NOT_LAYERS
    return module.startswith(("torch.nn.modules.", "torchvision.models.", "torchvision.ops."))


def check_config(config: Mapping[str, Any], namespace: Mapping[str, object] | None = None) -> None:
    """Refuse a model YAML whose activation or layers are anything but layers.

    Args:
        namespace: where Ultralytics looks up a layer's name. A name that is absent there cannot be called. By
            default it is the installed Ultralytics', which is imported only for a name that we do not know.
    """
    if (activation := config.get("activation")) and not _is_plain_activation(activation):
        raise AnchorkitError(
            f"its activation is {activation!r:.80}, which Ultralytics would run as code. Only a layer of "
            "PyTorch's with plain arguments is accepted, such as nn.LeakyReLU(0.1)."
        )
    for number, (_, _, name, _) in enumerate([*config.get("backbone", ()), *config.get("head", ())]):
        if not _names_a_layer(name, namespace):
            raise AnchorkitError(
                f"its layer {number} is {name!r:.80}, which is not a layer. Ultralytics would run it as code."
            )


def _names_a_layer(name: object, namespace: Mapping[str, object] | None) -> bool:
    if not isinstance(name, str):
        return False
    package, _, last = name.rpartition(".")
    if package in ("nn", "torch.nn"):
        return is_layer(vars(nn).get(last))
    if package == "torchvision.ops":
        from torchvision import ops

        return is_layer(vars(ops).get(last))
    if not _CLASS_NAME.fullmatch(name):
        return False
    if namespace is None:
        namespace = {} if name in _USUAL_HEADS or is_known_module(name) else _installed_names()
    if name not in namespace:
        return True
    found = namespace[name]
    # A layer of the user's own counts if they have added it to Ultralytics, as its guides describe.
    is_module = isinstance(found, type) and issubclass(found, nn.Module)
    return is_layer(found) or (is_module and not found.__module__.startswith("ultralytics."))


def _installed_names() -> Mapping[str, object]:
    try:
        return vars(import_tasks())
    except ImportError:
        return {}


def _is_plain_activation(text: Any) -> bool:
    try:
        call = ast.parse(text.strip(), mode="eval").body
        if not isinstance(call, ast.Call):
            return False
        for argument in (*call.args, *(keyword.value for keyword in call.keywords)):
            ast.literal_eval(argument)
        package, _, name = ast.unparse(call.func).rpartition(".")
    except (AttributeError, SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return False
    return package in ("nn", "torch.nn") and is_layer(vars(nn).get(name))
