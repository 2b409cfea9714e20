"""`read_results`, which recognises the format of a file or a folder of detections and calls its reader."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from anchorkit.data.layout import suffix_of, walk
from anchorkit.data.results.coco import read_coco
from anchorkit.data.results.columns import Results
from anchorkit.data.results.darknet import is_darknet, read_darknet
from anchorkit.data.results.dota import dota_files, read_dota
from anchorkit.data.results.table import read_table
from anchorkit.data.results.text_files import read_text_files, text_files
from anchorkit.errors import AnchorkitError
from anchorkit.files import StrPath

_SUFFIXES = (".json", ".csv", ".tsv", ".txt")
_WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".weights", ".onnx")
_RESULTS_NAMES = ("results.json", "predictions.json", "result.json")  # Ours, Ultralytics' and darknet's.


def is_results(source: object) -> bool:
    """Tell whether something is a list, a file or a folder of detections, rather than a model."""
    if not isinstance(source, str | os.PathLike):
        return isinstance(source, list | tuple)
    path = Path(source)
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for an overlong name)
        return _results_in(path) is not None
    return suffix_of(path) in _SUFFIXES


def read_results(source: StrPath | Sequence[Mapping[str, Any]]) -> Results:
    """Read COCO results or their list, darknet's result.json, a table, or text files by image or by class.

    A malformed detection is an error, since leaving it out would change AP.
    """
    if not isinstance(source, str | os.PathLike):
        return read_coco(source, "The results")
    name = str(source)
    try:
        path = _results_in(Path(source)) if Path(source).is_dir() else Path(source)
        if path is None:
            raise AnchorkitError(f"{name}: holds no results. Give a results file, or a folder of .txt files.")
        if path.is_dir() or suffix_of(path) == ".txt":
            files = list(text_files(path)) if path.is_dir() else [path]
            by_class = dota_files(files)
            return read_dota(by_class, name) if by_class else read_text_files(path, files, name)
        if suffix_of(path) in (".csv", ".tsv"):
            return read_table(path, name)
        return read_darknet(path, name) if is_darknet(path) else read_coco(path, name)
    except OSError as error:
        raise AnchorkitError(
            f"{error.filename}: cannot be read ({error.strerror}). Check the path."
        ) from None


def _results_in(folder: Path) -> Path | None:
    """Return the results in the folder that a detector's predict or val wrote, or None for a trained run."""
    files = list(walk(folder, depth=0))
    has_weights = (folder / "weights").is_dir() or any(suffix_of(path) in _WEIGHTS_SUFFIXES for path in files)
    if has_weights or (folder / "run.json").exists():
        return None
    if named := [path for path in files if path.name.lower() in _RESULTS_NAMES]:
        return named[0]
    if (folder / "labels").is_dir():
        return folder / "labels"
    # Ultralytics writes no file for an image without detections, so its folder may be empty.
    if folder.name == "labels" or next(text_files(folder), None):
        return folder
    return None
