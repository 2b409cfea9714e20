"""Run Ultralytics' own command line, with the model that it makes patched."""

import contextlib
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ultralytics.models
from ultralytics import cfg
from ultralytics.engine.model import Model
from ultralytics.utils import remove_colorstr

from anchorkit.errors import AnchorkitError
from anchorkit.interop.patching.models import patch
from anchorkit.interop.patching.swap import Patch, PatchOptions, shadowed
from anchorkit.interop.patching.ultralytics.safe_loading import safe_loading

_MODES_WITHOUT_LABELS = "predict", "export", "track", "benchmark"


def run_yolo(arguments: Sequence[str], *, trust_files: bool = False) -> Any:
    """Do what `yolo ARGUMENTS` does, patched.

    Args:
        arguments: Ultralytics' arguments, and optionally `steer=` and `ignore=`.
        trust_files: let Ultralytics unpickle checkpoints, which runs their code.

    Returns:
        The `YOLO` object if it was patched, and otherwise None.
    """
    patched: list[Any] = []
    with contextlib.ExitStack() as stack:
        stack.enter_context(_explaining_errors())
        theirs, options = _split_arguments(arguments)
        if not trust_files:
            stack.enter_context(safe_loading())
        # The command makes its model and calls it at once, so the call is where the model can be had.
        kinds = [kind for kind in (Model, *Model.__subclasses__()) if not issubclass(kind, Patch)]
        for kind in kinds:
            for method in ("train", "val"):
                if method in vars(kind):
                    stack.enter_context(shadowed(kind, method, _patching(kind, method, options, patched)))
        stack.enter_context(shadowed(cfg, "ARGV", ["yolo", *theirs]))
        cfg.entrypoint()
    return patched[0] if patched else None


def _patching(kind: type, name: str, options: PatchOptions, patched: list[Any]) -> Callable[..., Any]:
    """Return a method that patches its model first, and adds it to `patched`."""
    stock = getattr(kind, name)

    def method(model: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(model, Patch):
            return stock(model, *arguments, **keywords)
        try:
            patch(model, ignore=options.ignore, steer=options.steer)
        except AnchorkitError as error:
            if name == "val" and not options.ignore:  # Only ignore regions need the patch.
                return stock(model, *arguments, **keywords)
            raise AnchorkitError(f"{error} The plain yolo command runs it unpatched.") from None
        patched.append(model)
        return getattr(model, name)(*arguments, **keywords)

    return method


def _split_arguments(arguments: Sequence[str]) -> tuple[list[str], PatchOptions]:
    """Return Ultralytics' arguments, and ours. Ours may be written in every way that it accepts."""
    theirs = []
    ours = {}
    for argument in cfg.merge_equals_args(list(arguments)):
        key, equals, value = argument.removeprefix("--").removesuffix(",").partition("=")
        if key == "steer":
            ours[key] = cfg.smart_value(value) if equals else True
        elif key == "ignore":
            ours[key] = _classes(value)
        else:
            theirs.append(argument)
    for mode in _MODES_WITHOUT_LABELS:
        if ours and {mode, f"mode={mode}"}.intersection(theirs):
            raise AnchorkitError(f"{next(iter(ours))}= has no effect on {mode}. Leave it out.")
    return theirs, PatchOptions.parse(**ours)


def _classes(text: str) -> Any:
    """Read a list of classes, whose brackets and quotes are optional: a shell removes the quotes."""
    if not text:
        raise AnchorkitError("ignore needs a class, as in ignore=ignored-region or ignore=[crowd,3].")
    value = cfg.smart_value(text)
    if not isinstance(value, str):
        return value
    names = [name.strip(" '\"") for name in value.removeprefix("[").removesuffix("]").split(",")]
    return [int(name) if name.isdecimal() else name for name in names if name]


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    """Turn an error that Ultralytics raises on purpose into a message. Any other keeps its traceback."""
    try:
        yield
    except AnchorkitError:
        raise
    except Exception as error:
        if isinstance(error.__cause__, AnchorkitError):
            raise error.__cause__ from None
        origin = traceback.extract_tb(error.__traceback__)[-1]
        is_theirs = origin.filename.startswith(ultralytics.__path__[0])
        if not is_theirs or not (origin.line or "").startswith(("raise ", "assert ")):
            raise
        message = remove_colorstr(str(error).replace(cfg.CLI_HELP_MSG, ""))
        raise AnchorkitError(f"Ultralytics: {' '.join(message.split()) or type(error).__name__}") from None
