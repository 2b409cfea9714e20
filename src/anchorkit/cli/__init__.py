"""The command line: one thin module for each command, and the one place where errors become messages."""

import atexit
import gc
import io
import os
import sys
import warnings
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from anchorkit import __version__
from anchorkit.cli.console import say
from anchorkit.errors import AnchorkitError
from anchorkit.files import recording_reads
from anchorkit.text import naming_flags

FAILED = 1
MISUSED = 2
INTERRUPTED = 130  # what a shell reports for SIGINT
PIPE_CLOSED = 141  # and for SIGPIPE

# Each command's function and its line in the help, which must not wait for the command's imports.
_COMMANDS = {
    "demo": ("demo", "Audit and fit a synthetic dataset, and write the report."),
    "show": ("show", "Print a recipe's levels, strides and anchors."),
    "audit": ("audit", "Say which boxes training will never see, and why."),
    "fit": (
        "fit",
        "Find better anchors, levels and input size. --trial fine-tunes your model with them.",
    ),
    "convert": ("convert", "Write a dataset as COCO or YOLO."),
    "export": ("export", "Write a framework's config, an Ultralytics checkpoint with other levels, or ONNX."),
    "train": ("train", "Train a detector."),
    "compare": ("compare", "Train several recipes alike, and say which is better."),
    "eval": ("evaluate", "Measure a model's AP, explain its errors, and say what to change."),
    "predict": ("predict", "Draw a trained model's detections, and write them as JSON."),
    "yolo": ("yolo", "Run Ultralytics' yolo command with anchorkit's faster loss."),
    "check": ("check", "Test every kernel on a device, beside the reference."),
}


def _app(arguments: Sequence[str] = ()) -> App:
    app = App(
        name="anchorkit",
        help="Find out why a detector misses objects, change its geometry, and measure the gain.",
        version=__version__,
        help_format="plaintext",
        default_parameter=Parameter(negative=()),
        result_action="return_value",
        suppress_keyboard_interrupt=False,
    )
    for order, (name, (function, summary)) in enumerate(_COMMANDS.items()):
        brief = None if name in arguments else summary  # its own help is its whole docstring
        app.command(f"anchorkit.cli.{name}:{function}", name=name, help=brief, sort_key=order)
    return app


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit code."""
    if arguments is None:
        # Garbage collection over torch's objects, while it loads and again at exit, would cost a second.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name may be outside the stream's encoding.
    with warnings.catch_warnings(), recording_reads(), naming_flags():
        warnings.showwarning = lambda message, *_: say(f"warning: {message}")
        try:
            _app(sys.argv[1:] if arguments is None else arguments)(
                arguments, print_error=False, exit_on_error=False
            )
            sys.stdout.flush()
        except CycloptsError as error:
            return _fail(f"{error} See --help.", MISUSED)
        except AnchorkitError as error:
            return _fail(error)
        except BrokenPipeError:
            # Python flushes stdout once more as it exits, and would complain then.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return PIPE_CLOSED
        except OSError as error:
            return _fail(f"{error.filename}: {error.strerror}." if error.filename else error)
        except KeyboardInterrupt:
            say("Interrupted.")
            return INTERRUPTED
    return 0


def _fail(message: object, code: int = FAILED) -> int:
    say(f"error: {message}")
    return code
