"""Chooses which of a checkpoint's training arguments carry over to further training."""

from collections.abc import Mapping
from typing import Any

from anchorkit.interop.configs.ultralytics.network import NOTE_KEY
from anchorkit.interop.ultralytics.checkpoint import Checkpoint

# These describe the earlier run or its machine. `pretrained=False` would even discard the weights.
_OF_THE_RUN = frozenset({"pretrained", "resume", "exist_ok", "time", "device", "half", "int8", "quantize"})
# Text is dropped unless it is one of these choices, because other text can name a file to load or write.
_CHOICES = frozenset({"optimizer", "copy_paste_mode", "auto_augment", "cache"})


def reusable_arguments(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the checkpoint's training arguments that differ from the installed Ultralytics' defaults.

    Only numbers, switches and a few named choices are kept. So none names a file, a folder or a device, and
    `data` and `model` are the caller's to give.
    """
    from ultralytics.utils import DEFAULT_CFG_DICT

    return {
        key: value
        for key, value in checkpoint.train_args.items()
        if key in DEFAULT_CFG_DICT.keys() - _OF_THE_RUN
        and value != DEFAULT_CFG_DICT[key]
        and _is_plain(key, value)
    }


def ignored_classes(yaml: Mapping[str, Any]) -> list[str]:
    """Return the classes that a patched run treated as ignore regions, from its checkpoint's YAML."""
    match yaml.get(NOTE_KEY):
        case {"resume": {"ignore": list(names)}}:
            return list(map(str, names))
    return []


def _is_plain(key: str, value: Any) -> bool:
    if isinstance(value, str):
        return key in _CHOICES and value.isidentifier()
    numbers = value if isinstance(value, list | tuple) else [value]
    return all(isinstance(number, int | float) for number in numbers)
