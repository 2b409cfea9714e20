"""YOLOv5's and Ultralytics' .pt files, which are pickled models, read without running any of their code.

PyTorch's restricted unpickler reads them. Every class that they name is replaced by an inert record.
"""

import pickle
import warnings
import zipfile
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_WEIGHTS_BYTES

# What those trainers put in a checkpoint. Any other name is refused, though a record of it would do no harm.
_EXPECTED = (
    *("models.", "utils.", "yolov5.", "ultralytics.", "torch.nn.modules.", "torch.nn.functional."),
    *("numpy.", "pathlib.", "argparse.Namespace", "types.SimpleNamespace", "builtins.getattr"),
    *("builtins.slice", "builtins.range", "__builtin__.getattr"),
)


class Record:
    """What was pickled of one object: its class's name, and its attributes."""

    kind: ClassVar[str]

    def __new__(cls, *_: Any, **__: Any) -> "Record":
        return super().__new__(cls)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def get(self, name: str, default: Any = None) -> Any:
        """Return an attribute, which for a module may be a child, a parameter or a buffer."""
        own = self._table()
        for table in (own, *(own.get(key) for key in ("_modules", "_parameters", "_buffers"))):
            if isinstance(table, dict) and name in table:
                return table[name]
        return default

    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise AnchorkitError(f"its {self.kind} has no {name!r}, so it is not the layer of that name")
        return value

    @property
    def children(self) -> dict[str, "Record"]:
        return {name: child for name, child in self.get("_modules", {}).items() if isinstance(child, Record)}

    def _table(self) -> dict[str, Any]:
        state = vars(self).get("state")
        return state if isinstance(state, dict) else {}


def is_checkpoint(path: Path) -> bool:
    return path.suffix.lower() in (".pt", ".pth")


def read_checkpoint(path: Path) -> tuple[Record, dict[str, Any]]:
    """Return the model, averaged if the file has that, and the settings that it was trained with."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(entry.file_size for entry in archive.infolist()) > MAX_WEIGHTS_BYTES:
                raise AnchorkitError(f"{path}: is past the limit of {MAX_WEIGHTS_BYTES // 2**30} GiB.")
        names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        if foreign := sorted(name for name in names if not name.startswith(_EXPECTED)):
            raise AnchorkitError(
                f"{path}: needs {foreign[0]!r:.80} to load, and anchorkit runs no code from a file. If you "
                "trust it, load it yourself and pass the model to anchorkit.load_model."
            )
        records = [(type("Record", (Record,), {"kind": name.rpartition(".")[2]}), name) for name in names]
        with torch.serialization.safe_globals(list(records)), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except AnchorkitError:
        raise
    except pickle.UnpicklingError:
        raise AnchorkitError(
            f"{path}: cannot be read without running its code, which anchorkit never does."
        ) from None
    except Exception:  # A damaged archive or pickle can raise nearly anything.
        raise AnchorkitError(f"{path}: is cut short, or is no PyTorch checkpoint. Copy it again.") from None

    content = content if isinstance(content, dict) else {"model": content}
    model = content.get("ema") or content.get("model")
    if not isinstance(model, Record) or not isinstance(model.get("model"), Record):
        raise AnchorkitError(
            f"{path}: holds no YOLOv5 or Ultralytics model. If it is a state dict, load it into its model "
            "and pass that to anchorkit.load_model."
        )
    settings = content.get("train_args") or content.get("opt")
    return model, settings if isinstance(settings, dict) else {}


def head_of(model: Record) -> Record:
    """Return the last layer, if it has strides as a detector's does."""
    head = next(reversed(model["model"].children.values()), None)
    if head is None or not isinstance(head.get("stride"), Tensor):
        raise AnchorkitError(f"ends in {head and head.kind}, which detects nothing. Give a detector.")
    return head


def names_of(model: Record) -> tuple[str, ...]:
    names = model.get("names", ())
    return tuple(map(str, names.values() if isinstance(names, dict) else names))
