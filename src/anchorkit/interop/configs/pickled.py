"""Reads YOLOv5's and Ultralytics' .pt files, which are pickled models, without running any of their code.

PyTorch's restricted unpickler reads them, with an inert record in place of every class that they name.
"""

import os
import pickle
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from anchorkit.errors import AnchorkitError
from anchorkit.limits import MAX_WEIGHTS_BYTES

_RECONSTRUCTOR = "copyreg._reconstructor"  # A patched model is pickled as a call of this with its class.
# What those trainers put in a checkpoint. Any other name is refused, though a record of it would do no harm.
_EXPECTED = (
    *("models.", "utils.", "yolov5.", "ultralytics.", "torch.nn.modules.", "torch.nn.functional."),
    *("torchvision.models.", "torchvision.ops.", "torchvision.transforms."),
    *("numpy.", "pathlib.", "argparse.Namespace", "types.SimpleNamespace", "builtins.getattr"),
    *("builtins.slice", "builtins.range", "__builtin__.getattr", "builtins.object", _RECONSTRUCTOR),
)


class PickledObject:
    """Holds what was pickled of one object.

    Attributes:
        origin: the full name of its class, or of the function that would have made it.
        kind: the last part of that name.
        arguments: what that class or function would have been called with.
    """

    origin: ClassVar[str]
    kind: ClassVar[str]
    arguments: tuple[Any, ...]

    def __new__(cls, *arguments: Any, **_: Any) -> "PickledObject":
        if cls.origin == _RECONSTRUCTOR:
            return PickledObject.__new__(arguments[0])
        record = super().__new__(cls)
        record.arguments = arguments
        return record

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def get(self, name: str, default: Any = None) -> Any:
        """Return an attribute, which for a module may be a child, a parameter or a buffer."""
        own = self.attributes
        for table in (own, *(own.get(key) for key in ("_modules", "_parameters", "_buffers"))):
            if isinstance(table, dict) and name in table:
                return table[name]
        return default

    def __getitem__(self, name: str) -> Any:
        if (value := self.get(name)) is None:
            raise AnchorkitError(f"its {self.kind} has no {name!r}, so it is not the layer of that name")
        return value

    @property
    def children(self) -> dict[str, "PickledObject"]:
        """Return a module's child modules, by name."""
        return {
            name: child
            for name, child in self.get("_modules", {}).items()
            if isinstance(child, PickledObject)
        }

    @property
    def attributes(self) -> dict[str, Any]:
        """Return the object's `__dict__`, as it was pickled."""
        state = vars(self).get("state")
        return state if isinstance(state, dict) else {}


def is_checkpoint(path: Path) -> bool:
    """Return whether the file is named as a PyTorch checkpoint is."""
    return path.suffix.lower() in (".pt", ".pth")


def checkpoint_in(folder: Path) -> Path | None:
    """Return the best checkpoint of an Ultralytics or YOLOv5 run folder, or else its last one, or None."""
    places = [folder / "weights", folder] if folder.name == "weights" else [folder / "weights"]
    files = (place / name for place in places for name in ("best.pt", "last.pt"))
    return next(filter(os.path.isfile, files), None)


def pickled_names(path: Path) -> list[str]:
    """Return the full names of the classes and functions that a checkpoint needs, besides tensors'."""
    with _unpickling(path):
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))


def read_content(path: Path) -> dict[str, Any]:
    """Return everything that a checkpoint holds, with a `PickledObject` for each object."""
    with _unpickling(path), zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_WEIGHTS_BYTES:
            raise AnchorkitError(f"{path}: is past the limit of {MAX_WEIGHTS_BYTES // 2**30} GiB.")
        # torch.load does not look at the checksums, and torch.save can be told to leave them out.
        if any(entry.CRC for entry in archive.infolist()) and (damaged := archive.testzip()):
            raise AnchorkitError(f"{path}: is damaged ({damaged!r:.80} fails its checksum). Copy it again.")
    names = pickled_names(path)
    if foreign := [name for name in names if not name.startswith(_EXPECTED)]:
        raise needs_code(path, foreign[0])
    records = [
        (type("PickledObject", (PickledObject,), {"origin": name, "kind": name.rpartition(".")[2]}), name)
        for name in names
    ]
    with _unpickling(path), warnings.catch_warnings(action="ignore"):
        torch.serialization.add_safe_globals(list(records))
        content = torch.load(path, map_location="cpu", weights_only=True)
    return content if isinstance(content, dict) else {"model": content}


def read_checkpoint(path: Path) -> tuple[PickledObject, dict[str, Any]]:
    """Return the model, or its moving average if the file has one, and the arguments of its training."""
    content = read_content(path)
    settings = content.get("train_args") or content.get("opt")
    return model_of(content, path), settings if isinstance(settings, dict) else {}


def model_of(content: dict[str, Any], path: Path) -> PickledObject:
    """Return the model that its trainer would load: the moving average, if the checkpoint has one."""
    model = content.get("model") if content.get("ema") is None else content["ema"]
    if not isinstance(model, PickledObject) or not isinstance(model.get("model"), PickledObject):
        raise AnchorkitError(
            f"{path}: holds no YOLOv5 or Ultralytics model. If it is a state dict, load it into its model "
            "and pass that to anchorkit.load_model."
        )
    return model


def needs_code(path: Path, name: str) -> AnchorkitError:
    """Return the error for a checkpoint that names a class or function which is not known to be harmless."""
    return AnchorkitError(
        f"{path}: needs {name!r:.80} to load, and anchorkit runs no code from a file. If you trust it, load "
        "it yourself in Python and give anchorkit the model."
    )


@contextmanager
def _unpickling(path: Path) -> Iterator[None]:
    """Set aside the classes that others have told PyTorch to trust, and explain a failure to read."""
    trusted = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        yield
    except AnchorkitError:
        raise
    except pickle.UnpicklingError:
        raise AnchorkitError(
            f"{path}: cannot be read without running its code, which anchorkit never does."
        ) from None
    except OSError as error:
        raise AnchorkitError(f"{path}: cannot be read ({error.strerror}). Check the file.") from None
    except Exception:  # A damaged archive or pickle can raise nearly anything.
        raise AnchorkitError(
            f"{path}: is cut short, or is not a PyTorch checkpoint. Copy it again."
        ) from None
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(trusted)


def head_of(model: PickledObject) -> PickledObject:
    """Return a model's last layer, provided that it has strides, as a detection head does."""
    head = next(reversed(model["model"].children.values()), None)
    if head is None or not isinstance(head.get("stride"), Tensor):
        raise AnchorkitError(f"ends in {head and head.kind}, which detects nothing. Give a detector.")
    return head


def names_of(model: PickledObject) -> tuple[str, ...]:
    """Return a model's class names, in the order of its outputs."""
    names = model.get("names", ())
    return tuple(map(str, names.values() if isinstance(names, dict) else names))
