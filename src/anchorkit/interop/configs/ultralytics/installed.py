"""Answers questions about the installed Ultralytics, which is optional and slow to import."""

import functools
import logging
import sys
from contextlib import redirect_stdout
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType


def import_tasks() -> ModuleType:
    """Import `ultralytics.nn.tasks`. What it prints meanwhile goes to stderr, since stdout may be JSON."""
    is_first_import = "ultralytics" not in sys.modules
    with redirect_stdout(sys.stderr):
        from ultralytics.nn import tasks
    if is_first_import:  # Its logger has kept the redirected stream.
        for handler in logging.getLogger("ultralytics").handlers:
            if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stderr:
                handler.setStream(sys.stdout)
    return tasks


def shipped_yamls() -> dict[str, Path]:
    """Return the model YAMLs that come with it, by their names without the suffix."""
    spec = find_spec("ultralytics")
    if spec is None or spec.origin is None:
        return {}
    return {file.stem: file for file in Path(spec.origin).parent.glob("cfg/models/*/*.yaml")}


@functools.cache
def widens_small_boxes() -> bool:
    """Return whether its assigner widens small boxes, as it has since 8.4. If it is absent, assume so."""
    try:
        release = metadata.version("ultralytics")
    except metadata.PackageNotFoundError:
        return True
    return not release.startswith(("8.0.", "8.1.", "8.2.", "8.3."))
