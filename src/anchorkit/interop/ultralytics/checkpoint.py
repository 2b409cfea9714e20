"""Loads and saves Ultralytics' checkpoints. Ultralytics itself is imported only when a model is loaded."""

import copy
import io
import re
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath
from anchorkit.interop.configs.checkpoint import reading
from anchorkit.interop.configs.pickled import (
    checkpoint_in,
    is_checkpoint,
    model_of,
    pickled_names,
    read_content,
)
from anchorkit.interop.configs.ultralytics import installed
from anchorkit.interop.configs.ultralytics.network import network_name
from anchorkit.interop.configs.ultralytics.safety import check_config
from anchorkit.interop.ultralytics.unpickle import Reviver
from anchorkit.outputs import CHECKPOINT_SIGNATURE, write_output

_PROVENANCE = ("date", "version", "license", "docs")


@dataclass(frozen=True)
class Checkpoint:
    """Holds a trained Ultralytics model and what its file says about it.

    Attributes:
        model: Ultralytics' own `DetectionModel` or a relative, in float32 and eval mode, on the CPU.
        train_args: the arguments that it was trained with, as plain data. They come from the file, so pass
            on only those that `reusable_arguments` returns: others name files that the trainer would load.
        path: the file that it was loaded from.
        dtype: the precision in which that file stores the weights.
        provenance: the file's date, Ultralytics version and licence.
    """

    model: Any
    train_args: dict[str, Any]
    path: Path
    dtype: torch.dtype = torch.float32
    provenance: dict[str, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """Return the network's name, such as YOLO11n, which is that of the YAML it was built from."""
        name = network_name(self.model.yaml)
        return "YOLO" if name == "ultralytics" else re.sub(r"^yolo", "YOLO", name)

    @property
    def strides(self) -> tuple[int, ...]:
        """Return the strides of the levels that it detects on, finest first."""
        return tuple(sorted(int(stride) for stride in self.model.stride))


def find_checkpoint(source: StrPath) -> Path | None:
    """Return the file of an Ultralytics .pt or run folder, or None if `source` is anything else.

    This works where Ultralytics is not installed.
    """
    path = checkpoint_in(Path(source)) or Path(source)
    if not is_checkpoint(path) or not path.is_file():
        return None
    return path if any(name.startswith("ultralytics.nn.tasks.") for name in pickled_names(path)) else None


def load_checkpoint(source: StrPath) -> Checkpoint:
    """Load an Ultralytics .pt, or a run folder's best one, without running any code that the file names."""
    path = checkpoint_in(Path(source)) or Path(source)
    content = read_content(path)
    record = model_of(content, path)
    tasks = import_tasks(path)
    from ultralytics.utils import DEFAULT_CFG_DICT

    reviver = Reviver(path)
    with reading(path):
        model = reviver.model(record, tasks.BaseModel)
        check_config(model.yaml, vars(tasks))
        train_args = dict(reviver.value(content.get("train_args") or {}))
        dtype = next(model.parameters()).dtype
        model.args = DEFAULT_CFG_DICT | train_args
        model.task = tasks.guess_model_task(model)
        model.float().eval()
    provenance = {key: content[key] for key in _PROVENANCE if isinstance(content.get(key), str)}
    return Checkpoint(model, train_args, path, dtype, provenance)


def save_checkpoint(checkpoint: Checkpoint, path: StrPath, *, replaceable: bool = True) -> None:
    """Write a checkpoint as Ultralytics writes a finished run's. It loads without anchorkit.

    Args:
        replaceable: whether a later command may write over it. The result of a training is not.
    """
    content = {
        **checkpoint.provenance,
        **dict.fromkeys(("best_fitness", "ema", "updates", "optimizer")),
        "epoch": -1,
        "model": copy.deepcopy(checkpoint.model).to(checkpoint.dtype),
        "train_args": checkpoint.train_args,
    }
    buffer = io.BytesIO()
    torch.save(content, buffer)
    if replaceable:
        with zipfile.ZipFile(buffer, "a") as archive:
            archive.comment = CHECKPOINT_SIGNATURE
    write_output(Path(path), buffer.getvalue(), inputs=[checkpoint.path])


def import_tasks(needed_by: StrPath) -> ModuleType:
    """Return `ultralytics.nn.tasks`, or say in one line what to install."""
    try:
        return installed.import_tasks()
    except ImportError as error:
        if (error.name or "").partition(".")[0] == "ultralytics":
            problem = "Ultralytics is not installed"
        else:
            problem = f"Ultralytics cannot be imported ({error})"
        raise AnchorkitError(
            f"{needed_by}: is an Ultralytics model, and {problem}. Run: pip install ultralytics"
        ) from None
