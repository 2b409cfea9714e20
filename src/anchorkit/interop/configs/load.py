"""Recognises what a RECIPE argument names, and hands it to the reader of that format."""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from anchorkit.errors import AnchorkitError, suggest
from anchorkit.files import StrPath, load_yaml, read_text
from anchorkit.interop.configs import checkpoint
from anchorkit.interop.configs.darknet.cfg import config_beside, is_weights, parse_cfg
from anchorkit.interop.configs.darknet.read import read_darknet
from anchorkit.interop.configs.detectron2.read import Detectron2Loader, read_detectron2, with_bases
from anchorkit.interop.configs.layers import in_lower_case, read_layers
from anchorkit.interop.configs.mmdet.python_config import read_python_config
from anchorkit.interop.configs.mmdet.read import read_mmdet
from anchorkit.interop.configs.pickled import checkpoint_in, is_checkpoint, read_checkpoint
from anchorkit.interop.configs.section import Section
from anchorkit.interop.configs.ultralytics.network import ModelYaml, scale_in_name
from anchorkit.interop.configs.ultralytics.read import read_ultralytics
from anchorkit.interop.configs.ultralytics.stock import FAMILIES, family_yaml, find_yaml
from anchorkit.interop.configs.yolov5.autoanchor import parse_autoanchor, read_autoanchor
from anchorkit.interop.configs.yolov5.read import read_yolov5, takes_anchors
from anchorkit.recipes.coherence import warn_of_other_size
from anchorkit.recipes.file import VERSION_KEY, recipe_from_document
from anchorkit.recipes.presets import preset, presets
from anchorkit.recipes.recipe import Recipe

_DARKNET = re.compile(r"^[ \t]*\[(net|network|yolo)\]", re.IGNORECASE | re.MULTILINE)
_PYTHON = re.compile(r"^(model|_base_)[ \t]*=|^from [\w.]+ import ", re.MULTILINE)


def load_recipe(source: str | os.PathLike[str] | Recipe) -> Recipe:
    """Return the recipe that a name, a recipe file, a framework's config or a trained model describes.

    Nothing in a file is executed. A setting that would change the anchors or their assignment, and that no
    part expresses, is refused. One that would change only a loss or the inference gets a warning.

    Args:
        source: any of the following. A `Recipe` is returned as it is.

            - A preset's name, or an Ultralytics model's, such as "yolo11n" or "yolov8-p2.yaml".
            - A recipe file.
            - detectron2's YAML, mmdetection's or mmyolo's Python, a model YAML of Ultralytics, YOLOv5 or
              YOLOv7, AutoAnchor's line, or darknet's cfg.
            - A run folder of anchorkit's, Ultralytics' or YOLOv5's, a .pt, or darknet's weights beside
              their cfg.
    """
    if isinstance(source, Recipe):
        return source
    if name := _preset_name(source):
        return preset(name)
    path = _find_file(source)
    if isinstance(path, ModelYaml):
        return _converted(_from_model_yaml, path.values, Path(path.values["yaml_file"]))

    if is_checkpoint(path):
        model, settings = read_checkpoint(path)
        with checkpoint.reading(path):
            return checkpoint.to_recipe(model, settings, path)
    if path.suffix.lower() == ".onnx":
        raise AnchorkitError(
            f"{path}: is an exported model, which has no recipe. Give the model that it was exported from."
        )
    if is_weights(path):
        path = config_beside(path)

    text = read_text(path)
    suffix = path.suffix.lower()
    if anchors := parse_autoanchor(text):
        return _converted(read_autoanchor, anchors, path)
    if suffix == ".cfg" or _DARKNET.search(text):
        return _converted(read_darknet, {"sections": parse_cfg(text, path)}, path)
    if suffix == ".py" or _PYTHON.search(text):
        return _converted(read_mmdet, read_python_config(path), path)

    document = load_yaml(path, Detectron2Loader)
    keys = _keys_of(document)
    if keys & {VERSION_KEY, "generator", "assigner"}:
        recipe = recipe_from_document(document, path)
        warn_of_other_size(recipe.fitted_size, recipe.resize)
        return recipe
    if keys & {"anchors", "backbone", "head"}:
        recipe = _converted(_from_model_yaml, document, path)
        return recipe if path == Path(source) else recipe.replace(name=_stem(source))
    if keys & {"model", "_base_"}:
        return _converted(read_detectron2, with_bases(document, path), path)
    raise AnchorkitError(
        f"{path}: describes no detector. Give a recipe file, a detectron2 or mmdetection config, a YOLO "
        "model YAML or a darknet cfg."
    )


def load_network(source: StrPath) -> ModelYaml | None:
    """Return the YAML of the Ultralytics model that `source` names, or None if it names something else."""
    path = family_yaml(name) if (name := _preset_name(source)) else _find_file(source)
    if not isinstance(path, Path):
        return path
    if is_checkpoint(path):
        model, _ = read_checkpoint(path)
        with checkpoint.reading(path):
            return checkpoint.network_of(model)
    document = load_yaml(path, Detectron2Loader) if path.suffix.lower() in (".yaml", ".yml") else {}
    if not _keys_of(document) >= {"backbone", "head"}:
        return None
    config = in_lower_case(Section(document))
    if takes_anchors(config, read_layers(config)):
        return None
    return ModelYaml({**config.values, "scale": scale_in_name(_stem(source))})


def _preset_name(source: StrPath) -> str | None:
    name = source.strip().lower() if isinstance(source, str) else None
    return name if name in presets() else None


def _find_file(source: StrPath) -> Path | ModelYaml:
    """Return the file to read. For the name of one of Ultralytics' main families, return its network."""
    path = Path(source)
    # Unlike Path.is_file, this does not raise on a name that is too long.
    if os.path.isfile(path / "run.json"):  # noqa: PTH113
        path /= "recipe.yaml"
    path = checkpoint_in(path) or path
    if os.path.isfile(path):  # noqa: PTH113
        return path
    if found := find_yaml(str(source)):
        return found
    advice = suggest(str(source), dict.fromkeys([*presets(), *FAMILIES]))
    if os.path.isdir(path):  # noqa: PTH112
        advice = f"As a run folder, it lacks a run.json or a weights/best.pt. {advice}"
    raise AnchorkitError(f"{str(source)!r} is neither a preset nor a file. {advice}")


def _stem(source: StrPath) -> str:
    return re.sub(r"\.ya?ml$", "", Path(source).name.strip(), flags=re.IGNORECASE)


def _keys_of(document: Any) -> set[str]:
    return {str(key).lower() for key in document} if isinstance(document, dict) else set()


def _from_model_yaml(config: Section) -> Recipe:
    config = in_lower_case(config)
    layers = read_layers(config)
    read = read_yolov5 if takes_anchors(config, layers) else read_ultralytics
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
