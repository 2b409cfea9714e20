"""Writes an Ultralytics model's own YAML with a recipe's levels, and the input size to train it at."""

from typing import Any

from anchorkit.errors import AnchorkitError
from anchorkit.geometry.coders import CoderTraits
from anchorkit.geometry.points import AnchorPoints
from anchorkit.interop.configs import writing
from anchorkit.interop.configs.ultralytics.levels import rewire
from anchorkit.interop.configs.ultralytics.network import ModelYaml
from anchorkit.interop.configs.ultralytics.read import check_head, check_orientation, with_points
from anchorkit.interop.configs.ultralytics.safety import check_config
from anchorkit.interop.configs.writing import Export
from anchorkit.part import declared
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import option


def export_ultralytics(recipe: Recipe, network: ModelYaml | None) -> Export:
    """Return the YAML of `network` with the recipe's levels, classes and kind of head."""
    strides = checked_strides(recipe)
    if network is None:
        raise AnchorkitError(
            "the recipe does not say which network it is for. Name the checkpoint or the model YAML, as in "
            f"{option('model', 'best.pt')} or {option('model', 'yolo11n.yaml')}."
        )
    if not network.layers:
        raise AnchorkitError("the model's YAML has no layers.")
    check_head(network.layers[-1].module)
    check_orientation(network.layers[-1].module, recipe)
    check_config(network.values)
    if network.has_two_heads != (recipe.one_to_one is not None):
        raise AnchorkitError(
            "only one of the recipe and the model has YOLO26's second head. Use the model's own recipe."
        )
    rewired = rewire(network, strides).network
    size = training_size(recipe)
    settings = {"imgsz": size, **head_settings(recipe)}  # Ultralytics ignores imgsz, and we read it back.
    text = ModelYaml(settings | rewired.values | settings).to_text()

    lines = [f"# Train it with: yolo train model=THIS_FILE.yaml imgsz={size} data=YOUR_DATA.yaml"]
    if "scales" in network.values and not network.scale:
        lines.append('# The file\'s name picks the scale, as the "s" does in yolo11s-fitted.yaml.')
    return Export("\n".join([*lines, text]), AnchorPoints(strides), assignment_notes(recipe, rewired))


def checked_strides(recipe: Recipe) -> tuple[int, ...]:
    """Return the recipe's strides, provided that Ultralytics has its kind of anchors."""
    points = writing.generator_of(recipe, AnchorPoints, "Fit the preset yolov8 or yolo26 instead.")
    writing.no_border(recipe)
    return tuple(points.strides)


def training_size(recipe: Recipe) -> int:
    """Return `imgsz`: the input's longer side, rounded up to whole cells as Ultralytics rounds it."""
    multiple = max(32, *recipe.generator.strides)
    return -(-max(recipe.resize.input_size) // multiple) * multiple


def head_settings(recipe: Recipe) -> dict[str, Any]:
    """Return the keys of a model YAML that shape the head's outputs."""
    bins = declared(CoderTraits, recipe.coder).bins or 16
    return {"nc": recipe.num_classes, "reg_max": bins, "end2end": recipe.one_to_one is not None}


def assignment_notes(recipe: Recipe, network: ModelYaml) -> tuple[str, ...]:
    """Return a warning if Ultralytics would not assign this network's boxes as the recipe does."""
    head = head_settings(recipe)
    theirs = with_points(network.layers[-1].module, list(network.strides), head["reg_max"], head["end2end"])
    return () if recipe.assigner == theirs.assigner else writing.other_rule(recipe, "ultralytics")
