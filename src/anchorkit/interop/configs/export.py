"""Writes a recipe's anchors as a framework's config, and measures what the framework will make of them."""

import warnings

import torch

from anchorkit.errors import AnchorkitError, suggest
from anchorkit.files import StrPath
from anchorkit.geometry.grid import Level
from anchorkit.interop.configs.darknet.export import export_darknet
from anchorkit.interop.configs.detectron2.export import export_detectron2
from anchorkit.interop.configs.load import load_network, load_recipe
from anchorkit.interop.configs.mmdet.export import export_mmdet
from anchorkit.interop.configs.torchvision.export import export_torchvision
from anchorkit.interop.configs.ultralytics.export import export_ultralytics
from anchorkit.interop.configs.ultralytics.network import ModelYaml
from anchorkit.interop.configs.ultralytics.stock import family_yaml
from anchorkit.interop.configs.yolov5.export import export_yolov5
from anchorkit.recipes.recipe import Recipe
from anchorkit.text import option

_WRITERS = {
    "detectron2": export_detectron2,
    "torchvision": export_torchvision,
    "mmdet": export_mmdet,
    "yolov5": export_yolov5,
    "darknet": export_darknet,
}
_TARGETS = (*_WRITERS, "ultralytics")
_NOISE = 0.005  # In pixels. Rounding to float32 moves an edge by less.


def export_config(recipe: Recipe | StrPath, to: str, *, model: StrPath | None = None) -> str:
    """Return the recipe's anchors and matching thresholds, as text for a framework's own config.

    If the framework will round or move the anchors, a warning gives the largest difference. If it cannot
    express them or their assignment, an error says what to change.

    Args:
        recipe: a `Recipe`, or anything that `load_recipe` takes.
        to: "detectron2", "torchvision", "mmdet", "yolov5", "ultralytics" or "darknet".
        model: for Ultralytics, the checkpoint, run folder or model YAML whose network gets the recipe's
            levels. By default it is `recipe` itself, or the family that the recipe is named after.
    """
    target = to.lower().replace("mmdetection", "mmdet")
    if target not in _TARGETS:
        raise AnchorkitError(f"There is no export to {to!r}. {suggest(to, _TARGETS)}")
    if model is not None and target != "ultralytics":
        raise AnchorkitError(f"{option('model')} is only for an export to ultralytics. Leave it out.")
    network = network_for(recipe, model) if target == "ultralytics" else None
    recipe = load_recipe(recipe)
    try:
        if recipe.oriented and target != "ultralytics":
            raise AnchorkitError("it is for oriented boxes, which only the export to ultralytics keeps.")
        if recipe.plus_one:
            raise AnchorkitError("its widths are x2 − x1, with no + 1. Set plus_one=False.")
        export = _WRITERS[target](recipe) if target in _WRITERS else export_ultralytics(recipe, network)
    except AnchorkitError as error:
        raise AnchorkitError(f"Cannot export {recipe.name!r} to {target}: {error}") from None
    text, generator, notes = export
    for note in (*_differences(recipe, recipe.replace(generator=generator), target), *notes):
        warnings.warn(note, stacklevel=2)

    # The name stays off the first two lines, where Python looks for an encoding. mmengine expands {{...}}
    # even in a comment.
    name = repr(recipe.name).replace("{{", r"{\x7b")
    return (
        f"# Anchors for {target}, written by anchorkit.\n"
        f"# Sizes are in input pixels, after the resize rule below.\n"
        f"# Recipe: {name}\n"
        f"# Resize: {' '.join(repr(recipe.resize).split())}\n{text}"
    )


def network_for(recipe: Recipe | StrPath, model: StrPath | None = None) -> ModelYaml | None:
    """Return the Ultralytics network that an export changes, or None if nothing says which it is."""
    if model is not None:
        if (network := load_network(model)) is None:
            raise AnchorkitError(f"{model}: is not an Ultralytics checkpoint, run folder or model YAML.")
        return network
    if not isinstance(recipe, Recipe) and (network := load_network(recipe)):
        return network
    return family_yaml(load_recipe(recipe).name)


def export_target(recipe: Recipe) -> str | None:
    """Return the recipe's own framework, if there is an export of its kind of anchors to it."""
    fits = recipe.framework in _TARGETS and recipe.has_points == (recipe.framework == "ultralytics")
    return recipe.framework if fits else None


def _differences(ours: Recipe, theirs: Recipe, target: str) -> list[str]:
    anchors = ours.anchors()
    pairs = list(zip(anchors.levels, theirs.anchors().levels, strict=True))
    # The order within a cell is the framework's own, so each anchor is compared with its nearest.
    edge = max(
        float(torch.cdist(a.cell_anchors, b.cell_anchors, p=torch.inf).amin(dim=1).max()) for a, b in pairs
    )
    centre = max(float((_outer_centres(a) - _outer_centres(b)).abs().max()) for a, b in pairs)
    changes = []
    if edge > _NOISE:
        changes.append(f"rounds or caps the anchors differently, which moves an edge by up to {edge:.2f} px")
    if centre > _NOISE:
        height, width = anchors.image_size
        changes.append(f"places the cells differently, by up to {centre:.1f} px at {height} × {width}")
    return [f"{target} {'. It also '.join(changes)}."] if changes else []


def _outer_centres(level: Level) -> torch.Tensor:
    """Return the (2, 2) centres of the level's first and last cell, between which the error is linear."""
    boxes = level.boxes[[0, -1]]
    return (boxes[:, :2] + boxes[:, 2:]) / 2
