"""Recognise what a RECIPE names, and hand it to its reader."""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anchorkit.errors import AnchorkitError, suggest
from anchorkit.files import load_yaml, read_text
from anchorkit.interop.configs import checkpoint
from anchorkit.interop.configs.darknet import convert as darknet
from anchorkit.interop.configs.darknet.cfg import config_beside, is_weights, parse_cfg
from anchorkit.interop.configs.detectron2 import read as detectron2
from anchorkit.interop.configs.layers import in_lower_case, read_layers
from anchorkit.interop.configs.mmdet import read as mmdet
from anchorkit.interop.configs.mmdet.python_config import read_python_config
from anchorkit.interop.configs.pickled import checkpoint_in, is_checkpoint, read_checkpoint
from anchorkit.interop.configs.section import Section
from anchorkit.interop.configs.ultralytics import read as ultralytics
from anchorkit.interop.configs.yolov5 import autoanchor
from anchorkit.interop.configs.yolov5 import read as yolov5
from anchorkit.recipes.coherence import warn_of_other_size
from anchorkit.recipes.file import VERSION_KEY, recipe_from_document
from anchorkit.recipes.presets import preset, presets
from anchorkit.recipes.recipe import Recipe

_DARKNET = re.compile(r"^[ \t]*\[(net|network|yolo)\]", re.IGNORECASE | re.MULTILINE)
_PYTHON = re.compile(r"^(model|_base_)[ \t]*=|^from [\w.]+ import ", re.MULTILINE)


def load_recipe(source: str | os.PathLike[str] | Recipe) -> Recipe:
    """Return the recipe that a preset's name, a recipe file or a framework's config describes.

    It reads detectron2 YAML, mmdetection's and mmyolo's Python, the model YAML of Ultralytics, YOLOv5 and
    YOLOv7, AutoAnchor's line and darknet cfg, and executes none. A trained model serves too: a run
    folder, a YOLOv5 or Ultralytics .pt, or darknet's weights beside their cfg.

    A setting that would change the anchors or their assignment, and that no part expresses, is refused. One
    that would change only a loss or the inference gets a warning. A `Recipe` is returned as it is.
    """
    if isinstance(source, Recipe):
        return source
    if isinstance(source, str) and source.strip().lower() in presets():
        return preset(source.strip().lower())
    path = Path(source)
    if os.path.isfile(path / "run.json"):  # noqa: PTH113
        path /= "recipe.yaml"
    path = checkpoint_in(path) or path
    if not os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on a name that is too long.
        raise AnchorkitError(
            f"{str(source)!r} is neither a preset nor a file. {suggest(str(source), presets())}"
        )

    if is_checkpoint(path):
        model, settings = read_checkpoint(path)
        with checkpoint.reading(path):
            return checkpoint.to_recipe(model, settings, path)
    if is_weights(path):
        path = config_beside(path)

    text, suffix = read_text(path), path.suffix.lower()
    if anchors := autoanchor.parse(text):
        return _converted(autoanchor.to_recipe, anchors, path)
    if suffix == ".cfg" or _DARKNET.search(text):
        return _converted(darknet.to_recipe, {"sections": parse_cfg(text, path)}, path)
    if suffix == ".py" or _PYTHON.search(text):
        return _converted(mmdet.to_recipe, read_python_config(path), path)

    document = load_yaml(path, detectron2.Loader)
    keys = {str(key).lower() for key in document} if isinstance(document, dict) else set()
    if keys & {VERSION_KEY, "generator", "assigner"}:
        recipe = recipe_from_document(document, path)
        warn_of_other_size(recipe.fitted_size, recipe.resize)
        return recipe
    if keys & {"anchors", "backbone", "head"}:
        return _converted(_from_model_yaml, document, path)
    if keys & {"model", "_base_"}:
        return _converted(detectron2.to_recipe, detectron2.with_bases(document, path), path)
    raise AnchorkitError(
        f"{path}: describes no detector. Give a recipe file, a detectron2 or mmdetection config, a YOLO "
        "model YAML or a darknet cfg."
    )


def _from_model_yaml(config: Section) -> Recipe:
    config = in_lower_case(config)
    layers = read_layers(config)
    read = yolov5.to_recipe if yolov5.takes_anchors(config, layers) else ultralytics.to_recipe
    return read(config, layers)


def _converted(to_recipe: Callable[[Section], Recipe], values: dict[str, Any], path: Path) -> Recipe:
    """Build the recipe, and put the file's name on its error or its warnings."""
    config = Section(values)
    try:
        recipe = to_recipe(config).replace(name=path.stem)
    except AnchorkitError as error:
        raise AnchorkitError(f"{path}: {error}") from None
    for note in dict.fromkeys(config.notes):
        warnings.warn(f"{path}: {note}", stacklevel=3)
    return recipe
