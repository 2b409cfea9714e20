"""The arguments of a fine-tuning run: those that the model was trained with, and then the user's."""

import dataclasses
from typing import Any

from anchorkit.errors import AnchorkitError, suggest
from anchorkit.interop.ultralytics.arguments import ignored_classes, reusable_arguments
from anchorkit.interop.ultralytics.checkpoint import Checkpoint
from anchorkit.settings import Settings
from anchorkit.text import option

FIXED = {
    "patience": 0,  # Every arm trains equally long.
    "val": False,  # Every arm is scored by anchorkit's eval instead.
    "plots": False,
    "save": True,
    "save_period": -1,
}
"""What every run takes, whatever the model was trained with."""

MACHINE_ARGUMENTS = ("workers", "cache", "verbose")
"""These change only the speed or the log, so a comparison can continue with other values."""

# The comparison decides these for each run.
_PER_RUN = frozenset(
    {
        "model",
        "data",
        "task",
        "mode",
        "cfg",
        "project",
        "name",
        "exist_ok",
        "save_dir",
        "resume",
        "pretrained",
    }
    | {"device", "seed", "imgsz", "time", "split"}
)
_OF_THE_PATCH = frozenset({"steer", "ignore"})
_SAME_MEANING = {
    "epochs": "epochs",
    "batch_size": "batch",
    "learning_rate": "lr0",
    "weight_decay": "weight_decay",
    "mosaic": "mosaic",
    "rotation": "degrees",
    "optimizer": "optimizer",
}
_FLIPS = {"none": (0.0, 0.0), "horizontal": (0.5, 0.0), "both": (0.5, 0.5)}
_OPTIMIZERS = ("auto", "sgd", "musgd", "adam", "adamax", "adamw", "nadam", "radam", "rmsprop")

OWN_SETTINGS = frozenset(field.name for field in dataclasses.fields(Settings)) - {
    *_SAME_MEANING,
    "flip",
    "precision",
    "max_detections",
}
"""The settings of anchorkit's trainer that Ultralytics' has no counterpart for."""


def training_arguments(checkpoint: Checkpoint, given: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments for Ultralytics' trainer, other than those that differ from run to run.

    Args:
        given: Ultralytics' arguments, or settings of anchorkit's trainer that have a counterpart.
    """
    from ultralytics.cfg import get_cfg
    from ultralytics.utils import DEFAULT_CFG_DICT

    added = _translated(given)
    known = DEFAULT_CFG_DICT.keys() | _OF_THE_PATCH
    for name in added:
        if name in _PER_RUN or name in FIXED:
            raise AnchorkitError(
                f"A comparison sets Ultralytics' {name} itself, for every run. Leave it out."
            )
        if name not in known:
            raise AnchorkitError(
                f"Ultralytics' trainer has no argument {name!r:.60}, and of the recipe only the levels and "
                f"the input size can change. {suggest(name, [*known, 'finer_level', 'coarser_level'])}"
            )

    stored = {name: value for name, value in reusable_arguments(checkpoint).items() if name not in _PER_RUN}
    arguments = stored | added | FIXED
    if ignored := arguments.pop("ignore", ignored_classes(checkpoint.model.yaml)):
        arguments["ignore"] = [
            str(name) for name in (ignored if isinstance(ignored, list | tuple) else [ignored])
        ]
    optimizer = str(arguments.get("optimizer", "auto")).lower()
    if optimizer not in _OPTIMIZERS:
        raise AnchorkitError(
            f"Ultralytics has no optimizer {optimizer!r:.60}. {suggest(optimizer, _OPTIMIZERS)}"
        )
    if optimizer == "auto" and added.keys() & {"lr0", "momentum"}:
        # "auto" would ignore them. This is what it chooses for short runs.
        arguments |= {"optimizer": "AdamW", "warmup_bias_lr": added.get("warmup_bias_lr", 0.0)}
    try:
        get_cfg(overrides={name: value for name, value in arguments.items() if name not in _OF_THE_PATCH})
    except (TypeError, ValueError) as error:
        raise AnchorkitError(f"Ultralytics refuses an argument: {error}") from None
    return arguments


def _translated(given: dict[str, Any]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for name, value in given.items():
        if name in OWN_SETTINGS and name not in FIXED:
            raise AnchorkitError(
                f"{option(name)} is for anchorkit's trainer, and this model is fine-tuned in Ultralytics'. "
                "Leave it out."
            )
        if name == "flip" and value in _FLIPS:
            arguments["fliplr"], arguments["flipud"] = _FLIPS[value]
        elif name == "precision" and value in ("auto", "float16", "bfloat16", "float32"):
            arguments["amp"] = "bf16" if value == "bfloat16" else value != "float32"
        else:
            arguments[_SAME_MEANING.get(name, name)] = value
    return arguments
