"""Where Ultralytics would look for the relative `path` of a data.yaml."""

import json
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath

from anchorkit.data.layout import spelt_as_on_disk
from anchorkit.files import read_text

_PROJECT_DEPTH = 3  # Reaches the project's folder from ultralytics/cfg/datasets.


def locate_from_project(
    written: PurePosixPath, prefix: str, base: Path, exists: Callable[[Path], bool]
) -> Path | None:
    """Find a path that is relative to the working folder, or to Ultralytics' folder of datasets.

    The project that holds the config was probably the working folder when it was written, so the folders
    above `base` are tried too, unless `prefix` names no folder and so could match any dataset.
    """
    projects = [Path.cwd()]
    if set(PurePosixPath(prefix.replace("\\", "/")).parts) - {".."}:
        projects += [base, *base.parents[:_PROJECT_DEPTH]]
        projects += [*_configured_datasets_folder(), *(project / "datasets" for project in projects)]
    return next(filter(exists, (spelt_as_on_disk(project / written) for project in projects)), None)


def _configured_datasets_folder() -> list[Path]:
    """Return the `datasets_dir` of Ultralytics' settings, if it has any."""
    usual = {"win32": "~/AppData/Roaming", "darwin": "~/Library/Application Support"}
    folder = os.environ.get("YOLO_CONFIG_DIR") or usual.get(sys.platform) or os.environ.get("XDG_CONFIG_HOME")
    with suppress(ValueError, LookupError, TypeError, RuntimeError):
        settings = Path(folder or "~/.config", "Ultralytics", "settings.json").expanduser()
        return [Path(json.loads(read_text(settings))["datasets_dir"])]
    return []
