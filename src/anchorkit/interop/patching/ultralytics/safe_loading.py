"""Make Ultralytics load checkpoints through anchorkit's loader, which runs none of their code.

Ultralytics unpickles files in many places, which differ between releases. All of them end in `torch.load`,
so that is what is replaced. Only `anchorkit yolo` does this, as its process is its own.
"""

import contextlib
import functools
import os
import pickle
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from ultralytics.nn import tasks

from anchorkit.errors import AnchorkitError
from anchorkit.interop.configs.checkpoint import reading
from anchorkit.interop.configs.pickled import PickledObject, pickled_names, read_content
from anchorkit.interop.configs.ultralytics.safety import check_config
from anchorkit.interop.patching.swap import shadowed
from anchorkit.interop.ultralytics.unpickle import Reviver

_Version = tuple[Path, int, int]  # a file's path, time of last change and size

_own_files: set[_Version] = set()


@contextlib.contextmanager
def safe_loading() -> Iterator[None]:
    """Within the block, refuse any checkpoint or model YAML that would run code of its own."""
    with (
        shadowed(torch, "load", functools.partial(_load, torch.load)),
        shadowed(tasks, "parse_model", functools.partial(_parse_model, tasks.parse_model)),
    ):
        yield


def is_loading_safely() -> bool:
    """Tell whether this process is within `safe_loading`."""
    return isinstance(torch.load, functools.partial) and torch.load.func is _load


@contextlib.contextmanager
def writing_own(*paths: Path) -> Iterator[None]:
    """Trust those of the files that the block writes. They then load exactly as they were saved."""
    before = set(map(_version, filter(Path.exists, paths)))
    yield
    _own_files.update(set(map(_version, filter(Path.exists, paths))) - before)


def _load(stock_load: Callable[..., Any], file: Any, *arguments: Any, **keywords: Any) -> Any:
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    if keywords.get("weights_only") or name is None or _version(Path(name)) in _own_files:
        return stock_load(file, *arguments, **keywords)
    path = Path(name)
    if zipfile.is_zipfile(path) and pickled_names(path):
        return _revived(path)
    try:
        return stock_load(file, *arguments, **keywords | {"weights_only": True})
    except pickle.UnpicklingError:
        raise AnchorkitError(f"{path}: is damaged, or cannot be read without running its code.") from None


def _revived(path: Path) -> dict[str, Any]:
    """Return all that a checkpoint holds, the optimiser's state included, with its models rebuilt."""
    content = {}
    reviver = Reviver(path)
    stored = read_content(path)
    with reading(path):
        for key, value in stored.items():
            if key in ("model", "ema") and isinstance(value, PickledObject):
                if value.kind == "ClassificationModel":
                    raise AnchorkitError("it is a classifier, which has no anchors. Use yolo itself for it.")
                content[key] = reviver.model(value, tasks.BaseModel)
                check_config(content[key].yaml, vars(tasks))
            else:
                content[key] = reviver.value(value)
        # Ultralytics would fetch a dataset that the file names by its address, and run its download script.
        arguments = content.get("train_args") or {}
        content["train_args"] = {key: value for key, value in arguments.items() if "://" not in str(value)}
    return content


def _parse_model(
    stock_parse: Callable[..., Any], config: dict[str, Any], *arguments: Any, **keywords: Any
) -> Any:
    with reading(Path(str(config.get("yaml_file", "The model's YAML")))):
        check_config(config, vars(tasks))
    return stock_parse(config, *arguments, **keywords)


def _version(path: Path) -> _Version:
    status = path.stat()
    return path.resolve(), status.st_ctime_ns, status.st_size
